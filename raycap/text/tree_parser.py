"""What the constituency parsers share: cutting long text, repairs, and a cache of parses."""

from collections import OrderedDict
from collections.abc import Sequence

from raycap.text.decompose import Decomposition, Span, decompose
from raycap.text.repairs import repair_phrases
from raycap.text.tokens import tokenize
from raycap.text.trees import Tree

# Longer text is parsed in pieces: a PCFG's time is cubic, and stanza's trees are recursive.
_MAX_TOKENS = 100
# About 40 MB. Stock captions repeat a great deal, and a parse costs up to 0.1 s.
_CACHED_PARSES = 50_000


class TreeParser:
    def __init__(self, cached: int = _CACHED_PARSES) -> None:
        self._cache: OrderedDict[tuple[str, ...], Tree] = OrderedDict()
        self._cached = cached

    def trees(self, sentences: list[list[str]]) -> list[Tree]:
        """A tree for each sentence, with a tag for each of its tokens. None is empty."""
        raise NotImplementedError

    def parse(self, captions: Sequence[str]) -> list[Decomposition]:
        return [decompose(*chunks) for chunks in self.chunk_all(list(map(tokenize, captions)))]

    def chunk_all(self, captions: Sequence[list[str]]) -> list[tuple[list[str], list[Span]]]:
        cut = list(map(_split_long, captions))
        known = self._look_up([piece for pieces in cut for piece in pieces])
        return [repair_phrases(_join_trees(pieces, known)) for pieces in cut]

    def _look_up(self, pieces: list[tuple[str, ...]]) -> dict[tuple[str, ...], Tree]:
        known = {piece: self._cache.pop(piece) for piece in pieces if piece in self._cache}
        if new := [piece for piece in dict.fromkeys(pieces) if piece not in known]:
            known.update(zip(new, self.trees(list(map(list, new))), strict=True))
        self._cache.update(known)
        while len(self._cache) > self._cached:
            self._cache.popitem(last=False)
        return known


def _split_long(tokens: list[str]) -> list[tuple[str, ...]]:
    """Cut text that is too long, after a full stop where there is one."""
    pieces, start = [], 0
    while start < len(tokens):
        end = start + _MAX_TOKENS
        if end < len(tokens):
            end = next((i for i in range(end, start, -1) if tokens[i - 1] == "."), end)
        pieces.append(tuple(tokens[start:end]))
        start = end
    return pieces


def _join_trees(pieces: list[tuple[str, ...]], trees: dict[tuple[str, ...], Tree]) -> Tree:
    whole = Tree()
    for piece in pieces:
        offset = len(whole.tokens)
        # Take only tags and phrases from the parser, which may have altered the tokens.
        whole.tokens += piece
        whole.tags += trees[piece].tags
        whole.phrases += [(start + offset, end + offset) for start, end in trees[piece].phrases]
    return whole
