"""Small photos with metadata, written and read by Pillow rather than by the code under test."""

import hashlib
import io
import struct

import numpy as np
from lxml import etree
from PIL import Image, ImageCms, ImageSequence, PngImagePlugin

ICC = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RAW_EDITS = '<crs:Masks><rdf:Seq><rdf:li crs:Note="a&#10;b"/></rdf:Seq></crs:Masks>'


def packet(*properties, attributes=""):
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/">'
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        '<rdf:Description rdf:about="uuid:1" xmlns:dc="http://purl.org/dc/elements/1.1/"'
        ' xmlns:Iptc4xmpCore="http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/"'
        f' xmlns:crs="http://ns.adobe.com/camera-raw-settings/1.0/" crs:Tint="+5" {attributes}>'
        f"{''.join(properties)}</rdf:Description></rdf:RDF></x:xmpmeta>"
    ).encode()


def described(text, name="dc:description", **translations):
    items = {"x-default": text} | translations
    inner = "".join(f'<rdf:li xml:lang="{lang}">{x}</rdf:li>' for lang, x in items.items())
    return f"<{name}><rdf:Alt>{inner}</rdf:Alt></{name}>"


def tagged(word):
    return f"<dc:subject><rdf:Bag><rdf:li>{word}</rdf:li></rdf:Bag></dc:subject>"


def photo(kind="JPEG", xmp=b"", exif_caption=None, iptc=None, pages=1, has_digest=False):
    """`iptc` has the bytes of record 2's datasets, by number."""
    noise = np.random.default_rng(0).integers(256, size=(pages, 20, 30, 3), dtype=np.uint8)
    first, *others = map(Image.fromarray, noise)
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif.update({271: "Acme", 272: "X100", 315: "Ann"})
    exif.update({270: exif_caption} if exif_caption else {})
    exif.update({700: xmp} if xmp and kind == "TIFF" else {})
    text.add_text("parameters", "a prompt")
    if xmp:
        text.add_itxt("XML:com.adobe.xmp", xmp.decode())
    more = {"save_all": True, "append_images": others} if others else {}
    first.save(
        file := io.BytesIO(), kind, exif=exif, icc_profile=ICC, xmp=xmp, pnginfo=text, **more
    )
    content = file.getvalue()
    return content[:2] + _photoshop_segment(iptc, has_digest) + content[2:] if iptc else content


def picture(width):
    Image.new("RGB", (width, 8), "red").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _photoshop_segment(iptc, has_digest):
    data = b"".join(struct.pack(">BBBH", 28, 2, at, len(x)) + x for at, x in iptc.items())
    body = b"Photoshop 3.0\0" + b"8BIM\4\4\0\0" + struct.pack(">I", len(data))
    body += data + b"\0" * (len(data) % 2)
    body += (b"8BIM\4\x25\0\0\0\0\0\x10" + hashlib.md5(data).digest()) * has_digest
    return b"\xff\xed" + struct.pack(">H", len(body) + 2) + body


def pixels(file):
    with Image.open(file) as image:
        return [frame.tobytes() for frame in ImageSequence.Iterator(image)]


def xmp_of(file):
    """The texts of each array, and the attributes, by their local names."""
    if file.suffix.lower() == ".xmp":
        content = file.read_bytes()
    else:
        with Image.open(file) as image:
            content = image.info["xmp"]
    [node] = etree.fromstring(content).xpath("//*[local-name()='Description']")
    arrays = {etree.QName(one).localname: [item.text for item in one[0]] for one in node}
    arrays.pop("Stamps", None)
    return arrays | {etree.QName(name).localname: value for name, value in node.items()}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def snapshot(folder):
    """Without the record of authors, and the log of replaced captions."""
    files = (x for x in folder.rglob("*") if x.is_file() and x.parent.name != ".raycap")
    return {str(x.relative_to(folder)): x.read_bytes() for x in files if x.suffix != ".log"}
