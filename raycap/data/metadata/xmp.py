"""Read and set the description, the alt text and the keywords of an XMP packet.

It is edited as XML, so all else in it stays. Exiv2's round trip drops what its model lacks.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from lxml import etree

from raycap.data.listing import read_at_most
from raycap.data.samples import BadSample
from raycap.data.shards.members import MAX_TEXT_BYTES
from raycap.storage import Location

MAX_ALT_TEXT = 250  # Characters, by the IPTC Photo Metadata Standard.
_NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
}
_RDF, _LANG = f"{{{_NAMESPACES['rdf']}}}", "{http://www.w3.org/XML/1998/namespace}lang"
_DESCRIPTION, _ALT_TEXT = "dc:description", "Iptc4xmpCore:AltTextAccessibility"
_KEYWORDS = "dc:subject"
_EMPTY = f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/">
 <rdf:RDF xmlns:rdf="{_NAMESPACES["rdf"]}"/>
</x:xmpmeta>
<?xpacket end="w"?>""".encode()
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class XmpFields(NamedTuple):
    descriptions: list[str]  # In each language, the default first.
    alt_texts: list[str]
    keywords: list[str]


@contextlib.contextmanager
def read_sidecar(file: Location) -> Iterator[bytes]:
    """Yields its packet. Problems within the block are put down to this file."""
    try:
        if (packet := read_at_most(file, MAX_TEXT_BYTES)) is None:
            raise BadSample(f"is over {MAX_TEXT_BYTES >> 20} MiB")
        yield packet
    except BadSample as error:
        raise BadSample(f"{file.name}: {error}") from error


def read(packet: bytes) -> XmpFields:
    rdf = _parse(packet)
    return XmpFields(*(_values(rdf, name) for name in (_DESCRIPTION, _ALT_TEXT, _KEYWORDS)))


def with_caption(packet: bytes, caption: str, keywords: list[str]) -> bytes:
    """Translations stay, and `keywords` join those that are there. `packet` may be empty."""
    rdf, caption = _parse(packet), _NOT_XML.sub(" ", caption)
    _set_default(_array(rdf, _DESCRIPTION, "Alt"), caption)
    _set_default(_array(rdf, _ALT_TEXT, "Alt"), alt_text(caption))
    known = {word.casefold() for word in _values(rdf, _KEYWORDS)}
    for word in (_NOT_XML.sub(" ", word) for word in keywords):
        if word.casefold() not in known:
            known.add(word.casefold())
            etree.SubElement(_array(rdf, _KEYWORDS, "Bag"), f"{_RDF}li").text = word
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


def _parse(packet: bytes) -> etree._Element:
    """The packet's rdf:RDF element."""
    # Writers pad a packet with zeros. In UTF-16 they are part of the text.
    packet = packet if b"\0" in packet[:4] else packet.rstrip(b"\0").strip()
    parser = etree.XMLParser(resolve_entities=False, no_network=True)
    try:
        root = etree.fromstring(packet or _EMPTY, parser)
    except etree.XMLSyntaxError as error:
        raise BadSample(f"its XMP is not valid XML: {error.msg}") from error
    if (rdf := next(root.iter(f"{_RDF}RDF"), None)) is None:
        raise BadSample("its XMP has no rdf:RDF element")
    return rdf


def _values(rdf: etree._Element, name: str) -> list[str]:
    # The standard asks for an array, and some programs write plain text or an attribute.
    items = rdf.xpath(f"*/{name}/*/rdf:li | */{name}[not(*)]", namespaces=_NAMESPACES)
    items.sort(key=lambda item: item.get(_LANG) != "x-default")
    texts = ["".join(item.itertext()) for item in items]
    texts += rdf.xpath(f"*/@{name}", namespaces=_NAMESPACES)
    return [text.strip() for text in texts if text.strip()]


def _array(rdf: etree._Element, name: str, kind: str) -> etree._Element:
    """The property's array. If it has none, one is made of its plain values."""
    arrays = " | ".join(f"*/{name}/rdf:{one}" for one in ("Alt", "Bag", "Seq"))
    if found := rdf.xpath(arrays, namespaces=_NAMESPACES):
        return found[0]
    prefix, _, local = name.partition(":")
    tag, values = f"{{{_NAMESPACES[prefix]}}}{local}", _values(rdf, name)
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
    array.insert(0, default := etree.Element(f"{_RDF}li", {_LANG: "x-default"}))
    default.text = text
