import pytest

from raycap.cli.output import print_evaluation
from raycap.config import DecodeConfig, EvaluateConfig
from raycap.data.samples import Entry
from raycap.metrics.verdict import verdict
from raycap.stages.evaluate import Baseline, Captioned, score_captions


def scores_of(right, before_right=None, images=40, blind="a bird", start=None):
    """The first `right` captions are their image's reference, and the others share no word."""
    entries = [Entry(n, f"{n}.png", [f"dog {n} runs far"], "test") for n in range(images)]

    def captions(count):
        return [x.captions[0] if x.image_id < count else "a bird" for x in entries]

    baselines = {"blind": Baseline([blind] * images, {"caption": blind})}
    if before_right is not None:
        baselines["before"] = Baseline(captions(before_right), {})
    rows = list(map(Captioned, entries, captions(right)))
    config = EvaluateConfig(java=False)
    return score_captions(rows, None, [], DecodeConfig(), config, "auto", baselines, start)[0]


@pytest.mark.parametrize(
    ("right", "before", "outcomes", "claims"),
    [
        (30, 10, ["better", "better"], ["model is better than a caption", "Training improved"]),
        (1, 1, ["level", "level"], ["no better than a caption", "did not improve"]),
        (10, 30, ["better", "worse"], ["model is better than a caption", "made the model worse"]),
    ],
)
def test_only_a_lead_beyond_chance_counts(right, before, outcomes, claims, capsys):
    scores = scores_of(right, before)
    assert [x["outcome"] for x in scores["comparisons"].values()] == outcomes
    assert [finding.warns for finding in verdict(scores)] == [x != "better" for x in outcomes]
    print_evaluation(scores)
    printed = " ".join(capsys.readouterr().out.split())
    for claim, text in zip(claims, scores["verdict"], strict=True):
        assert claim in text and text in printed


def test_a_perfect_score_on_a_few_images_is_no_verdict():
    scores = scores_of(5, 0, images=5)
    [text] = scores["verdict"]
    assert "too small to tell" in text and "0.000 for the model before training" in text
    assert scores["comparisons"]["blind"]["outcome"] == "unknown"


def test_losing_to_the_blind_caption_is_said_even_on_a_few_images():
    _, text = scores_of(0, images=5, blind="dog 1 runs far")["verdict"]
    assert "no better than a caption that ignores the image" in text and "dog" not in text
    assert len(scores_of(0, images=1)["verdict"]) == 1


@pytest.mark.parametrize(("right", "claim"), [(0, "says little"), (30, "as high as people do")])
def test_matching_people_is_praise_only_for_a_model_that_beats_the_blind_caption(right, claim):
    scores = scores_of(right)
    level = {"images": 40, "model": 0, "baseline": 0, "interval": [0, 0], "outcome": "level"}
    scores["comparisons"]["people"] = level
    assert claim in verdict(scores)[-1].claim


def test_a_kept_model_is_not_compared_with_itself():
    start = {"metric": "CIDEr", "images": 3, "score": 0.5, "trained": 0.6, "kept": True}
    kept, blind = scores_of(30, 30, start=start)["verdict"]
    assert "kept the model that it started from" in kept and "luck" in kept and "better" in blind
    assert "has not been scored" in verdict({"start": start})[1].claim
