"""Read and write the captions in photo metadata: XMP, IPTC and EXIF.

Exiv2 opens image files, and leaves the pixels' bytes alone. XMP packets are edited as XML instead,
because Exiv2's round trip drops the properties that its model lacks.
"""

import contextlib
import io
import re
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from lxml import etree
from PIL import Image

from raycap.data.cleaning import is_device_text
from raycap.data.listing import read_at_most
from raycap.data.sample_files import MAX_TEXT_BYTES
from raycap.data.samples import BadSample
from raycap.data.shards.tars import MAX_MEMBER_BYTES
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

MAX_ALT_TEXT = 250  # Characters, by the IPTC Photo Metadata Standard.
_NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
}
_RDF, _LANG = f"{{{_NAMESPACES['rdf']}}}", "{http://www.w3.org/XML/1998/namespace}lang"
_DESCRIPTION, _ALT_TEXT = "dc:description", "Iptc4xmpCore:AltTextAccessibility"
_KEYWORDS = "dc:subject"
_EMPTY_XMP = f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/">
 <rdf:RDF xmlns:rdf="{_NAMESPACES["rdf"]}"/>
</x:xmpmeta>
<?xpacket end="w"?>""".encode()
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class PhotoCaption(NamedTuple):
    text: str  # Empty if there is none.
    keywords: list[str]
    may_be_preset: bool = False  # It is short, and only in EXIF, where cameras write.


class XmpFields(NamedTuple):
    descriptions: list[str]  # In each language, the default first.
    alt_texts: list[str]
    keywords: list[str]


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
        return PhotoCaption("", [])
    fields = read_xmp(packet)
    in_exif = [text for text in map(_trimmed, in_exif) if not _PRESET.fullmatch(text)]
    texts = [*fields.descriptions, *in_iptc, *in_exif, *fields.alt_texts]
    text = first_caption(texts, [*camera, " ".join(camera)])
    is_only_in_exif = text in in_exif and not (fields.descriptions or in_iptc)
    may_be_preset = is_only_in_exif and len(text.split()) <= _MAX_PRESET_WORDS
    return PhotoCaption(_decoded(text, encoding), fields.keywords or keywords, may_be_preset)


def image_with_caption(content: bytes, caption: str, keywords: list[str]) -> bytes:
    with _opened(content, "written") as image:
        packet = _packet(image)
        if not read_xmp(packet).keywords:  # Programs take XMP's keywords in place of IPTC's.
            keywords = [*_iptc_keywords(image), *keywords]
        image.setXmpPacket(xmp_with_caption(packet, caption, keywords).decode())
        image.writeXmpFromPacket(True)
        _replace_older_captions(image, caption)
        image.writeMetadata()
        written, is_tiff = bytes(image.data()), image.mimeType() == "image/tiff"
    # Exiv2 keeps only a TIFF's first four pages, and says nothing.
    if is_tiff and _pages(written) != _pages(content):
        raise BadSample(f"a copy would lose some of its {_pages(content)} pages. Use --sidecar xmp")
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
    if any(text.strip() and not _is_program_data(text) for text in _texts(exif, _EXIF_CAPTION)):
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


def first_caption(texts: Iterable[str], camera: Iterable[str] = ()) -> str:
    """The first text that a person wrote. Some cameras write their maker and model, `camera`."""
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


def read_xmp(packet: bytes) -> XmpFields:
    rdf = _parse_xmp(packet)
    return XmpFields(*(_xmp_values(rdf, name) for name in (_DESCRIPTION, _ALT_TEXT, _KEYWORDS)))


def xmp_with_caption(packet: bytes, caption: str, keywords: list[str]) -> bytes:
    """Translations stay, and `keywords` join those that are there. `packet` may be empty."""
    rdf = _parse_xmp(packet)
    caption = _NOT_XML.sub(" ", caption)
    _set_default(_xmp_array(rdf, _DESCRIPTION, "Alt"), caption)
    _set_default(_xmp_array(rdf, _ALT_TEXT, "Alt"), alt_text(caption))
    known = {word.casefold() for word in _xmp_values(rdf, _KEYWORDS)}
    for word in (_NOT_XML.sub(" ", word) for word in keywords):
        if word.casefold() not in known:
            known.add(word.casefold())
            etree.SubElement(_xmp_array(rdf, _KEYWORDS, "Bag"), f"{_RDF}li").text = word
    return bytes(etree.tostring(rdf.getroottree(), encoding="utf-8"))


def alt_text(caption: str) -> str:
    """As many whole sentences as fit, or else as many words."""
    if len(caption) <= MAX_ALT_TEXT:
        return caption
    room = MAX_ALT_TEXT - 1
    # At least 40 characters, so that "Mr." is no sentence.
    if sentences := re.match(rf".{{40,{room}}}([.!?](?=\s)|。)", caption, re.DOTALL):
        return sentences[0]
    words = re.match(rf".{{40,{room}}}(?=\s)", caption, re.DOTALL)
    return f"{words[0] if words else caption[:room]}…"


def _parse_xmp(packet: bytes) -> etree._Element:
    """The packet's rdf:RDF element."""
    # Writers pad a packet with zeros. In UTF-16 they are part of the text.
    packet = packet if b"\0" in packet[:4] else packet.rstrip(b"\0").strip()
    parser = etree.XMLParser(resolve_entities=False, no_network=True)
    try:
        root = etree.fromstring(packet or _EMPTY_XMP, parser)
    except etree.XMLSyntaxError as error:
        raise BadSample(f"its XMP is not valid XML: {error.msg}") from error
    if (rdf := next(root.iter(f"{_RDF}RDF"), None)) is None:
        raise BadSample("its XMP has no rdf:RDF element")
    return rdf


