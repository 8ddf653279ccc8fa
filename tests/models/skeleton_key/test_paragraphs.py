import numpy as np
import pytest
import torch

from raycap.config import Phase
from raycap.data.cache.index import first_images
from raycap.data.loader import Batch
from raycap.models.skeleton_key.vocabulary import END
from tests.datasets import SHAPE, prepared_index
from tests.models.skeleton_key import reference
from tests.models.skeleton_key.reference import decode, losses_of, make, paper_decoding

VARIANTS = [{"decoder": "flat", "deep_output": True}, {}, {"post_word": True, "deep_output": True}]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return prepared_index(tmp_path_factory.mktemp("cache"), paragraphs=True)


@pytest.fixture(scope="module")
def rows(index):
    return first_images(index.blocks("train"), 4)[0].read()


@pytest.fixture(autouse=True)
def any_second_choice(monkeypatch):
    """Random weights have no likely ones, and most tests need a known number of sentences."""
    monkeypatch.setattr("raycap.models.skeleton_key.paragraphs._SECOND_CHOICE_MARGIN", np.inf)


def ending(index, **variant):
    decoder = make(index, level="paragraph", **variant)
    for lstm in decoder.children():
        lstm.output.bias.data[END] += 8  # So that every sequence ends within its limit.
    return decoder


@pytest.mark.parametrize("variant", VARIANTS)
def test_batched_loss_and_gradients_equal_eq_9_one_sentence_at_a_time(index, rows, variant):
    decoder = make(index, level="paragraph", **variant)
    losses = losses_of(decoder, rows)
    assert list(losses) == ["topics", *decoder.vocabularies]
    plain = [
        reference.paragraph_log_probability(decoder, features, parse)
        for row, features in zip(rows.parsed, rows.features, strict=True)
        for parse in row.parses
    ]
    for term, (loss, _) in losses.items():
        torch.testing.assert_close(loss, -sum(totals[term] for totals in plain))
    weights = list(decoder.parameters())
    fast = torch.autograd.grad(sum(loss for loss, _ in losses.values()), weights)
    slow = torch.autograd.grad(-sum(sum(totals.values()) for totals in plain), weights)
    torch.testing.assert_close(fast, slow)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_paragraph_is_scored_by_its_words_and_is_the_same_alone(index, rows, variant):
    decoder = ending(index, **variant)
    wide = {"skeleton_beam": 8, "attribute_beam": 8, "skeleton_gamma": 0, "attribute_gamma": 0}
    settings = paper_decoding(stop_threshold=1, sentences=3, **wide)
    for features, found in zip(
        rows.features, decode(decoder, rows.features, settings), strict=True
    ):
        totals = reference.paragraph_log_probability(decoder, features, found.parts)
        assert found.score == pytest.approx((sum(totals.values()) - totals["topics"]).item(), 1e-5)
        assert decode(decoder, features[None], settings)[0].parts == found.parts
        assert found.attention.shape == (len(found.parts.skeleton), SHAPE[0])
        np.testing.assert_allclose(found.attention.sum(1), 1, rtol=1e-5)


@pytest.mark.parametrize("variant", VARIANTS[:2])
def test_no_sentence_repeats_even_if_all_topics_are_alike(index, rows, variant):
    decoder = ending(index, **variant)
    decoder.skeleton.initial.weight.data.zero_()
    for found in decode(decoder, rows.features, paper_decoding(stop_threshold=1, sentences=5)):
        assert len({tuple(part.words()) for part in found.parts.sentences()}) == 5
        assert found.parts.text().count(".") == 5 and found.parts.text().endswith(".")


def test_a_repeat_without_a_likely_second_choice_is_dropped(index, rows, monkeypatch):
    monkeypatch.setattr("raycap.models.skeleton_key.paragraphs._SECOND_CHOICE_MARGIN", -np.inf)
    decoder = ending(index)
    decoder.skeleton.initial.weight.data.zero_()
    for found in decode(decoder, rows.features, paper_decoding(stop_threshold=1, sentences=5)):
        assert len(found.parts.sentences()) == 1 and len(found.attention) == len(
            found.parts.skeleton
        )


def test_the_stop_signal_ends_a_paragraph_at_the_threshold(index, rows):
    decoder, counts = ending(index), set()
    decoder.skeleton.topics.stop.weight.data.mul_(-3)  # So that it rises from step to step.
    for threshold in np.linspace(0, 1, 21):
        found = decode(
            decoder, rows.features, paper_decoding(stop_threshold=threshold, sentences=4)
        )
        for features, paragraph in zip(rows.features, found, strict=True):
            steps = reference.topic_steps(decoder.skeleton, reference.normalised(features), 4)
            stops = [n for n, (_, stop) in enumerate(steps) if n and stop > threshold]
            assert len(paragraph.parts.sentences()) == min(stops, default=4)
            counts.add(min(stops, default=4))
    assert len(counts) > 2


def test_each_of_the_three_dials_moves_its_own_part(index, rows):
    decoder = make(index, level="paragraph")
    base = paper_decoding(stop_threshold=1, sentences=2, skeleton_gamma=-30, attribute_gamma=-30)

    def shape(**dials):
        [found] = decode(decoder, rows.features[:1], base.updated(**dials))
        return [(len(part.skeleton), len(part.words())) for part in found.parts.sentences()]

    assert shape() == [(1, 1)] * 2
    assert shape(sentences=3) == [(1, 1)] * 3 and shape(stop_threshold=0) == [(1, 1)]
    assert shape(skeleton_gamma=30) == [(16, 16)] * 2
    assert shape(attribute_gamma=30) == [(1, 6)] * 2


def test_an_attribute_phase_has_no_topic_loss(index, rows):
    model = reference.make_model(index, level="paragraph")
    model.configure(Phase(trains=["attributes"]), [])
    losses = model(Batch(rows.features, model.collator(30)(rows.captions)), rows.features)
    assert list(losses) == list(model.loss_weights) == ["attributes"]
