"""The scores that papers publish. A scorer that cannot run is noted, and the others still do."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from raycap.errors import RaycapError
from raycap.jvm.runtime import TooSlow
from raycap.metrics.bootstrap import Counts, averaged, scores_of
from raycap.metrics.endings import ends_badly
from raycap.metrics.meteor import meteor
from raycap.metrics.ngrams import NgramIndex, Words
from raycap.metrics.ptb import ptb_tokenize
from raycap.metrics.rouge import rouge_l
from raycap.metrics.spice import spice
from raycap.progress import say
from raycap.text.tokens import NORMALISER_VERSION, normalise

METRICS = ("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "METEOR", "ROUGE_L", "CIDEr", "SPICE")
JAVA_TOOLS = ("PTB", "METEOR", "SPICE")

_Corpus = tuple[list[list[str]], list[list[list[str]]]]  # Candidates, and their references.


@dataclass
class Measures:
    """Sections are `test`, `without_a`, `spice` and `captions`."""

    tokenizer: str = f"raycap-{NORMALISER_VERSION}"
    scores: dict[str, float | None] = field(default_factory=dict)  # By section.name.
    counts: Counts = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # By tool: the cause and the mend.

    def add(self, name: str, rows: np.ndarray) -> None:
        self.counts[name] = rows
        for score, value in scores_of(name, rows.sum(0)).items():
            self.scores[score] = None if np.isnan(value) else float(value)

    def section(self, section: str) -> dict[str, float | None]:
        pairs = ((name.partition("."), value) for name, value in self.scores.items())
        found = {name: value for (start, _, name), value in pairs if start == section}
        return {name: found[name] for name in (*METRICS, *found) if name in found}

    @contextlib.contextmanager
    def trying(self, tool: str) -> Iterator[None]:
        try:
            yield
        except TooSlow as error:
            self.missing[tool] = f"{error} Allow more with evaluate.time_limit or --time-limit."
        except RaycapError as error:
            self.missing[tool] = str(error)


def measure(
    candidates: Sequence[str],
    references: Sequence[Sequence[str]],
    tools: Collection[str] = JAVA_TOOLS,
    time_limit: float | None = None,
    without_a: bool = True,
) -> Measures:
    """`time_limit` is for each tool. By default it is ten minutes and a second for each caption."""
    measures = Measures()
    seconds = time_limit or 600 + len(candidates) + sum(map(len, references))
    corpora = {"test": _tokenized(candidates, references, measures, "PTB" in tools, seconds)}
    guesses, truths = corpora["test"]
    if without_a:
        bare = [list(map(_without_a, group)) for group in truths]
        corpora["without_a"] = list(map(_without_a, guesses)), bare
    for section, corpus in corpora.items():
        _add_overlaps(measures, section, *corpus)
    if "METEOR" in tools:
        with measures.trying("METEOR"), meteor(seconds) as scorer:
            say("score: METEOR")
            for section, corpus in corpora.items():
                name = f"{section}.METEOR"
                measures.scores[name], measures.counts[name] = scorer.score(*corpus)
    if "SPICE" in tools:
        with measures.trying("SPICE"):
            for name, values in spice(guesses, truths, seconds).items():
                measures.add(f"{'test' if name == 'SPICE' else 'spice'}.{name}", averaged(values))
    # Summed over images, these shares count each distinct caption once.
    copies = Counter(candidates)
    measures.add("captions.unique", averaged(np.array([1 / copies[text] for text in candidates])))
    measures.add("captions.mean_length", averaged(np.array(list(map(len, guesses)))))
    measures.add("captions.bad_endings", averaged(np.array(list(map(ends_badly, candidates)))))
    return measures


def _tokenized(
    candidates: Sequence[str],
    references: Sequence[Sequence[str]],
    measures: Measures,
    ptb: bool,
    seconds: float,
) -> _Corpus:
    texts = [*candidates, *itertools.chain.from_iterable(references)]
    words: Iterator[list[str]] = map(normalise, texts)
    if ptb:
        with measures.trying("PTB"):
            words, measures.tokenizer = iter(ptb_tokenize(texts, seconds)), "PTB"
    guesses, *truths = (list(itertools.islice(words, len(x))) for x in [candidates, *references])
    return guesses, truths


def _add_overlaps(
    measures: Measures, section: str, guesses: Sequence[Words], truths: Sequence[Sequence[Words]]
) -> None:
    bleu, cider = NgramIndex(truths).compare(guesses)
    measures.add(f"{section}.Bleu", bleu)
    measures.add(f"{section}.ROUGE_L", averaged(np.array(list(map(rouge_l, guesses, truths)))))
    measures.add(f"{section}.CIDEr", averaged(cider))


def _without_a(words: list[str]) -> list[str]:
    return [word for word in words if word != "a"]
