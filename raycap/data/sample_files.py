"""Which of a sample's files is its image, and what its other files say of it.

The files are a tar's members or an image's sidecars. Each is known by the rest of its name after
the sample's key, such as `jpg`, `depth.png`, `txt` or `en.txt`. Where two could be meant, Ambiguous
names the flag that chooses.
"""

import contextlib
import functools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from raycap.data import chats, images, nested
from raycap.data.cleaning import Cleaner, clean_text, is_device_text
from raycap.data.image_names import is_mask_name
from raycap.data.samples import Ambiguous, BadSample, Entry, caption_list, tag_list
from raycap.data.text_lines import is_one_text
from raycap.plaintext import NotText, decode_text
from raycap.text.tokens import normalise

TEXT_EXTENSIONS = ("txt", "caption", "text", "captions")
TEXT_FILES = (*TEXT_EXTENSIONS, "json")
MAX_TEXT_BYTES = 16 << 20
# Each file's content, or None if it is too large.
Files = dict[str, bytes | None]

_CAPTION_NAME = re.compile(r"caption|descri|(?<![a-z])(cap|desc|alt|text|txt|sentence)s?(?![a-z])")
_PICTURE_NAME = re.compile(r"image|img|rgb|photo|picture|colou?r|orig(inal)?", re.IGNORECASE)
_CAPTION_FIELDS = ("captions", "caption")
_LIKELY_FIELDS = ("text", "txt", "sentences", "sentence", "description", "alt_text", "alt")
_QUESTION_FIELDS = ("question", "prompt", "instruction", "query", "prefix")
_ANSWER_FIELDS = ("response", "suffix", "answer")
_PARAGRAPH_FIELDS = ("paragraphs", "paragraph")
_ENTRY_FIELDS = {"image_id", "file_name", "tags", *_CAPTION_FIELDS, *_PARAGRAPH_FIELDS}
_METADATA_NAME = re.compile(rf"(meta(data)?|info|{'|'.join(images.EXTENSIONS)})\.json")
_FILE_NUMBER = re.compile(r"(?:(?<=[._-])|(?<=caption))\d+")


def is_picture_name(name: str) -> bool:
    """Whether the middle of a name, as in 1.rgb.png, says that this is the picture itself."""
    return bool(_PICTURE_NAME.fullmatch(name))


@functools.lru_cache(maxsize=1024)
def is_caption_name(name: str) -> bool:
    """Whether a file's name says that it holds captions: txt, captions or blip_caption.txt."""
    role, _, extension = name.rpartition(".")
    if not role or role in images.EXTENSIONS:
        return bool(_CAPTION_NAME.search(extension))
    return extension in TEXT_FILES and bool(_CAPTION_NAME.search(role))


def choose_image(names: Collection[str], chosen: str | None) -> str:
    """The one of a sample's images that its captions describe. `chosen` is the user's choice."""
    if chosen and (name := chosen.lower().lstrip(".")) in names:
        return name
    if len(names) == 1 and (name := next(iter(names))) in images.EXTENSIONS:
        return name
    left = [name for name in names if not is_mask_name(name)]
    if not left or (chosen and len(names) == 1 and "." in chosen.lstrip(".")):
        raise BadSample(f"has no image{f' called .{chosen}' if chosen else ''} next to it")
    for is_likelier in (
        lambda name: name in images.EXTENSIONS,
        lambda name: is_picture_name(name.partition(".")[0]),
        lambda name: name.rpartition(".")[2] not in images.HEIF_EXTENSIONS,  # Not its original.
    ):
        left = list(filter(is_likelier, left)) or left
    if len(left) > 1:
        raise Ambiguous(
            f"has several images, .{' and .'.join(left[:4])}, and a caption describes one. "
            f"Choose with --image-column, as in --image-column {left[0]}"
        )
    return left[0]


def describe(name: str, files: Files, named: tuple[str, ...], cleaner: Cleaner) -> Entry | None:
    """The entry of the image `name`, or None if the data marks all its captions as rejected.

    `named` lists the fields or files that the user chose for captions.
    """
    meta = _json_fields(files, "json")
    if cleaner.is_flagged(meta):
        return None
    left_out = cleaner.counts.total()
    entry = _entry_of(name, meta)
    if cleaner.repairs and not meta:  # 1.jpg.json or 1.meta.json may state the split.
        for other in filter(_METADATA_NAME.fullmatch, files):
            entry.fields |= _entry_of(name, _json_fields(files, other)).fields
    texts = _Texts(files, meta, cleaner)
    entry.paragraphs = texts.first_field(meta, _PARAGRAPH_FIELDS)
    if named:
        entry.captions = [text for choice in named for text in texts.chosen(choice)]
    elif entry.paragraphs and "captions" in meta:  # Then raycap's own .txt holds a paragraph.
        entry.captions = texts.first_field(meta, _CAPTION_FIELDS)
    else:
        entry.captions = texts.stated()
        if not entry.text_count and cleaner.counts.total() == left_out:
            entry.captions = texts.found()
    was_flagged = not entry.text_count and cleaner.counts.total() > left_out
    return None if was_flagged else entry


