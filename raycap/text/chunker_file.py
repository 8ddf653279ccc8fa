"""The chunker's file: a line `raycap-chunker VERSION SHA256`, then a zlib stream.

The stream holds a line of JSON (the word classes), then the CRFsuite model. CRFsuite trusts its
input and crashes on a damaged model, so the checksum is verified first.
"""

import hashlib
import json
import zlib
from dataclasses import dataclass
from pathlib import Path

from raycap.errors import RaycapError

FORMAT_VERSION = 1
SHIPPED_MODEL = Path(__file__).parent / "model" / "english.chunker"

_MAGIC = b"raycap-chunker "
_ADVICE = "Make one with `raycap distill`, or name no model to use the shipped one."


@dataclass(frozen=True)
class ChunkerModel:
    """CRF weights, with the word classes they were trained on: the lexicon may change later."""

    crf: bytes
    word_classes: dict[str, str]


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
    classes, _, crf = zlib.decompress(_verified_body(path)).partition(b"\n")
    return ChunkerModel(crf, json.loads(classes))


def model_checksum(path: Path) -> str:
    return _checksum(_verified_body(path)).decode()


def _verified_body(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise RaycapError(f"{path} is not a raycap chunker file. {_ADVICE}")
            version, _, checksum = file.readline().strip().partition(b" ")
            body = file.read()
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
