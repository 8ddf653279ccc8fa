import numpy as np
import pytest
import torch

from raycap.data.cache.index import first_images
from raycap.errors import RaycapError
from raycap.models.skeleton_key.vocabulary import END
from tests.datasets import SHAPE, prepared_index
from tests.models.skeleton_key import reference
from tests.models.skeleton_key.reference import decode, losses_of, make, paper_decoding


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return prepared_index(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def rows(index):
    return first_images(index.blocks("train"), 5)[0].read()


VARIANTS = [
    {},
    {"post_word": True},
    {"decoder": "flat"},
    {"attention": None},
    {"attention": None, "decoder": "flat"},
    {"projection": None, "positions": True},
    {"attribute_state": "previous"},
    {"attribute_state": "final"},
    {"deep_output": True, "post_word": True},
    {"attention": None, "image_input": "state", "decoder": "flat"},
    {"tie_embeddings": True, "post_word": True},
    {"sequence": "transformer", "attribute_state": "previous"},
    {"sequence": "transformer", "decoder": "flat", "layers": 1},
    {"word_cosines": True, "post_word": True},
]


@pytest.mark.parametrize("variant", VARIANTS)
def test_packed_loss_and_gradients_equal_the_plain_equations(index, rows, variant):
    decoder = make(index, **variant)
    losses = losses_of(decoder, rows)
    plain = [
        reference.log_probability(decoder, features, parse)
        for row, features in zip(rows.parsed, rows.features, strict=True)
        for parse in row.parses
    ]
    for part, (loss, _) in losses.items():
        torch.testing.assert_close(loss, -sum(totals[part] for totals in plain))
    weights = list(decoder.parameters())
    fast = torch.autograd.grad(sum(loss for loss, _ in losses.values()), weights)
    slow = torch.autograd.grad(-sum(sum(totals.values()) for totals in plain), weights)
    torch.testing.assert_close(fast, slow)


@pytest.mark.parametrize("post_word", [False, True])
def test_work_in_small_pieces_gives_the_same_results(index, rows, post_word, monkeypatch):
    """At real sizes, attention, the output layer and Eq. 6 all take several pieces."""
    decoder = make(index, post_word)

    def results():
        losses = losses_of(decoder, rows)
        total = sum(loss for loss, _ in losses.values())
        scores = [found.score for found in decode(decoder, rows.features, paper_decoding())]
        return total, torch.autograd.grad(total, list(decoder.parameters())), torch.tensor(scores)

    whole = results()
    monkeypatch.setattr("raycap.models.skeleton_key.layers._CACHED_NUMBERS", 200)
    monkeypatch.setattr("raycap.models.skeleton_key.layers._BLOCK_WORDS", 3)
    monkeypatch.setattr("raycap.models.skeleton_key.equations._REFINED_LOGITS", 200)
    torch.testing.assert_close(results(), whole)


def test_token_counts_are_of_real_words_and_their_ends(index, rows):
    decoder = make(index)
    losses = losses_of(decoder, rows)
    parses = [parse for row in rows.parsed for parse in row.parses]
    assert losses["skeleton"][1] == sum(len(parse.skeleton) + 1 for parse in parses)
    assert losses["attributes"][1] == sum(len(parse.words()) for parse in parses)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_decoded_score_is_eq_7_of_its_caption(index, rows, variant):
    decoder = make(index, **variant)
    for lstm in decoder.children():
        lstm.output.bias.data[END] += 5  # So that every sequence ends within its limit.
    settings = paper_decoding(skeleton_beam=8, attribute_beam=8, attribute_gamma=0.3)
    for features, found in zip(
        rows.features, decode(decoder, rows.features, settings), strict=True
    ):
        skeleton, words = len(found.parts.skeleton), len(found.parts.words())
        log_p = sum(reference.log_probability(decoder, features, found.parts).values()).item()
        assert found.score == pytest.approx(log_p + 0.1 * skeleton + 0.3 * (words - skeleton), 1e-5)
        attends = bool(decoder.config.attention)
        assert found.attention.shape == (skeleton, SHAPE[0] * attends)
        np.testing.assert_allclose(found.attention.sum(1), attends, rtol=1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_image_gets_the_same_caption_alone_and_in_a_batch(index, rows, variant):
    decoder, settings = make(index, **variant), paper_decoding(skeleton_gamma=1.0)
    together = [found.parts for found in decode(decoder, rows.features, settings)]
    assert together == [decode(decoder, one[None], settings)[0].parts for one in rows.features]
    assert len({tuple(parts.words()) for parts in together}) > 1


def test_each_gamma_moves_its_own_part(index, rows):
    decoder = make(index)

    def parts_at(**gammas):
        return [found.parts for found in decode(decoder, rows.features, paper_decoding(**gammas))]

    bare, rich = parts_at(attribute_gamma=-30), parts_at(attribute_gamma=30)
    assert [parts.skeleton for parts in bare] == [parts.skeleton for parts in rich]
    assert {len(words) for parts in bare for words in parts.attributes} == {0}
    assert {len(words) for parts in rich for words in parts.attributes} == {5}
    assert {len(parts.skeleton) for parts in parts_at(skeleton_gamma=-30)} == {1}
    assert {len(parts.skeleton) for parts in parts_at(skeleton_gamma=30)} == {16}


def test_the_word_table_follows_the_weights(index, rows):
    decoder, other, settings = make(index), make(index), paper_decoding()
    decode(decoder, rows.features, settings)
    other.skeleton.word_gates.embedding.weight.data.neg_()
    decoder.load_state_dict(other.state_dict())
    scores = [
        [f.score for f in decode(model, rows.features, settings)] for model in (decoder, other)
    ]
    assert scores[0] == scores[1]


def test_a_diverged_model_says_so(index, rows):
    decoder = make(index)
    decoder.skeleton.output.weight.data.fill_(torch.nan)
    with pytest.raises(RaycapError, match="not finite"):
        decode(decoder, rows.features, paper_decoding())


@pytest.mark.parametrize("variant", [*VARIANTS[:4], {"attribute_context": True}, VARIANTS[-2]])
def test_bf16_autocast_stays_close_to_fp32(index, rows, variant, monkeypatch):
    """GPUs run under this autocast; on a CPU it at least shows that the dtypes agree."""

    def bf16(_device=None):
        return torch.autocast("cpu", torch.bfloat16)

    decoder = make(index, **variant).float()
    exact = losses_of(decoder, rows)
    with bf16():
        rough = losses_of(decoder, rows)
    sum(loss for loss, _ in rough.values()).backward()
    for part in exact:
        assert rough[part][0].item() == pytest.approx(exact[part][0].item(), rel=0.03)
    monkeypatch.setattr("raycap.models.skeleton_key.generator.autocast", bf16)
    assert all(found.parts.skeleton for found in decode(decoder, rows.features, paper_decoding()))
