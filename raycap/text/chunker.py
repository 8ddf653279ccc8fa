"""A CRF that finds base noun phrases, which is all that decomposition needs of a parse."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import pycrfsuite

from raycap.text.chunker_file import ChunkerModel
from raycap.text.decompose import Decomposition, Span, decompose
from raycap.text.features import Features
from raycap.text.lexicon import WORD_CLASSES
from raycap.text.tokens import normalise_token, tokenize

# The L1 term zeroes most weights, which keeps the file small.
_TRAINING = {"c1": 0.15, "c2": 0.2, "max_iterations": 100, "feature.possible_transitions": True}


class Chunker:
    def __init__(self, model: ChunkerModel) -> None:
        self._model = model  # CRFsuite reads these bytes in place, so they must stay alive
        self._features = Features(model.word_classes)
        self._tagger = pycrfsuite.Tagger()
        self._tagger.open_inmemory(model.crf)

    def parse(self, captions: Sequence[str]) -> list[Decomposition]:
        return [decompose(*self._chunk(tokenize(caption))) for caption in captions]

    def chunk_all(self, captions: Sequence[list[str]]) -> list[tuple[list[str], list[Span]]]:
        return [self._chunk(tokens) for tokens in captions]

    def _chunk(self, tokens: Sequence[str]) -> tuple[list[str], list[Span]]:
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
    """Label words as the Beginning, Inside or End of a phrase, a Single-word one, or Outside."""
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