def describe_image(name: str, files: Files) -> Entry:
    """The entry of the image `name`, without captions."""
    return _entry_of(name, _json_fields(files, "json"))


def _entry_of(name: str, meta: dict[str, Any]) -> Entry:
    file_name, image_id = str(meta.get("file_name") or name), meta.get("image_id")
    return Entry(
        image_id=image_id if isinstance(image_id, int | str) else file_name,
        file_name=file_name,
        captions=[],
        fields={field: value for field, value in meta.items() if field not in _ENTRY_FIELDS},
        tags=tag_list(meta.get("tags")),
    )


class _Texts:
    """The places where one sample may hold its captions."""

    def __init__(self, files: Files, meta: dict[str, Any], cleaner: Cleaner) -> None:
        self.files, self.meta, self.cleaner = files, meta, cleaner

    def stated(self) -> list[str]:
        """What a field or a file calls captions. Several must agree, unless some are empty."""
        left_out = self.cleaner.counts.total()
        field = next((name for name in _CAPTION_FIELDS if self.meta.get(name)), None)
        offers = {field: self._captions_in(self.meta[field])} if field else {}
        if self.cleaner.counts.total() > left_out:  # A .txt may repeat a rejected one.
            return offers[str(field)]
        names = [name for name in self.files if is_caption_name(name)]
        for name in sorted(names, key=lambda name: name != "txt") if len(names) > 1 else names:
            with contextlib.suppress(BadSample) if offers else contextlib.nullcontext():
                offers[f".{name}"] = self._of_file(name)
        if not self.cleaner.repairs:
            return next(filter(None, offers.values()), [])
        return self._agreed(offers)

    def found(self) -> list[str]:
        """Captions under another name: in the only other text file, or else in a likely field."""
        names = [name for name in self.files if name.rpartition(".")[2] in TEXT_EXTENSIONS]
        offers = {f".{name}": self._of_file(name) for name in names}
        if captions := self._agreed({name: x for name, x in offers.items() if _is_prose(x)}):
            return captions
        return next(filter(None, map(self._in_likely_field, self._documents())), [])

    def chosen(self, choice: str) -> list[str]:
        """What --caption-column names: a field, a path in a .json file, or a file."""
        name = choice.lower().lstrip(".")
        if not choice.startswith("."):
            for fields in self._documents():
                if found := self._at_path(fields, choice):
                    return [text for value in found for text in self._captions_in(value)]
        # txt stands for 1.jpg.txt too.
        longer = (one for one in self.files if one.partition(".")[0] in images.EXTENSIONS)
        files = [name] if name in self.files else [x for x in longer if x.endswith(f".{name}")]
        return self._of_file(files[0]) if files else []

    def first_field(self, fields: dict[str, Any], names: tuple[str, ...]) -> list[str]:
        for name in names:
            if fields.get(name):
                return self._captions_in(fields[name])
        return []

    def _agreed(self, offers: dict[str, list[str]]) -> list[str]:
        """The offer that holds all the others' words. Numbered files, as 1.0.txt, are one offer."""
        if len(offers) == 1:
            return next(iter(offers.values()))
        kinds: dict[str, tuple[str, list[str]]] = {}
        for name, texts in offers.items():
            if texts:
                kinds.setdefault(_FILE_NUMBER.sub("#", name), (name, []))[1].extend(texts)
        for _, texts in kinds.values():
            if all(_covers(texts, x) for _, x in kinds.values()):
                return texts
        if not kinds:
            return []
        names = [name for name, _ in kinds.values()]
        shown = [name if name.startswith(".") else f"the field {name} of .json" for name in names]
        # The dot tells the file .caption from the field caption.
        choices = [name if name[1:] in names else name.lstrip(".") for name in names[:3]]
        flags = " or ".join(f"--caption-column {choice}" for choice in choices)
        raise Ambiguous(f"has different texts in {' and '.join(shown[:3])}. Choose with {flags}")

    def _documents(self) -> Iterator[dict[str, Any]]:
        yield self.meta
        for name in self.files:
            if name.endswith(".json"):
                fields = _json_fields(self.files, name)
                yield {} if self.cleaner.is_flagged(fields) else fields

    def _at_path(self, fields: dict[str, Any], path: str) -> list[Any]:
        # The exact spelling first: `select` cannot tell keys apart that differ only in case.
        if fields.get(path) is not None:
            return [fields[path]]
        return nested.select(fields, nested.steps_of(path), self.cleaner.is_flagged)

    def _in_likely_field(self, fields: dict[str, Any]) -> list[str]:
        lowered = {name.lower(): value for name, value in fields.items()}
        chat_field, chat = _chat_in(lowered)
        with contextlib.suppress(BadSample):
            captions = self.first_field(lowered, _CAPTION_FIELDS + _LIKELY_FIELDS)
            if captions and not (chat and chats.is_prompt(captions[0])):
                return captions
        if self.cleaner.repairs and (question := chats.other_question(chat)):
            raise Ambiguous(
                f"answers the question {question[:60]!r}, which asks for no caption. To learn such "
                f"answers all the same, add --caption-column {chat_field}"
            )
        if chat:
            return self._captions_in(chat)
        texts = {name: [value] for name, value in fields.items() if isinstance(value, str)}
        return self._agreed(
            {name: x for name, x in texts.items() if "caption" in name.lower() and " " in x[0]}
        )

    def _captions_in(self, value: Any) -> list[str]:
        if isinstance(value, str):
            return caption_list(value)
        if chats.is_chat(value):
            return caption_list(list(map(chats.text_of, chats.answers(value)[0])))
        items = value if isinstance(value, list) else [value]
        return caption_list([_text_of(x) for x in items if not self.cleaner.is_flagged(x)])

    def _of_file(self, name: str) -> list[str]:
        if name.endswith("json"):
            value = _json(self.files, name)
            if not isinstance(value, dict):
                return self._captions_in(value)
            return [] if self.cleaner.is_flagged(value) else self._in_likely_field(value)
        try:
            # No encoding is guessed from a line or two.
            text = decode_text(_content(self.files, name), name, "utf-8")
        except NotText as error:
            raise BadSample(f"its .{name} cannot be decoded: {error.__cause__}") from error
        if "\0" in text and name not in TEXT_EXTENSIONS:
            return []  # Such as a caption's embedding.
        if self.cleaner.repairs and (chat := chats.from_text(text)):
            return self._captions_in(chat)
        lines = [line for line in text.splitlines() if line.strip()]
        if stated := self.cleaner.text_lines:
            is_one = stated == "paragraphs"
        else:
            is_one = len(lines) > 1 and self.cleaner.repairs and is_one_text(text, lines)
        return [" ".join(text.split())] if is_one and lines else lines


