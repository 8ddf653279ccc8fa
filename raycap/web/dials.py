"""The range in which each dial helps a model, which its slider spans, and `model/dials.json`.

Images are captioned with the dial further and further from its start. A range ends before captions
begin to repeat themselves or break off, and where going on would hardly change them.
"""

import hashlib
from collections.abc import Generator, Iterator, Sequence
from itertools import pairwise
from statistics import fmean

import numpy as np

from raycap.config import Capabilities, DecodeConfig, Dial, Section
from raycap.migrations import read_stored, write_stored
from raycap.models.folder import ModelFolder
from raycap.storage import fingerprint
from raycap.text.decompose import ParsedCaption
from raycap.text.tokens import ends_badly

Range = tuple[float, float]
Captions = Sequence[ParsedCaption]

# The values tried, as shares of the way from the start to an end.
_SHARES = (0.1, 0.2, 0.3, 0.4, 0.55, 0.75, 1)
_FEW_SHARES = (0.25, 0.5, 0.75, 1)  # A pretrained model takes seconds for each.
_MOST_SPOILT = 0.02  # Of the captions.
_LEAST_CHANGED = 0.1  # Of the captions, for a dial to count as having an effect.
_ENOUGH = 0.9  # Of the greatest change in length.
_REPEATED_RUN = 4


class MeasuredDials(Section):
    images: int  # Of the validation set.
    ranges: dict[str, Range]


def save_dials(folder: ModelFolder, measured: MeasuredDials) -> None:
    write_stored(folder.dials, {"key": _key(folder)} | measured.model_dump())


def load_dials(folder: ModelFolder) -> MeasuredDials | None:
    """None unless they were measured with this model and the decoding settings that it has."""
    stored = read_stored(folder.dials) if folder.dials.is_file() else {}
    if stored.pop("key", None) != _key(folder):
        return None
    return MeasuredDials.checked(stored, str(folder.dials))


def _key(folder: ModelFolder) -> str:
    description = hashlib.sha256(folder.description.read_bytes()).hexdigest()
    return fingerprint(description, folder.decoding().for_key())


class RangeSearch:
    """The caller decodes, so that a server can fit the work in between other requests.

    For each of `trials()`, caption the same images and `record` that. Then `ranges` is complete.
    """

    def __init__(self, capabilities: Capabilities, start: DecodeConfig) -> None:
        self._dials = capabilities.dials
        self._start = start
        self._shares = _FEW_SHARES if capabilities.pretrained else _SHARES
        self._captions: Captions = []
        self.ranges: dict[str, Range] = {}

    def record(self, captions: Captions) -> None:
        self._captions = captions

    def trials(self) -> Iterator[DecodeConfig]:
        yield self._start
        first = self._captions
        for name, dial in self._dials.items():
            low = yield from self._find_end(name, dial, -1, first)
            high = yield from self._find_end(name, dial, +1, first)
            self.ranges[name] = low, high

    def _find_end(
        self, name: str, dial: Dial, direction: int, first: Captions
    ) -> Generator[DecodeConfig, None, float]:
        start = getattr(self._start, name)
        gains = {start: 0.0}  # In words a caption, the way that the dial is turned.
        for value in _values(dial, start, direction, self._shares):
            yield self._start.updated(**{name: value})
            pairs = list(zip(first, self._captions, strict=True))
            # Any change spoils a few captions by chance, and mends as many.
            if fmean(np.sign(flaws(now) - flaws(was)) for was, now in pairs) > _MOST_SPOILT:
                break
            if fmean(now.text != was.text for was, now in pairs) >= _LEAST_CHANGED:
                gains[value] = direction * fmean(_length(now) - _length(was) for was, now in pairs)
        return next(x for x, gain in gains.items() if gain >= _ENOUGH * max(gains.values()))


def flaws(caption: ParsedCaption) -> int:
    """Repeated sentences, repeats within a sentence, and a broken end."""
    sentences = [tuple(sentence.words()) for sentence in caption.parts.sentences()]
    count = _repeats(sentences) + ends_badly(caption.parts.text())
    for words in sentences:
        runs = [words[n : n + _REPEATED_RUN] for n in range(len(words) - _REPEATED_RUN + 1)]
        count += _repeats(runs) + sum(a == b for a, b in pairwise(words))
    return count


def _repeats(runs: list[tuple[str, ...]]) -> int:
    return len(runs) - len(set(runs))


def _length(caption: ParsedCaption) -> int:
    return len(caption.parts.words())


def _values(dial: Dial, start: float, direction: int, shares: Sequence[float]) -> list[float]:
    end = dial.max if direction > 0 else dial.min
    values = (start + (end - start) * np.array(shares)) / dial.step
    on_steps = dict.fromkeys((values.round() * dial.step).round(6).tolist())
    # Adding 0.0 turns -0.0 into 0.0.
    return [value + 0.0 for value in on_steps if (value - start) * direction > 0]
