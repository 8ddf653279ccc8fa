"""Write true captions from the kinds, colours, sizes and boxes of what was drawn.

Each caption picks how many groups it names and, separately, how fully it describes them, so
that the skeleton's length and the number of attributes vary independently.
"""

from dataclasses import dataclass
from random import Random

from raycap.data.scenes.kinds import Kind
from raycap.data.scenes.pen import Box
from raycap.text.lexicon import plural

CAPTIONS_PER_SCENE = 5

_NUMBERS = {2: "two", 3: "three"}
_NEAR = 48  # pixels between two boxes


@dataclass(frozen=True)
class Subject:
    """A drawn group: what one noun phrase refers to."""

    kind: str
    habits: Kind
    colour: str | None  # None in a scene that is all black, where it is not worth a word.
    size: str
    boxes: list[Box]

    @property
    def noun(self) -> str:
        return self.kind if len(self.boxes) == 1 else plural(self.kind)

    @property
    def box(self) -> Box:
        x0, y0, x1, y1 = zip(*self.boxes, strict=True)
        return min(x0), min(y0), max(x1), max(y1)

    @property
    def be(self) -> str:
        return "is" if len(self.boxes) == 1 else "are"


@dataclass(frozen=True)
class _Detail:
    """The chance that a noun phrase gives each attribute."""

    count: float
    size: float
    colour: float


_BARE = _Detail(count=0.4, size=0.1, colour=0.0)
USUAL = _Detail(count=0.85, size=0.15, colour=0.95)
_FULL = _Detail(count=1.0, size=1.0, colour=1.0)


def describe(subjects: list[Subject], rng: Random) -> list[str]:
    """Captions in random order, one of which gives every group with all its attributes."""
    captions = [_caption(subjects, len(subjects), _FULL, rng)]
    while len(captions) < CAPTIONS_PER_SCENE:
        named = rng.choices(range(1, len(subjects) + 1), weights=(1, 3, 3)[: len(subjects)])[0]
        detail = rng.choices((_BARE, USUAL, _FULL), weights=(2, 7, 1))[0]
        caption = _caption(subjects, named, detail, rng)
        if caption not in captions:
            captions.append(caption)
    rng.shuffle(captions)
    return captions


def _caption(subjects: list[Subject], named: int, detail: _Detail, rng: Random) -> str:
    # A describer notices the larger things first, though not always.
    chosen = sorted(subjects, key=lambda s: -_area(s) * rng.uniform(0.25, 1))[:named]
    # Of three groups, often only one stands in the same relation to both of the others.
    chosen.sort(key=lambda s: not relations(s, [other for other in chosen if other is not s]))
    phrases = [noun_phrase(subject, detail, rng) for subject in chosen]
    between = relations(chosen[0], chosen[1:])
    if named > 1 and (not between or rng.random() < 0.2):
        return _opening(chosen[0], rng) + _listed(phrases)
    rest = f" {rng.choice(between)} {_listed(phrases[1:])}" if between else ""
    verb = chosen[0].habits.verb
    if verb and rng.random() < 0.35:
        be = f" {chosen[0].be}" if rng.random() < 0.35 else ""
        return f"{phrases[0]}{be} {verb}{rest}"
    if rest and rng.random() < 0.1:
        return f"{phrases[0]} {chosen[0].be}{rest}"
    return _opening(chosen[0], rng) + phrases[0] + rest


def _area(subject: Subject) -> int:
    return sum((x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in subject.boxes)


def _opening(first: Subject, rng: Random) -> str:
    return rng.choices(("", f"there {first.be} ", "a drawing of "), weights=(16, 3, 1))[0]


def _listed(phrases: list[str]) -> str:
    *most, last = phrases
    return f"{', '.join(most)} and {last}" if most else last


def noun_phrase(subject: Subject, detail: _Detail, rng: Random) -> str:
    attributes = ((subject.size, detail.size), (subject.colour, detail.colour))
    words = [word for word, chance in attributes if rng.random() < chance and word]
    count = len(subject.boxes)
    if count == 1:
        phrase = " ".join([*words, subject.kind])
        return f"{'an' if phrase[0] in 'aeiou' else 'a'} {phrase}"
    number = _NUMBERS[count] if rng.random() < detail.count else "some"
    return " ".join([number, *words, subject.noun])


def relations(subject: Subject, others: list[Subject]) -> list[str]:
    """The prepositions that hold between the subject and every one of the others."""
    options = [_prepositions(subject.box, other.box) for other in others]
    return [word for word in options[0] if all(word in o for o in options)] if options else []


def _prepositions(a: Box, b: Box) -> tuple[str, ...]:
    """How a stands to b. A word listed twice is used twice as often."""
    across = min(a[2], b[2]) - max(a[0], b[0])  # Overlap; a gap if negative.
    down = min(a[3], b[3]) - max(a[1], b[1])
    if down <= 0 < across:
        return ("above", "above", "over") if a[1] < b[1] else ("below", "below", "under")
    if across > -_NEAR and down > min(a[3] - a[1], b[3] - b[1]) / 2:
        return ("next to", "next to", "beside")
    return ("near",) if min(across, down) > -_NEAR / 2 else ()
