"""How caption files spell an image's name, and how datasets name their masks."""

import posixpath
import re
import unicodedata
from urllib.parse import unquote

from raycap.data.images import has_image_extension

# The caption's number after a name, as in 1.jpg#0 and Flickr8k-CN's 1.jpg#zhc#0.
_NUMBER = re.compile(r"(?:#[a-z]{2,4})?#\d+\s*$")
# Label Studio puts eight hex digits before an uploaded file's name. Others use a whole UUID.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(?:(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12})?[-_](?=.)")
_PADDING = re.compile(r"^(coco_[a-z]+\d{4}_)?0*(?=\d+$)")
_ROLE = (
    r"(?:mask(?:label)?|condlabel|conditioning|seg(?:mentation)?|depth|alpha|matte"
    r"|thumb(?:nail)?)s?"
)
_ROLE_SUFFIX = re.compile(rf"[-_. ]{_ROLE}[-_]?\d{{0,3}}$|^{_ROLE}[-_.]", re.IGNORECASE)
_ROLE_NAME = re.compile(rf"(?:^|[\W_]){_ROLE}(?:$|[\W_])", re.IGNORECASE)


def is_image_name(value: object) -> bool:
    if not isinstance(value, str):
        return False
    name = without_number(value.strip())
    is_url = "?" in name and "/" in name and has_image_extension(from_url(name))
    return has_image_extension(name) or is_url or name.startswith("data:image/")


def without_number(name: str) -> str:
    return _NUMBER.sub("", name) if "#" in name else name


def from_url(name: str) -> str:
    """Undo escapes such as %20, and drop a query, unless that holds the path, as in ?d=a/1.jpg."""
    path, _, query = name.partition("?")
    values = (unquote(part.partition("=")[2]) for part in query.split("&"))
    inner = next((f"/{value}" for value in values if has_image_extension(value)), None)
    return inner if inner and not has_image_extension(path) else unquote(path)


def plain_name(name: str) -> str:
    """Without a caption's number, a URL's escapes, or the .0 that pandas puts after a number."""
    if "#" in name or "%" in name or "?" in name:
        name = from_url(without_number(name))
    return name[:-2] if name.endswith(".0") and name[:-2].isdecimal() else name


def without_upload_prefix(name: str) -> str:
    return _UPLOAD_PREFIX.sub("", name)


def fold_case(path: str) -> str:
    """macOS decomposes accents in names, and it and Windows ignore case."""
    return unicodedata.normalize("NFKC", path).casefold()


def as_id(stem: str) -> str:
    """Drop case, COCO's prefix and leading zeros: COCO_val2014_0042 becomes 42."""
    return _PADDING.sub("", fold_case(stem))


def loose_id(name: str) -> str:
    """What is left of a name after everything that may differ between two spellings of it."""
    base = without_upload_prefix(posixpath.basename(plain_name(name)))
    stem = base.rpartition(".")[0] if has_image_extension(base) else base
    return as_id(stem).replace(" ", "_").replace("+", "_")


def is_same_path(one: str, other: str) -> bool:
    """Whether one ends with the other, as a URL does with its file's name."""
    short, long = sorted((f"/{from_url(one)}", f"/{from_url(other)}"), key=len)
    return long.endswith(short)


def is_mask_name(name: str) -> bool:
    """Whether a folder or column is named for masks, depth maps, thumbnails or the like."""
    return bool(_ROLE_NAME.search(name))


def masked_stem(stem: str) -> str:
    """The stem of the image that a mask belongs to: 1 for 1-masklabel."""
    return _ROLE_SUFFIX.sub("", stem)
