"""Text that stands where a caption should: file names, defaults, placeholders and adverts.

The rules are narrow, since a match counts against a caption. Their words are English.
"""

import re

# Part of the key of data that `audit.drop` has filtered. Raise it with any change to a score.
RULES_VERSION = 1
# It takes a caption that fits well (a cosine of 0.16) below nearly all others that do, and
# leaves it above a caption of another image (0).
PENALTY = 0.1

_EXTENSIONS = "jpe?g|jfif|png|gif|bmp|tiff?|webp|avif|hei[cf]|psd|dng|cr[23]|nef|arw"
_CAMERA_PREFIXES = "_?img|_?dsc[fn]?|_mg|pxl|dji|gopr|mvimg|imag|[cp]img|pict|sam|dcp|dcim|scan|p"
_MAKERS = "olympus|konica minolta|minolta|sanyo|samsung|kodak|sony|pentax|casio|benq|fujifilm"
_PICTURE = "(?:image|img|photo|photograph|picture|pic|thumbnail|figure|fig|slide|file)"
_TEXT = "(?:caption|description|title|alt[ _-]?text|alt|text)"
_AGENCIES = (
    "shutterstock|getty ?images|istock(?:photo)?|alamy|dreamstime|depositphotos|123rf|adobe stock"
)

# Each is searched for in the lower-case caption, without punctuation at its ends.
_RULES = {
    "a file name": (
        rf"[\w)\]]\.(?:{_EXTENSIONS})$",
        rf"^(?:{_CAMERA_PREFIXES})[ _-]?\d{{4,}}[\d_ ()-]*(?:(?:wa|hdr|edit|copy)\w{{0,4}})?$",
        r"^(?=\S*\d)[\da-f_-]{12,}$",
        r"^(?:screen ?shot|whatsapp image)[ _-]*\(?\d",
    ),
    "a camera's or program's default": (
        rf"^(?:{_MAKERS}) (?:dsc|csc|digital(?: still)? camera|camera pictures)$",
        r"^(?:digital ?camera|(?:exif_)?jpeg_\w+|created with gimp|lead technologies inc.*)$",
        r"^processed with (?:vsco|moldiv|snapseed)",
        r"description automatically generated|ai-generated content may be incorrect",
        r"^sent from my \w+$",
    ),
    "a placeholder": (
        rf"^(?:untitled|unnamed|default|sample|test|my|{_PICTURE}|{_TEXT})"
        rf"(?:[ _-](?:{_PICTURE}|{_TEXT}))?[ _#.-]*\d*$",
        rf"^(?:no|missing) (?:{_PICTURE}|{_TEXT})(?: {_TEXT})?(?: available| provided| yet)?$",
        rf"^(?:{_PICTURE}|{_TEXT}) (?:not available|not found|unavailable|coming soon|goes here)$",
        rf"^(?:add|enter|insert|type|write|your)(?: an?| your)?(?: {_PICTURE})? {_TEXT}(?: here)?$",
        r"^(?:n/?a|nan|none|null|undefined|unknown|todo|tb[acd]|x{3,}|placeholder(?: \w+)?|\d+)$",
        r"^lorem ipsum|^quality issues are too severe",
    ),
    "a web address": (r"\bhttps?://\S|\bwww\.\w|\w\w\.(?:com|org|net)(?:/|$)",),
    "stock-site text": (
        r"\bstock (?:photo|image|picture|illustration|vector|footage)s?\b|\broyalty[ -]free\b",
        rf"\b(?:{_AGENCIES})\b|all rights reserved|©|\bcopyright (?:\(c\) )?\d{{4}}",
        r"\bclick (?:here|to (?:enlarge|view|zoom))\b|\bphoto (?:credit|courtesy)\b",
    ),
}
_PATTERNS = {reason: re.compile("|".join(rules)) for reason, rules in _RULES.items()}
_PUNCTUATION = " .,;:!?\"'()[]<>{}*-"


def canonical(caption: str) -> str:
    """The form in which two captions count as one text."""
    return " ".join(caption.lower().split()).strip(_PUNCTUATION)


def judge(caption: str, file_name: str, cosine: float) -> tuple[float, list[str]]:
    """A caption's score, from its cosine with its image, and the rules that count against it."""
    reasons = boilerplate_reasons(caption, file_name)
    return (cosine - PENALTY if reasons else cosine), reasons


def boilerplate_reasons(caption: str, file_name: str) -> list[str]:
    text = canonical(caption)
    reasons = [reason for reason, pattern in _PATTERNS.items() if pattern.search(text)]
    # An image that was named after its caption, as in "a red boat.jpg", has a real caption.
    stem = canonical(file_name.rpartition("/")[2].rpartition(".")[0])
    if not reasons and text == stem and re.fullmatch(r"[!-~]*[\d_][!-~]*", stem):
        return ["a file name"]
    return reasons
