"""Write true captions and paragraphs from the kinds, colours, sizes and boxes that were drawn.

Each caption picks how many groups it names and, separately, how fully it describes them, so
that the skeleton's length and the number of attributes vary independently.
"""

from dataclasses import dataclass, field
from random import Random

from raycap.data.scenes.kinds import CATALOGUE, Kind
from raycap.data.scenes.strokes import SIDE, Box, Sketch
from raycap.text.lexicon import plural

CAPTIONS_PER_SCENE = 5
PARAGRAPHS_PER_SCENE = 2

_NUMBERS = {2: "two", 3: "three"}
_NEAR = 48  # pixels between two boxes
_MIN_SENTENCES = 3
_SIDES = ("on the left", "in the middle", "on the right")


@dataclass(frozen=True)
class Group:
    """All the objects of one kind in a scene, to which one noun phrase refers."""

    kind: str
    spec: Kind
    colour: str | None  # None if the whole scene is black: then captions name no colour.
    size: str
    sketches: list[Sketch]
    boxes: list[Box] = field(default_factory=list)  # Once the sketches are drawn.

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
_USUAL = _Detail(count=0.85, size=0.15, colour=0.95)
_FULL = _Detail(count=1.0, size=1.0, colour=1.0)


def make_captions(subjects: list[Group], rng: Random) -> list[str]:
    """Captions in random order, one of which gives every group with all its attributes."""
    captions = [_caption(subjects, len(subjects), _FULL, rng)]
    while len(captions) < CAPTIONS_PER_SCENE:
        named = rng.choices(range(1, len(subjects) + 1), weights=(1, 3, 3)[: len(subjects)])[0]
        detail = rng.choices((_BARE, _USUAL, _FULL), weights=(2, 7, 1))[0]
        caption = _caption(subjects, named, detail, rng)
        if caption not in captions:
            captions.append(caption)
    rng.shuffle(captions)
    return captions


def _caption(subjects: list[Group], named: int, detail: _Detail, rng: Random) -> str:
    # A describer notices the larger things first, though not always.
    chosen = sorted(subjects, key=lambda s: -_area(s) * rng.uniform(0.25, 1))[:named]
    # Of three groups, often only one stands in the same relation to both of the others.
    chosen.sort(key=lambda s: not relations(s, [other for other in chosen if other is not s]))
    phrases = [noun_phrase(subject, detail, rng) for subject in chosen]
    between = relations(chosen[0], chosen[1:])
    if named > 1 and (not between or rng.random() < 0.2):
        return _opening(chosen[0], rng) + _join_with_and(phrases)
    rest = f" {rng.choice(between)} {_join_with_and(phrases[1:])}" if between else ""
    verb = chosen[0].spec.verb
    if verb and rng.random() < 0.35:
        be = f" {chosen[0].be}" if rng.random() < 0.35 else ""
        return f"{phrases[0]}{be} {verb}{rest}"
    if rest and rng.random() < 0.1:
        return f"{phrases[0]} {chosen[0].be}{rest}"
    return _opening(chosen[0], rng) + phrases[0] + rest


def _area(subject: Group) -> int:
    return sum((x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in subject.boxes)


def _opening(first: Group, rng: Random) -> str:
    return rng.choices(("", f"there {first.be} ", "a drawing of "), weights=(16, 3, 1))[0]


def _join_with_and(phrases: list[str]) -> str:
    *rest, last = phrases
    return f"{', '.join(rest)} and {last}" if rest else last


def noun_phrase(subject: Group, detail: _Detail, rng: Random) -> str:
    attributes = ((subject.size, detail.size), (subject.colour, detail.colour))
    words = [word for word, chance in attributes if rng.random() < chance and word]
    count = len(subject.boxes)
    if count == 1:
        phrase = " ".join([*words, subject.kind])
        return f"{'an' if phrase[0] in 'aeiou' else 'a'} {phrase}"
    number = _NUMBERS[count] if rng.random() < detail.count else "some"
    return " ".join([number, *words, subject.noun])


def relations(subject: Group, others: list[Group]) -> list[str]:
    """The prepositions that hold between the subject and every one of the others."""
    options = [_prepositions(subject.box, other.box) for other in others]
    return [word for word in options[0] if all(word in o for o in options)] if options else []


def _prepositions(a: Box, b: Box) -> tuple[str, ...]:
    """The prepositions true of a relative to b. One listed twice is used twice as often."""
    across = min(a[2], b[2]) - max(a[0], b[0])  # Overlap; a gap if negative.
    down = min(a[3], b[3]) - max(a[1], b[1])
    if down <= 0 < across:
        return ("above", "above", "over") if a[1] < b[1] else ("below", "below", "under")
    if across > -_NEAR and down > min(a[3] - a[1], b[3] - b[1]) / 2:
        return ("next to", "next to", "beside")
    return ("near",) if min(across, down) > -_NEAR / 2 else ()


def make_paragraphs(subjects: list[Group], rng: Random) -> list[str]:
    """Paragraphs of three to six sentences, which name every group from left to right."""
    ordered = sorted(subjects, key=_middle)
    return [_paragraph(ordered, rng) for _ in range(PARAGRAPHS_PER_SCENE)]


def _paragraph(subjects: list[Group], rng: Random) -> str:
    sentences = []
    for number, subject in enumerate(subjects):
        sentences.append(_introduction(subject, subjects[:number], rng))
        if rng.random() < 0.4 or (number == 0 and len(subjects) < _MIN_SENTENCES):
            colour = f" and {subject.colour}" if subject.colour and rng.random() < 0.5 else ""
            sentences.append(f"the {subject.noun} {subject.be} {subject.size}{colour}")
    if len(sentences) < _MIN_SENTENCES:
        sentences.append(rng.choice(("there is nothing else", "nothing else is in the picture")))
    return " ".join(f"{sentence.capitalize()}." for sentence in sentences)


def _introduction(subject: Group, earlier: list[Group], rng: Random) -> str:
    places = [_SIDES[int(3 * _middle(subject) / SIDE)]]
    if subject.kind in CATALOGUE:  # Other kinds have no known place: think of a moon or a whale.
        places += [subject.spec.place.phrase] * 2
    places += [
        f"{word} the {one.noun}" for one in earlier[-1:] for word in relations(subject, [one])
    ]
    phrase, where = noun_phrase(subject, _USUAL, rng), rng.choice(places)
    if subject.spec.verb and rng.random() < 0.6:
        return f"{phrase} {subject.be} {subject.spec.verb} {where}"
    return f"there {subject.be} {phrase} {where}"


def _middle(subject: Group) -> float:
    return (subject.box[0] + subject.box[2]) / 2
