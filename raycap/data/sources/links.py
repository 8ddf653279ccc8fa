"""Stop symbolic links from leading a reader out of a dataset."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from raycap.data.samples import BadSample
from raycap.storage import Location


@dataclass
class LinkGuard:
    folders: list[Path]  # The allowed folders, resolved. If empty, everything is allowed.
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._allows = functools.cache(lambda folder: self._within(Path(folder).resolve()))

    @classmethod
    def around(cls, root: Location, images: list[Location], follow_links: bool) -> Self:
        if follow_links or not root.is_local:
            return cls([])
        real = Path(root.path).resolve()
        # Hugging Face's cache links each file of a snapshot to a blob.
        blobs = [up.parent / "blobs" for up in real.parents if up.name == "snapshots"]
        tops = {root / image.relative_to(root).partition("/")[0] for image in images}
        linked = [Path(top.path) for top in sorted(tops)]
        # If all the images are in linked folders, the links are deliberate: allow their targets.
        if all(top.is_symlink() and top.is_dir() for top in linked):
            outside = [top.resolve() for top in linked if not real.is_relative_to(top.resolve())]
            warnings = [f"Images are read through a link, from {folder}." for folder in outside]
            return cls([real, *blobs, *outside], warnings)
        return cls([real, *blobs])

    def check(self, file: Location) -> None:
        if not self.folders:
            return
        path = Path(file.path)
        if not (self._within(path.resolve()) if path.is_symlink() else self._allows(path.parent)):
            raise BadSample(
                f"{file} leads out of the dataset through a link (data.follow_links allows that)"
            )

    def _within(self, real: Path) -> bool:
        return any(map(real.is_relative_to, self.folders))
