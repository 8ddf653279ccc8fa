"""Starts that are unlike the training captions."""

import pytest
import torch

from raycap.config import DecodeConfig
from raycap.errors import RaycapError
from raycap.models.skeleton_key.model import SkeletonKeyModel
from raycap.models.skeleton_key.starts import split_prefix
from raycap.models.skeleton_key.vocabulary import END, START, Vocabulary
from tests.datasets import small_config

HEADS = ["dog", "dogs", "runs", "running", "is", "in", "waves", "waving"]
WORDS = {"skeleton": Vocabulary(HEADS), "attributes": Vocabulary(["a", "the", "two"])}


@pytest.mark.parametrize(
    ("prefix", "lead_in", "start"),
    [
        ("This picture shows", "this picture shows", ""),
        ("Alt: This is a close-up of a red", "this is a close-up of", "a red"),
        ("Here we can see two", "here we can see", "two"),
        ("There\u2019s", "there\u2019s", ""),
        ("In this old photo", "", ""),
        ("On a sunny day, a dog", "", "a dog"),
        ("A man takes a picture of", "", "A man takes a picture of"),
        ("In the waves", "", "In the waves"),
        ("A tennis umpire", "", "A tennis umpire"),
        ("Two quokkas", "", "Two quokkas"),
    ],
)
def test_the_parts_of_a_prefix(prefix, lead_in, start):
    found = split_prefix(prefix, WORDS)
    assert (found.lead_in, found.start, found.unread + found.start) == (lead_in, start, prefix)


def test_a_lead_in_that_is_the_datasets_own_is_read():
    words = WORDS | {"skeleton": Vocabulary(["there", *HEADS])}
    assert split_prefix("There is", words).start == "There is"


@pytest.mark.parametrize("prefix", ["The dog devours", "Two dogs devour", "A dog lazily"])
def test_a_start_that_ends_in_an_unknown_verb_is_refused_in_english_only(prefix):
    with pytest.raises(RaycapError, match=f"prefix: .* the word '{prefix.split()[-1]}'"):
        split_prefix(prefix, WORDS)
    assert split_prefix(f"{prefix}:", WORDS).start == ""
    assert split_prefix(prefix, {"skeleton": Vocabulary(["hund"])}).start == prefix


@pytest.fixture(scope="module")
def caption():
    """Of a model that mostly writes "a dog runs in the waves", whatever the image."""
    torch.manual_seed(0)
    config = small_config(**{"model.decoder": "flat"}).model
    vocabulary = Vocabulary([*HEADS, "a", "the", "two"])
    model = SkeletonKeyModel(config, (4, 8), {"skeleton": vocabulary}).eval()
    follows = {"<start>": {"a": 0, "two": -3}, "a": {"dog": 0}, "two": {"dogs": 0}}
    follows |= {"dog": {"runs": 0, "is": -1, "running": -2}, "dogs": {"running": 0}}
    follows |= {"runs": {"in": 0}, "is": {"in": 0}, "running": {"in": 0}}
    follows |= {"in": {"the": 0}, "the": {"waves": 0}}
    table = torch.full((len(vocabulary),) * 2, -30.0)
    table[vocabulary.encode(["waves"]), END] = 0
    for word, choices in follows.items():
        [row] = [START] if word == "<start>" else vocabulary.encode([word])
        table[row, vocabulary.encode(choices)] = torch.tensor(list(choices.values())).float()
    step = model.decoder.skeleton.step
    model.decoder.skeleton.step = lambda state, last: (table[last], step(state, last)[1])
    features = torch.zeros(1, 4, 8).numpy()
    return lambda prefix: model.generate_best(features, DecodeConfig(prefix=prefix))[0].text


@pytest.mark.parametrize(
    ("prefix", "rest"),
    [
        ("In this photo", "a dog runs in the waves"),
        ("This picture shows", "a dog running in the waves"),
        ("A photo of a", "dog running in the waves"),
        ("There is", "a dog running in the waves"),
        ("There are", "two dogs running in the waves"),
    ],
)
def test_what_follows_a_lead_in_is_a_noun_phrase(caption, prefix, rest):
    assert caption(prefix) == f"{prefix} {rest}"
