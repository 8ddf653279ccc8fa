import threading

import pytest
import torch

from raycap.errors import RaycapError
from raycap.metrics.scorer import Scorer
from raycap.storage import Location
from raycap.training import loop
from tests.datasets import plan_of, prepared_index, small_config
from tests.models.skeleton_key.reference import losses_of
from tests.training.runner import Killed, run

STEPS = 5  # An epoch of 40 images in batches of 8.
TWO_PHASES = [
    {"name": "joint", "epochs": 2},
    {"name": "refined", "epochs": 2, "trains": ["attributes"], "post_word": True},
]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return prepared_index(tmp_path_factory.mktemp("cache"))


def setup(index, folder, phases, **more):
    settings = {"train.batch_size": 8, "train.phases": phases, "resources.checkpoint_seconds": 0}
    return plan_of(small_config(**settings | more), index, Location.of(folder))


def histories(training):
    return [
        training.checkpoints(phase).load_state().history for phase in training.args.train.phases
    ]


def scripted_scores(monkeypatch, scores, losses=()):
    remaining, losses, seen = iter(scores), iter(losses), []

    def fake(model, *_, **__):
        seen.append({name: tensor.clone() for name, tensor in model.decoder.state_dict().items()})
        return {"CIDEr": next(remaining), "validation_loss": next(losses, 1.0)}

    monkeypatch.setattr(loop, "validate", fake)
    return seen


@pytest.mark.parametrize("decoder", ["skeleton", "flat"])
def test_it_learns_to_name_the_object_and_its_colour(tmp_path, decoder):
    index = prepared_index(tmp_path / "cache", sizes=(40, 40), held_out=24)
    phase = {"epochs": 12, "patience": 12, "learning_rate": 0.01, "decay": 1}
    more = {f"model.{name}": 64 for name in ("embedding", "hidden", "attribute_hidden")}
    more |= {"model.decoder": decoder, "resources.checkpoint_seconds": 60}
    training = setup(index, tmp_path, [phase], **more)
    run(training)
    rows = index.blocks("test")[0].read()
    captions = training.best_model().generate_best(rows.features, training.args.decode)
    assert [found.parts.words()[:3] for found in captions] == [
        row.parses[0].words()[:3] for row in rows.parsed
    ]


@pytest.mark.parametrize("optimizer", ["adam", "adagrad"])
@pytest.mark.parametrize("kill_after", [3, STEPS, STEPS + 1, 2 * STEPS + 2])
def test_a_resumed_run_equals_an_unbroken_one(index, tmp_path, kill_after, optimizer):
    phases = [phase | {"optimizer": optimizer} for phase in TWO_PHASES]
    whole, broken = (setup(index, tmp_path / n, phases, **{"model.dropout": 0.3}) for n in "ab")
    assert run(whole) == 4 * STEPS
    with pytest.raises(Killed):
        run(broken, kill_after)
    assert run(broken) == 4 * STEPS - kill_after
    assert run(broken) == 0
    torch.testing.assert_close(
        broken.best_model().decoder.state_dict(), whole.best_model().decoder.state_dict()
    )
    for resumed, unbroken in zip(histories(broken), histories(whole), strict=True):
        assert resumed == [pytest.approx(row, rel=1e-6) for row in unbroken]


def test_it_stops_early_and_keeps_the_best_epoch(index, tmp_path, monkeypatch):
    seen = scripted_scores(monkeypatch, [0.1, 0.3, 0.2, 0.3, 0.9])
    training = setup(index, tmp_path, [{"epochs": 9, "patience": 2}])
    assert run(training) == 4 * STEPS
    torch.testing.assert_close(training.best_model().decoder.state_dict(), seen[1], rtol=0, atol=0)
    names = {file.name for file in (tmp_path / "joint").iterdir()}
    assert names == {"state.json", "best-epoch-2.safetensors"}


def test_a_phase_starts_from_the_best_and_changes_only_its_part(index, tmp_path, monkeypatch):
    seen = scripted_scores(monkeypatch, [0.5, 0.1, 0.2, 0.3])
    training = setup(index, tmp_path, TWO_PHASES)
    run(training)
    final = training.best_model().decoder
    assert final.post_word
    for name, tensor in final.state_dict().items():
        assert torch.equal(tensor, seen[0][name]) == name.startswith("skeleton."), name


