import pytest
import torch

from raycap.models.skeleton_key.model import SkeletonKeyModel
from raycap.models.skeleton_key.transfer import transfer
from raycap.models.skeleton_key.vocabulary import END, Vocabulary
from tests.datasets import SHAPE, small_config


def decoder(kind, words):
    parts = ["skeleton", "attributes"] if kind == "skeleton" else ["skeleton"]
    config = small_config(**{"model.decoder": kind}).model
    return SkeletonKeyModel(config, SHAPE, {part: Vocabulary(words) for part in parts}).decoder


@pytest.mark.parametrize("kind", ["skeleton", "flat"])
def test_weights_follow_their_words_and_new_words_stay_fresh(kind):
    source, target = decoder(kind, ["dog", "cat", "owl"]), decoder("skeleton", ["ship", "dog"])
    fresh = {name: tensor.clone() for name, tensor in target.state_dict().items()}
    transfer(source, target)
    theirs, (ship, dog) = (
        source.state_dict(),
        target.vocabularies["skeleton"].encode(["ship", "dog"]),
    )
    for name, mine in target.state_dict().items():
        if name not in theirs:
            assert kind == "flat" and torch.equal(mine, fresh[name])
        elif mine.shape == theirs[name].shape:
            assert torch.equal(mine, theirs[name]), name
        else:
            assert torch.equal(mine[[END, dog]], theirs[name][[END, 3]]), name
            assert torch.equal(mine[ship], fresh[name][ship]), name
