"""What each signal adds to a run's confidence: `python -m benchmarks.confidence RUN`.

Each row is fitted on the validation images, and judged on the test images.
"""

import argparse

import numpy as np

from raycap.data.cache import Block
from raycap.metrics.coco_eval import quality_by_confidence
from raycap.metrics.scorer import Scorer
from raycap.models.confidence import Calibration, Signals
from raycap.models.folder import ModelFolder
from raycap.runs import RunFolder
from raycap.training.calibration import fit_probit


def captioned(folder: ModelFolder, blocks: list[Block]) -> tuple[list[Signals], np.ndarray]:
    """The signals of each image's caption, and its CIDEr."""
    model, read = folder.load_model(), [block.read() for block in blocks]
    features = np.concatenate([samples.features for samples in read])
    references = [[x.words() for x in row.parses] for samples in read for row in samples.parsed]
    captions = model.generate_best(features, folder.decoding())
    _, ciders = Scorer(references).index.score([x.parts.words() for x in captions])
    return list(map(Calibration.load(folder.place, model).signals, features, captions)), ciders


def _ranks(values: np.ndarray) -> np.ndarray:
    return values.argsort().argsort()


def main(run: RunFolder) -> None:
    folder, index = ModelFolder(run.model), run.load_index()
    assert index, "The run's cache is gone."
    validation, validation_ciders = captioned(folder, index.blocks("val"))
    test, ciders = captioned(folder, index.blocks("test"))
    print("| Left out | Rank correlation with CIDEr | CIDEr by fifths |\n| --- | --- | --- |")
    for left_out in ({}, *({name: 0.0} for name in Signals._fields)):
        probit = fit_probit([x._replace(**left_out) for x in validation], validation_ciders)
        confidences = np.array([probit(x._replace(**left_out)) for x in test])
        correlation = np.corrcoef(_ranks(confidences), _ranks(ciders))[0, 1]
        fifths = (f"{x['CIDEr']:.2f}" for x in quality_by_confidence(confidences, ciders)["fifths"])
        print(f"| {''.join(left_out)} | {correlation:.2f} | {', '.join(fifths)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=RunFolder.existing)
    main(parser.parse_args().run)
