"""Constraints in both passes, for every kind of decoder."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

from raycap.data.cache.index import first_images
from raycap.errors import RaycapError
from raycap.models.generation.constrained_search import ABRUPTNESS, LIKELY_ENDING
from raycap.models.generation.constraints import Constraints, dangles
from raycap.models.generation.search import score_tokens
from raycap.models.outputs import as_asked
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.constrained import PartialAttributes
from raycap.models.skeleton_key.ensemble import DecoderEnsemble
from raycap.models.skeleton_key.generator import Generator
from raycap.models.skeleton_key.given_words import Reader, Slot, Writer
from raycap.models.skeleton_key.model import SkeletonKeyModel
from raycap.models.skeleton_key.vocabulary import END, UNKNOWN, Vocabulary
from raycap.text.decompose import Decomposition
from raycap.text.style import DecisionList, Style
from raycap.text.tokens import normalise
from tests.constrained import assert_meets, random_constraints
from tests.datasets import prepared_index, small_config
from tests.models.skeleton_key import reference
from tests.models.skeleton_key.reference import paper_decoding

SETTINGS = paper_decoding(skeleton_beam=2, skeleton_words=5, attribute_words=2, attribute_gamma=0.3)
HEADS, ATTRIBUTES = ["dog", "man", "ball", "on", "runs"], ["a", "the", "red", "small"]
RARE = {"skeleton": ["kite", "surfboard", "wave"], "attributes": ["orange", "striped"]}
KINDS = {
    "apart": {},
    "in context": {"attribute_context": True, "trailing_attributes": True},
    "flat": {"decoder": "flat"},
    "transformer": {"sequence": "transformer"},
    "paragraph": {"level": "paragraph"},
}
# Sentences get a capital and a full stop.
STYLE = Style(
    {}, True, DecisionList(), DecisionList([{"^ a": "", "a ^": ".", "a . ^": ".", "a . a": ". "}])
)


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    index = prepared_index(tmp_path_factory.mktemp("cache"))
    return first_images(index.blocks("train"), 2)[0].read().features


def make(features, kind="apart", rare=True, seed=0):
    config = small_config(**{f"model.{name}": x for name, x in KINDS[kind].items()}).model
    words = {"skeleton": HEADS, "attributes": ATTRIBUTES}
    words = {"skeleton": HEADS + ATTRIBUTES} if config.is_flat else words
    vocabularies = {part: Vocabulary(x, RARE[part] if rare else ()) for part, x in words.items()}
    torch.manual_seed(seed)
    model = SkeletonKeyModel(config, features.shape[1:], vocabularies).double()
    for weights in model.parameters():
        torch.nn.init.normal_(weights, std=0.4)
    for part in model.decoder.children():
        part.output.bias.data[END] += 1
    model._style = lambda: STYLE
    return model.eval()


def best(model, features, **given):
    return model.generate_best(features[:1], SETTINGS.updated(**given))[0]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_every_caption_meets_them(features, kind, seed):
    rng, model = random.Random(f"{kind} {seed}"), make(features, kind, rare=seed > 0)
    words = ["dog", "ball", "red", "kite", "striped", "Rex", "red ball", "on Mars"]
    prefixes = ["A photo of", "Alt text:", "The small", "Émile's", "Fig. 2: A man"]
    generate = model.generate
    if seed == 2:
        members = model.ensemble([make(features, kind, seed=1)])
        generate = lambda x, *more: members([x, x], *more)  # noqa: E731
    for top_p in (0, 0.9):
        given = random_constraints(rng, words, prefixes)
        if any(x in y for x in given.get("ban", ()) for y in given.get("require", ())):
            del given["ban"]
        settings = SETTINGS.updated(**given, top_p=top_p, sentences=2, stop_threshold=1)
        [captions] = generate(features[:1], settings, 2)
        assert len(captions) == 2 if top_p else len({x.text for x in captions}) == len(captions)
        for caption in captions:
            assert_meets(caption.text, **given)
            assert caption.parts.words() == normalise(caption.text)
            assert len(caption.attention) == len(caption.parts.skeleton)


@pytest.mark.parametrize("kind", ["apart", "flat"])
def test_scores_are_the_models_own_with_forced_words(features, kind):
    model = make(features, kind, rare=False)
    found = best(model, features, prefix="A man", require="red ball", max_chars=30)
    log_p = sum(reference.log_probability(model.decoder, features[0], found.parts).values())
    assert found.log_p == pytest.approx(log_p.item(), abs=1e-3)


def test_an_attribute_read_as_the_unknown_token_earns_gamma_too(features):
    model = make(features, rare=False)
    model.decoder.attributes.output.bias.data[UNKNOWN] += 9  # Likelier than any stand-in.
    found = best(model, features, prefix="A blue dog")
    assert found.parts.attributes[0] == ["a", "blue"]
    log_p = sum(reference.log_probability(model.decoder, features[0], found.parts).values())
    assert found.log_p == pytest.approx(log_p.item(), abs=1e-3)


def test_the_search_gives_the_unknown_attribute_no_gamma(features):
    generator = Generator([make(features, rare=False).decoder])
    config = generator.attribute_config(SETTINGS, [["dog"]])
    logits, no_tokens = torch.zeros(1, UNKNOWN + 1 + len(ATTRIBUTES)), torch.zeros(1, 0).long()
    [gains] = score_tokens(logits, no_tokens, torch.tensor([0]), config)
    assert (gains[[UNKNOWN, -1]] - gains[END]).tolist() == pytest.approx([0, 0.3], abs=1e-6)


@pytest.mark.parametrize(
    "given",
    [
        {"require": ["ball"], "max_chars": 9},
        {"max_chars": 8, "ban": ["dog", "man"], "require": ["runs"]},
    ],
)
def test_a_wide_search_finds_the_best_of_all_captions(features, given):
    model = make(features, "flat", rare=False)
    settings = SETTINGS.updated(**given, skeleton_beam=50, skeleton_gamma=0)
    constraints, ranks = Constraints(settings), {}
    for words in (x for n in (1, 2, 3) for x in itertools.product(HEADS + ATTRIBUTES, repeat=n)):
        text = STYLE.write(Decomposition.flat(list(words)))
        if constraints.allow(text) and not dangles(text):
            ids = [*model.decoder.vocabularies["skeleton"].encode(words), END]
            steps = reference.skeleton_steps(
                model.decoder.skeleton, reference.normalised(features[0]), ids
            )
            log_p = [step.log_p[x].item() for step, x in zip(steps, ids, strict=True)]
            ranks[text] = sum(log_p) + ABRUPTNESS * min(log_p[-1] - LIKELY_ENDING, 0)
    assert len(ranks) > 2
    assert model.generate_best(features[:1], settings)[0].text == max(ranks, key=ranks.get)


def test_a_caption_that_meets_them_stays_as_it_is(features):
    model = make(features, "in context")
    free = best(model, features)
    same = best(
        model, features, max_chars=len(free.text), ban="zebra", require=free.parts.skeleton[0]
    )
    assert (same.text, same.score) == (free.text, free.score)
    assert len(best(model, features, max_chars=len(free.text) - 1).text) < len(free.text)


def test_a_word_goes_to_the_pass_that_knows_it(features):
    found = best(make(features), features, require="surfboard,striped").parts
    assert "surfboard" in found.skeleton and any("striped" in words for words in found.attributes)


def test_clothes_are_offered_before_a_verb_but_not_before_the_next_noun(features):
    decoder = make(features, "in context").decoder
    vocabularies = {"skeleton": Vocabulary(HEADS), "attributes": Vocabulary(["shirt"])}
    as_head, as_attribute = Reader(vocabularies, decoder.config).readings("shirt")
    assert as_head.slots and not as_attribute.slots
    fields = {
        "writer": Writer(SETTINGS, None, DecoderEnsemble([decoder])),
        "vocabulary": vocabularies["attributes"],
        "room": 9,
        "unmet": (as_attribute.rest,),
    }
    for head, expected in {"runs": [("shirt",), ()], "ball": [()]}.items():
        moves = PartialAttributes(slots=(Slot(head),), **fields).moves()
        assert [caption.current for _, caption in moves] == expected


def test_a_label_stands_before_the_ordinary_caption(features):
    model = make(features)
    free = best(model, features).text
    assert best(model, features, prefix="Fig. 2.").text == f"Fig. 2. {free}"
    assert best(model, features, prefix="Alt:").text == f"Alt: {free.lower()}"


def test_a_prefix_is_read_as_skeleton_and_attributes(features):
    decoder = make(features).decoder
    reader = Reader(decoder.vocabularies, decoder.config)
    [reading] = reader.readings("The small dog on a red", is_prefix=True)
    assert [(x.last.words, x.word) for x in reading.slots] == [
        (("the", "small"), "dog"),
        ((), "on"),
    ]
    assert reading.rest.words == ("a", "red")


def test_the_users_words_come_out_as_typed(features):
    model = make(features)
    text = best(model, features, prefix="[ID-7]  NEW:", require="St. Kilda,AT&T").text
    assert text.startswith("[ID-7] NEW: ") and "St. Kilda" in text and "AT&T" in text
    assert best(model, features, prefix="The SMALL dog", plain=True).text.startswith(
        "the small dog"
    )


def test_with_plain_the_limit_is_on_the_plain_text(features):
    settings = SETTINGS.updated(require="surfboard", max_chars=9)
    [found] = make(features).generate(features[:1], settings.updated(plain=True))
    assert as_asked(found, settings.updated(plain=True))[0].text == "surfboard"
    with pytest.raises(RaycapError, match="has at most 9 characters and holds 'surfboard'"):
        make(features).generate(features[:1], settings)


def test_given_attributes_are_written_even_if_the_model_may_add_none(features):
    found = best(make(features, "in context"), features, require="red", attribute_words=0)
    assert [word for words in found.parts.attributes for word in words] == ["red"]


def test_a_paragraph_loses_whole_sentences_to_a_limit(features):
    model, long = make(features, "paragraph"), {"stop_threshold": 1, "sentences": 4}
    free, short = best(model, features, **long), best(model, features, **long, max_chars=12)
    assert len(short.parts.sentences()) < len(free.parts.sentences())
    assert len(short.text) <= 12 and short.text.endswith(".") and not dangles(short.text)


def test_a_family_that_does_not_list_them_refuses_them(features, monkeypatch):
    model = make(features)
    without = replace(model.config.capabilities, settings=frozenset({"skeleton_beam"}))
    monkeypatch.setattr(SkeletonKeyConfig, "capabilities", without)
    with pytest.raises(RaycapError, match="ban: a skeleton_key model takes none"):
        model.check_settings(SETTINGS.updated(ban="dog"))
