"""True paragraphs of three to six sentences, which go through a scene from left to right."""

from random import Random

from raycap.data.scenes.captions import USUAL, Subject, noun_phrase, relations
from raycap.data.scenes.kinds import CATALOGUE, Place
from raycap.data.scenes.pen import SIDE

PARAGRAPHS_PER_SCENE = 2

_FEWEST_SENTENCES = 3
_SIDES = ("on the left", "in the middle", "on the right")
_PLACES = {
    Place.SKY: "in the sky",
    Place.GROUND: "on the ground",
    Place.SURFACE: "on the water",
    Place.WATER: "in the water",
}


def narrate(subjects: list[Subject], rng: Random) -> list[str]:
    """Each paragraph names every group."""
    ordered = sorted(subjects, key=_middle)
    return [_paragraph(ordered, rng) for _ in range(PARAGRAPHS_PER_SCENE)]


def _paragraph(subjects: list[Subject], rng: Random) -> str:
    sentences = []
    for number, subject in enumerate(subjects):
        sentences.append(_introduction(subject, subjects[:number], rng))
        if rng.random() < 0.4 or (number == 0 and len(subjects) < _FEWEST_SENTENCES):
            sentences.append(_remark(subject, rng))
    if len(sentences) < _FEWEST_SENTENCES:
        sentences.append(rng.choice(("there is nothing else", "nothing else is in the picture")))
    return " ".join(f"{sentence.capitalize()}." for sentence in sentences)


def _introduction(subject: Subject, earlier: list[Subject], rng: Random) -> str:
    places = [_SIDES[int(3 * _middle(subject) / SIDE)]]
    if subject.kind in CATALOGUE:  # Any other may be a moon or a whale.
        places += [_PLACES[subject.habits.place]] * 2
    places += [
        f"{word} the {one.noun}" for one in earlier[-1:] for word in relations(subject, [one])
    ]
    phrase, where = noun_phrase(subject, USUAL, rng), rng.choice(places)
    if subject.habits.verb and rng.random() < 0.6:
        return f"{phrase} {subject.be} {subject.habits.verb} {where}"
    return f"there {subject.be} {phrase} {where}"


def _remark(subject: Subject, rng: Random) -> str:
    colour = f" and {subject.colour}" if subject.colour and rng.random() < 0.5 else ""
    return f"the {subject.noun} {subject.be} {subject.size}{colour}"


def _middle(subject: Subject) -> float:
    return (subject.box[0] + subject.box[2]) / 2
