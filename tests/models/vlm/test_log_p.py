import pytest
import torch

from raycap.config import DecodeConfig
from tests.models.vlm.tiny import build, encoded


def test_the_log_probability_is_the_models_own_whatever_the_dials():
    encoder, model = build("idefics3")
    features = torch.tensor(encoded(encoder))
    model.head.bias = torch.nn.Parameter(4 * torch.eye(model.head.out_features)[2])
    settings = DecodeConfig(
        no_repeat=0, skeleton_beam=4, skeleton_gamma=2, attribute_gamma=1, sentences=50
    )
    steering, bonuses = model._steering(settings), []
    with torch.no_grad():
        [found] = model.path.generate(features, [steering], 3)
    for row, scored in zip(features, found, strict=True):
        for ids, score in (one for one in scored if len(one[0]) < steering.max_tokens):
            [logits] = model.path.logits(row[None], [[[*ids, 2]]], None)
            alone = logits.log_softmax(-1)[range(len(ids) + 1), [*ids, 2]].sum().item()
            assert model._hypothesis((ids, score), steering).log_p == pytest.approx(alone, abs=1e-3)
            bonuses.append(score - alone)
    assert max(bonuses) > 1


def test_an_images_embedding_leaves_its_padding_out():
    encoder, model = build("qwen")
    features = encoded(encoder)  # The last image has 6 of 16 tokens.
    expected = features[2, :6, :-4].mean(0, dtype="f4")
    assert model.embed(features)[2] == pytest.approx(expected, abs=1e-5)
