"""English attributes that follow their noun: "a man in a red shirt", and "a cup of coffee".

A parser leaves them in the skeleton, where the attribute dial cannot reach them. The word lists
are model-written.
"""

from raycap.text.decompose import Decomposition
from raycap.text.lexicon import ACTOR, ACTORS, COLOURS, plural


def _nouns(text: str) -> frozenset[str]:
    return frozenset(form for word in text.split() for form in (word, plural(word)))


_LINKS = frozenset({"in", "wearing", "with", "dressed"})
_WORN = COLOURS | _nouns(
    """shirt t-shirt tshirt sweatshirt sweater jacket coat vest hoodie top tank blouse dress skirt
    suit swimsuit wetsuit snowsuit bikini trunks shorts pants jeans trousers overalls uniform jersey
    outfit costume clothes clothing gear attire robe gown apron pajamas leotard hat cap helmet
    beanie headband bandanna bandana scarf tie mask glove boot shoe sneaker sandal sock sunglasses
    glasses goggles backpack collar harness muzzle hair beard mustache moustache mohawk ponytail
    pigtail dreadlock tattoo piercing earring necklace fur spot stripe marking"""
)
_WEARERS = ACTOR | ACTORS
# Here the second noun is the thing, and "a cup of" says how much of it.
_AMOUNTS = _nouns(
    """cup glass bottle mug can bowl plate tray box bag basket bucket piece slice loaf pile stack
    heap bunch bouquet pair couple group crowd herd flock pack team row line body patch stretch"""
)
WORDS = _LINKS | _WORN | _AMOUNTS | {"and", "of"}  # All that may leave the skeleton.


def with_trailing_attributes(parts: Decomposition) -> Decomposition:
    """Such words join the attributes of the next skeleton word, so a sentence's last ones stay."""
    skeleton, moved = parts.skeleton, set[int]()
    for place, word in enumerate(skeleton):
        if word in _WEARERS:
            span = range(place + 1, _end_of_clothes(skeleton, place + 1))
        elif word in _AMOUNTS and skeleton[place + 1 : place + 2] == ["of"]:
            span = range(place, place + 2)
        else:
            continue
        if span.stop < len(skeleton):
            moved.update(span)
    if not moved:
        return parts
    result, waiting = Decomposition([], []), list[str]()
    for place, (word, attributes) in enumerate(zip(skeleton, parts.attributes, strict=True)):
        if place in moved:
            waiting += [*attributes, word]
        else:
            result.skeleton.append(word)
            result.attributes.append(waiting + attributes)
            waiting = []
    return result


def _end_of_clothes(skeleton: list[str], start: int) -> int:
    """The place after "in shirt and jeans", or `start` if no such phrase begins there."""
    end = start
    for place in range(start, len(skeleton)):
        word = skeleton[place]
        if word in _WORN and place > start:
            end = place + 1
        elif word not in _LINKS and (word != "and" or place == start):
            break
    return end
