"""What the dials do to a model's captions: `python -m benchmarks.dials RUN SPLIT IMAGES`.

With `--before`, for the pretrained model as it was before the run. `--set` changes a decoding
setting. A caption repeats itself if one of its sentences has any three words in a row twice, or a
word twice running. It loops if three words in a row occur three times, or five words twice.
The last line is how well the tuned captions' lengths follow those of their references.
"""

import argparse
from collections import Counter
from statistics import fmean

import numpy as np

from raycap.data.cache import first_images
from raycap.metrics.scorer import Scorer
from raycap.models.folder import ModelFolder
from raycap.recipes import parse_overrides
from raycap.runs import RunFolder
from raycap.text.decompose import Decomposition, with_trailing_attributes
from raycap.text.lexicon import ARTICLES
from raycap.text.parsers import load_parser

GAMMAS = ((0, 0), (-1, 0), (1.5, 0), (0, -1), (0, 1.5), (1.5, 1.5))
_HEADINGS = (
    "Skeleton γ | Attribute γ | Skeleton words | Attributes | Without articles | "
    "With a trailing phrase | Repeats | Loops | CIDEr | The first image"
)


def _most_often(words: list[str], size: int) -> int:
    runs = (tuple(words[n : n + size]) for n in range(len(words) - size + 1))
    return max(Counter(runs).values(), default=0)


def loops(parts: Decomposition) -> bool:
    return _most_often(parts.words(), 3) >= 3 or _most_often(parts.words(), 5) >= 2


def repeats(parts: Decomposition) -> bool:
    sentences = [sentence.words() for sentence in parts.sentences()]
    return any(_most_often(x, 3) > 1 or any(map(str.__eq__, x, x[1:])) for x in sentences)


def _row(parts: list[Decomposition]) -> list[str]:
    attributes = [word for one in parts for own in one.attributes for word in own]
    counts = len(attributes), sum(word not in ARTICLES for word in attributes)
    means = [fmean(len(one.skeleton) for one in parts), *(n / len(parts) for n in counts)]
    parsed = load_parser("chunker").parse([one.text() for one in parts])
    trailing = fmean(with_trailing_attributes(one) != one for one in parsed)
    shares = trailing, fmean(map(repeats, parts)), fmean(map(loops, parts))
    return [*(f"{x:.1f}" for x in means), *(f"{x:.1%}" for x in shares)]


def _following(lengths: np.ndarray, references: np.ndarray) -> str:
    thirds = np.array_split(references.argsort(), 3)
    means = (", ".join(f"{x[some].mean():.1f}" for some in thirds) for x in (references, lengths))
    by_third = "By thirds, references have {} words, and captions {}.".format(*means)
    return f"Length: r = {np.corrcoef(lengths, references)[0, 1]:.2f}. {by_third}"


def main(run: RunFolder, split: str, images: int, before: bool, changes: list[str]) -> None:
    folder, index = ModelFolder(run.model), run.load_index()
    assert index, "The run's cache is gone."
    blocks = [block.read() for block in first_images(index.blocks(split), images)]
    references = [[x.words() for x in row.parses] for block in blocks for row in block.parsed]
    model, scorer = folder.load_model(trained=not before), Scorer(references)
    settings = model.config.untrained_decoding if before else folder.decoding()
    settings = settings.updated(**parse_overrides(changes))
    pairs = [(s, a) for s, a in GAMMAS if model.config.capabilities.attributes or not a]
    grid = [settings, *(settings.updated(skeleton_gamma=s, attribute_gamma=a) for s, a in pairs)]
    found = list(model.generate_grid(np.concatenate([block.features for block in blocks]), grid))
    print(f"| {_HEADINGS} |\n{'| --- ' * 10}|")
    for one, captions in zip(grid, found, strict=True):
        parts = [caption.parts for caption in captions]
        cider = scorer.score([x.words() for x in parts])["CIDEr"]
        row = [f"{one.skeleton_gamma:g}", f"{one.attribute_gamma:g}", *_row(parts), f"{cider:.3f}"]
        print(f"| {' | '.join(row)} | {captions[0].text} |")
    lengths = np.array([len(caption.parts.words()) for caption in found[0]])
    print(_following(lengths, np.array([fmean(map(len, own)) for own in references])))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=RunFolder.existing)
    parser.add_argument("split")
    parser.add_argument("images", type=int)
    parser.add_argument("--before", action="store_true")
    parser.add_argument("--set", action="append", default=[], dest="changes", metavar="KEY=VALUE")
    main(**vars(parser.parse_args()))
