"""Find the reference image that each result names, however either side spells it.

A name is looked up under keys from strict to loose. The first key that finds anything decides, and
it must find exactly one image.
"""

import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple
from urllib.parse import unquote

from raycap.data.images import has_image_extension
from raycap.data.samples import Entry, split_from_folder
from raycap.errors import RaycapError
from raycap.progress import say

_MAX_FOLDERS = 8  # Of those nearest to the file.
_NUMBER = re.compile(r"([0-9]+)(?:\.0+)?")
# As in COCO_val2014_000000000042 and img42, but not in a hash.
_ENDING = re.compile(r"(?:.*[_ -])?[^\W\d_]*([0-9]+)")

_Key = tuple[str, ...]  # Its kind, some folders, and a spelling of the name.


class Reference(NamedTuple):
    image_id: str
    file_name: str
    texts: list[str]
    other_ids: tuple[str, ...] = ()  # A table's `id` or `key`, which may also be a row's number.

    @classmethod
    def of(cls, entry: Entry, paragraphs: bool = False) -> "Reference":
        texts = (entry.paragraphs if paragraphs else []) or entry.captions or entry.paragraphs
        ids = (value for name, value in entry.fields.items() if name.lower() in ("id", "key"))
        others = tuple(str(value) for value in ids if isinstance(value, int | str))
        return cls(str(entry.image_id).strip(), entry.file_name, texts, others)


def match_references(
    images: Collection[str],
    references: Sequence[Reference],
    results: object,
    source: object,
    wanted: str = "caption",
) -> list[Reference]:
    """The reference of each of `images`. `results` and `source` name the files in messages."""
    found = _matches(images, references)
    if unknown := [image for image, some in found.items() if not some]:
        example = "".join(f", whose images have names like {x.file_name}" for x in references[:1])
        raise RaycapError(
            f"{results}: {len(unknown):,} of its {len(images):,} images, such as {unknown[0]}, "
            f"have no {wanted} in {source}{example}. Check that the two belong together."
        )
    named_by: dict[int, str] = {}
    for image, (first, *others) in found.items():
        if others:
            raise RaycapError(
                f"{source}: several images match {image}, such as {_show(references[first])} and "
                f"{_show(references[others[0]])}. In the results, give each image's whole name."
            )
        if (other := named_by.setdefault(first, image)) != image:
            raise RaycapError(
                f"{results}: {other} and {image} are both {_show(references[first])}, which so "
                "has two captions. Keep one for each image."
            )
    for number, image in named_by.items():
        if image not in (references[number].image_id, references[number].file_name):
            say(f"score: matched names such as {image} to {_show(references[number])}")
            break
    return [references[number] for number in named_by]


def _matches(images: Collection[str], references: Sequence[Reference]) -> dict[str, list[int]]:
    # If all results give an id, as COCO's do, it does not matter what the files are called.
    for name_of in (attrgetter("image_id"), attrgetter("file_name")):
        found: dict[str, list[int]] = {image: [] for image in images}
        for number, reference in enumerate(references):
            found.get(name_of(reference), []).append(number)
        if all(found.values()):
            return found
    index: dict[_Key, list[int]] = {key: [] for image in images for key in _result_keys(image)}
    for number, reference in enumerate(references):
        for key in index.keys() & set(_reference_keys(reference)):
            if len(index[key]) < 2:  # Two are enough for a message.
                index[key].append(number)
    for image in images:
        some = next(filter(None, map(index.get, _result_keys(image))), [])
        is_wrong = len(some) == 1 and _is_other_split(image, references[some[0]])
        found[image] = [] if is_wrong else some
    return found


def _result_keys(image: str) -> Iterator[_Key]:
    folders, name, stem = _parts(image)
    if not folders and name == stem:
        # A bare word or number, for which an id and a file's name are equally good.
        yield "bare", name
        yield "bare stem", stem.casefold()
        yield from [("bare number", number) for number in _number(stem)]
        yield from [("ending", number) for number in _number(stem)]
        yield from [("number", number) for number in _ending(stem)]
        return
    yield "whole", *folders, name
    for path in _paths(folders):
        yield "name", *path, name
        yield "stem", *path, stem.casefold()
        yield from [("number", *path, number) for number in _number(stem)]
        yield from [("ending", *path, number) for number in _number(stem)]
        yield from [("number", *path, number) for number in _ending(stem)]


def _reference_keys(reference: Reference) -> Iterator[_Key]:
    folders, name, stem = _parts(reference.file_name)
    yield "whole", *folders, name
    for image_id in (reference.image_id, *reference.other_ids):
        id_folders, id_name, _ = _parts(image_id)
        yield "whole", *id_folders, id_name
    for bare in (stem, reference.image_id, *reference.other_ids):
        yield "bare", bare
        yield "bare stem", bare.casefold()
        yield from [("bare number", number) for number in _number(bare)]
    for path in _paths(folders):
        yield "name", *path, name
        yield "stem", *path, stem.casefold()
        yield from [("number", *path, number) for number in _number(stem)]
        yield from [("ending", *path, number) for number in _ending(stem)]


def _parts(image: str) -> tuple[list[str], str, str]:
    """The folders, the file's name, and that without an image's extension."""
    path = unquote(image.partition("?")[0] if "://" in image else image).replace("\\", "/")
    *folders, name = unicodedata.normalize("NFC", path).split("/")
    name = re.sub(r"#[0-9]{1,3}$", "", name)  # As in a Flickr token file.
    stem = name.rpartition(".")[0] if has_image_extension(name) else name
    return [folder for folder in folders if folder not in ("", ".")], name, stem


def _paths(folders: list[str]) -> list[list[str]]:
    """The folders, then without the outermost, and so on down to none."""
    return [folders[at:] for at in range(max(len(folders) - _MAX_FOLDERS, 0), len(folders) + 1)]


def _number(stem: str) -> list[str]:
    """The stem as a number without leading zeros, if it is a number."""
    return [found[1].lstrip("0")] if (found := _NUMBER.fullmatch(stem)) else []


def _ending(stem: str) -> list[str]:
    """The number after a prefix, if it has one. img_1 may be 1, but is never photo_1."""
    found = None if _NUMBER.fullmatch(stem) else _ENDING.fullmatch(stem)
    return [found[1].lstrip("0")] if found else []


def _is_other_split(image: str, reference: Reference) -> bool:
    """train/1.jpg is not val/1.jpg, although other folders may differ."""
    folders = (_parts(name)[0] for name in (image, reference.file_name))
    return len({split_from_folder("".join(some[-1:])) for some in folders} - {None}) > 1


def _show(reference: Reference) -> str:
    if reference.image_id == reference.file_name:
        return reference.file_name
    return f"{reference.file_name} (id {reference.image_id})"
