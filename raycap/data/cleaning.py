"""The one cleaning step: every source's captions pass through it, and it counts what it changes.

ftfy repairs mojibake and HTML entities. Tags are found by a pattern, because an HTML parser takes
"x<y and z" for a tag and loses the rest. Plain ASCII text costs three quick searches.
"""

import functools
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import ftfy
from lxml.html import defs

from raycap.config import DataConfig
from raycap.data.samples import Entry, Problem, cleaning_note, cleaning_summary, with_words

# In the key of cached captions. Raise it whenever a text may be cleaned or parsed differently.
VERSION = 1

_BAD = "rejected|precanned|cancell?ed|spam|deleted|discarded|skipped|invalid"
_YES, _NO = r"true|yes|y|1(\.0)?", r"false|no|n|0(\.0)?"
# For each kind of field, the values that rule its record out.
_FLAGS = {
    rf"(is|was)?[_ ]?({_BAD})": _YES,
    r"(is|was)?[_ ]?(approved|accepted)": _NO,
    r"((review|caption)[_ ]?)?(status|state|review)": _BAD,
}

# Narrow, and mostly in the capitals that cameras use: "Digital camera" is a fine caption.
_DEVICE_TEXT = re.compile(
    r"""(?!AN\ |THE\ )[A-Z]{2,}(\ [A-Z]+)?\ ((?i:digital(\ \w+)?\ camera)|[CD]SC|CAMERA\ PICTURES)
      | DCIM[\\/].* | DCF\ \d\.\d | <[^<>]*(/\ Samsung|Samsung\ \#)[^<>]*> | (?i:(exif_)?jpeg_\w+)
      | (oz|r|bt?f)?(cof|dav|edf|hdr|mde|nor|ptr|sdr)(_\w+)?  # The modes of Huawei's phones.
      | (?i: _?(img|dsc[fn]?|mg|pxl|dji|gopr|pict|imag)[_-]?\d{4}[\d_()-]*
           | (?=.*\d)[\w()-]+\.(jpe?g|png|gif|webp|tiff?|heic)
           | (created|processed|edited)\ (with|by)\ (gimp|imlib|vsco|moldiv|snapseed).{0,30}
           | no\ (photo\ |image\ )?(description|caption|alt\ text)\ (available|provided).{0,20} )
    """,
    re.VERBOSE,
)

