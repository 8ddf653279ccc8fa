"""Signs that the file found for a name is another picture, or lies in another split's folder."""

import posixpath

from raycap.data.samples import Record, split_in, split_of_folder
from raycap.data.sources.formats.merge import is_metadata
from raycap.data.sources.formats.table import CaptionTable
from raycap.storage import Location


class Folders:
    """What the folders that hold images stand for."""

    def __init__(self, root: Location, images: list[Location]) -> None:
        self.root = root
        folders = {image.parent for image in images}
        self.splits = {folder: split_of_folder(folder.relative_to(root)) for folder in folders}
        self.stated = set(self.splits.values())

    def doubt(self, record: Record, source: Location, typed: str, file: Location) -> str | None:
        """Why `file` may be only a namesake of the image that `source` calls `typed`."""
        if "/" in typed and agrees(typed, file):
            return None
        split, lies_in = record.entry.split, self.splits.get(file.parent)
        # Karpathy trains on COCO_val2014_1.jpg, and people take val.csv from their train folder.
        if split and split in self.stated and lies_in not in (None, split, split_in(typed)):
            return f"the image {typed} is in {split}, but was found only as {file}"
        home = source.parent
        has_own = home in self.splits or (record.origin and _is_below(source, self.root))
        if is_metadata(source) and has_own and not _is_below(file, home):
            return f"the image {typed} is not under {home}, but was found only as {file}"
        return None

    def split_warnings(self, table: CaptionTable) -> list[str]:
        """The folders are not taken for splits, which would change what stored runs held out."""
        images = (record.image for record in table.records.values() if not record.entry.split)
        folders = {self.splits.get(i.parent): i.parent for i in images if isinstance(i, Location)}
        folders.pop(None, None)
        if len(folders) < 2:
            return []
        names = " and ".join(folder.relative_to(self.root) for folder in folders.values())
        return [
            f"The folders {names} look like splits, but the captions state none, so their images "
            "are mixed and split anew. To keep them apart, give each row a `split`."
        ]


def agrees(typed: str, file: Location) -> bool:
    """Whether the file is in a folder of the name that was typed."""
    return posixpath.basename(posixpath.dirname(typed)).casefold() == file.parent.name.casefold()


def _is_below(file: Location, folder: Location) -> bool:
    return file.uri.startswith(f"{folder}/")
