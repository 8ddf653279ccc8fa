"""Noun phrases from constituency trees: reading and repairing them, and the parsers that make them.

A parser's phrases are repaired where "the last word is the object" is wrong. They are added where
it left one out, joined where it cut one in two, and then cut where it ran two together.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from cachetools import LRUCache

from raycap.jvm import JavaProcess, class_path, require_jars
from raycap.text import lexicon
from raycap.text.decompose import Chunks, Parser, Span
from raycap.text.tokens import normalise_token, tokenize

_ESCAPES = {"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}"}
_ESCAPED = {bracket: escape for escape, bracket in _ESCAPES.items()}
_NOUN_PHRASE = re.compile(r"N[PX]($|[-=])")
_ITEM = re.compile(
    r"\(\s*(?P<tag>[^\s()]+)\s+(?P<leaf>[^\s()]+)\s*\)|\(\s*(?P<label>[^\s()]*)|\)|[^\s()]+"
)

_JOINERS = lexicon.CONJUNCTIONS | {",", ";", ".", ":"}
_ALWAYS_OUTSIDE = lexicon.AUXILIARIES | {"while", "whilst"}
_INSIDE_TAGS = ("NN", "JJ", "CD")

# Longer text is parsed in pieces: a PCFG's time is cubic, and stanza's trees are recursive.
_MAX_TOKENS = 100
# About 40 MB. Stock captions repeat a great deal, and a parse costs up to 0.1 s.
_CACHED_PARSES = 50_000

_MODELS = "edu/stanford/nlp/models"
_PCFG = (
    "edu.stanford.nlp.parser.lexparser.LexicalizedParser -encoding UTF-8 -sentences newline "
    f"-tokenized -outputFormat oneline {_MODELS}/lexparser/englishPCFG.ser.gz -"
)
# Without graphs of dependencies, which take most of the time.
_SHIFT_REDUCE = (
    "edu.stanford.nlp.pipeline.StanfordCoreNLP -annotators tokenize,pos,parse "
    f"-parse.model {_MODELS}/srparser/englishSR.ser.gz -tokenize.whitespace -ssplit.eolonly "
    "-parse.buildgraphs false -outputFormat json -output.prettyPrint false"
)
_SENTENCE_TIMEOUT = 300  # The first one also waits for the models to load.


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


def repair_phrases(tree: Tree) -> Chunks:
    """A tree's normalised words, and its repaired noun phrases as spans of them."""
    caption = _Caption(tree)
    joined = caption.join(caption.add_missing(tree.phrases))
    pieces = [piece for span in joined for piece in caption.cut(*span)]
    # Punctuation normalises to nothing, so spans of tokens shrink to spans of words.
    words = list(map(normalise_token, tree.tokens))
    words_before = list(accumulate(map(bool, words), initial=0))
    spans = [(words_before[start], words_before[end]) for start, end in pieces]
    return list(filter(None, words)), [(start, end) for start, end in spans if start < end]


