"""The chunker: a CRF that finds base noun phrases, which is all that decomposition needs.

Its file is a line `raycap-chunker VERSION SHA256`, then a zlib stream that holds a line of JSON
(the word classes) and the CRFsuite model. CRFsuite trusts its input and crashes on a damaged model,
so the checksum is verified first, and then the model's structure: anyone can compute a checksum.
"""

import hashlib
import json
import struct
import tempfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import compress
from pathlib import Path

import pycrfsuite

from raycap.errors import RaycapError
from raycap.text.decompose import Chunks, Parser, Span
from raycap.text.lexicon import WORD_CLASSES
from raycap.text.tokens import normalise_token

FORMAT_VERSION = 1
SHIPPED_MODEL = Path(__file__).parent / "model" / "english.chunker"

# A word is the Beginning, Inside or End of a phrase, a Single-word phrase, or Outside any.
_LABELS = "BIESO"
# The L1 term zeroes most weights, which keeps the file small.
_TRAINING = {"c1": 0.15, "c2": 0.2, "max_iterations": 100, "feature.possible_transitions": True}
_PAUSE = "<pause>"
_PAUSES = frozenset({",", ";", ":", ".", "!", "?", "(", ")", "-", "--", "..."})
_ENDINGS = ("ing", "ed", "ly", "ss", "s")

_MAGIC = b"raycap-chunker "
# Unpacked. The shipped model has 6 MB, and 10 kB of word classes.
_MAX_BYTES, _MAX_CLASS_BYTES = 512 << 20, 4 << 20
_ADVICE = "Make one with `raycap distill`, or name no model to use the shipped one."

# The layout of a CRFsuite model.
_CHUNK_HEADER = 12
_FEATURE = struct.Struct("<8xId")  # Its label and its weight, after its kind and its source.
_HASH_TABLES = 256
_BYTE_ORDER = 0x62445371
# If a path's score overflows, Viterbi follows links that it never set.
_LARGEST_WEIGHT = 1e100


@dataclass(frozen=True)
class ChunkerModel:
    """CRF weights, with the word classes they were trained on: the lexicon may change later."""

    crf: bytes
    word_classes: dict[str, str]


class Chunker(Parser):
    def __init__(self, model: ChunkerModel) -> None:
        self._model = model  # CRFsuite reads these bytes in place, so they must stay alive
        self._features = Features(model.word_classes)
        self._tagger = pycrfsuite.Tagger()
        self._tagger.open_inmemory(model.crf)

    def chunk_all(self, captions: Sequence[list[str]]) -> list[Chunks]:
        return [self._chunk(tokens) for tokens in captions]

    def _chunk(self, tokens: Sequence[str]) -> Chunks:
        words, rows = self._features(tokens)
        return words, _spans(self._tagger.tag(rows)) if words else []


def train_chunker(examples: Iterable[tuple[Sequence[str], Sequence[Span]]]) -> ChunkerModel:
    """Train on pairs of tokens and noun phrases, the latter as spans of normalised words."""
    classes = {word: name for name, words in WORD_CLASSES.items() for word in words}
    features = Features(classes)
    trainer = pycrfsuite.Trainer("lbfgs", _TRAINING, verbose=False)
    for tokens, phrases in examples:
        words, rows = features(tokens)
        labels = _labels(len(words), phrases)
        trainer.append(rows, labels)
        # Many captions come without commas, so it learns each one both ways.
        _, bare_rows = features([token for token in tokens if normalise_token(token)])
        if bare_rows != rows:
            trainer.append(bare_rows, labels)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "crf")
        trainer.train(str(path))
        return ChunkerModel(path.read_bytes(), classes)


def _labels(length: int, phrases: Sequence[Span]) -> list[str]:
    labels = ["O"] * length
    for start, end in phrases:
        labels[start:end] = "S" if end - start == 1 else "B" + "I" * (end - start - 2) + "E"
    return labels


def _spans(labels: Sequence[str]) -> list[Span]:
    spans, start = [], 0
    for index, label in enumerate(labels):
        if label in "BS":
            start = index
        if label in "ES":
            spans.append((start, index + 1))
        if label in "ESO":
            start = index + 1
    return spans


@dataclass(slots=True)
class _Word:
    """One word's features, as seen from itself and from each of its four neighbours."""

    text: bytes
    kind: bytes
    itself: tuple[bytes, ...]
    two_back: tuple[bytes, ...]
    one_back: tuple[bytes, ...]
    one_ahead: tuple[bytes, ...]
    two_ahead: tuple[bytes, ...]


