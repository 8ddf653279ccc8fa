"""Read and write the captions in photo metadata: XMP, IPTC and EXIF.

Exiv2 opens image files, and leaves the pixels' bytes alone.
"""

import contextlib
import hashlib
import io
import re
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from PIL import Image

from raycap.data.authors import Stamp
from raycap.data.cleaning import is_device_text
from raycap.data.listing import read_at_most
from raycap.data.sample_files import MAX_TEXT_BYTES
from raycap.data.samples import BadSample
from raycap.data.shards.tars import MAX_MEMBER_BYTES
from raycap.data.xmp import XmpEdit, XmpFields, alt_text, edit_xmp, read_xmp
from raycap.plaintext import NotText, decode_text
from raycap.storage import Location
from raycap.text.boilerplate import boilerplate_reasons, canonical

WRITABLE_EXTENSIONS = frozenset({"jfif", "jpeg", "jpg", "png", "tif", "tiff", "webp"})
CANNOT_HOLD = "only JPEG, PNG, WebP and TIFF (not BigTIFF) can take a caption. Use --sidecar xmp"
_IPTC_CAPTION, _EXIF_CAPTION = "Iptc.Application2.Caption", "Exif.Image.ImageDescription"
_MAX_IPTC_BYTES = 2000
_IPTC_UTF8 = "\x1b%G"
_LOCK = threading.Lock()  # Exiv2's XMP toolkit keeps global state.

# A longer text is a caption, even if it matches that rule for boilerplate. Boilerplate gets
# overwritten, so a real caption that ends in a file name, or holds a web address, must pass.
_MAX_BOILERPLATE_WORDS = {
    "a file name": 1,
    "a camera's or program's default": 6,
    "a placeholder": 4,
}
_MAY_BE_MEANT = re.compile(r"(sample|test|figure|fig|slide)?\W*\d+")
# Firmware fills EXIF's description with a shooting mode, as sdr_HDRB, with a name in capitals, or
# with words about the picture as such. A program that people type into fills XMP or IPTC too.
_PRESET = re.compile(
    r"(?![A-Z][a-z]+[.!]?$)(?=.*[A-Za-z])[!-~]+|(?=.*[A-Z])[ -`]{1,30}"
    r"|(?i:(?!an? |the )(\S+ ){0,3}(picture|photo|image|camera|comment))"
)
_MAX_PRESET_WORDS = 4
# ImageJ, OME and tifffile describe a TIFF's layout in its ImageDescription.
_PROGRAM_DATA = re.compile(r'\s*(ImageJ=|<\?xml|<OME|\{\s*")')

# Photoshop's resources: the IPTC data, and its MD5 when that last agreed with the XMP.
_IPTC_RESOURCE = re.compile(rb"8BIM\x04\x04\0\0(....)", re.DOTALL)
_IPTC_DIGEST = re.compile(rb"8BIM\x04\x25\0\0\0\0\0\x10")


class PhotoCaption(NamedTuple):
    texts: list[str]  # The different ones in its fields, the preferred first.
    keywords: list[str]
    may_be_preset: bool = False  # It is short, and only in EXIF, where cameras write.
    stamp: Stamp | None = None  # Of the caption that a model wrote into it.

    @property
    def text(self) -> str:
        return self.texts[0] if self.texts else ""


class _Unsupported(BadSample):
    """Exiv2 does not know the format, or cannot write it."""


def read_embedded_caption(source: Location | bytes, encoding: str | None = None) -> PhotoCaption:
    """`encoding` is that of IPTC and EXIF texts which are not UTF-8."""
    try:
        with _opened(_path_or_content(source), "read") as image:
            packet, iptc, exif = _packet(image), image.iptcData(), image.exifData()
            in_iptc, in_exif = _texts(iptc, _IPTC_CAPTION), _texts(exif, _EXIF_CAPTION)
            keywords = _iptc_keywords(image, encoding)
            camera = _texts(exif, "Exif.Image.Make") + _texts(exif, "Exif.Image.Model")
    except _Unsupported:
        return PhotoCaption([], [])
    fields = read_xmp(packet)
    in_exif = [text for text in map(_trimmed, in_exif) if not _PRESET.fullmatch(text)]
    texts = _captions(fields, [*in_iptc, *in_exif], [*camera, " ".join(camera)])
    is_only_in_exif = bool(texts) and texts[0] in in_exif and not (fields.descriptions or in_iptc)
    may_be_preset = is_only_in_exif and len(texts[0].split()) <= _MAX_PRESET_WORDS
    decoded = list(dict.fromkeys(_decoded(text, encoding) for text in texts))
    return PhotoCaption(decoded, fields.keywords or keywords, may_be_preset, _stamp(fields))


def read_sidecar_caption(file: Location) -> PhotoCaption:
    with open_xmp_sidecar(file) as packet:
        fields = read_xmp(packet)
    return PhotoCaption(_captions(fields), fields.keywords, stamp=_stamp(fields))


def read_embedded_xmp(content: bytes) -> XmpFields:
    with _opened(content, "read") as image:
        return read_xmp(_packet(image))


