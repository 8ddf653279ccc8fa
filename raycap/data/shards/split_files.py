"""Splits that a file beside the shards states, such as Energon's .nv-meta/split.yaml.

No program's layout is known here. In YAML, JSON, a dataset card or a plain list, a shard's name or
pattern belongs to the split that is named above it or next to it.
"""

import contextlib
import fnmatch
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from raycap.data.listing import Listing, expand_braces, read_at_most
from raycap.data.samples import split_from_name, stated_split
from raycap.errors import RaycapError
from raycap.plaintext import decode_text
from raycap.storage import Location

_EXCLUDED = "exclude"
_ENDINGS = (".yaml", ".yml", ".json", ".jsonl", ".md", ".txt", ".csv", ".tsv", ".lst")
_LIKELY_NAME = re.compile(r"split|info|dataset|config|readme|shards|index|meta", re.IGNORECASE)
_OF_A_RUN = re.compile(r"(?<![a-z])(log|config|result|metric|stat|arg)s?(?![a-z])", re.IGNORECASE)
_SHARD_AND_KEY = re.compile(r"(.+\.t(?:ar|gz)(?:\.(?:gz|bz2|xz|zst))?)(?:/(.+))?|.*\*")
_MAX_FILES, _MAX_BYTES, _MAX_VALUES = 16, 16 << 20, 1_000_000
_WITHOUT_IT = "To split the images anew, add --set data.split_files=false."


@dataclass
class StatedSplits:
    file: Location | None = None
    splits: dict[Location, str] = field(default_factory=dict)
    # The keys of a shard's samples that are not to be used. None stands for all of them.
    excluded: dict[Location, list[str | None]] = field(default_factory=dict)

    def leaves_out(self, tar: Location) -> bool:
        """Whether it is excluded, or in no list although training has one."""
        if None in self.excluded.get(tar, ()):
            return True
        return tar not in self.splits and "train" in self.splits.values()


def read_split_files(listing: Listing, tars: list[Location]) -> StatedSplits:
    by_name = defaultdict(list)
    for tar in tars:
        by_name[tar.name].append(tar)
    stated = StatedSplits()
    for file in _candidates(listing):
        for split, text in _mentions(_values(file), _split_of_file(file)):
            if not (named := _SHARD_AND_KEY.fullmatch(text.strip())):
                continue
            for tar in _matching(named[1] or named[0], file.parent, by_name):
                if split == _EXCLUDED:
                    stated.excluded.setdefault(tar, []).append(named[2])
                elif not named[2]:
                    stated.file = stated.file or file
                    if (other := stated.splits.setdefault(tar, split)) != split:
                        raise RaycapError(
                            f"{file}: {tar.name} is listed for {other} and for {split}. "
                            f"Keep each shard in one list. {_WITHOUT_IT}"
                        )
    # The Hub's cards call the whole of an unsplit dataset train.
    if all(stated.splits.get(tar) == "train" for tar in tars):
        stated.splits.clear()
    return stated


def refuse_unread_splits(listing: Listing) -> None:
    """Stop if shards that have no splits lie beside a file that seems to state some."""
    files = [x for x in listing.files if x.name.lower().endswith((*_ENDINGS, ".parquet"))]
    by_split = {_split_of_file(file): file for file in files}
    by_split.pop(None, None)
    seeming = [file for file in files if re.search(r"(?<![a-z])splits?\.", file.name.lower())]
    seeming = [file for file in seeming if _names_held_out_split(file)]
    if seeming := seeming or list(by_split.values() if len(by_split) > 1 else ()):
        raise RaycapError(
            f"{seeming[0]}: seems to state splits, but names none of the shards. List each "
            f"split's shards in it, or put them in folders train, val and test. {_WITHOUT_IT}"
        )


def _split_of_file(file: Location) -> str | None:
    """train.txt may list that split, but train_log.txt and train_config.yaml are of a run."""
    return None if _OF_A_RUN.search(file.name) else split_from_name(file.name)