class Features:
    """Word, affix, word-class and neighbour features, as bytes so CRFsuite need not encode them.

    Case and final punctuation are left out, so neither can change a decomposition. Stored chunkers
    depend on these exact strings: a change needs a new FORMAT_VERSION, beside this one.
    """

    def __init__(self, word_classes: Mapping[str, str]) -> None:
        self._classes = word_classes
        self._describe = lru_cache(maxsize=1 << 15)(self._describe_uncached)

    def __call__(self, tokens: Sequence[str]) -> tuple[list[str], list[list[bytes]]]:
        """The normalised words among the tokens, and the features of each."""
        items = _words_and_pauses(tokens)
        padded = list(map(self._describe, ("<s>", "<s>", *items, "</s>", "</s>")))
        rows = list(map(_row, padded, padded[1:], padded[2:], padded[3:], padded[4:]))
        kept = [item != _PAUSE for item in items]
        return list(compress(items, kept)), list(compress(rows, kept))

    def _describe_uncached(self, word: str) -> _Word:
        text, kind = word.encode(), self._kind(word).encode()
        # A short word has no suffix, or "hat" would be treated like "that".
        suffix = word[-3:].encode() if len(word) > 3 else b"^" + text
        affixes = (b"s3=" + suffix, b"s2=" + word[-2:].encode(), b"p3=" + word[:3].encode())
        return _Word(
            text,
            kind,
            itself=(b"w=" + text, b"k=" + kind, *affixes),
            two_back=(b"w-2=" + text, b"k-2=" + kind),
            one_back=(b"w-1=" + text, b"s-1=" + suffix),
            one_ahead=(b"w+1=" + text, b"s+1=" + suffix),
            two_ahead=(b"w+2=" + text, b"k+2=" + kind),
        )

    def _kind(self, word: str) -> str:
        if word in self._classes:
            return self._classes[word]
        if word in ("<s>", "</s>", _PAUSE, "and", "of", "is", "are", "'s"):
            return word
        if word[0].isdigit():
            return "number"
        # The ending must follow a stem: "bed", "sled" and "ring" are not verb forms.
        return next((f"-{end}" for end in _ENDINGS if word[3:].endswith(end)), "other")


def _row(far_left: _Word, left: _Word, word: _Word, right: _Word, far: _Word) -> list[bytes]:
    return [
        *word.itself,
        *far_left.two_back,
        *left.one_back,
        *right.one_ahead,
        *far.two_ahead,
        b"ww-=" + left.text + b" " + word.text,
        b"ww+=" + word.text + b" " + right.text,
        *_kinds(left.kind, word.kind, right.kind),
    ]


@cache  # There are a few dozen kinds.
def _kinds(left: bytes, kind: bytes, right: bytes) -> tuple[bytes, ...]:
    return (
        b"kk-=%b %b" % (left, kind),
        b"kk+=%b %b" % (kind, right),
        b"kkk=%b %b %b" % (left, kind, right),
    )


def _words_and_pauses(tokens: Sequence[str]) -> list[str]:
    """The words, with a marker wherever punctuation separates two of them.

    The marker is a neighbour like any word, so "toilet, sink" does not look like a compound.
    """
    items: list[str] = []
    paused = False
    for token in tokens:
        if word := normalise_token(token):
            if paused and items:
                items.append(_PAUSE)
            items.append(word)
            paused = False
        elif token in _PAUSES:
            paused = True
    return items


def write_model(model: ChunkerModel, path: Path) -> None:
    """Write the file atomically."""
    classes = json.dumps(model.word_classes, sort_keys=True).encode()
    body = zlib.compress(classes + b"\n" + model.crf, 9)
    partial = path.with_name(path.name + ".partial")
    try:
        partial.write_bytes(b"%b%d %b\n%b" % (_MAGIC, FORMAT_VERSION, _checksum(body), body))
        partial.replace(path)
    except OSError as error:
        raise RaycapError(
            f"Cannot write the chunker to {path}: {error.strerror}. Choose another --out."
        ) from error


def read_model(path: Path) -> ChunkerModel:
    return _unpack(_verified_body(path), path)


def model_checksum(path: Path) -> str:
    """Raises if the file is no usable chunker."""
    body = _verified_body(path)
    _unpack(body, path)
    return _checksum(body).decode()


