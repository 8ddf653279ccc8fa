"""Images that lie in a zip file beside their captions. They are read in place."""

import functools
import zipfile
import zlib
from dataclasses import dataclass
from typing import Any

from raycap.data.images import has_image_extension
from raycap.data.listing import Listing
from raycap.data.samples import BadSample
from raycap.data.shards.tars import MAX_MEMBER_BYTES
from raycap.errors import RaycapError
from raycap.storage import Location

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
    """One for each process, as opening it reads its whole index."""
    return zipfile.ZipFile(file.open())


def is_zip(file: Location) -> bool:
    return file.name.lower().endswith(".zip")


def zipped_images(listing: Listing) -> dict[Location, ZippedImage]:
    """Each image that is only in a zip file, by the place that it would have once unpacked."""
    visible = listing.visible()
    if not (zips := list(filter(is_zip, visible))):
        return {}
    unpacked, found = {file.name for file in visible}, {}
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
