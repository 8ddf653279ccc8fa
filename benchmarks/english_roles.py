"""Writes the shipped roles of English words: `python -m benchmarks.english_roles CAPTIONS.txt`."""

import sys
from collections import Counter
from pathlib import Path

from raycap.plaintext import read_lines
from raycap.text.lexicon import ARTICLES
from raycap.text.parsers import load_parser
from raycap.text.word_counts import SHIPPED_ROLES

_LEAST_USES = 3


def main(captions: Path) -> None:
    skeleton, attributes = Counter[str](), Counter[str]()
    for parts in load_parser("chunker").parse(list(read_lines(captions))):
        skeleton.update(parts.skeleton)
        attributes.update(word for before in parts.attributes for word in before)
    lines = [
        f"{word}\t{round(attributes[word] / uses, 2):g}\n"
        for word, uses in sorted((skeleton + attributes).items())
        if uses >= _LEAST_USES and word.isalpha() and word not in ARTICLES
    ]
    SHIPPED_ROLES.write_text("".join(lines), "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
