"""The files among which a dataset's images are sought: in its folder, or in `--images`.

Zip files are read in place. Symbolic links may not lead out of the dataset.
"""

import functools
import zipfile
import zlib
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from raycap.config import DataConfig
from raycap.data.images import has_image_extension
from raycap.data.listing import Listing
from raycap.data.samples import BadSample
from raycap.data.shards.tars import MAX_MEMBER_BYTES
from raycap.errors import RaycapError
from raycap.storage import Location, thread_map

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)


@dataclass(frozen=True)
class ZippedImage:
    file: Location
    archive: zipfile.ZipFile
    member: zipfile.ZipInfo

    def __str__(self) -> str:
        return f"{self.file}: {self.member.filename}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self.file, self.archive.start_dir, self.member)

    def stamp(self) -> tuple[int, int]:
        return self.member.file_size, self.member.CRC

    def read_bytes(self) -> bytes:
        if self.member.file_size > MAX_MEMBER_BYTES:
            raise BadSample(f"the file is over {MAX_MEMBER_BYTES >> 20} MiB")
        # zipfile unpacks the other methods without a bound on their size.
        if self.member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise BadSample("is compressed in an unusual way. Unpack the zip file")
        try:
            with self.archive.open(self.member) as opened:
                return opened.read(self.member.file_size + 1)
        except _DAMAGE as error:
            raise BadSample(f"cannot be unpacked: {error}") from error


def _reopened(file: Location, version: int, member: zipfile.ZipInfo) -> ZippedImage:
    return ZippedImage(file, _archive(file, version), member)


@functools.lru_cache(8)
def _archive(file: Location, version: int) -> zipfile.ZipFile:
    """Open a zip file once in each process, as that reads its whole index."""
    return zipfile.ZipFile(file.open())


def is_zip(file: Location) -> bool:
    return file.name.lower().endswith(".zip")


def _zipped_images(listing: Listing) -> dict[Location, ZippedImage]:
    """Each image that is only in a zip file, by the place that it would have once unpacked."""
    visible = listing.visible()
    if not (zips := list(filter(is_zip, visible))):
        return {}
    unpacked = {file.name for file in visible}
    found = {}
    for file in zips:
        try:
            archive = zipfile.ZipFile(file.open())
        except (*_DAMAGE, OSError) as error:
            raise RaycapError(f"{file}: not a whole zip file ({error}). Copy it again.") from error
        for member in archive.infolist():
            name = _member_name(member)
            place = Location(file.uri[: -len(".zip")]) / name
            if has_image_extension(name) and place.name not in unpacked:
                found[place] = ZippedImage(file, archive, member)
    return found


def _member_name(member: zipfile.ZipInfo) -> str:
    """macOS and Info-ZIP write UTF-8 without the flag that says so."""
    name = member.filename.replace("\\", "/").lstrip("/")
    try:
        return name if member.flag_bits & 0x800 else name.encode("cp437").decode()
    except UnicodeError:
        return name


class ImageFiles:
    def __init__(self, data: Listing, config: DataConfig) -> None:
        self.data = data
        self.root = Location.of(config.images) if config.images else data.root

    @functools.cached_property
    def listing(self) -> Listing | None:
        """The files below the root, or None if it cannot be listed."""
        if self.data.is_folder and self.root == self.data.root:
            return self.data
        if self.root.is_dir():
            return Listing(self.root, self.root.files(), is_folder=True)
        if is_zip(self.root) and self.root.is_file():
            return Listing(self.root.parent, [self.root])
        return None

    @functools.cached_property
    def loose(self) -> list[Location]:
        files = self.listing.visible() if self.listing else []
        return [file for file in files if has_image_extension(file.name)]

    @functools.cached_property
    def zipped(self) -> dict[Location, ZippedImage]:
        return _zipped_images(self.listing) if self.listing else {}

    def for_names(self, names: Collection[str]) -> tuple[Listing, dict[Location, ZippedImage]]:
        """Zip files are opened only if the loose images are too few for the names."""
        if not (listing := self.listing):
            return self._on_web_server(names), {}
        if 2 * len(self.loose) > len(names) or not self.zipped:
            return listing, {}
        return replace(listing, files=[*listing.files, *self.zipped]), self.zipped

    def _on_web_server(self, names: Collection[str]) -> Listing:
        if not self.root.uri.startswith(("http://", "https://")):
            raise RaycapError(f"{self.root}: no such folder of images.")
        # A web server lists nothing, so ask it for each plain name.
        plain = [name for name in names if ".." not in name and "%" not in name]
        files = [self.root / name for name in plain if "://" not in name]
        there = thread_map(Location.is_file, files)
        return Listing(self.root, [file for file, found in zip(files, there, strict=True) if found])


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
