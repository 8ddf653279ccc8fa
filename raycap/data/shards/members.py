"""Which members of a tar make up one sample.

A key ends at the last dot, so img.v1.jpg and img.v2.jpg are two samples. But 1.seg.png and
1.caption.txt, which make no sample on their own, are parts of the sample 1, as seg and caption
are known roles. cat.sleeping.jpg is no part of cat.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from raycap.data import images
from raycap.data.shards.tars import MAX_MEMBER_BYTES, Member

TEXT_EXTENSIONS = ("txt", "caption", "text")
MAX_TEXT_BYTES = 16 << 20
_ALLOWANCES = dict.fromkeys(images.EXTENSIONS, MAX_MEMBER_BYTES) | dict.fromkeys(
    ("json", *TEXT_EXTENSIONS), MAX_TEXT_BYTES
)
_WORD = re.compile(r"[a-z_]{2,}\d?", re.IGNORECASE)
_IMAGE_ROLES = (
    "image|img|rgb|photo|seg|segmentation|mask|depth|normal|edge|alpha|label|thumb|thumbnail"
)
_TEXT_ROLES = "|".join(
    [
        "caption|text|txt|alt|description|prompt|tag|label|meta|metadata|info",
        "[a-z]{2}",  # A language.
        *sorted(images.EXTENSIONS),  # As in 1.jpg.txt.
    ]
)
_ABOUT_THE_SHARD = re.compile(
    r"(.*/)?(readme|licen[cs]e|meta(data)?|manifest|info|__\w+__|(\w*_)?stats)", re.IGNORECASE
)
_MOST_RELATIVES = 16


@dataclass
class Group:
    key: str
    parts: dict[str, Member] = field(default_factory=dict)  # By extension, in lower case.
    replaced: int = 0  # Images that a later member of the same name took the place of.

    @property
    def image(self) -> str | None:
        return next((name for name in self.parts if name in images.EXTENSIONS), None)

    @property
    def has_text(self) -> bool:
        return not self.parts.keys() <= images.EXTENSIONS

    def add(self, extension: str, member: Member) -> None:
        self.replaced += extension in self.parts and extension in images.EXTENSIONS
        self.parts[extension] = member


def allowance(name: str) -> int:
    """The most bytes for a member of this name. Zero for one that is no part of a sample."""
    stem, _, extension = name.rpartition("/")[2].rpartition(".")
    return _ALLOWANCES.get(extension.lower(), 0) if stem and stem[0] != "." else 0


def grouped(members: Iterable[Member], named: tuple[str, ...] = ()) -> Iterator[Group]:
    """The extensions that the user `named` for captions, such as blip.txt, are roles too."""
    text_roles = "|".join([_TEXT_ROLES, *(re.escape(n.lstrip(".").split(".")[0]) for n in named)])
    for _, family in itertools.groupby(_by_key(members), key=lambda group: _root(group.key)):
        while relatives := list(itertools.islice(family, _MOST_RELATIVES)):
            for group in _joined(relatives, text_roles) if len(relatives) > 1 else relatives:
                if group.image or not _ABOUT_THE_SHARD.fullmatch(group.key):
                    yield group


def _by_key(members: Iterable[Member]) -> Iterator[Group]:
    group = None
    for member in members:
        key, _, extension = member.name.removeprefix("./").rpartition(".")
        key = key if key.isascii() else key.encode(errors="replace").decode()
        if group is None or group.key != key:
            yield from filter(None, [group])
            group = Group(key)
        group.add(extension.lower(), member)
    yield from filter(None, [group])


def _root(key: str) -> str:
    stem, dot, last = key.rpartition(".")
    while dot and _WORD.fullmatch(last):
        key = stem
        stem, dot, last = key.rpartition(".")
    return key


def _joined(relatives: list[Group], text_roles: str) -> list[Group]:
    by_key: dict[str, Group] = {}
    for group in relatives:
        if (first := by_key.setdefault(group.key, group)) is not group:
            for extension, member in group.parts.items():
                first.add(extension, member)
    pictured = [group for group in by_key.values() if group.image]
    for group in list(by_key.values()):
        roles = _IMAGE_ROLES if group.image else text_roles
        if not (group.image and group.has_text) and (owner := _owner(group, pictured, roles)):
            role = group.key.rpartition(".")[2].lower()
            owner.parts |= {f"{role}.{name}": part for name, part in group.parts.items()}
            del by_key[group.key]
            pictured = [other for other in pictured if other is not group]
    return list(by_key.values())


def _owner(part: Group, pictured: list[Group], roles: str) -> Group | None:
    if above := [group for group in pictured if _has_role(part.key, group.key, roles)]:
        return max(above, key=lambda group: len(group.key))
    if len(pictured) != 1 or part.image or {"txt", "json"} & {*pictured[0].parts}:
        return None
    # As with 1.image.jpg and 1.caption.txt.
    stem = pictured[0].key.rpartition(".")[0]
    alike = _has_role(pictured[0].key, stem, _IMAGE_ROLES) and _has_role(part.key, stem, roles)
    return pictured[0] if alike else None


def _has_role(key: str, stem: str, roles: str) -> bool:
    """Whether `key` is `stem` and then nothing but such roles, as .mask or .caption_2.en."""
    pattern = rf"([._]({roles})s?_?\d?)+"
    return key.startswith(f"{stem}.") and bool(re.fullmatch(pattern, key[len(stem) :], re.I))
