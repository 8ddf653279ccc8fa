"""Read and edit the caption and the keywords in an XMP packet.

Packets are edited as XML, because Exiv2's round trip drops the properties that its model lacks.
"""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from lxml import etree

from raycap.data.samples import BadSample

MAX_ALT_TEXT = 250  # Characters, by the IPTC Photo Metadata Standard.
_NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "raycap": "urn:raycap:xmp/1.0/",
}
_RDF, _LANG = f"{{{_NAMESPACES['rdf']}}}", "{http://www.w3.org/XML/1998/namespace}lang"
_DESCRIPTION, _ALT_TEXT = "dc:description", "Iptc4xmpCore:AltTextAccessibility"
_KEYWORDS, _STAMP = "dc:subject", "raycap:Stamps"
_PROPERTIES = (_DESCRIPTION, _ALT_TEXT, _KEYWORDS, _STAMP)
_EMPTY_XMP = f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/">
 <rdf:RDF xmlns:rdf="{_NAMESPACES["rdf"]}"/>
</x:xmpmeta>
<?xpacket end="w"?>""".encode()
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class XmpFields(NamedTuple):
    descriptions: list[str]  # In each language, the default first.
    alt_texts: list[str]
    keywords: list[str]
    stamps: list[str]


class XmpEdit(NamedTuple):
    caption: str  # Empty, to remove it.
    keywords: Sequence[str] = ()  # They join those that are there.
    outdated: Collection[str] = ()  # Keywords to remove.
    kept: Collection[str] = ()  # Other texts than the description, which stay where they are.
    stamp: str = ""  # Of a model's caption. It travels with the file.


def read_xmp(packet: bytes) -> XmpFields:
    rdf = _parse_xmp(packet)
    return XmpFields(*(_xmp_values(rdf, name) for name in _PROPERTIES))


def edit_xmp(packet: bytes, edit: XmpEdit, photos_keywords: Sequence[str] = ()) -> bytes:
    """Translations and all other properties stay. `packet` may be empty.

    Programs take a packet's keywords in place of the photo's, so the first ones bring those along.
    """
    rdf = _parse_xmp(packet)
    caption = _NOT_XML.sub(" ", edit.caption)
    _set_default(_xmp_array(rdf, _DESCRIPTION, "Alt"), caption)
    if not {*edit.kept} & {*_xmp_values(rdf, _ALT_TEXT)}:
        _set_default(_xmp_array(rdf, _ALT_TEXT, "Alt"), alt_text(caption))
    bag = _xmp_array(rdf, _KEYWORDS, "Bag")
    for item in bag.findall(f"{_RDF}li"):
        if item.text in edit.outdated:
            bag.remove(item)
    known = {word.casefold() for word in _xmp_values(rdf, _KEYWORDS)}
    added = [*photos_keywords, *edit.keywords] if caption and not known else edit.keywords
    for word in (_NOT_XML.sub(" ", word) for word in added):
        if word.casefold() not in known:
            known.add(word.casefold())
            etree.SubElement(bag, f"{_RDF}li").text = word
    stamps = _xmp_array(rdf, _STAMP, "Bag")
    stamps.clear()
    if edit.stamp:
        etree.SubElement(stamps, f"{_RDF}li").text = edit.stamp
    for name in _PROPERTIES:
        for empty in rdf.xpath(f"*/{name}[not(*/*)]", namespaces=_NAMESPACES):
            empty.getparent().remove(empty)
    return bytes(etree.tostring(rdf.getroottree(), encoding="utf-8"))


def is_blank(packet: bytes) -> bool:
    return not _parse_xmp(packet).xpath("*/* | */@*[local-name() != 'about']")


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
        if item in defaults or (item.text in before and not text):
            array.remove(item)
        elif item.text in before:  # The default repeats the item of its own language.
            item.text = text
    if text:
        array.insert(0, etree.Element(f"{_RDF}li", {_LANG: "x-default"}))
        array[0].text = text
