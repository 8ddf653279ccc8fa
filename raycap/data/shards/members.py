"""Which members of a tar make up one sample, and what its .txt and .json files say of the image.

A key ends at the last dot, so img.v1.jpg and img.v2.jpg are two samples. But 1.seg.png and
1.caption.txt, which make no sample by themselves, are parts of the sample 1, as seg and caption
are known roles. cat.sleeping.jpg is no part of cat. Sidecars in a folder are read as members are.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from raycap.data import chats, images, nested
from raycap.data.samples import BadSample, Entry, caption_list, tag_list
from raycap.data.shards.tars import MAX_MEMBER_BYTES, Member
from raycap.plaintext import NotText, decode

TEXT_EXTENSIONS = ("txt", "caption", "text")
MAX_TEXT_BYTES = 16 << 20
_WORD = re.compile(r"[a-z_]{2,}\d?", re.IGNORECASE)
_IMAGE_ROLES = (
    "image|img|rgb|photo|seg|segmentation|mask|depth|normal|edge|alpha|label|thumb|thumbnail"
)
_TEXT_ROLES = (
    "caption|text|txt|alt|description|prompt|tag|label|meta|metadata|info",
    "[a-z]{2}",  # A language.
    *sorted(images.EXTENSIONS),  # As in 1.jpg.txt.
)
_SHARD_METADATA = re.compile(
    r"(.*/)?(readme|licen[cs]e|meta(data)?|manifest|info|__\w+__|(\w*_)?stats)", re.IGNORECASE
)
_MAX_RELATED = 16
_CAPTION_FIELDS = ("captions", "caption")
_LIKELY_FIELDS = ("text", "txt", "sentences", "sentence", "description", "alt_text", "alt")
_ANSWER_FIELDS = ("response", "suffix", "answer")
_PARAGRAPH_FIELDS = ("paragraphs", "paragraph")
_ENTRY_FIELDS = ("image_id", "file_name", "tags", *_CAPTION_FIELDS, *_PARAGRAPH_FIELDS)


@dataclass
class Group:
    """The members of one sample."""

    key: str
    parts: dict[str, Member] = field(default_factory=dict)  # By extension, in lower case.
    replaced: int = 0  # How many images a later member of the same name overwrote.

    @property
    def image(self) -> str | None:
        """The image's extension. A HEIC beside another image is only that one's original."""
        found = [name for name in self.parts if name in images.EXTENSIONS]
        return min(found, key=images.HEIF_EXTENSIONS.__contains__, default=None)

    @property
    def has_text(self) -> bool:
        return not self.parts.keys() <= images.EXTENSIONS

    def add(self, extension: str, member: Member) -> None:
        if extension in self.parts and extension in images.EXTENSIONS:
            self.replaced += 1
        self.parts[extension] = member


def max_member_size(name: str) -> int:
    """The size limit in bytes for a member of this name, or 0 if it is not part of a sample."""
    stem, _, extension = name.rpartition("/")[2].rpartition(".")
    if not stem or stem.startswith("."):
        return 0
    if extension.lower() in images.EXTENSIONS:
        return MAX_MEMBER_BYTES
    return MAX_TEXT_BYTES if extension.lower() in ("json", *TEXT_EXTENSIONS) else 0


def group_members(members: Iterable[Member], named: tuple[str, ...] = ()) -> Iterator[Group]:
    """Group members into samples. Caption extensions in `named`, like blip.txt, are roles too."""
    text_roles = "|".join([*(re.escape(n.lstrip(".").split(".")[0]) for n in named), *_TEXT_ROLES])
    for _, family in itertools.groupby(_group_by_key(members), key=_base_key):
        while related := list(itertools.islice(family, _MAX_RELATED)):
            groups = _merge_related(related, text_roles) if len(related) > 1 else related
            for group in groups:
                if group.image or not _SHARD_METADATA.fullmatch(group.key):
                    yield group


def _group_by_key(members: Iterable[Member]) -> Iterator[Group]:
    for key, adjacent in itertools.groupby(members, _key_of):
        group = Group(key)
        for member in adjacent:
            group.add(member.name.rpartition(".")[2].lower(), member)
        yield group


def _key_of(member: Member) -> str:
    key = member.name.removeprefix("./").rpartition(".")[0]
    return key if key.isascii() else key.encode(errors="replace").decode()


def _base_key(group: Group) -> str:
    """The key without the words at its end, which may be roles."""
    parts = group.key.split(".")
    while len(parts) > 1 and _WORD.fullmatch(parts[-1]):
        parts.pop()
    return ".".join(parts)


def _merge_related(related: list[Group], text_roles: str) -> list[Group]:
    by_key: dict[str, Group] = {}
    for group in related:
        first = by_key.setdefault(group.key, group)
        if first is not group:
            for extension, member in group.parts.items():
                first.add(extension, member)
    with_image = [group for group in by_key.values() if group.image]
    for group in list(by_key.values()):
        if group.image and group.has_text:  # It is a sample by itself.
            continue
        if owner := _owner(group, with_image, _IMAGE_ROLES if group.image else text_roles):
            role = group.key.rpartition(".")[2].lower()
            owner.parts |= {f"{role}.{name}": part for name, part in group.parts.items()}
            del by_key[group.key]
            with_image = [other for other in with_image if other is not group]
    return list(by_key.values())


def _owner(part: Group, with_image: list[Group], roles: str) -> Group | None:
    """The sample that `part` belongs to, in one of those roles."""
    if above := [group for group in with_image if _has_role(part.key, group.key, roles)]:
        return max(above, key=lambda group: len(group.key))
    if len(with_image) != 1 or part.image or {"txt", "json"} & {*with_image[0].parts}:
        return None
    # As with 1.image.jpg and 1.caption.txt.
    stem = with_image[0].key.rpartition(".")[0]
    alike = _has_role(with_image[0].key, stem, _IMAGE_ROLES) and _has_role(part.key, stem, roles)
    return with_image[0] if alike else None


def _has_role(key: str, stem: str, roles: str) -> bool:
    """Whether `key` is `stem` and then nothing but such roles, as .mask or .caption_2.en."""
    # Atomic, since a role that matches in two ways would double the time with each repeat.
    pattern = rf"(?>[._]({roles})s?_?\d?(?=[._]|$))+"
    return key.startswith(f"{stem}.") and bool(re.fullmatch(pattern, key[len(stem) :], re.I))


def describe(
    name: str, parts: dict[str, Member], named: tuple[str, ...], search: bool = True
) -> Entry:
    """Build the entry of the image `name`. `named` lists the caption fields that the user chose."""
    meta = _json(parts, "json")
    file_name = str(meta.get("file_name") or name)
    image_id = meta.get("image_id")
    paragraphs = _first_field(meta, _PARAGRAPH_FIELDS)
    if named:
        captions = [text for field in named for text in _chosen_captions(field, meta, parts)]
    else:
        captions = _first_field(meta, _CAPTION_FIELDS)
        # The .txt that raycap writes holds a paragraph where there is no caption.
        if not captions and "txt" in parts and not (paragraphs and "captions" in meta):
            captions = _lines(parts, "txt")
        if search and not (captions or paragraphs or "txt" in parts):
            captions = _search_captions(meta, parts)
    return Entry(
        image_id=image_id if isinstance(image_id, int | str) else file_name,
        file_name=file_name,
        captions=captions,
        fields={field: value for field, value in meta.items() if field not in _ENTRY_FIELDS},
        paragraphs=paragraphs,
        tags=tag_list(meta.get("tags")),
    )


def find_unused_text(entry: Entry, parts: dict[str, Member]) -> str | None:
    """The extension of a text file in `parts` with lines that are not in the entry's captions."""
    texts = [name for name in parts if name.rpartition(".")[2] in TEXT_EXTENSIONS]
    if not entry.captions or len(texts) + ("json" in parts) < 2:
        return None
    used = {
        line.strip() for text in entry.captions + entry.paragraphs for line in text.splitlines()
    }
    for name in texts:
        with contextlib.suppress(BadSample):
            if any(line.strip() not in used for line in _lines(parts, name)):
                return name
    return None


