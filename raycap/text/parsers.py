"""Choose a parser by name. Importing this, or using the chunker, loads neither torch nor numpy."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from raycap.errors import RaycapError
from raycap.text.chunker import Chunker
from raycap.text.chunker_file import SHIPPED_MODEL, model_checksum, read_model
from raycap.text.decompose import RULES_VERSION, Decomposition, Span
from raycap.text.stanza_models import fetch_stanza, models_fingerprint, models_folder
from raycap.text.stanza_parser import StanzaParser
from raycap.text.tokens import NORMALISER_VERSION

__all__ = ["Parser", "fetch_stanza", "load_parser", "parser_identity"]


class Parser(Protocol):
    def parse(self, captions: Sequence[str]) -> list[Decomposition]:
        """One decomposition per caption, whose `words()` are the normalised caption."""
        ...

    def chunk_all(self, captions: Sequence[list[str]]) -> list[tuple[list[str], list[Span]]]:
        """For each list of tokens, its normalised words and their noun phrases."""
        ...


def load_parser(name: str, model: str | None = None) -> Parser:
    """Load a parser. `model` is a chunker file or a stanza resources folder."""
    _check_name(name)
    if name == "chunker":
        return Chunker(read_model(_chunker_path(model)))
    return StanzaParser(models_folder(model))


def parser_identity(name: str, model: str | None = None) -> str:
    """A cache key that changes whenever the parser's output may, and not when its files move."""
    _check_name(name)
    if name == "chunker":
        digest = model_checksum(_chunker_path(model))
    else:
        digest = models_fingerprint(models_folder(model))
    return f"{name}-{digest[:16]}-n{NORMALISER_VERSION}-r{RULES_VERSION}"


def _check_name(name: str) -> None:
    if name not in ("chunker", "stanza"):
        raise RaycapError(f"There is no parser called {name!r}. Choose chunker or stanza.")


def _chunker_path(model: str | None) -> Path:
    return Path(model).expanduser() if model else SHIPPED_MODEL