def _names_held_out_split(file: Location) -> bool:
    content = read_at_most(file, _MAX_BYTES)
    return content is None or bool(re.search(rb"(?i)test|val|dev", content))


def _candidates(listing: Listing) -> list[Location]:
    files = listing.files if listing.is_folder else _files_near(listing.root)
    likely = [
        file
        for file in files
        if file.name.lower().endswith(_ENDINGS)
        if _LIKELY_NAME.search(file.name) or _split_of_file(file)
    ]
    return sorted(likely, key=lambda file: "split" not in file.name.lower())[:_MAX_FILES]


def _files_near(folder: Location) -> list[Location]:
    """The files beside a pattern's shards or a level up, and in hidden folders of metadata."""
    files = []
    for place in (folder, folder.parent):
        with contextlib.suppress(RaycapError):  # A web server lists nothing.
            children = place.children()
            inner = [one for one in children if one.name[0] == "." and "meta" in one.name]
            files += children + [file for one in inner for file in one.children()]
    # A level up, a list may be of another folder's shards that have the same names.
    return [
        file
        for file in files
        if file.uri.startswith(f"{folder.uri}/")
        or "split" in file.name.lower()
        or file.name == "README.md"
    ]


def _values(file: Location) -> Any:
    """A file's content as lists and mappings. One that cannot be read states nothing."""
    with contextlib.suppress(RaycapError, ValueError, RecursionError, yaml.YAMLError):
        text = decode_text(read_at_most(file, _MAX_BYTES) or b"", file)
        ending = file.name.lower().rpartition(".")[2]
        if ending == "json":
            return json.loads(text)
        if ending == "md":
            return yaml.safe_load(text.split("---")[1]) if text.startswith("---") else None
        if ending in ("yaml", "yml"):
            return yaml.safe_load(text)
        lines = (line for line in text.splitlines() if ".t" in line)
        return [re.findall(r'(?:\{[\w,.]*\}|[^\s,;"{}])+', line) for line in lines]
    return None


def _mentions(content: Any, split: str | None) -> Iterator[tuple[str, str]]:
    """Each text in `content`, with the split that is named nearest to it."""
    pending = [(content, split)]
    for _ in range(_MAX_VALUES):  # YAML's references can lead in a circle.
        if not pending:
            return
        value, split = pending.pop()
        if isinstance(value, str) and split:
            yield split, value
        elif isinstance(value, list | dict):
            items = value.values() if isinstance(value, dict) else value
            beside = set(map(_split_named, items)) - {None}
            split = beside.pop() if len(beside) == 1 else split
            if isinstance(value, list):
                pending += [(item, split) for item in value]
                continue
            for key, item in value.items():
                pending += [(item, _split_named(key) or split), (key, _split_named(item))]


def _split_named(value: object) -> str | None:
    if not isinstance(value, str) or "." in value or "/" in value:
        return None
    return _EXCLUDED if value.lower().startswith(_EXCLUDED) else stated_split(value)


def _matching(pattern: str, folder: Location, by_name: dict[str, list[Location]]) -> list[Location]:
    found = []
    for path in expand_braces(pattern.replace("\\", "/").removeprefix("./")):
        name = path.rpartition("/")[2]
        names = fnmatch.filter(by_name, name) if re.search(r"[*?\[]", name) else [name]
        tars = [tar for one in names for tar in by_name.get(one, ())]
        if re.match(r"/|\w+:", path):  # Of another machine: as much of its end as fits.
            ends = ["*/" + "/".join(path.split("/")[-2:]), "*"]
        else:
            ends = [f"{folder.uri}/{path}", f"*/{path}"]
        fitting = ([tar for tar in tars if fnmatch.fnmatchcase(tar.uri, end)] for end in ends)
        found += next(filter(None, fitting), [])
    return found