def _verified_body(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise RaycapError(f"{path} is not a raycap chunker file. {_ADVICE}")
            version, _, checksum = file.readline(200).strip().partition(b" ")
            body = file.read(min(path.stat().st_size, _MAX_BYTES) or _MAX_BYTES)
    except OSError as error:
        raise RaycapError(f"Cannot read the chunker {path}: {error.strerror}. {_ADVICE}") from error
    if version.isdigit() and int(version[:9]) > FORMAT_VERSION:
        raise RaycapError(
            f"{path} is a chunker of format {int(version[:9])}, and this raycap reads up to "
            f"{FORMAT_VERSION}. Upgrade raycap."
        )
    if version != b"1" or checksum != _checksum(body):
        raise RaycapError(
            f"The chunker {path} is damaged: it does not match its checksum. "
            "Copy it again, or remake it with `raycap distill`."
        )
    return body


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()


def _unpack(body: bytes, path: Path) -> ChunkerModel:
    try:
        stream = zlib.decompressobj()
        content = stream.decompress(body, _MAX_BYTES)
        if not stream.eof:
            raise ValueError(f"it is cut short, or unpacks to over {_MAX_BYTES >> 20} MiB")
        line, _, crf = content.partition(b"\n")
        classes = json.loads(line) if len(line) <= _MAX_CLASS_BYTES else None
        if not (isinstance(classes, dict) and all(map(_is_class_name, classes.values()))):
            raise ValueError("its word classes are invalid")
        if path != SHIPPED_MODEL:  # Tests check that one: it takes 0.3 s.
            _check_crf(memoryview(crf))
    except (zlib.error, struct.error, ValueError, RecursionError) as error:
        cause = "its CRF points past its own end" if isinstance(error, struct.error) else error
        raise RaycapError(f"The chunker {path} is damaged: {cause}. {_ADVICE}") from error
    return ChunkerModel(crf, classes)


def _is_class_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and len(name) <= 100


def _check_crf(crf: memoryview) -> None:
    """Check every offset and id that CRFsuite follows in a model, as it checks none itself."""
    magic, kind, labels, attributes, *offsets = struct.unpack_from("<4s4x4s8x7I", crf)
    at_features, at_labels, at_attributes, at_transitions, at_states = offsets
    _require((magic, kind) == (b"lCRF", b"FOMC") and 0 < labels <= len(_LABELS), "header")
    [features] = _numbers(crf, at_features + 8, 1)
    [table] = struct.unpack_from(f"{features * _FEATURE.size}s", crf, at_features + _CHUNK_HEADER)
    weights = _FEATURE.iter_unpack(table)
    _require(all(to < labels and abs(x) < _LARGEST_WEIGHT for to, x in weights), "weights")
    for start, count in ((at_transitions, labels), (at_states, attributes)):
        for offset in _numbers(crf, start + _CHUNK_HEADER, count):
            [size] = _numbers(crf, offset, 1)
            _require(size <= labels, "lists of features")
            _require(max(_numbers(crf, offset + 4, size), default=-1) < features, "feature ids")
    _check_strings(crf[at_attributes:], attributes)
    known = tuple(label.encode() + b"\0" for label in _LABELS)
    for record in _check_strings(crf[at_labels:], labels):
        _require(record > 0 and bytes(crf[at_labels + record + 8 :][:2]) in known, "labels")


def _check_strings(database: memoryview, count: int) -> tuple[int, ...]:
    """Check a CQDB, which maps `count` strings to ids, and return each id's record."""
    magic, size, order, records, at_records = struct.unpack_from("<4sI4x3I", database)
    _require((magic, order, records) == (b"CQDB", _BYTE_ORDER, count), "strings")
    _require(size <= len(database) and bool(at_records or not count), "strings")
    tables = _numbers(database, 24, 2 * _HASH_TABLES)
    _require(sum(slots // 2 for slots in tables[1::2]) == count, "hash tables")
    for start, slots in zip(tables[::2], tables[1::2], strict=True):
        filled = list(filter(None, _numbers(database, start, 2 * slots)[1::2]))
        # A search ends only at an empty slot.
        _require(len(filled) < slots or not slots, "hash tables")
        _require(all(_numbers(database, at, 2)[0] < count for at in filled), "string ids")
    return _numbers(database, at_records, count)


def _numbers(content: memoryview, offset: int, count: int) -> tuple[int, ...]:
    return struct.unpack_from(f"<{count}I", content, offset)


def _require(holds: bool, part: str) -> None:
    if not holds:
        raise ValueError(f"its CRF has invalid {part}")
