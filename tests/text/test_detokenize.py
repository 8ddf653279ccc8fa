from collections import Counter

import pytest

from raycap.models.base import model_class
from raycap.recipes import load_config
from raycap.text.decompose import Decomposition, ParsedCaption
from raycap.text.detokenize import Detokenizer
from raycap.text.tokens import normalise
from tests import datasets
from tests.models.vlm.tiny import SIZE, saved

ENGLISH = "A dog runs on the grass with a ball. " * 3
FRENCH = "Un chien court dans le parc avec une balle. " * 3
DUTCH = "Een hond loopt met een bal op het gras. " * 3
SPANISH = "Un perro corre en la hierba con una pelota de los niños. " * 3


def detokenizer(dataset):
    return Detokenizer.for_words({"skeleton": Counter(normalise(dataset)), "attributes": {}})


@pytest.mark.parametrize(
    ("dataset", "tokenized", "written"),
    [
        (ENGLISH, "A dog runs .", "A dog runs."),
        (ENGLISH, "A man 's dog , wet , does n't sit .", "A man's dog, wet, doesn't sit."),
        (ENGLISH, "They 're in the dogs ' park ; look !", "They're in the dogs' park; look!"),
        (ENGLISH, 'It says " go , Sam " and " stop " .', 'It says "go, Sam" and "stop".'),
        (ENGLISH, "A dog ( a pug ) sits . Is it wet ?", "A dog (a pug) sits. Is it wet?"),
        (ENGLISH, "Two pets : a cat and a dog", "Two pets: a cat and a dog"),
        (FRENCH, "L'homme , assis : il dort !", "L'homme, assis : il dort !"),
        (FRENCH, "Qu'est-ce ? Un chien ; il court .", "Qu'est-ce ? Un chien ; il court."),
        (DUTCH, "Hij loopt 's avonds , alleen !", "Hij loopt 's avonds, alleen!"),
        (SPANISH, "¿Dónde está el niño ?", "¿Dónde está el niño?"),
    ],
)
def test_a_tokenizers_spaces_go_and_the_words_stay(dataset, tokenized, written):
    caption = ParsedCaption(Decomposition.flat(normalise(tokenized)), written=tokenized)
    mended = detokenizer(dataset)(caption)
    assert (mended.text, mended.parts) == (written, caption.parts)
    assert normalise(written) == normalise(tokenized)
    assert detokenizer(dataset).mend(written) == written


@pytest.mark.parametrize(
    "text",
    [
        "A .22 rifle, .5 m long, and a .NET book",
        "Wait ... a dog :) or ;)",
        "The score is 3 : 4",
        'A 5" nail and a 7" one, "red" or "blue"',
        "Rock 'n' roll in the '90s, with an 's' and a 'dog'",
        "A sign says ' dogs ' here",
        "A box [ ] to tick",
        "Un chien\u00a0!",
    ],
)
def test_spaces_that_a_person_may_mean_stay(text):
    assert detokenizer(ENGLISH).mend(text) == text


@pytest.mark.parametrize(("setting", "stop"), [({}, "."), ({"text.detokenize": False}, " .")])
@pytest.mark.parametrize("recipe", ["basic", "vlm"])
def test_a_new_model_of_either_family_learns_no_such_space(
    tmp_path, monkeypatch, recipe, setting, stop
):
    monkeypatch.setattr(datasets, "NOUNS", ["dog runs on the grass ."] * 4)
    of_vlm = {"model.name": str(saved("idefics3")), "encoder.size": SIZE}
    settings = (of_vlm if recipe == "vlm" else datasets.TINY_RUN) | setting
    data, config = (
        datasets.photo_training(tmp_path, settings, recipe).data,
        load_config(recipe, settings),
    )
    model = model_class(config.model).from_data(config.model, config.text, data)
    [caption] = data.blocks("train")[0].read().captions[0]
    if recipe == "vlm":
        [[learned]] = model.collator(30)([[caption]]).captions
    else:
        learned = model._style().write(caption.parts)
    assert learned == f"a dog runs on the grass{stop}"
