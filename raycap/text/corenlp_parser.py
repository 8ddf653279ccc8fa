"""Decomposition by Stanford CoreNLP: the paper's PCFG parser, or its faster shift-reduce parser.

It runs behind a pipe, because the CoreNLP server would listen on every network interface.
"""

import contextlib
import json
import time

from raycap.jvm import JavaProcess, class_path, require_jars
from raycap.text.tree_parser import TreeParser
from raycap.text.trees import BRACKET_ESCAPES, Tree, read_tree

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


class CoreNLPParser(TreeParser):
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
        line = " ".join(BRACKET_ESCAPES.get(token, token) for token in tokens) + " "
        deadline = time.monotonic() + _SENTENCE_TIMEOUT
        if self._is_pcfg:
            text = self._process.query(line, lambda answer: answer.endswith(b"\n"), deadline)
        else:
            sentences = json.loads(self._process.query(line, _is_json, deadline))["sentences"]
            text = sentences[0].get("parse", "") if sentences else ""
        with contextlib.suppress(ValueError):
            if len((tree := read_tree(text)).tags) == len(tokens):
                return tree
        # It found no parse, so there are no phrases but those that the repairs add.
        return Tree(tokens, ["X"] * len(tokens))


def _is_json(answer: bytearray) -> bool:
    """Whether the answer is complete. CoreNLP prints no line break after JSON."""
    try:
        json.loads(answer)
    except ValueError:
        return False
    return True
