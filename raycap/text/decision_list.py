"""A decision list (Yarowsky 1994): the most specific context that has a rule decides."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self


class Example(NamedTuple):
    contexts: Sequence[str]  # One for each level, from general to specific.
    label: str
    default: str  # The answer where no rule applies.
    support: int  # A rule must mend this many more examples than it spoils.


@dataclass(frozen=True)
class DecisionList:
    """It keeps only the rules that correct more general ones, so it is small."""

    levels: list[dict[str, str]] = field(default_factory=list)

    @classmethod
    def learn(cls, examples: Sequence[Example]) -> Self:
        answers, levels = [example.default for example in examples], []
        for contexts in zip(*(example.contexts for example in examples), strict=True):
            levels.append(rules := _corrections(examples, contexts, answers))
            answers = list(map(rules.get, contexts, answers))
        return cls(levels)

    def __call__(self, contexts: Sequence[str], default: str) -> str:
        for rules, context in zip(self.levels, contexts, strict=False):
            default = rules.get(context, default)
        return default


def _corrections(
    examples: Sequence[Example], contexts: Sequence[str], answers: Sequence[str]
) -> dict[str, str]:
    # Not a list: its many tuples would keep the garbage collector busy for seconds.
    rows = partial(zip, contexts, examples, answers, strict=True)
    wrong = {context for context, example, answer in rows() if example.label != answer}
    labels: defaultdict[str, Counter[str]] = defaultdict(Counter)
    right, support = Counter[str](), dict[str, int]()
    for context, example, answer in rows():
        if context in wrong:
            labels[context][example.label] += 1
            right[context] += example.label == answer
            support[context] = max(support.get(context, 1), example.support)
    best = {context: counts.most_common(1)[0] for context, counts in labels.items()}
    return {x: label for x, (label, count) in best.items() if count - right[x] >= support[x]}
