import numpy as np
import pytest

from raycap.jvm import fetch_jars
from raycap.metrics import java_tools
from raycap.metrics.coco_eval import (
    bootstrap_scores,
    compute_metrics,
    confidence_interval,
    mean_counts,
    scores_of,
)
from raycap.metrics.java_tools import meteor_from_counts, ptb_tokenize
from raycap.metrics.scorer import Scorer

GUESSES = ["a red dog runs on grass", "two cats sleeping", "the cat sleeps", "the cat sleeps", ""]
TRUTHS = [
    ["a red puppy is running on the grass", "a dog"],
    ["two cats sleep", "a large cat"],
    ["the cat sleeps"],
    ["a kitten is asleep on a bed"],
    ["a blue boat"],
]


def words(texts):
    return [text.split() for text in texts]


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("ein Hund läuft auf der Wiese mit einem Ball", "auto"),
        ("ein Hund läuft auf der Wiese mit einem Ball", "en"),  # A vlm's default.
        ("mbwa anakimbia", "sw"),
    ],
)
def test_other_languages_get_no_score_that_knows_only_english(text, language):
    found = compute_metrics([text] * 3, [[text]] * 3, ["METEOR", "SPICE"], language=language)
    assert found.missing.keys() == {"METEOR", "SPICE"} and "not English" in found.missing["SPICE"]
    assert found.scores["test.ROUGE_L"] == 1
    assert not {"test.METEOR", "test.SPICE", "captions.bad_endings"} & found.scores.keys()


def test_scores_without_a_are_those_of_texts_without_it():
    found = compute_metrics(GUESSES, TRUTHS, tools=())
    bare = [[text.removeprefix("a ").replace(" a ", " ") for text in group] for group in TRUTHS]
    expected = Scorer.of_texts(bare).score(words([GUESSES[0][2:], *GUESSES[1:]]))
    assert found.section("without_a") == pytest.approx(expected)
    assert found.section("test") == pytest.approx(Scorer.of_texts(TRUTHS).score(words(GUESSES)))
    assert found.section("captions") == pytest.approx(
        {"unique": 4 / 5, "mean_length": 15 / 5, "bad_endings": 0}
    )


def test_a_resample_scores_as_its_images_would():
    counts, picks = compute_metrics(GUESSES, TRUTHS, tools=()).counts, [0, 0, 2, 3, 3]
    plain = Scorer.of_texts([TRUTHS[i] for i in picks]).score(words(GUESSES[i] for i in picks))
    for name in ("test.Bleu", "test.ROUGE_L"):
        for score, value in scores_of(name, counts[name][picks].sum(0)).items():
            assert value == pytest.approx(plain[score.removeprefix("test.")])


def test_intervals_are_those_of_a_mean_and_pair_up():
    values = np.random.default_rng(0).normal(1, 2, 400)
    first, second = (
        bootstrap_scores({"test.x": mean_counts(x)})["test.x"] for x in (values, values + 0.1)
    )
    reach = 1.96 * values.std() / 20
    assert confidence_interval(first) == pytest.approx(
        (values.mean() - reach, values.mean() + reach), abs=0.02
    )
    assert confidence_interval(second - first) == pytest.approx((0.1, 0.1))


def test_images_without_a_value_are_left_out_of_its_mean():
    assert scores_of("spice.size", mean_counts(np.array([0.5, np.nan])).sum(0)) == {
        "spice.size": 0.5
    }


def test_without_java_each_tool_is_missing_with_its_mend(monkeypatch):
    monkeypatch.setenv("PATH", "")
    found = compute_metrics(GUESSES, TRUTHS)
    assert list(found.missing) == ["PTB", "METEOR", "SPICE"]
    assert all("Install a Java runtime" in cause for cause in found.missing.values())
    assert found.tokenizer == "raycap-1" and found.section("test")["CIDEr"] > 0


@pytest.mark.jars
def test_ptb_tokens_stay_with_their_captions():
    texts = ["The man's hat,\nis red.", "", "...", "A dog\u2028doesn't run\r"]
    assert ptb_tokenize(texts, 600) == words(
        ["the man 's hat is red", "", "", "a dog does n't run"]
    )


