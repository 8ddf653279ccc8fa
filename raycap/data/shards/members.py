"""Which members of a tar make up one sample.

WebDataset's rule is that a key ends at the first dot, so 1.jpg, 1.depth.png and 1.detail.json are
one sample. But people's file names hold dots too. So an image that has a text of its own, as
img.v1.jpg has img.v1.txt, is a sample by itself.
"""

import itertools
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from raycap.data import images
from raycap.data.sample_files import MAX_TEXT_BYTES, TEXT_FILES, is_caption_name, is_picture_name
from raycap.data.shards.tars import MAX_MEMBER_BYTES, Member

_MAX_FAMILY = 64  # Members held at once. All of img.0001.jpg to img.9999.jpg share a first dot.
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}"
    rb"|....ftyp(?:avi[fs]|hei[cx]|mif1)",
    re.DOTALL,
)
_SHARD_METADATA = re.compile(
    r"(.*/)?(readme|licen[cs]e|meta(data)?|manifest|info|__\w+__|(\w*_)?stats)", re.IGNORECASE
)
_ABOUT_AN_IMAGE = re.compile(r"(meta(data)?|info|labels?|tags?|prompt|[a-z]{2})\.\w+")


@dataclass
class Group:
    """The members of one sample, each by the rest of its name after the key, in lower case."""

    key: str
    images: dict[str, Member] = field(default_factory=dict)
    parts: dict[str, Member] = field(default_factory=dict)
    replaced: int = 0  # How many images a later member of the same name overwrote.

    def add(self, member: Member, is_image: bool) -> None:
        name = member.name[len(self.key) + 1 :].lower()
        self.replaced += is_image and name in self.images
        (self.images if is_image else self.parts)[name] = member

    def absorb(self, other: "Group") -> None:
        self.replaced += other.replaced
        for member in other.images.values():
            self.add(member, is_image=True)
        for member in other.parts.values():
            self.add(member, is_image=False)


def max_member_size(name: str) -> int:
    """The size limit in bytes for a member of this name, or 0 if it is not part of a sample."""
    stem, _, extension = name.rpartition("/")[2].rpartition(".")
    if not stem or stem.startswith(".") or "@eaDir/" in name:
        return 0
    return MAX_MEMBER_BYTES if extension.lower() in images.EXTENSIONS else MAX_TEXT_BYTES


def group_members(members: Iterable[Member], named: tuple[str, ...] = ()) -> Iterator[Group]:
    """Group members into samples. `named` has the members that the user chose for captions."""
    for _, adjacent in itertools.groupby(map(_with_plain_name, members), _first_key):
        for family in _bounded(adjacent):
            yield from filter(_is_sample, _groups_of(family, named))


def _with_plain_name(member: Member) -> Member:
    name = member.name
    if name.isascii() and not name.startswith("./"):
        return member
    return member._replace(name=name.removeprefix("./").encode(errors="replace").decode())


def _first_key(member: Member) -> str:
    return member.name[: member.name.index(".", member.name.rfind("/") + 1)]


def _bounded(members: Iterable[Member]) -> Iterator[list[Member]]:
    """Cut a long family where neighbours' names have least in common, which is between samples."""
    family: list[Member] = []
    for member in members:
        family.append(member)
        if len(family) > _MAX_FAMILY:
            shared = [_shared_key(*pair).count(".") for pair in itertools.pairwise(family)]
            cut = len(shared) - shared[::-1].index(min(shared))
            yield family[:cut]
            family = family[cut:]
    yield family


def _shared_key(one: Member, other: Member) -> str:
    return _stem(posixpath.commonprefix([one.name, other.name]))


def _groups_of(family: list[Member], named: tuple[str, ...]) -> Iterable[Group]:
    groups: dict[str, Group] = {}
    others, strays = [], []
    for member in family:
        stem, _, extension = member.name.rpartition(".")
        if extension.lower() in images.EXTENSIONS or _IMAGE_START.match(member.content):
            groups.setdefault(stem, Group(stem)).add(member, is_image=True)
        else:
            others.append(member)
    for member in others:
        if owner := _group_above(member.name, groups):
            owner.add(member, is_image=False)
        else:
            strays.append(member)
    if strays or len(groups) > 1:
        for member in sorted(strays, key=lambda stray: stray.name.count(".")):
            _place_stray(member, groups, named)
        _absorb_bare_images(groups)
    return groups.values()


def _group_above(name: str, groups: dict[str, Group]) -> Group | None:
    """The group with the longest key that, with a dot, begins `name`."""
    while (name := _stem(name)) and name not in groups:
        pass
    return groups.get(name)


def _place_stray(member: Member, groups: dict[str, Group], named: tuple[str, ...]) -> None:
    """Place a text that is not named after an image, such as 1.txt beside 1.left.png."""
    if owner := _group_above(member.name, groups):
        owner.add(member, is_image=False)
        return
    pictured = [group for group in groups.values() if group.images]
    keys = (_shared_key(member, next(iter(group.images.values()))) for group in pictured)
    key = max(keys, key=len, default=_stem(member.name))
    below = [group for group in pictured if group.key.startswith(f"{key}.")]
    name = member.name[len(key) + 1 :].lower()
    is_json = name.endswith("json")
    takers = [group for group in below if not (group.parts.keys() - {"json"})]
    # 1.caption.txt is of 1.front.jpg, but st.paul.txt is not of st.john.jpg.
    is_role = "." not in name or name in named or is_caption_name(name)
    if not (is_role or _ABOUT_AN_IMAGE.fullmatch(name)):
        takers = [group for group in takers if is_picture_name(group.key[len(key) + 1 :])]
    if is_json and below and all(group.parts for group in below):
        for group in below if name == "json" else ():
            group.parts.setdefault(name, member)
        return
    key = key if takers else _stem(member.name)
    merged = groups.setdefault(key, Group(key))
    merged.add(member, is_image=False)
    for group in takers:
        merged.absorb(groups.pop(group.key))


def _absorb_bare_images(groups: dict[str, Group]) -> None:
    """1.depth.png is a part of the sample 1, but 1.5.jpg is an image that lacks its caption."""
    for group in [group for group in groups.values() if not group.parts]:
        owner = _group_above(group.key, groups)
        if owner and owner.images and any(map(str.isalpha, group.key[len(owner.key) :])):
            owner.absorb(groups.pop(group.key))


def _is_sample(group: Group) -> bool:
    if group.images:
        return True
    has_text = any(name.rpartition(".")[2] in TEXT_FILES for name in group.parts)
    return has_text and not _SHARD_METADATA.fullmatch(group.key)


def _stem(name: str) -> str:
    return name.rpartition(".")[0]
