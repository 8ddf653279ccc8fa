"""Karpathy's split JSON: `images`, each with its `split` and `sentences`."""

from typing import Any

from raycap.data.samples import BadSample, Entry, caption_list, split_field
from raycap.data.sources.formats.table import CaptionTable
from raycap.storage import Location


def matches(content: Any) -> bool:
    images = content.get("images") if isinstance(content, dict) else None
    return isinstance(images, list) and any(
        isinstance(image, dict) and "sentences" in image for image in images
    )


def read(file: Location, content: dict[str, Any]) -> CaptionTable:
    table = CaptionTable(file, "Karpathy split")
    for index, image in enumerate(content["images"]):
        with table.row(where := f"{file}: images[{index}]"):
            table.add(_entry(image), where)
    return table


def _entry(image: Any) -> Entry:
    try:
        name = "/".join(filter(None, [image.get("filepath"), image["filename"]]))
        texts = [line.get("raw") or " ".join(line["tokens"]) for line in image["sentences"]]
    except (AttributeError, KeyError, TypeError):
        raise BadSample("needs a `filename`, and `sentences` with `raw` or `tokens`") from None
    image_id = image.get("cocoid", image.get("imgid", name))
    return Entry(image_id, name, caption_list(texts), split_field(image.get("split")))
