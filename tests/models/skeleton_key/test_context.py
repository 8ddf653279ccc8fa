"""Attributes in context, rare words and repeats, against slow and obvious references."""

import itertools

import numpy as np
import pytest
import torch

from raycap.models.skeleton_key.model import SkeletonKeyModel
from raycap.models.skeleton_key.variants import new_generator
from raycap.models.skeleton_key.vocabulary import END, START, Vocabulary, WordCollator
from raycap.text.decompose import Decomposition, ParsedCaption
from raycap.text.word_counts import FUNCTION_WORDS
from tests.datasets import prepared_index, small_config
from tests.models.skeleton_key import reference
from tests.models.skeleton_key.reference import decode, losses_of, make, paper_decoding
from tests.models.test_generation import repeats

RARE = {"text.rare_words": True, "text.skeleton_threshold": 30, "text.attribute_threshold": 25}
KINDS = [{}, RARE, {"sequence": "transformer"}, {"attention": None}, {"projection": None}]
KINDS += [kind | {"word_cosines": True} for kind in KINDS[1:4]]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return prepared_index(tmp_path_factory.mktemp("index"))


@pytest.fixture(scope="module")
def rows(index):
    return index.blocks("train")[0].read()


def log_probability(decoder, raw_features, parts):
    """Of the skeleton and of the attributes, one token at a time."""
    features, skeleton, lstm = (
        reference.normalised(raw_features),
        decoder.skeleton,
        decoder.attributes,
    )
    tokens = [decoder.vocabularies["skeleton"].ids_of(word) for word in parts.skeleton]
    targets = [*itertools.chain(*tokens), END]
    if decoder.config.sequence == "transformer":
        steps = list(reference.transformer_steps(skeleton, features, targets))
    elif decoder.config.attention:
        steps = list(reference.skeleton_steps(skeleton, features, targets))
    else:
        first = skeleton.embed_image(features.mean(0))
        steps = list(reference.primed_steps(skeleton, first, targets, features=features))
    firsts = []
    for time in np.cumsum(list(map(len, tokens))) - 1:
        x = lstm.from_word(skeleton.embedding.weight[targets[time]])
        x = x + lstm.from_hidden(steps[time].hidden)
        if decoder.config.attention:
            x = x + lstm.from_image(steps[time].pre_word @ features[: skeleton.cells])
        firsts.append(x.relu())
    weights = torch.cat([lstm.word_gates.gates.weight, lstm.slot_gates.weight], dim=1)
    state, last, total = (torch.zeros(decoder.config.attribute_hidden).double(),) * 2, START, 0
    for place, words in enumerate(parts.attributes):
        later = torch.stack(firsts[place + 1 :] or [0 * firsts[0]])
        slot = firsts[place] + lstm.from_rest(torch.cat([later[0], later.mean(0)]))
        for token in [*decoder.vocabularies["attributes"].encode(words), END]:
            x, bias = torch.cat([lstm.embedding.weight[last], slot]), lstm.word_gates.gates.bias
            state = reference._cell(weights, bias, lstm.hidden_gates.weight, x, state)
            seen = [state[0], slot]
            if decoder.config.attention:
                values = reference._values(skeleton, features)
                seen.append(reference._alpha(lstm.attention, values, state[0]) @ values)
            total += reference.next_log_p(lstm, lstm.deep_output(torch.cat(seen)), features)[token]
            last = token
    return sum(step.log_p[target] for step, target in zip(steps, targets, strict=True)), total


def assert_loss_is_the_references(decoder, features, captions):
    losses = decoder(features, WordCollator(decoder.vocabularies, 30)(captions))
    pairs = zip(features, captions, strict=True)
    slow = [log_probability(decoder, grid, x.parts) for grid, texts in pairs for x in texts]
    totals = losses["skeleton"][0] + 2 * losses["attributes"][0], -sum(a + 2 * b for a, b in slow)
    torch.testing.assert_close(*totals)
    weights = list(decoder.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(total, weights) for total in totals))


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_the_loss_and_its_gradients_equal_a_plain_loop(index, rows, kind):
    decoder = make(index, attribute_context=True, **kind)
    assert kind is not RARE or all(x.words and x.rare for x in decoder.vocabularies.values())
    assert_loss_is_the_references(decoder, rows.features[:4], rows.captions[:4])


def test_an_embedding_after_the_grid_is_seen_but_not_attended_to(index, rows):
    features = np.concatenate([rows.features[:3], rows.features[3:6, :1]], axis=1)
    config = small_config(**{"model.attribute_context": True, "model.positions": True})
    vocabularies = config.model.vocabularies(config.text, index.word_counts)
    model = SkeletonKeyModel(config.model, features.shape[1:], vocabularies).double().eval()
    assert_loss_is_the_references(model.decoder, features, rows.captions[:3])
    [caption] = model.generate_best(features[:1], paper_decoding())
    assert caption.attention.shape == (len(caption.parts.skeleton), 4)
    assert {
        len(x) for step in model.attention_steps(features[:1], caption) for x in step.maps.values()
    } == {4}


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("top_p", [0, 1])
def test_a_captions_score_is_its_probability_plus_gamma_for_each_word(index, rows, kind, top_p):
    decoder = make(index, attribute_context=True, **kind)
    for vocabulary in decoder.vocabularies.values():  # No two pairs of tokens spell one word.
        spare = len(vocabulary.rows) * len(vocabulary.columns) - len(vocabulary.rare)
        vocabulary.__init__(vocabulary.words, vocabulary.rare + [f"x{n}" for n in range(spare)])
    limits = {"skeleton_words": 3, "attribute_words": 2, "skeleton_beam": 40, "top_p": top_p}
    settings = paper_decoding(skeleton_gamma=0.5, attribute_gamma=1.5, **limits)
    torch.manual_seed(0)
    for features, found in zip(
        rows.features, decode(decoder, rows.features, settings), strict=True
    ):
        skeleton, attributes = found.parts.skeleton, found.parts.attributes
        assert len(skeleton) <= 3 and max(map(len, attributes)) <= 2
        bonus = 0.5 * len(skeleton) + 1.5 * sum(map(len, attributes))
        expected = sum(log_probability(decoder, features, found.parts)).item() + bonus
        assert found.score == pytest.approx(expected, abs=1e-3)


