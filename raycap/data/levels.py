"""A sample can carry sentences and paragraphs, and a model learns one of the two."""

from collections.abc import Iterator

from raycap.data.samples import Entry
from raycap.text.decompose import Decomposition
from raycap.text.sentences import split_sentences


def lacks_level(entry: Entry, level: str) -> bool:
    return not (entry.paragraphs if level == "paragraph" else entry.captions)


def texts_at(entry: Entry, level: str) -> list[str]:
    """The entry's sentences or paragraphs. If it has none at that level, use the other kind."""
    if level == "paragraph":
        return entry.paragraphs or entry.captions
    return entry.captions or [part for text in entry.paragraphs for part in split_sentences(text)]


def sentences_to_parse(entry: Entry, level: str) -> list[str]:
    texts = texts_at(entry, level)
    if level == "sentence":
        return texts
    return [sentence for text in texts for sentence in split_sentences(text)]


def take_parses(entry: Entry, level: str, parses: Iterator[Decomposition]) -> list[Decomposition]:
    """Consume the parses of `sentences_to_parse`, and group them into one for each text."""
    texts = texts_at(entry, level)
    if level == "sentence":
        return [next(parses) for _ in texts]
    return [Decomposition.paragraph(next(parses) for _ in split_sentences(text)) for text in texts]