def test_a_skeleton_phase_is_judged_on_skeletons(index, tmp_path):
    phases = [
        {"name": "first", "trains": ["skeleton"], "epochs": 3, "learning_rate": 0.03},
        {"name": "second", "trains": ["attributes"], "epochs": 1},
    ]
    training = setup(index, tmp_path, phases)
    run(training)
    rows = index.blocks("val")[0].read()
    captions = training.best_model().generate_best(rows.features, training.args.decode)
    scorer = Scorer([[parse.skeleton for parse in row.parses] for row in rows.parsed])
    alone = scorer.score([found.parts.skeleton for found in captions])
    assert 0 < alone["CIDEr"] == max(row["CIDEr"] for row in histories(training)[0])


def test_the_rate_is_halved_once_when_the_validation_loss_stops_falling(
    index, tmp_path, monkeypatch
):
    scripted_scores(monkeypatch, range(6), losses=[3, 2, 2.1, 1, 1.5, 1])
    phase = {"epochs": 6, "decay": 1, "learning_rate": 0.01, "halve_on_plateau": True}
    run(training := setup(index, tmp_path, [phase]))
    assert [row["learning_rate"] for row in histories(training)[0]] == [0.01] * 3 + [0.005] * 3


def test_a_patient_decay_waits_for_the_chosen_score_to_stall(index, tmp_path, monkeypatch):
    bleu = iter([1, 3, 2, 2, 2, 2, 4, 0])
    scores = {"CIDEr": 0, "validation_loss": 1}
    monkeypatch.setattr(loop, "validate", lambda *_: scores | {"Bleu_4": next(bleu)})
    phase = {"epochs": 8, "patience": 8, "learning_rate": 0.008, "decay": 0.5, "decay_patience": 2}
    run(training := setup(index, tmp_path, [phase], **{"train.select_by": "Bleu_4"}))
    rates = [row["learning_rate"] for row in histories(training)[0]]
    assert rates == [0.008] * 4 + [0.004] * 2 + [0.002] * 2
    assert (tmp_path / "joint/best-epoch-7.safetensors").exists()


def test_each_lambda_scales_its_own_term(tmp_path):
    index = prepared_index(tmp_path / "cache", paragraphs=True)

    def moves(name, **weights):
        phase = {"epochs": 1, "optimizer": "sgd", "learning_rate": 1, "clip": 1e9} | weights
        more = {"model.level": "paragraph", "train.batch_size": 40}
        run(training := setup(index, tmp_path / name, [phase], **more))
        before, after = (
            training.model_before(0).decoder.state_dict(),
            training.best_model().decoder.state_dict(),
        )
        return [after[k] - before[k] for k in ("skeleton.topics.stop.bias", "skeleton.output.bias")]

    stop, words = moves("plain")
    torch.testing.assert_close(moves("other", topic_weight=3, word_weight=2), [3 * stop, 2 * words])


def test_the_validation_loss_is_the_mean_over_validation_tokens(index, tmp_path):
    run(training := setup(index, tmp_path, [{"epochs": 1}], **{"model.dropout": 0.5}))
    losses = losses_of(training.best_model().decoder, index.blocks("val")[0].read())
    totals, tokens = zip(*losses.values(), strict=True)
    expected = sum(totals).item() / sum(tokens)
    assert histories(training)[0][0]["validation_loss"] == pytest.approx(expected)


def test_nan_stops_training_before_it_reaches_a_checkpoint(index, tmp_path):
    training = setup(index, tmp_path, [{"learning_rate": 1e30}])
    with pytest.raises(RaycapError, match=r"NaN.*train\.phases\.0\.learning_rate"):
        run(training)
    assert not training.checkpoints(training.args.phases[0]).load_state().finished


def test_a_phase_that_fails_stops_reading_while_its_error_is_held(index, tmp_path):
    before = set(threading.enumerate())
    with pytest.raises(Killed) as held:
        run(setup(index, tmp_path, [{"epochs": 3}]), kill_after=2)
    started = {thread.name for thread in set(threading.enumerate()) - before}
    assert held.traceback and not [name for name in started if name.startswith("ThreadPool")]


@pytest.mark.parametrize(("language", "is_counted"), [("auto", True), ("de", False)])
def test_bad_endings_are_counted_only_in_english(index, tmp_path, language, is_counted):
    text = {"text.parser": "stanza", "text.language": language}
    training = setup(index, tmp_path, [{"epochs": 1}], **text)
    run(training)
    [[row]] = histories(training)
    assert ("bad_endings" in row) == is_counted
