"""What the release at commit ab072a3 stored opens whole."""

from pathlib import Path

import raycap
from tests.stored_runs import assert_holds, read

STORED = Path(__file__).parent / "stored" / "v3-ab072a3"


def test_a_model_with_word_cosines_keeps_the_confidence_that_was_fitted_without_them():
    images = sorted((STORED / "images").iterdir())
    found = raycap.Captioner.load(STORED / "model", device="cpu").n_best(images, 2)
    assert_holds([list(map(vars, x)) for x in found], read(STORED / "n-best.json"))
    assert found[0][0].calibrated