def _xmp_values(rdf: etree._Element, name: str) -> list[str]:
    # The standard asks for an array, and some programs write plain text or an attribute.
    items = rdf.xpath(f"*/{name}/*/rdf:li | */{name}[not(*)]", namespaces=_NAMESPACES)
    items.sort(key=lambda item: item.get(_LANG) != "x-default")
    texts = ["".join(item.itertext()) for item in items]
    texts += rdf.xpath(f"*/@{name}", namespaces=_NAMESPACES)
    return [text.strip() for text in texts if text.strip()]


def _xmp_array(rdf: etree._Element, name: str, kind: str) -> etree._Element:
    """The property's array. If it has none, one is made of its plain values."""
    arrays = " | ".join(f"*/{name}/rdf:{one}" for one in ("Alt", "Bag", "Seq"))
    if found := rdf.xpath(arrays, namespaces=_NAMESPACES):
        return found[0]
    prefix, _, local = name.partition(":")
    tag = f"{{{_NAMESPACES[prefix]}}}{local}"
    values = _xmp_values(rdf, name)
    for node in rdf.iterchildren(etree.Element):
        node.attrib.pop(tag, None)
        for plain in node.findall(tag):
            node.remove(plain)
    if (node := rdf.find(f"{_RDF}Description")) is None:
        node = etree.SubElement(rdf, f"{_RDF}Description", {f"{_RDF}about": ""})
    holder = etree.SubElement(node, tag, nsmap={prefix: _NAMESPACES[prefix]})
    array = etree.SubElement(holder, f"{_RDF}{kind}")
    for value in values:
        etree.SubElement(array, f"{_RDF}li").text = value
    holder.tail = "\n"
    return array


def _set_default(array: etree._Element, text: str) -> None:
    items = array.findall(f"{_RDF}li")
    defaults = [item for item in items if item.get(_LANG, "x-default") == "x-default"]
    before = {item.text for item in defaults}
    for item in items:
        if item in defaults:
            array.remove(item)
        elif item.text in before:  # The default repeats the item of its own language.
            item.text = text
    default = etree.Element(f"{_RDF}li", {_LANG: "x-default"})
    default.text = text
    array.insert(0, default)
