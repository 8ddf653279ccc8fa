"""Constituency trees in Penn Treebank brackets, and their lowest-level noun phrases."""

import re
from dataclasses import dataclass, field

from raycap.text.decompose import Span
from raycap.text.tokens import tokenize

_ESCAPES = {"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}"}
BRACKET_ESCAPES = {bracket: escape for escape, bracket in _ESCAPES.items()}
_NOUN_PHRASE = re.compile(r"N[PX]($|[-=])")
_ITEM = re.compile(
    r"\(\s*(?P<tag>[^\s()]+)\s+(?P<leaf>[^\s()]+)\s*\)|\(\s*(?P<label>[^\s()]*)|\)|[^\s()]+"
)


@dataclass
class Tree:
    """What decomposition needs of a tree: tokens, their tags and the lowest-level NPs."""

    tokens: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    phrases: list[Span] = field(default_factory=list)

    def add_leaf(self, tag: str, leaf: str) -> None:
        if tag == "-NONE-":  # a treebank's trace, not a word
            return
        tokens = tokenize(_ESCAPES.get(leaf, leaf).replace("\\/", "/"))
        self.tokens += tokens
        self.tags += [tag] * len(tokens)

    def close_phrase(self, label: str, start: int) -> None:
        """Record the phrase from `start` to the latest leaf, if it is an NP with none below."""
        has_one_below = bool(self.phrases) and self.phrases[-1][0] >= start
        if _NOUN_PHRASE.match(label) and not has_one_below and start < len(self.tokens):
            self.phrases.append((start, len(self.tokens)))


def read_tree(text: str) -> Tree:
    """Read one bracketed tree. Raises ValueError with the cause."""
    if not text.lstrip().startswith("("):
        raise ValueError("it does not start with '('")
    tree = Tree()
    open_phrases: list[tuple[str, int]] = []
    for item in _ITEM.finditer(text):
        if item["leaf"]:
            tree.add_leaf(item["tag"], item["leaf"])
        elif item["label"] is not None:
            open_phrases.append((item["label"], len(tree.tokens)))
        elif item[0] != ")":
            raise ValueError(f"the word {item[0][:40]!r} has no tag of its own")
        elif open_phrases:
            tree.close_phrase(*open_phrases.pop())
        if not open_phrases and text[item.end() :].strip():
            raise ValueError("text follows its last closing bracket")
    if open_phrases:
        raise ValueError("a closing bracket is missing")
    return tree