def test_a_wide_beam_finds_the_best_attributes_of_all(index, rows):
    decoder = make(index, attribute_context=True)
    settings = paper_decoding(
        skeleton_gamma=9, skeleton_words=2, attribute_words=1, attribute_beam=50
    )
    choices = [[], *([word] for word in decoder.vocabularies["attributes"].words)]
    for features, found in zip(
        rows.features[:3], decode(decoder, rows.features, settings), strict=False
    ):
        every = [
            Decomposition(found.parts.skeleton, list(x))
            for x in itertools.product(choices, choices)
        ]
        scores = [
            log_probability(decoder, features, x)[1].item() + 0.9 * len(x.words()) for x in every
        ]
        assert found.parts == every[np.argmax(scores)]


def test_the_attribute_dial_leaves_the_skeleton_and_works_in_an_ensemble(index, rows):
    decoder = make(index, attribute_context=True)
    low, high = (decode(decoder, rows.features, paper_decoding(attribute_gamma=x)) for x in (-3, 3))
    assert [x.parts.skeleton for x in low] == [x.parts.skeleton for x in high]
    assert sum(len(x.parts.words()) for x in low) < sum(len(x.parts.words()) for x in high)
    twice = new_generator([decoder] * 2).generate(
        [rows.features] * 2, paper_decoding(attribute_gamma=3)
    )
    assert [x.parts for (x,) in twice] == [x.parts for x in high]


def test_no_repeat_holds_across_skeleton_and_attributes(index, rows):
    decoder = make(index, attribute_context=True)
    settings = paper_decoding(
        skeleton_gamma=3, attribute_gamma=3, skeleton_words=5, attribute_words=2
    )

    def repeated(size):
        found = decode(decoder, rows.features, settings.updated(no_repeat=size, attribute_beam=9))
        return sum(repeats(x.parts.words(), 3) for x in found)

    assert repeated(0) > 0 == repeated(3)


@pytest.mark.parametrize("decoder", ["flat", "skeleton"])
def test_a_penalty_stops_all_but_function_words_from_recurring(index, rows, decoder):
    model, settings = (
        make(index, decoder=decoder),
        paper_decoding(skeleton_gamma=5, skeleton_words=12),
    )

    def recurring(penalty):
        found = decode(model, rows.features, settings.updated(repeat_penalty=penalty))
        return {w for x in found for w in x.parts.skeleton if x.parts.skeleton.count(w) > 1}

    assert recurring(0) - FUNCTION_WORDS
    assert set() < recurring(50) <= FUNCTION_WORDS


def test_paragraphs_and_bf16_work(tmp_path):
    index = prepared_index(tmp_path, paragraphs=True)
    decoder = make(index, attribute_context=True, level="paragraph", **RARE).float()
    rows = index.blocks("train")[0].read()
    exact = losses_of(decoder, rows)["attributes"][0]
    with torch.autocast("cpu", torch.bfloat16):
        rounded = losses_of(decoder, rows)["attributes"][0]
    rounded.backward()
    assert rounded.item() == pytest.approx(exact.item(), rel=0.05)
    for found in decode(decoder, rows.features, paper_decoding(stop_threshold=1, sentences=3)):
        assert found.parts.skeleton[-1] == "." and len(found.attention) == len(found.parts.skeleton)


@pytest.mark.parametrize("count", [0, 1, 2, 5, 9, 1000])
def test_every_rare_word_is_two_tokens_of_few(count):
    counts = {"dog": 9} | {f"w{n}": 1 for n in range(count)}
    vocabulary = Vocabulary.from_counts(counts, 5, rare=True)
    ids = vocabulary.encode(counts)
    assert vocabulary.decode(ids) == list(counts) and len(ids) == 1 + 2 * count
    assert max(ids) < len(vocabulary) <= 4 + 2 * np.ceil(count**0.5)


def test_the_collator_keeps_signs_and_moves_trailing_attributes():
    vocabularies = {
        "skeleton": Vocabulary(["man", "at"], ["shivers", "-10", "10"]),
        "attributes": Vocabulary(["a", "in", "hat"]),
    }
    words = ["man", "in", "hat", "shivers", "at", "10"]
    parts = Decomposition(words, [["a"], [], ["a"], [], [], []])
    caption = ParsedCaption(parts, written="A man in a hat shivers at -10.")
    targets = WordCollator(vocabularies, 30, True, True)([[caption]])
    assert vocabularies["skeleton"].decode(targets.skeleton[0]) == ["man", "shivers", "at", "-10"]
    phrases = [vocabularies["attributes"].decode(x) for x in targets.attributes]
    assert phrases == [["a"], ["in", "a", "hat"], [], []]
