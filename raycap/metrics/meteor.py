"""pycocoevalcap's METEOR 1.5. Its own wrapper hangs when Java fails."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from raycap.errors import RaycapError
from raycap.jvm.runtime import Pipe
from raycap.metrics.ngrams import Words
from raycap.metrics.ptb import package_folder

# English, as the jar has them: exact, stem, synonym and paraphrase matches, then α, β, γ and δ.
_MATCH_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])
_RECALL_WEIGHT, _PENALTY_POWER, _PENALTY, _CONTENT_WEIGHT = 0.85, 0.2, 0.6, 0.75


class Meteor:
    """One process for several sets of captions, since it takes half a minute to start."""

    def __init__(self, pipe: Pipe, seconds: float) -> None:
        self._pipe, self._deadline = pipe, time.monotonic() + seconds

    def score(
        self, candidates: Sequence[Words], references: Sequence[Sequence[Words]]
    ) -> tuple[float, np.ndarray]:
        """The corpus score, and for each image the counts that `meteor_of` takes sums of."""
        counts = [
            self._ask(["SCORE", *map(_field, [*group, candidate])], lines=1)
            for candidate, group in zip(candidates, references, strict=True)
        ]
        try:
            # A score for each image comes first, and then that of the corpus.
            corpus = float(self._ask(["EVAL", *counts], lines=len(counts) + 1))
            rows = np.array([line.split() for line in counts], float)
        except ValueError as error:
            raise RaycapError(f"METEOR printed no score: {error}") from error
        # A perfect match counts as no chunk at all.
        rows[(rows[:, 20] == 1) & (rows[:, 21:] == rows[:, :2]).all(1), 20] = 0
        return corpus, rows

    def _ask(self, fields: list[str], lines: int) -> str:
        answer = self._pipe.ask(
            " ||| ".join(fields), lambda answer: answer.count(b"\n") >= lines, self._deadline
        )
        return answer.splitlines()[-1].strip()


@contextlib.contextmanager
def meteor(seconds: float) -> Iterator[Meteor]:
    jar = package_folder("meteor") / "meteor-1.5.jar"
    with tempfile.TemporaryDirectory() as folder:
        # METEOR looks for its tables beside its jar, by a URL that breaks on spaces in the path.
        shutil.copy(jar, folder)
        Path(folder, "data").symlink_to(jar.parent / "data")
        arguments = ["-Xmx2G", "-jar", jar.name, "-", "-", "-stdio", "-l", "en", "-norm"]
        with Pipe("METEOR", arguments, folder) as pipe:
            yield Meteor(pipe, seconds)


def meteor_of(sums: np.ndarray) -> np.ndarray:
    """The jar's formula on summed counts [..., 23], for resamples too many to ask it about.

    Counts come in pairs, for candidate and reference: words, function words, then content and
    function matches of each kind. The chunks and a pair of matched words end the row.
    """
    words, function_words = sums[..., 0:2], sums[..., 2:4]
    matches = np.einsum("...kwp,k->...wp", sums[..., 4:20].reshape(-1, 4, 2, 2), _MATCH_WEIGHTS)
    matched = _weighted(*np.moveaxis(matches, -2, 0)).reshape(words.shape)
    shares = matched / np.maximum(_weighted(words - function_words, function_words), 1e-9)
    precision, recall = shares[..., 0], shares[..., 1]
    mixed = _RECALL_WEIGHT * precision + (1 - _RECALL_WEIGHT) * recall
    fragmentation = sums[..., 20] / np.maximum(sums[..., 21:].mean(-1), 1e-9)
    penalty = _PENALTY * fragmentation**_PENALTY_POWER
    return np.asarray(precision * recall / np.maximum(mixed, 1e-30) * (1 - penalty))


def _weighted(content: np.ndarray, function: np.ndarray) -> np.ndarray:
    return _CONTENT_WEIGHT * content + (1 - _CONTENT_WEIGHT) * function


def _field(words: Words) -> str:
    return " ".join(words).replace("|||", "")