@pytest.mark.jars
def test_meteor_and_its_formula_equal_pycocoevalcaps():
    from pycocoevalcap.meteor.meteor import Meteor

    found = compute_metrics(GUESSES, TRUTHS, tools=["METEOR"])
    guesses = {number: [text] for number, text in enumerate(GUESSES)}
    corpus, each = Meteor().compute_score(dict(enumerate(TRUTHS)), guesses)
    counts = found.counts["test.METEOR"]
    assert 0 < found.scores["test.METEOR"] == corpus != found.scores["without_a.METEOR"]
    assert meteor_from_counts(counts) == pytest.approx(each, abs=1e-15)


@pytest.mark.jars
@pytest.mark.parametrize("home", ["writable", "read-only"])
def test_spice_counts_the_tuples_of_each_kind(tmp_path, monkeypatch, home):
    fetch_jars("spice")
    (tmp_path / "read-only").write_text("no folder can be made in a file")
    monkeypatch.setattr("raycap.metrics.java_tools.user_cache_path", lambda _: tmp_path / home)
    found = compute_metrics(
        ["a red dog", "a cat"], [["a large red dog"], ["a boat"]], tools=["SPICE"]
    )
    assert not found.missing
    # The first names 2 of 3 tuples (dog, red dog, large dog), and the second none.
    assert found.scores["test.SPICE"] == pytest.approx(0.8 / 2)
    parts = {"precision": 1 / 2, "recall": 1 / 3, "object": 1 / 2, "attribute": 2 / 3}
    kinds = {"color": 1, "size": 0, "relation": None, "cardinality": None}
    assert found.section("spice") == pytest.approx(parts | kinds)
    assert (tmp_path / home / "spice" / "data.mdb").exists() == (home == "writable")


@pytest.mark.jars
def test_a_slow_or_unfetched_tool_does_not_stop_the_others(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYCAP_JARS", str(tmp_path))
    monkeypatch.setattr(java_tools, "ptb_tokenize", lambda texts, _: ptb_tokenize(texts, 600))
    found = compute_metrics(GUESSES, TRUTHS, time_limit=0.01)
    assert "time limit" in found.missing["METEOR"] and "time_limit" in found.missing["METEOR"]
    assert "raycap fetch spice" in found.missing["SPICE"]
    assert found.tokenizer == "PTB" and "CIDEr" in found.section("test")


OTHER_SCRIPTS = {
    "Chinese": ["一只狗在草地上跑。", "两个穿T恤的人、在海边。"],
    "Japanese": ["犬が芝生を走っている。", "ボートが、みずうみにうかぶ。"],
    "Kannada": ["ನಾಯಿ ಹುಲ್ಲಿನ ಮೇಲೆ ಓಡುತ್ತಿದೆ", "ಬೆಕ್ಕು ಮಲಗಿದೆ"],
}


@pytest.mark.parametrize("language", OTHER_SCRIPTS)
def test_a_script_that_ptb_garbles_scores_the_same_with_and_without_java(language):
    texts = OTHER_SCRIPTS[language]
    guesses, truths = [text[:-3] for text in texts], [[text] for text in texts]
    asked, plain = (compute_metrics(guesses, truths, tools) for tools in (["PTB"], []))
    assert asked.scores == plain.scores and asked.scores["test.CIDEr"] > 1
    assert (asked.tokenizer, asked.missing) == ("raycap-1", {})


@pytest.mark.jars
def test_among_english_texts_only_the_chinese_ones_leave_ptb():
    assert ptb_tokenize(["A sign (red) says 欢迎.", "一只狗。"], 600) == words(
        ["a sign -lrb- red -rrb- says 欢迎", "一 只 狗"]
    )


@pytest.mark.jars
def test_a_time_limit_may_be_longer_than_the_system_can_wait():
    assert compute_metrics(GUESSES, TRUTHS, ["PTB"], time_limit=1e300).tokenizer == "PTB"