class _Caption:
    def __init__(self, tree: Tree) -> None:
        # The blank sentinel makes both index -1 and the index past the last token safe.
        self.words = [token.lower() for token in tree.tokens] + [""]
        self.tags = [*tree.tags, ""]

    def add_missing(self, phrases: list[Span]) -> list[Span]:
        """In "(NP a man (S riding (NP a horse)))", "a man" is in no lowest-level NP."""
        ends = dict(phrases)
        found, index = [], 0
        while index < len(self.words):
            end = ends.get(index, index + 1)
            if index not in ends and self.words[index] in lexicon.ARTICLES:
                while end not in ends and self.tags[end].startswith(_INSIDE_TAGS):
                    end += 1
                if self.words[end] not in lexicon.DETERMINERS:  # "a straw [hat]"
                    end = ends.get(end, end)
            if index in ends or end > index + 1:
                found.append((index, end))
            index = end
        return found

    def join(self, phrases: list[Span]) -> list[Span]:
        joined: list[Span] = []
        for number, (start, end) in enumerate(phrases, 1):
            if joined and self._continues(joined[-1], start):
                start = joined.pop()[0]
            limit = phrases[number][0] if number < len(phrases) else len(self.words) - 1
            if self._is_possessive(end - 1):
                end = self._end_of_possession(end, limit)
            elif end < limit and self._lost_its_noun(start, end):
                end += 1
            joined.append((start, end))
        return joined

    def cut(self, start: int, end: int) -> Iterator[Span]:
        for index in range(start, end):
            if self._is_outside(start, index, end):
                yield start, index
                start = index + 1
            elif self.words[index] in lexicon.ARTICLES and self._follows_noun(start, index):
                yield start, index
                start = index
        yield start, end

    def _continues(self, previous: Span, start: int) -> bool:
        """Whether the phrase at `start` is the rest of "[a black] and [white dog]"."""
        gap = self.words[previous[1] : start]
        last = previous[1] - 1
        if self.words[start] in lexicon.DETERMINERS:
            return False
        if not gap:
            return self._is_possessive(last) or (last > previous[0] and self._is_colour(last))
        if len(gap) == 1 and gap[0].endswith("ed"):  # "[a dark] haired [boy]"
            return last > previous[0] and self.words[last] in lexicon.MODIFIERS
        return gap in (["and"], [","]) and self._is_colour(last) and self._is_colour(start)

    def _lost_its_noun(self, start: int, end: int) -> bool:
        """Whether this is "[a plastic] bag", with the noun taken for a verb."""
        return (
            self.words[start] in lexicon.ARTICLES
            and self.words[end - 1] in lexicon.MODIFIERS
            and self.tags[end] in ("NN", "VB", "VBP", "VBD", "VBN")
            and self.words[end] not in lexicon.AUXILIARIES
            and not self.words[end].endswith("ed")
        )

    def _end_of_possession(self, start: int, limit: int) -> int:
        """In "[the man 's] red hat", the words for the thing owned are in no lowest-level NP."""
        end = start
        for index in range(start, limit):
            if self.tags[index].startswith(_INSIDE_TAGS):
                end = index + 1
            elif self._follows_noun(start, index) or self.tags[index] not in ("CC", "VBN", "VBG"):
                break
        return end

    def _is_outside(self, start: int, index: int, end: int) -> bool:
        """Whether a token belongs outside the phrase that runs from `start` to `end`."""
        word = self.words[index]
        if word in _JOINERS:
            return self._joins_nouns(start, index, end)
        if word in _ALWAYS_OUTSIDE:
            return True
        if index == start:
            return word == "wearing" or word == "holding"
        if not self._follows_noun(start, index):
            return False
        if word in lexicon.TRAILERS:
            return index == end - 1 or self.words[index - 1] in lexicon.ACTOR | lexicon.ACTORS
        return word in lexicon.PREPOSITIONS or self._is_verb(start, index, end)

    def _joins_nouns(self, start: int, index: int, end: int) -> bool:
        if index in (start, end - 1) or self.words[index + 1] in lexicon.DETERMINERS:
            return True
        # Adjectives need a noun after them; "in black and white" has none.
        return self._follows_noun(start, index) or (index == end - 2 and self.words[index] != ",")

    def _is_verb(self, start: int, index: int, end: int) -> bool:
        """Whether a word that follows a noun is a verb that the parser took for a noun."""
        word, before = self.words[index], self.words[index - 1]
        is_last = index == end - 1
        after_actor = before in lexicon.ACTOR or before in lexicon.ACTORS
        if _is_ing_verb(word):
            return is_last or after_actor or word not in lexicon.ING_MODIFIERS
        if word in lexicon.VERBS:
            return after_actor or self.words[start] in ("a", "an", "one")
        if word in lexicon.VERB:
            return before in lexicon.ACTORS
        if word in lexicon.PARTICIPLES:
            return is_last
        # "A man polishes": the singular article rules out a plural noun.
        is_plural = self.tags[index] == "NNS" and word.endswith("s")
        is_single = before in lexicon.ACTOR and before not in ("couple", "baby")
        return is_plural and is_single and self.words[start] in ("a", "an")

    def _follows_noun(self, start: int, index: int) -> bool:
        if index == start:
            return False
        word = self.words[index - 1]
        if word in lexicon.NOUNS or word in lexicon.ACTOR or word in lexicon.ACTORS:
            return True
        return self.tags[index - 1].startswith("NN") and word not in lexicon.MODIFIERS

    def _is_colour(self, index: int) -> bool:
        return self.words[index] in lexicon.COLOURS

    def _is_possessive(self, index: int) -> bool:
        return self.tags[index] == "POS"


def _is_ing_verb(word: str) -> bool:
    # A stem needs a vowel, which rules out "ring", "swing" and "string".
    has_stem = any(letter in "aeiouy" for letter in word[:-3])
    return word.endswith("ing") and has_stem and word not in lexicon.ING_NOUNS


class TreeParser(Parser):
    """What the constituency parsers share: cutting long text, repairs, and a cache of parses."""

    def __init__(self, cached: int = _CACHED_PARSES) -> None:
        self._cache: LRUCache[tuple[str, ...], Tree] = LRUCache(cached)

    def trees(self, sentences: list[list[str]]) -> list[Tree]:
        """A tree for each sentence, with a tag for each of its tokens. None is empty."""
        raise NotImplementedError

    def chunk_all(self, captions: Sequence[list[str]]) -> list[Chunks]:
        cut = list(map(_split_long, captions))
        distinct = dict.fromkeys(piece for pieces in cut for piece in pieces)
        known = {piece: self._cache[piece] for piece in distinct if piece in self._cache}
        if new := [piece for piece in distinct if piece not in known]:
            known.update(zip(new, self.trees(list(map(list, new))), strict=True))
        self._cache.update(known)
        return [repair_phrases(_join_trees(pieces, known)) for pieces in cut]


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


class CoreNLPParser(TreeParser):
    """Stanford CoreNLP: the paper's PCFG parser, or its faster shift-reduce parser.

    It runs behind a pipe, because the CoreNLP server would listen on every network interface.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self._is_pcfg = name == "corenlp"
        program = _PCFG if self._is_pcfg else _SHIFT_REDUCE
        jars = class_path(require_jars(name))
        self._process = JavaProcess("CoreNLP", ["-Xmx2G", *jars, *program.split()])

    def trees(self, sentences: list[list[str]]) -> list[Tree]:
        return list(map(self._tree, sentences))

    def _tree(self, tokens: list[str]) -> Tree:
        # The space keeps the caption "q" from ending CoreNLP's shell.
        line = " ".join(_ESCAPED.get(token, token) for token in tokens) + " "
        is_complete = (lambda answer: answer.endswith(b"\n")) if self._is_pcfg else _is_json
        text = self._process.query(line, is_complete, _SENTENCE_TIMEOUT)
        if not self._is_pcfg:
            sentences = json.loads(text)["sentences"]
            text = sentences[0].get("parse", "") if sentences else ""
        with contextlib.suppress(ValueError):
            tree = read_tree(text)
            if len(tree.tags) == len(tokens):
                return tree
        # It found no parse, so there are no phrases but those that the repairs add.
        return Tree(tokens, ["X"] * len(tokens))


def _is_json(answer: bytes) -> bool:
    """Whether the answer is complete. CoreNLP prints no line break after JSON."""
    try:
        json.loads(answer)
    except ValueError:
        return False
    return True
