import json
import math

import numpy as np
import pytest
import torch

from raycap.errors import RaycapError
from raycap.metrics.coco_eval import quality_by_confidence
from raycap.models.confidence import Calibration, Signals
from raycap.models.outputs import Hypothesis
from raycap.storage import Location
from raycap.training.calibration import cluster, fit_probit


class Pooling:
    """All that a calibration asks of a model."""

    def __init__(self, channels=8):
        self.shape = (2, channels)

    def embed(self, features):
        return features.mean(1, dtype=np.float32)

    def word_cosine(self, features, caption):
        return float(caption.parts.words().count("fitting"))


def generated(rng, count):
    """Signals, and a quality that depends on three of them."""
    per_word, familiarity = rng.normal(-1, 0.2, count), rng.normal(0.5, 0.1, count)
    cosine = rng.normal(2, 0.5, count)
    rows = zip(per_word * rng.integers(6, 14, count), per_word, familiarity, cosine, strict=True)
    quality = np.exp(3 * per_word + 4 * familiarity + cosine + rng.normal(0, 0.8, count))
    return [Signals(*row) for row in rows], quality


def test_confidence_is_the_chance_of_beating_the_median_on_new_data():
    rng = np.random.default_rng(0)
    probit = fit_probit(*generated(rng, 10_000))
    signals, quality = generated(rng, 10_000)
    fifths = quality_by_confidence(np.array(list(map(probit, signals))), quality)["fifths"]
    assert fifths[0]["confidence"] > 0.75
    for fifth in fifths:
        assert fifth["confidence"] == pytest.approx(fifth["above_median"], abs=0.03)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", ["unrelated", "reversed", "equal"])
def test_a_likelier_caption_is_never_trusted_less(seed, kind):
    rng = np.random.default_rng(seed)
    signals, quality = generated(rng, 20)
    ciders = {"unrelated": rng.random(20), "reversed": -quality, "equal": np.zeros(20)}[kind]
    probit = fit_probit(signals, ciders)
    assert 0 < probit(Signals(-12, -1.2, 0.5, 2)) < probit(Signals(-8, -0.8, 0.5, 2)) < 1


def test_of_two_equally_likely_captions_the_one_whose_words_fit_is_trusted_more():
    probit = fit_probit(*generated(np.random.default_rng(0), 1000))
    calibration = Calibration(Pooling(), probit.model_copy(update={"least_familiar": 0}))
    captions = (Hypothesis.of_text(text, -1) for text in ("other words", "fitting words"))
    other, fitting = (calibration.confidence(np.zeros((2, 8)), x) for x in captions)
    assert fitting > 2 * other > 0


@pytest.fixture
def fitted():
    """A calibration on three kinds of image, whose quality does not depend on familiarity."""
    rng, model = np.random.default_rng(0), Pooling(64)
    kinds = rng.normal(size=(3, 1, 64))
    images = (kinds[rng.integers(3, size=300)] + rng.normal(0, 0.5, (300, 2, 64))).astype("f2")
    prototypes = cluster(model.embed(images[:200]))
    familiarity = prototypes.familiarity(model.embed(images[200:]))
    log_p = rng.normal(-1, 0.2, 100)
    signals = [Signals(3 * x, x, y, 0) for x, y in zip(log_p, familiarity, strict=True)]
    return Calibration(model, fit_probit(signals, log_p), prototypes), images[200:]


def test_a_fluent_caption_of_a_strange_image_is_not_trusted(fitted):
    calibration, images = fitted
    fluent, rng = Hypothesis.of_text("a dog", -2), np.random.default_rng(1)
    strange = [calibration.confidence(x, fluent) for x in rng.normal(size=(20, 2, 64))]
    assert max(strange) < 0.05
    assert np.median([calibration.confidence(x, fluent) for x in images]) > 0.9


def test_it_is_stored_and_checked(fitted, tmp_path):
    (calibration, images), folder = fitted, Location.of(tmp_path)
    caption = Hypothesis.of_text("a dog", -3)
    calibration.save(folder)
    loaded = Calibration.load(folder, calibration.model)
    assert loaded.is_fitted
    assert loaded.confidence(images[0], caption) == calibration.confidence(images[0], caption)
    with pytest.raises(RaycapError, match=r"confidence\.json: belongs to another model"):
        Calibration.load(folder, Pooling(8))
    (tmp_path / "confidence.safetensors").write_bytes(b"cut")
    with pytest.raises(RaycapError, match=r"confidence\.safetensors: damaged"):
        Calibration.load(folder, calibration.model)
    stored = json.loads((tmp_path / "confidence.json").read_text())
    stored["probit"]["fade"] = 0
    (tmp_path / "confidence.json").write_text(json.dumps(stored))
    with pytest.raises(RaycapError, match=r"confidence\.json: probit\.fade"):
        Calibration.load(folder, calibration.model)


def test_without_a_calibration_it_is_the_words_mean_probability(tmp_path):
    calibration = Calibration.load(Location.of(tmp_path), Pooling())
    caption = Hypothesis.of_text("a dog runs", 4 * math.log(0.3))
    assert not calibration.is_fitted
    assert calibration.confidence(torch.zeros(2, 8).numpy(), caption) == 0.3


def test_quality_by_the_share_kept_agrees_with_a_threshold():
    rng = np.random.default_rng(0)
    confidences, ciders = rng.random(37), rng.random(37)
    kept = quality_by_confidence(confidences, ciders)["kept"]
    assert kept[-1]["share"] == 1
    for row in kept:
        chosen = confidences >= row["min_confidence"]
        assert (row["share"], row["CIDEr"]) == pytest.approx((chosen.mean(), ciders[chosen].mean()))