def _stamp(fields: XmpFields) -> Stamp | None:
    return Stamp.parse("".join(fields.stamps))


def _captions(
    fields: XmpFields, older: Iterable[str] = (), camera: Iterable[str] = ()
) -> list[str]:
    """Without translations, and without an alt text that only abridges the description."""
    description, alt = (_first_caption(texts, camera) for texts in fields[:2])
    others = (_first_caption([text], camera) for text in older)
    texts = [description, *others, "" if alt == alt_text(description) else alt]
    return list(dict.fromkeys(filter(None, texts)))


def edit_image(content: bytes, edit: XmpEdit) -> bytes:
    with _opened(content, "written") as image:
        image.setXmpPacket(edit_xmp(_packet(image), edit, _iptc_keywords(image)).decode())
        image.writeXmpFromPacket(True)
        _replace_older_captions(image, edit)
        image.writeMetadata()
        written, is_tiff = bytes(image.data()), image.mimeType() == "image/tiff"
    # Exiv2 keeps only a TIFF's first four pages, and says nothing.
    if is_tiff and _pages(written) != _pages(content):
        raise BadSample(f"a copy would lose some of its {_pages(content)} pages. Use --sidecar xmp")
    return _with_iptc_digest(written)


def _with_iptc_digest(content: bytes) -> bytes:
    """Exiv2 leaves the digest stale, which tells programs to ignore the XMP."""
    resource, digest = _IPTC_RESOURCE.search(content), _IPTC_DIGEST.search(content)
    if not (resource and digest):
        return content
    iptc = content[resource.end() : resource.end() + int.from_bytes(resource[1])]
    md5 = hashlib.md5(iptc, usedforsecurity=False).digest()
    return content[: digest.end()] + md5 + content[digest.end() + len(md5) :]


def _replace_older_captions(image: Any, edit: XmpEdit) -> None:
    """Many programs show these fields in preference to XMP."""
    iptc, exif, caption = image.iptcData(), image.exifData(), edit.caption

    def is_kept(texts: list[str]) -> bool:
        return any(_decoded(_trimmed(text), None) in edit.kept for text in texts)

    if _IPTC_CAPTION in iptc and not is_kept(_texts(iptc, _IPTC_CAPTION)):
        is_utf8 = caption.isascii() or _IPTC_UTF8 in _texts(iptc, "Iptc.Envelope.CharacterSet")
        if caption and is_utf8 and len(caption.encode()) <= _MAX_IPTC_BYTES:
            iptc[_IPTC_CAPTION] = caption
        else:
            del iptc[_IPTC_CAPTION]
    # Emptied in place: a longer text would move the maker's notes, whose offsets may then break.
    in_exif = _texts(exif, _EXIF_CAPTION)
    if any(x.strip() and not _is_program_data(x) for x in in_exif) and not is_kept(in_exif):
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


def _decoded(text: str, encoding: str | None) -> str:
    """IPTC and EXIF rarely state their encoding. What cannot be decoded keeps its escapes."""
    if re.search("[\udc80-\udcff]", text):
        with contextlib.suppress(NotText):
            return decode_text(text.encode(errors="surrogateescape"), "", encoding)
    return text


def _iptc_keywords(image: Any, encoding: str | None = None) -> list[str]:
    words = _texts(image.iptcData(), "Iptc.Application2.Keywords")
    return [_decoded(word, encoding) for word in words]


def _pages(tiff: bytes) -> int:
    with Image.open(io.BytesIO(tiff), formats=["TIFF"]) as image:
        return int(getattr(image, "n_frames", 1))


def _is_program_data(text: str) -> bool:
    return bool(_PROGRAM_DATA.match(text))


def _first_caption(texts: Iterable[str], camera: Iterable[str]) -> str:
    """The first text that is a caption. Some cameras write their maker and model, `camera`."""
    names = {"", *map(canonical, camera)}
    for text in map(_trimmed, texts):
        plain = canonical(text).removesuffix(" image")
        is_default = plain in names or is_device_text(text) or _is_program_data(text)
        if not is_default and not _is_boilerplate(text):
            return text
    return ""


def _trimmed(text: str) -> str:
    return text.partition("\0")[0].strip()


def _is_boilerplate(text: str) -> bool:
    limits = (_MAX_BOILERPLATE_WORDS.get(reason, 0) for reason in boilerplate_reasons(text, ""))
    is_short = len(text.split()) <= max(limits, default=0)
    return is_short and not _MAY_BE_MEANT.fullmatch(canonical(text))


@contextlib.contextmanager
def open_xmp_sidecar(file: Location) -> Iterator[bytes]:
    """Yield the file's XMP packet. A BadSample within the block gets the file's name."""
    try:
        if (packet := read_at_most(file, MAX_TEXT_BYTES)) is None:
            raise BadSample(f"is over {MAX_TEXT_BYTES >> 20} MiB")
        yield packet
    except BadSample as error:
        raise BadSample(f"{file.name}: {error}") from error