_CONTROL = "s|bos|eos|sos|eot|pad|unk|sep|cls|mask|start|end|stop|image|inst|caption"
_SPECIAL_TOKEN = re.compile(
    rf"""<think>(?:(?!<think>).)*?</think>
       | (?:<\|(?:im_start|start_header_id)\|>|<start_of_turn>)(?:assistant|model)(?=[\n<])
       | <(?:more_)?detailed_caption>
       | <[|\uff5c][^<>\s]{{1,40}}[|\uff5c]>
       | </?(?:{_CONTROL}|(?:start|end)[_ ]?(?:seq|token|sentence))>
       | </?(?:loc|seg|unused|[a-z]+(?:_[a-z]+){{0,3}}_)\d{{1,5}}>
       | </?\w{{1,20}}_(?:of|around)_\w{{1,20}}>
       | \[(?!s\])(?:{_CONTROL})\]
       | \A(?:\#\#\#\ ?)?assistant(?:\ ?:|\n)
       | \b(?:start|end)_?seq\b""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
# Whatever a trainer calls its marks, they enclose the text: <go> … <done>, or startcap … endcap.
_ENCLOSED = re.compile(
    r"<(?P<first>[a-z_]{1,20})>(?P<a>[^<>]+)"
    r"(?<!\ba )(?<!\ban )(?<!\bthe )<(?!(?P=first)>)[a-z_]{1,20}>"
    r"|start(?P<x>[a-z_]{3,8})(?<!ing) (?P<b>.+) end(?P=x)"
    r"|[sb]os(?P<y>[a-z_]{0,5}) (?P<c>.+) eos(?P=y)"
)
_TAG = re.compile(
    r"""<(script|style)\b[^<>]*>[^<]*</\1> | <!--[^<>]*-->
      | <(?P<closes>/?)(?P<name>[a-z][\w:-]*)
        (?P<attributes>(?:\s+[\w:-]+\s*=\s*(?:"[^"<]*"|'[^'<]*'|[^\s"'<>]+))*+)\s*/?>""",
    re.VERBOSE | re.IGNORECASE,
)
_WITHIN_WORDS = defs.font_style_tags | defs.phrase_tags | {"a", "span", "font", "sub", "sup"}
# A bare tag that stands where a word does: after a word, or before one in lower case.
_BEFORE_WORD, _AFTER_WORD = re.compile(r"\w{3,}> [a-z]"), re.compile(r"[\w,] ")
_BBCODE = re.compile(
    r"\[img\][^\[\]\s]*\[/img\]|\[(?P<closes>/?)(?P<name>[a-z]{1,10})(?:[= ][^\[\]]*)?\]",
    re.IGNORECASE,
)
_CDATA = re.compile(r"<!\[CDATA\[|\]\]>")
_BOLD = re.compile(r"\*\*(?=\w)([^*\n]+)\*\*|^#{2,4} ", re.MULTILINE)
_MAY_HOLD_MARKUP = re.compile(r"[<\[&*#]")
_MARKED_STARTS = ("start", "sos", "bos", "assistant")
_MAX_ROUNDS = 4  # Text that went through a web form twice says &amp;lt;b&amp;gt;.


@dataclass
class Cleaner:
    repairs: bool = True
    skips_flagged: bool = True
    text_lines: str | None = None  # As data.text_lines.
    counts: Counter[str] = field(default_factory=Counter)  # Of texts, by the reason.

    @classmethod
    def of(cls, config: DataConfig) -> Self:
        return cls(config.clean, config.skip_flagged, config.text_lines)

    def is_flagged(self, record: object) -> bool:
        """Whether the data marks this row, annotation or sentence as rejected."""
        flag = self.skips_flagged and isinstance(record, dict) and _flag_of(record)
        if flag:
            self.counts[f"marked by '{flag}'; data.skip_flagged=false keeps them"] += 1
        return bool(flag)

    def clean(self, entry: Entry) -> int:
        """Clean its texts in place. Return how many had no words: those are bad input."""
        entry.check_limits()
        if self.repairs:
            entry.captions = self._repaired(entry.captions)
            entry.paragraphs = entry.paragraphs and self._repaired(entry.paragraphs)
        before = entry.text_count
        entry.captions, entry.paragraphs = with_words(entry.captions), with_words(entry.paragraphs)
        return before - entry.text_count

    def notes(self, where: str) -> list[Problem]:
        """The counts, in the form in which they are stored and summed with a source's problems."""
        return [
            cleaning_note(where, "cleaned" if reason in _REPAIRS else "left out", count, reason)
            for reason, count in self.counts.items()
            if count
        ]

    def summary(self) -> list[str]:
        return cleaning_summary(self.notes(""))

    def _repaired(self, texts: list[str]) -> list[str]:
        kept = []
        for text in texts:
            repaired, kinds = _repair(text)
            if is_device_text(repaired):
                self.counts["written by a camera or a program"] += 1
                continue
            kept.append(repaired)
            for kind in kinds:
                self.counts[kind] += 1
        return kept


def clean_text(text: str) -> str:
    """Without mojibake, markup and a model's special tokens."""
    return _repair(text)[0]


def is_device_text(text: str) -> bool:
    """Whether it is what a camera or a program puts where a caption belongs."""
    return len(text) < 80 and bool(_DEVICE_TEXT.fullmatch(text.strip()))


def _repair(text: str) -> tuple[str, list[str]]:
    """The repaired text, and the kinds of repair."""
    is_plain = text.isascii() and not _MAY_HOLD_MARKUP.search(text)
    lowered = text.lower()
    if is_plain and "seq" not in lowered and not lowered.startswith(_MARKED_STARTS):
        return text, []
    kinds: dict[str, None] = {}
    for _ in range(_MAX_ROUNDS):
        before = text
        for kind, repair in _REPAIRS.items():
            if (repaired := repair(text)) != text:
                kinds[kind], text = None, repaired
        if text == before:
            break
        text = re.sub("[ \t\xa0]+", " ", text).strip()
    return text, list(kinds)


def _without_mojibake(text: str) -> str:
    return text if text.isascii() else ftfy.fix_encoding(text)


def _without_markup(text: str) -> str:
    text = ftfy.fixes.remove_terminal_escapes(ftfy.fixes.unescape_html(text))
    return _BOLD.sub(r"\1", _without_html(_without_bbcode(_CDATA.sub("", text))))


def _without_bbcode(text: str) -> str:
    """Square brackets are markup only in pairs: [b]…[/b], but not [left]."""
    closed = set(re.findall(r"\[/(\w+)\]", text.lower()))

    def replacement(tag: re.Match[str]) -> str:
        name = (tag["name"] or "img").lower()
        if name not in closed:
            return tag[0]
        return "" if name in _WITHIN_WORDS | {"url", "color", "size"} else " "

    return _BBCODE.sub(replacement, text) if closed else text


def _without_html(text: str) -> str:
    """A bare tag may stand for a word, as in "Press <Enter>" and "A <table> and a <button>"."""
    tags = list(_TAG.finditer(text))
    closed = {tag["name"].lower() for tag in tags if tag["closes"]}

    def replacement(tag: re.Match[str]) -> str:
        name, start = (tag["name"] or "br").lower(), tag.start()
        is_bare = tag[0].lower() == f"<{name}>" and name not in closed
        in_sentence = _AFTER_WORD.match(text[start - 2 : start]) or _BEFORE_WORD.match(
            text, start + 1
        )
        may_be_word = in_sentence and not closed and name not in ("br", "hr", "p")
        if is_bare and (may_be_word or name not in defs.tags):
            return tag[0]
        return "" if name in _WITHIN_WORDS else " "

    return _TAG.sub(replacement, text)


def _without_tokens(text: str) -> str:
    found = _ENCLOSED.fullmatch(text.strip())
    inner = found["a"] or found["b"] or found["c"] if found else text
    return _SPECIAL_TOKEN.sub(" ", inner)


_REPAIRS: dict[str, Callable[[str], str]] = {
    "mojibake": _without_mojibake,
    "a model's special tokens": _without_tokens,
    "HTML or other markup": _without_markup,
}


def is_flag(key: object) -> bool:
    """Whether a field of this name can mark its record as rejected."""
    return _bad_values(key) is not None


def _flag_of(record: dict) -> str | None:
    for key, value in record.items():
        bad = _bad_values(key)
        if bad and isinstance(value, str | int | float) and bad.fullmatch(str(value).strip()):
            return str(key)
    return None


@functools.lru_cache(maxsize=4096)
def _bad_values(key: object) -> re.Pattern[str] | None:
    name = str(key).strip().lower()
    for names, values in _FLAGS.items():
        if re.fullmatch(names, name):
            return re.compile(values, re.IGNORECASE)
    return None
