"""The search for each dial's range, on made-up captions and on a stored model."""

import json
import shutil

import pytest
import requests

from raycap import Captioner
from raycap.config import Capabilities, DecodeConfig, Dial
from raycap.models.outputs import Hypothesis
from raycap.text.decompose import Decomposition, ParsedCaption
from raycap.web.dials import RangeSearch, flaws
from tests.served import V1, noise, png, serving, tiny_model

THINGS = ["boat", "sun", "house", "tree", "cloud", "fish", "star", "car", "kite"]


def caption(text):
    return Hypothesis.of_text(text, 0)


def listing(things):
    return caption(" and ".join(f"a small {thing}" for thing in things))


def searched(write, start=0.0):
    dials = {"skeleton_gamma": Dial("Objects", "fewer", "more")}
    search = RangeSearch(
        Capabilities("toy", frozenset(dials), dials), DecodeConfig(skeleton_gamma=start)
    )
    for settings in search.trials():
        search.record([write(settings.skeleton_gamma, image) for image in range(40)])
    return search.ranges["skeleton_gamma"]


@pytest.mark.parametrize(("loops_from", "end"), [(1.1, 0.8), (2.5, 2.2)])
def test_a_range_ends_before_captions_loop_and_where_they_stop_shrinking(loops_from, end):
    def write(gamma, image):
        if gamma >= loops_from and image < 9:
            return listing(["boat"] * 6)
        return listing(THINGS[: max(round(3 + 2 * gamma), 1)])

    assert searched(write) == (-0.8, end)


def test_a_dial_that_changes_few_captions_is_at_its_fullest():
    def write(gamma, image):
        return listing(THINGS[: 1 if gamma < -1 else 2 + (gamma > 1 and image < 3)])

    assert searched(write, start=0.5) == (-1.3, 0.5)


def test_a_caption_that_repeats_from_the_start_does_not_close_the_range():
    assert searched(lambda gamma, _: caption("a big big moon" + " rises" * (gamma > 1)))[1] > 1


def test_loops_that_only_move_to_other_images_do_not_close_the_range():
    def write(gamma, image):
        return caption(
            f"a {'big ' * (1 + (image % 10 == (gamma > 0)))}moon{' rises' * (gamma > 1)}"
        )

    assert searched(write)[1] > 1


def test_a_start_beyond_the_usual_range_stays_within_its_own():
    low, high = searched(lambda gamma, _: listing(THINGS[: max(round(gamma), 1)]), start=6)
    assert low < 2 and high >= 6


def test_flaws_are_loops_and_broken_ends():
    def paragraph(*texts):
        return ParsedCaption(Decomposition.paragraph(Decomposition.flat(x.split()) for x in texts))

    assert not flaws(caption("a small red boat and a small red sun"))
    assert not flaws(paragraph("there is a small boat", "there is a small sun"))
    assert flaws(paragraph("there is a boat", "there is a boat"))
    for text in ["a small red boat and a small red boat", "a red red boat", "a boat and a"]:
        assert flaws(caption(text))


def test_a_model_that_was_never_measured_is_measured_on_a_picture(tmp_path):
    model, image = tiny_model("sentence", tmp_path / "model"), png(noise(0))
    with serving(model) as (url, service):
        about = requests.get(f"{url}/model").json()
        key = requests.post(f"{url}/caption", files={"image": image}).json()["key"]
        dials = requests.get(f"{url}/dials/{key}").json()
        assert requests.get(f"{url}/dials/unknown").status_code == 404
    assert (about["dials_measured"], about["tuned"], service.batcher.images_encoded) == (
        False,
        [],
        1,
    )
    captioner = Captioner.load(model)
    [first] = captioner.caption(image)
    for name, dial in dials.items():
        assert dial["min"] < about["settings"][name] <= dial["max"] < about["dials"][name]["max"]
        assert len(captioner.caption(image, **{name: dial["min"]})[0].caption) < len(first.caption)


def test_only_what_won_the_tuning_is_called_tuned(tmp_path):
    run = shutil.copytree(V1 / "project/storage/finished", tmp_path / "run")
    decoding = json.loads((file := run / "model/decoding.json").read_text())
    file.write_text(json.dumps(decoding | {"attribute_gamma": 0.0}))
    with serving(run) as (url, _):
        tuned = requests.get(f"{url}/model").json()["tuned"]
    assert "skeleton_gamma" in tuned and "attribute_gamma" not in tuned
