import numpy as np
import pytest

from raycap.metrics import baselines
from raycap.metrics.baselines import against_people, blind_caption, paired
from raycap.metrics.scorer import Scorer
from raycap.text.tokens import normalise

WORDS = normalise("a the dog man red ball runs on grass in snow two jumps over water child")


def random_references(seed, images, each):
    rng = np.random.default_rng(seed)
    odds = 1 / np.arange(1, len(WORDS) + 1)

    def caption():
        return " ".join(rng.choice(WORDS, rng.integers(3, 9), p=odds / odds.sum()))

    return [[caption() for _ in range(each)] for _ in range(images)]


@pytest.mark.parametrize("seed", range(3))
def test_the_blind_caption_is_the_one_that_scoring_them_all_would_find(seed, monkeypatch):
    monkeypatch.setattr(baselines, "_SHORTLIST", 20)
    references = random_references(seed, 40, 3)
    index = Scorer.of_texts(references).index
    merits = {
        text: np.delete(index.score([normalise(text)] * 40)[1], image).sum()
        for image, group in enumerate(references)
        for text in group
    }
    assert blind_caption(references) == max(merits, key=merits.get)


def test_a_caption_earns_nothing_by_matching_its_own_image():
    references = [["A rare and very singular thing."] * 2, ["dog runs", "cat"], ["dog sits", "hen"]]
    assert blind_caption(references).startswith("dog")
    assert blind_caption([["Alone."]]) == "Alone."


def test_a_small_lead_on_every_image_is_clear_however_much_the_images_differ():
    theirs = np.random.default_rng(0).random(50)
    assert paired(theirs + 0.01, theirs)["interval"] == pytest.approx([0.01, 0.01])


def test_the_model_and_people_meet_the_same_references():
    references = [list(map(normalise, group)) for group in random_references(0, 12, 3)]
    captions = [normalise(text) for [text] in random_references(1, 12, 1)]
    model, people = [], []
    for turn in range(3):
        scorer = Scorer([group[:turn] + group[turn + 1 :] for group in references])
        model.append(scorer.score(captions)["CIDEr"])
        people.append(scorer.score([group[turn] for group in references])["CIDEr"])
    found = against_people([*captions, ["dog"]], [*references, [["dog"]]])
    assert found["images"] == 12, "an image with one reference has no person to compare with"
    assert [found["model"], found["baseline"]] == pytest.approx([np.mean(model), np.mean(people)])
    assert against_people(captions, [group[:1] for group in references]) is None
