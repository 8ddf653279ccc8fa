import pytest
import torch

from raycap.models.skeleton_key import model as family
from raycap.models.skeleton_key.equations import post_word_alpha
from raycap.models.skeleton_key.vocabulary import END, Vocabulary
from raycap.storage import Location
from tests.datasets import SHAPE, plan_of, prepared_index, small_config
from tests.training.runner import run


def new_model(kind, words):
    parts = ["skeleton", "attributes"] if kind == "skeleton" else ["skeleton"]
    config = small_config(**{"model.decoder": kind}).model
    return family.SkeletonKeyModel(config, SHAPE, {part: Vocabulary(words) for part in parts})


@pytest.mark.parametrize("kind", ["skeleton", "flat"])
def test_weights_follow_their_words_and_new_words_stay_fresh(kind):
    source, target = new_model(kind, ["dog", "cat", "owl"]), new_model("skeleton", ["ship", "dog"])
    fresh = {name: tensor.clone() for name, tensor in target.state_dict().items()}
    target.init_from(source)
    theirs, (ship, dog) = (
        source.state_dict(),
        target.decoder.vocabularies["skeleton"].encode(["ship", "dog"]),
    )
    for name, mine in target.state_dict().items():
        if name not in theirs:
            assert kind == "flat" and torch.equal(mine, fresh[name])
        elif mine.shape == theirs[name].shape:
            assert torch.equal(mine, theirs[name]), name
        else:
            assert torch.equal(mine[[END, dog]], theirs[name][[END, 3]]), name
            assert torch.equal(mine[ship], fresh[name][ship]), name


def test_cached_post_word_maps_equal_fresh_ones_and_are_computed_once(tmp_path, monkeypatch):
    index, refined = prepared_index(tmp_path / "cache"), []
    phases = [
        {"name": "joint", "epochs": 1},
        {"name": "refined", "epochs": 2, "trains": ["attributes"], "post_word": True},
    ]
    config = small_config(**{"train.batch_size": 8, "train.phases": phases})
    cached, fresh = (plan_of(config, index, Location.of(tmp_path / name)) for name in "ab")

    def counting(lstm, trace, tokens):
        refined.append(len(tokens))
        return post_word_alpha(lstm, trace, tokens)

    scores = iter([1, 2, 3] * 2)  # Validation would refine captions of its own.
    monkeypatch.setattr(
        "raycap.training.loop.validate",
        lambda *_, **__: {"CIDEr": next(scores), "validation_loss": 1.0},
    )
    monkeypatch.setattr(family, "post_word_alpha", counting)
    # So would measuring the memory.
    monkeypatch.setattr("raycap.training.step.TrainStep._micro_batches_on_cpu", lambda *_: 1)
    words = sum(index.word_counts["skeleton"].values())
    run(cached)
    assert sum(refined) == words
    monkeypatch.setattr(family, "_CACHED_MAP_BYTES", 0)
    run(fresh)
    assert sum(refined) == 3 * words
    torch.testing.assert_close(cached.best_model().state_dict(), fresh.best_model().state_dict())
