"""The caption inside an image file, through Exiv2, which leaves the pixels' bytes alone."""

import contextlib
import io
import re
import threading
from collections.abc import Iterator
from typing import Any

from PIL import Image

from raycap.data.listing import read_at_most
from raycap.data.metadata import xmp
from raycap.data.metadata.captions import PhotoCaption, first_caption, is_program_data
from raycap.data.samples import BadSample
from raycap.data.shards.tars import MAX_MEMBER_BYTES
from raycap.plaintext import NotText, Text, decode
from raycap.storage import Location

WRITABLE_EXTENSIONS = frozenset({"jfif", "jpeg", "jpg", "png", "tif", "tiff", "webp"})
CANNOT_HOLD = "only JPEG, PNG, WebP and TIFF (not BigTIFF) can take a caption. Use --sidecar xmp"
_IPTC_CAPTION, _EXIF_CAPTION = "Iptc.Application2.Caption", "Exif.Image.ImageDescription"
_MAX_IPTC_BYTES = 2000
_IPTC_UTF8 = "\x1b%G"
_LOCK = threading.Lock()  # Exiv2's XMP toolkit keeps global state.


class _Unsupported(BadSample):
    """Exiv2 does not know the format, or cannot write it."""


def read_caption(source: Location | bytes, encoding: str | None = None) -> PhotoCaption:
    """`encoding` is that of IPTC and EXIF texts which are not UTF-8."""
    try:
        with _opened(_path_or_content(source), "read") as image:
            packet, iptc, exif = _packet(image), image.iptcData(), image.exifData()
            older = _texts(iptc, _IPTC_CAPTION) + _texts(exif, _EXIF_CAPTION)
            keywords = _iptc_keywords(image, encoding)
            camera = _texts(exif, "Exif.Image.Make") + _texts(exif, "Exif.Image.Model")
    except _Unsupported:
        return PhotoCaption("", [])
    fields = xmp.read(packet)
    texts = [*fields.descriptions, *older, *fields.alt_texts]
    text, guess = _decoded(first_caption(texts, [*camera, " ".join(camera)]), encoding)
    return PhotoCaption(text, fields.keywords or keywords, guess)


def with_caption(content: bytes, caption: str, keywords: list[str]) -> bytes:
    with _opened(content, "written") as image:
        packet = _packet(image)
        if not xmp.read(packet).keywords:  # Programs take XMP's keywords in place of IPTC's.
            keywords = [*_iptc_keywords(image), *keywords]
        image.setXmpPacket(xmp.with_caption(packet, caption, keywords).decode())
        image.writeXmpFromPacket(True)
        _replace_older_captions(image, caption)
        image.writeMetadata()
        written, is_tiff = bytes(image.data()), image.mimeType() == "image/tiff"
    # Exiv2 keeps only a TIFF's first four pages, and says nothing.
    if is_tiff and _pages(written) != (pages := _pages(content)):
        raise BadSample(f"a copy would lose some of its {pages} pages. Use --sidecar xmp")
    return written


def _replace_older_captions(image: Any, caption: str) -> None:
    """Many programs show these fields in preference to XMP."""
    iptc, exif = image.iptcData(), image.exifData()
    if _IPTC_CAPTION in iptc:
        is_utf8 = caption.isascii() or _IPTC_UTF8 in _texts(iptc, "Iptc.Envelope.CharacterSet")
        if is_utf8 and len(caption.encode()) <= _MAX_IPTC_BYTES:
            iptc[_IPTC_CAPTION] = caption
        else:
            del iptc[_IPTC_CAPTION]
    # Emptied in place: a longer text would move the maker's notes, whose offsets may then break.
    if any(text.strip() and not is_program_data(text) for text in _texts(exif, _EXIF_CAPTION)):
        exif[_EXIF_CAPTION] = ""


@contextlib.contextmanager
def _opened(source: str | bytes, action: str) -> Iterator[Any]:
    # Imported here: it is under the GPL, and only those who use photo metadata load it.
    import exiv2

    codes = exiv2.ErrorCode
    unsupported = (
        codes.kerFileContainsUnknownImageType,
        codes.kerMemoryContainsUnknownImageType,
        codes.kerWritingImageFormatUnsupported,
        codes.kerInvalidSettingForImage,
    )
    with _LOCK:
        exiv2.LogMsg.setLevel(exiv2.LogMsg.Level.mute)  # It warns of most cameras' maker notes.
        try:
            image = exiv2.ImageFactory.open(source)
            image.readMetadata()
            yield image
        except (exiv2.Exiv2Error, RuntimeError) as error:
            if getattr(error, "code", None) in unsupported:
                raise _Unsupported(CANNOT_HOLD) from error
            cause = str(getattr(error, "message", error)).rstrip(".")
            raise BadSample(f"its metadata cannot be {action}: {cause}") from error


def _path_or_content(source: Location | bytes) -> str | bytes:
    if isinstance(source, bytes):
        return source
    # Given a path, Exiv2 reads only the headers. It takes none that is not UTF-8.
    if source.is_local and source.path.isprintable():
        return source.path
    if (content := read_at_most(source, MAX_MEMBER_BYTES)) is None:
        raise BadSample(f"the file is over {MAX_MEMBER_BYTES >> 20} MiB")
    return content


def _packet(image: Any) -> bytes:
    # As it is in the file. Image.xmpPacket() would write it anew.
    return str(image.xmpData().xmpPacket()).encode(errors="surrogateescape")


def _texts(data: Any, key: str) -> list[str]:
    return [datum.toString() for datum in data if datum.key() == key]


def _decoded(text: str, encoding: str | None) -> Text:
    """IPTC and EXIF rarely state their encoding. What cannot be decoded keeps its escapes."""
    if re.search("[\udc80-\udcff]", text):
        with contextlib.suppress(NotText):
            return decode(text.encode(errors="surrogateescape"), "", encoding)
    return Text(text)


def _iptc_keywords(image: Any, encoding: str | None = None) -> list[str]:
    words = _texts(image.iptcData(), "Iptc.Application2.Keywords")
    return [_decoded(word, encoding).text for word in words]


def _pages(tiff: bytes) -> int:
    with Image.open(io.BytesIO(tiff), formats=["TIFF"]) as image:
        return int(getattr(image, "n_frames", 1))
