"""Ranking, n best, repeats, samples and ensembles, against the plain equations."""

import math

import pytest
import torch
from torch.overrides import TorchFunctionMode

from raycap.config import DecodeConfig, TuneConfig
from raycap.data.cache.index import first_images
from raycap.errors import RaycapError
from raycap.models.skeleton_key import ensemble
from raycap.models.skeleton_key.variants import new_generator
from raycap.models.skeleton_key.vocabulary import END
from tests.datasets import prepared_index
from tests.models.skeleton_key import reference
from tests.models.skeleton_key.reference import decode, make, paper_decoding
from tests.models.test_generation import repeats

SETTINGS = paper_decoding(skeleton_gamma=0.5, attribute_gamma=0.4, skeleton_words=30)
KINDS = [{}, {"decoder": "flat"}, {"sequence": "transformer"}, {"level": "paragraph"}]
KINDS += [{"word_cosines": True, "level": "paragraph"}]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return prepared_index(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def features(index):
    return first_images(index.blocks("train"), 4)[0].read().features


def texts(written):
    return [[caption.parts.text() for caption in some] for some in written]


@pytest.mark.parametrize("top_p", [0, 0.9])
@pytest.mark.parametrize("kind", KINDS)
def test_each_of_several_captions_has_its_own_eq_7_for_a_score(index, features, kind, top_p):
    decoder = make(index, **kind)
    for part in decoder.children():  # Random weights may never end a sequence.
        part.output.bias.data[END] += 5
    settings = SETTINGS.updated(top_p=top_p, skeleton_gamma=-0.3, attribute_words=30, sentences=1)
    written = new_generator([decoder]).generate([features], settings, 3)
    for grid, captions in zip(features, written, strict=True):
        assert len(captions) == 3
        for found in captions:
            (parts,), topic = found.parts.sentences(), None
            if "level" in kind:
                ((topic, _),) = reference.topic_steps(
                    decoder.skeleton, reference.normalised(grid), 1
                )
            log_p = sum(reference.log_probability(decoder, grid, parts, topic).values()).item()
            gains = -0.3 * len(parts.skeleton) + 0.4 * sum(map(len, parts.attributes))
            assert found.score == pytest.approx(log_p + gains, abs=1e-3)
            assert len(found.attention) == len(found.parts.skeleton)


@pytest.mark.parametrize("kind", KINDS)
def test_the_n_best_differ_and_come_best_first(index, features, kind):
    written = new_generator([make(index, **kind)]).generate(
        [features], SETTINGS.updated(stop_threshold=1), 4
    )
    assert all(2 < len(set(some)) == len(some) <= 4 for some in texts(written))
    for scores in ([caption.score for caption in some] for some in written):
        assert scores == sorted(scores, reverse=True)


def test_ranking_with_attributes_finds_better_captions_than_the_best_skeleton(index, features):
    decoder, settings = make(index), SETTINGS.updated(skeleton_gamma=1.5)
    alone, ranked = (decode(decoder, features, settings.updated(candidates=n)) for n in (1, 5))
    gains = [better.score - first.score for first, better in zip(alone, ranked, strict=True)]
    assert min(gains) > -1e-4
    assert max(gains) > 0.01
    best = [some[0] for some in texts(new_generator([decoder]).generate([features], settings, 5))]
    assert [caption.parts.text() for caption in ranked] == best


@pytest.mark.parametrize("kind", KINDS[:3])
def test_no_run_of_words_recurs_in_the_merged_caption(index, features, kind):
    decoder = make(index, **kind)
    eager = paper_decoding(skeleton_gamma=4, attribute_gamma=4, skeleton_words=8, attribute_words=3)
    free, blocked = (
        sum(
            repeats(x.parts.words(), 3)
            for x in decode(decoder, features, eager.updated(no_repeat=n))
        )
        for n in (0, 3)
    )
    assert free > blocked == 0


@pytest.mark.parametrize("kind", KINDS)
def test_an_ensemble_of_one_model_twice_is_that_model_and_another_changes_it(index, features, kind):
    one, other = make(index, **kind), make(index, **kind | {"hidden": 12, "sequence": "lstm"})
    alone, twice, mixed = (
        new_generator(members).generate([features] * len(members), SETTINGS, 2)
        for members in ([one], [one, one], [one, other])
    )
    assert texts(twice) == texts(alone) != texts(mixed)
    assert twice[0][0].score == pytest.approx(alone[0][0].score, abs=1e-4)


def test_sampled_paragraphs_stop_as_often_as_the_topic_lstm_says(index, features):
    decoder = make(index, level="paragraph", decoder="flat")
    torch.manual_seed(0)
    settings = paper_decoding(top_p=1, skeleton_words=1, sentences=3)
    (drawn,) = new_generator([decoder]).generate([features[:1]], settings, 2000)
    steps = reference.topic_steps(decoder.skeleton, reference.normalised(features[0]), 3)
    _, second, third = (stop.item() for _, stop in steps)
    lengths = [len(caption.parts.sentences()) for caption in drawn]
    expected = [second, (1 - second) * third, (1 - second) * (1 - third)]
    assert [lengths.count(n) / 2000 for n in (1, 2, 3)] == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("kind", KINDS)
def test_a_grid_of_settings_gives_what_each_gives_alone(index, features, kind):
    model = reference.make_model(index, **kind)
    pairs = [(0, 0), (0, 3), (2, 3), (2, -1), (0, 3)]
    grid = [SETTINGS.updated(skeleton_gamma=s, attribute_gamma=a) for s, a in pairs]
    alone = texts(model.generate_best(features, settings) for settings in grid)
    assert texts(model.generate_grid(features, grid)) == alone and alone[1] != alone[2]


class LargestTensor(TorchFunctionMode):
    numbers = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.numbers = max(self.numbers, result.numel())
        return result


@pytest.mark.parametrize("kind", [{"post_word": True}, *KINDS[1:]])
def test_wide_searches_go_in_chunks_and_give_the_same_captions(index, features, monkeypatch, kind):
    writer, some = new_generator([make(index, **kind)] * 2), [features[:2]] * 2
    wide = {"skeleton_beam": 30, "attribute_beam": 6, "candidates": 4, "no_repeat": 2}
    settings = SETTINGS.updated(
        **wide, skeleton_gamma=2, skeleton_words=3, attribute_words=2, sentences=2, stop_threshold=1
    )
    with LargestTensor() as at_once:
        whole = writer.generate(some, settings, 2)
    monkeypatch.setattr(ensemble, "_MAX_ROWS", 30)
    with LargestTensor() as in_chunks:
        parts = writer.generate(some, settings, 2)
    assert texts(parts) == texts(whole) and in_chunks.numbers < at_once.numbers
    for (one, *_), (other, *_) in zip(parts, whole, strict=True):
        assert one.score == pytest.approx(other.score, abs=1e-4)
        assert one.attention == pytest.approx(other.attention, abs=1e-6)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("name", ["skeleton_gamma", "attribute_gamma"])
def test_a_gamma_either_gives_captions_or_is_refused_as_too_large(index, features, name, sign):
    for section, value in ((DecodeConfig, sign * 1e38), (TuneConfig, [sign * 1e38])):
        with pytest.raises(RaycapError, match=f"{name}.*1e.38 would overflow"):
            section.checked({name: value}, "settings")
    for sampling in ({}, {"top_p": 0.9, "temperature": 0.01}):
        settings = SETTINGS.updated(**{name: sign * 1e30}, **sampling, attribute_words=2)
        assert math.isfinite(decode(make(index), features[:1], settings)[0].score)
