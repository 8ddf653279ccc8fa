"""What a decoder reads in the place of a word that it does not know, such as a name.

A model with rare words never saw the unknown token. So it reads a word of the same kind, and the
search finds where one is likely. The kinds are English; in another language any word may stand in.
"""

from functools import lru_cache

from raycap.models.generation.constrained_search import Choice
from raycap.models.skeleton_key.vocabulary import UNKNOWN, Vocabulary
from raycap.text import lexicon
from raycap.text.word_counts import FUNCTION_WORDS

_GROUPS = lexicon.ACTORS | {"couple", "crowd", "family", "group"}
_NO_NOUNS = lexicon.VERB | lexicon.VERBS | lexicon.TRAILERS | {"off", "out", "front", "as", "it"}
_NUMBERS = frozenset({"one", "two", "three", "four", "five", "six", "many", "each"})
NOUNS = "actor", "group", "thing"


def kind_of(word: str) -> str:
    if word in FUNCTION_WORDS or word in _NO_NOUNS:
        return "other"
    if word in _NUMBERS or word.isdigit():
        return "number"
    if word in lexicon.MODIFIERS:
        return "modifier"
    if word in _GROUPS:
        return "group"
    if word in lexicon.ACTOR:
        return "actor"
    if len(word) > 5 and word.endswith(("ing", "ed")) and word not in lexicon.ING_NOUNS:
        return "participle"
    return "thing"


@lru_cache(maxsize=32)
def stand_ins(vocabulary: Vocabulary, *kinds: str) -> Choice:
    """The whole words of those kinds, and the unknown token if the model has learnt it."""
    own = [word for word in vocabulary.words if kind_of(word) in kinds]
    words = own or [word for word in vocabulary.words if word not in FUNCTION_WORDS]
    return (*vocabulary.encode(words), *[UNKNOWN] * (not vocabulary.rare or not words))