def _covers(texts: list[str], others: list[str]) -> bool:
    """Whether `texts` say all that `others` do, once both are cleaned."""
    if texts == others:
        return True
    words = " ".join(_cleaned_words(texts))
    return all(f" {other} " in f" {words} " for other in _cleaned_words(others))


def _cleaned_words(texts: list[str]) -> list[str]:
    """The words of each text that cleaning keeps."""
    kept = (text for text in map(clean_text, texts) if not is_device_text(text))
    return [" ".join(words) for words in map(normalise, kept) if words]


def _is_prose(lines: list[str]) -> bool:
    """Not a class's number, a box or an address."""
    return any(re.search(r"[^\W\d]{2}", line) and "://" not in line[:10] for line in lines)


def _text_of(item: Any) -> Any:
    keys = ("caption", "raw", "text", "sentence", "value")
    return next((item[key] for key in keys if key in item), item) if type(item) is dict else item


def _chat_in(fields: dict[str, Any]) -> tuple[str, list[chats.Message]]:
    """The field that holds a chat or an answer, and its messages."""
    for name, value in fields.items():
        if chats.is_chat(value):
            return name, value
    prompt = next(filter(None, map(fields.get, _QUESTION_FIELDS)), "")
    for name in _ANSWER_FIELDS:
        if fields.get(name):
            turns = {"user": prompt, "assistant": fields[name]}
            return name, [{"role": role, "content": text} for role, text in turns.items()]
    return "", []


def _content(files: Files, name: str) -> bytes:
    if (content := files[name]) is None:
        raise BadSample(f"its .{name} is over {MAX_TEXT_BYTES >> 20} MiB")
    return content


def _json(files: Files, name: str) -> Any:
    content = _content(files, name)
    try:
        return json.loads(content) if content.strip() else {}
    except (ValueError, RecursionError) as error:
        raise BadSample(f"its .{name} is not valid JSON: {error}") from error


def _json_fields(files: Files, name: str) -> dict[str, Any]:
    value = _json(files, name) if name in files else {}
    return value if isinstance(value, dict) else {}
