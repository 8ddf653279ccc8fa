"""A sample can carry sentences and paragraphs, and a model learns one of the two."""

from collections.abc import Iterator

from raycap.data.samples import Entry
from raycap.text.decompose import Decomposition
from raycap.text.sentences import split_sentences


def lacks(entry: Entry, level: str) -> bool:
    return not (entry.paragraphs if level == "paragraph" else entry.captions)


def texts_at(entry: Entry, level: str) -> list[str]:
    """Where a sample lacks that level, the other serves."""
    if level == "paragraph":
        return entry.paragraphs or entry.captions
    return entry.captions or [part for text in entry.paragraphs for part in split_sentences(text)]


def sentences_to_parse(entry: Entry, level: str) -> list[str]:
    return [sentence for text in texts_at(entry, level) for sentence in _sentences(text, level)]


def take_parses(entry: Entry, level: str, parses: Iterator[Decomposition]) -> list[Decomposition]:
    """One for each of `texts_at`, from the next `parses`, which are of `sentences_to_parse`."""
    texts = texts_at(entry, level)
    if level == "sentence":
        return [next(parses) for _ in texts]
    return [Decomposition.paragraph(next(parses) for _ in split_sentences(text)) for text in texts]


def _sentences(text: str, level: str) -> list[str]:
    return split_sentences(text) if level == "paragraph" else [text]
