"""COCO captions JSON: `images`, and `annotations` that point at them."""

from typing import Any

from raycap.data.formats.table import CaptionTable
from raycap.data.samples import BadSample, Entry, Problem, caption_list, split_field
from raycap.storage import Location


def matches(content: Any) -> bool:
    notes = content.get("annotations") if isinstance(content, dict) else None
    return isinstance(notes, list) and any(
        isinstance(note, dict) and "caption" in note for note in notes
    )


def read(file: Location, content: dict[str, Any]) -> CaptionTable:
    table = CaptionTable(file, "COCO captions")
    images = _images_by_id(content.get("images"))
    captioned = set()
    for index, note in enumerate(content["annotations"]):
        with table.row(where := f"{file}: annotations[{index}]"):
            if not isinstance(note, dict) or not isinstance(note.get("image_id"), int | str):
                raise BadSample("has no image_id")
            captioned.add(str(note["image_id"]))
            table.add(_entry(note, images), where)
    table.problems += [
        Problem(f"{file}: image {image_id}", f"{image['file_name']} has no caption")
        for image_id, group in images.items()
        for image in group
        if image_id not in captioned
    ]
    return table


def _images_by_id(listed: Any) -> dict[str, list[dict[str, Any]]]:
    images: dict[str, list[dict[str, Any]]] = {}
    for image in listed if isinstance(listed, list) else []:
        if isinstance(image, dict) and "id" in image and image.get("file_name"):
            images.setdefault(str(image["id"]), []).append(image)
    return images


def _entry(note: dict[str, Any], images: dict[str, list[dict[str, Any]]]) -> Entry:
    captions = caption_list(note.get("caption"))
    if not images:  # References for scoring often name no files.
        return Entry(note["image_id"], str(note["image_id"]), captions)
    if (group := images.get(str(note["image_id"]))) is None:
        raise BadSample(f"no entry of `images` has id {note['image_id']!r} and a file_name")
    image = group[0]
    if others := [one["file_name"] for one in group if one["file_name"] != image["file_name"]]:
        raise BadSample(f"{image['file_name']} and {others[0]} both have id {image['id']!r}")
    fields = {key: value for key, value in image.items() if key not in ("id", "file_name", "split")}
    split = split_field(image.get("split"))
    return Entry(image["id"], str(image["file_name"]), captions, split, fields)