def unused_warning(where: str, extension: str) -> str:
    return (
        f"{where}: its .{extension} differs from the captions that were read, and is not used. "
        f"Other images may have such files too. To use those, add --caption-column {extension}."
    )


def _chosen_captions(field: str, meta: dict[str, Any], parts: dict[str, Member]) -> list[str]:
    # The exact spelling first: `select` cannot tell keys apart that differ only in case.
    value: Any = meta
    for step in [field] if field in meta else field.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    found = [value]
    if value is None:
        found = nested.select(meta, nested.steps_of(field), lambda _: False)
    if found:
        return [text for one in found for text in _answers(one) or caption_list(one)]
    extension = field.lower().lstrip(".")
    return _lines(parts, extension) if extension in parts else []


def _search_captions(meta: dict[str, Any], parts: dict[str, Member]) -> list[str]:
    """Captions under a less usual field or extension."""
    texts = [name for name in parts if name.rpartition(".")[2] in TEXT_EXTENSIONS]
    if captioned := [name for name in texts if name.startswith("caption")]:
        return [line for name in captioned for line in _lines(parts, name)]
    if len(texts) > 1:
        raise BadSample(f"has .{' and .'.join(texts)}. Choose with --caption-column")
    if texts:
        return _lines(parts, texts[0])
    for fields in (meta, *(_json(parts, name) for name in parts if name.endswith(".json"))):
        lowered = {field.lower(): value for field, value in fields.items()}
        answers = next(filter(None, map(_answers, fields.values())), [])
        with contextlib.suppress(BadSample):
            answers = answers or _first_field(lowered, _ANSWER_FIELDS)
        with contextlib.suppress(BadSample):
            captions = _first_field(lowered, _CAPTION_FIELDS + _LIKELY_FIELDS)
            if captions and not (answers and chats.is_prompt(captions[0])):
                return captions
        if answers:
            return answers
    return []


def _answers(value: object) -> list[str]:
    turns = chats.answers(value)[0] if chats.is_chat(value) else []
    return caption_list(list(map(chats.text_of, turns)))


def _first_field(meta: dict[str, Any], fields: tuple[str, ...]) -> list[str]:
    return next((caption_list(meta[name]) for name in fields if meta.get(name)), [])


def _content(parts: dict[str, Member], extension: str) -> bytes:
    if parts[extension].too_large:
        raise BadSample(f"its .{extension} is over {MAX_TEXT_BYTES >> 20} MiB")
    return parts[extension].content


def _json(parts: dict[str, Member], extension: str) -> dict[str, Any]:
    try:
        meta = json.loads(_content(parts, extension)) if extension in parts else {}
    except (ValueError, RecursionError) as error:
        raise BadSample(f"its .{extension} is not valid JSON: {error}") from error
    return meta if isinstance(meta, dict) else {}


def _lines(parts: dict[str, Member], extension: str) -> list[str]:
    try:
        # No encoding is guessed from a line or two.
        text = decode(_content(parts, extension), extension, "utf-8").text
    except NotText as error:
        raise BadSample(f"its .{extension} cannot be decoded: {error.__cause__}") from error
    return [line for line in text.splitlines() if line.strip()]
