import numpy as np
import pytest
import torch
from pycocoevalcap.cider.cider import Cider

from raycap.config import Phase
from raycap.data.loader import Batch
from raycap.models.skeleton_key.vocabulary import UNKNOWN
from raycap.storage import Location
from raycap.text.decompose import Decomposition, ParsedCaption
from raycap.text.tokens import ends_badly
from raycap.training.self_critical import Reward, SelfCritical
from tests.datasets import photo_training, plan_of, prepared_index, small_config
from tests.models.skeleton_key import reference
from tests.training.runner import Killed, run

CRITICAL = {"name": "critical", "objective": "self_critical", "decay": 1}
KINDS = [{}, {"decoder": "flat"}, {"level": "paragraph"}, {"sequence": "transformer"}]


def setup(folder, kind, phases):
    index = prepared_index(folder / "cache", paragraphs="level" in kind)
    settings = {f"model.{name}": value for name, value in kind.items()}
    settings |= {"train.batch_size": 8, "train.phases": phases, "resources.checkpoint_seconds": 0}
    return plan_of(small_config(**settings), index, Location.of(folder))


@pytest.mark.parametrize("paragraphs", [False, True])
def test_the_reward_is_pycocoevalcaps_cider_with_each_end_for_a_word(tmp_path, paragraphs):
    def ended(text):
        return (text.text().removesuffix(".") + ".").replace(".", " end")

    blocks = prepared_index(tmp_path, paragraphs=paragraphs).blocks("train")
    texts = [row.parses for block in blocks for row in block.read_parsed()]
    new = Decomposition(["dog"], [["new"]])
    samples = [[own[0], texts[n - 1][0], new] for n, own in enumerate(texts)]
    truths = {n: list(map(ended, own)) for n, own in enumerate(texts)}
    expected = [
        Cider().compute_score(truths, {n: [ended(x)] for n, x in enumerate(column)})[1]
        for column in zip(*samples, strict=True)
    ]
    # A few images alone get the weights of the whole set.
    captions = ([list(map(ParsedCaption, own)) for own in x[3:7]] for x in (samples, texts))
    np.testing.assert_allclose(Reward(blocks)(*captions), np.array(expected).T[3:7])


def test_breaking_off_is_noticed():
    endings = ["a man with a", "a dog runs in", "a man and. a dog.", "a man walks by", "a dog", ""]
    assert [ends_badly(text) for text in endings] == [True] * 3 + [False] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_is_reinforce_with_the_other_samples_for_a_baseline(tmp_path, kind):
    training = setup(tmp_path, kind, [{}])
    blocks, model = training.data.blocks("train"), reference.make_model(training.data, **kind)
    critic = SelfCritical(model, Reward(blocks), Phase(samples=3), training.args)
    two, decoder = next(blocks[0].read().in_batches(2)), model.decoder
    batch = Batch.of(two.features, two.captions, model.collator(30), references=two.captions)
    torch.manual_seed(1)
    own, rewards = critic.sample_batch(batch, batch.features)
    torch.manual_seed(1)
    samples = model.generate(batch.features, critic.settings, 3)
    assert rewards.std(1).max() > 0

    plain = reference.paragraph_log_probability if "level" in kind else reference.log_probability
    slow = -sum(
        (reward - (earned.sum() - reward) / 2) * sum(plain(decoder, grid, one.parts).values())
        for grid, some, earned in zip(batch.features, samples, rewards, strict=True)
        for one, reward in zip(some, earned, strict=True)
    )
    slow -= sum(
        Phase().reference_weight * sum(plain(decoder, grid, text.parts).values())
        for grid, texts in zip(batch.features, batch.references, strict=True)
        for text in texts
    )
    fast = sum(loss for loss, _ in model(own, own.features).values())
    gradients = [torch.autograd.grad(loss, list(decoder.parameters())) for loss in (fast, slow)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("part", ["skeleton", "attributes"])
def test_a_model_that_favours_a_token_that_no_search_writes_is_drawn_back(tmp_path, part):
    """Every sampled token is then unlikely, and pushing the worse ones down would never end."""
    training = setup(tmp_path, {}, [{}])
    blocks, model = training.data.blocks("train"), reference.make_model(training.data)
    bias = getattr(model.decoder, part).output.bias
    bias.data[UNKNOWN] += 30
    critic = SelfCritical(model, Reward(blocks), Phase(reference_weight=0), training.args)
    for seed, two in enumerate(blocks[0].read().in_batches(2)):
        batch = Batch.of(two.features, two.captions, model.collator(30), references=two.captions)
        torch.manual_seed(seed)
        own, rewards = critic.sample_batch(batch, batch.features)
        [gradient] = torch.autograd.grad(model(own, own.features)[part][0], bias)
        assert rewards.std(1).max() > 0 and gradient[UNKNOWN] > 0


@pytest.mark.parametrize("kind", KINDS)
def test_the_reward_rises(tmp_path, kind):
    phases = [{"epochs": 4, "patience": 4, "learning_rate": 0.01, "decay": 1}]
    phases += [CRITICAL | {"epochs": 6, "patience": 6, "learning_rate": 0.01}]
    run(training := setup(tmp_path, kind, phases))
    history = training.checkpoints(training.args.phases[1]).load_state().history
    assert history[-1]["reward"] > 1.3 * history[0]["reward"]


def test_a_resumed_phase_draws_the_same_samples(tmp_path):
    phases = [{"epochs": 1}, CRITICAL | {"epochs": 2, "average": 1}]
    whole, broken = (setup(tmp_path / name, {"dropout": 0.3}, phases) for name in "ab")
    run(whole)
    with pytest.raises(Killed):
        run(broken, kill_after=8)
    run(broken)
    weights = (side.best_model().decoder.state_dict() for side in (broken, whole))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_reward_reaches_an_encoder_that_learns(tmp_path, monkeypatch):
    live = {"features": "live", "trains": ["skeleton", "attributes", "encoder"], "epochs": 1}
    # Without the references' share of the loss, only the reward can move the encoder.
    phases = [{"epochs": 1}, CRITICAL | live | {"reference_weight": 0, "temperature": 1}]

    def has_moved(folder):
        run(training := photo_training(folder, {"train.phases": phases}))
        return training.encoder_before(2).identity() != training.encoder_before(1).identity()

    assert has_moved(tmp_path / "rewarded")
    monkeypatch.setattr(Reward, "__call__", lambda _, x, __: np.ones((len(x), len(x[0]))))
    assert not has_moved(tmp_path / "all-alike")
