"""What would make the host wait for a GPU. The meta device has no values, so there it raises."""

import numpy as np
import pytest
import torch

from raycap.config import DecodeConfig
from raycap.models.generation import search
from raycap.models.generation.search import beam_search
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.decoder import TeacherForcingOptions
from raycap.models.skeleton_key.generator import Generator
from raycap.models.skeleton_key.variants import new_decoder
from raycap.models.skeleton_key.vocabulary import Vocabulary, WordCollator
from raycap.text.decompose import Decomposition, ParsedCaption

SIZES = {"projection": 8, "embedding": 8, "hidden": 8, "attention": 8, "attribute_hidden": 8}
VOCABULARIES = {
    "skeleton": Vocabulary(map(str, range(2000)), ["owl"]),
    "attributes": Vocabulary(["a", "red"]),
}
FEATURES = np.zeros((2, 4, 12), np.float16)
META = torch.device("meta")


def on_meta(**settings):
    config = SkeletonKeyConfig(**SIZES | settings)
    return new_decoder(VOCABULARIES, FEATURES.shape[1:], config).to(META)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"attribute_context": False, "attribute_state": "final"},
        {"attention": None, "attribute_state": "previous"},
        {"sequence": "transformer"},
        {"level": "paragraph"},
        {"word_cosines": True},
        {"word_cosines": True, "attention": None},
    ],
    ids=str,
)
def test_a_training_step_reads_no_value(settings):
    decoder = on_meta(**settings)
    decoder.post_word = settings in ({}, {"word_cosines": True})
    long = ParsedCaption(Decomposition(["1", "owl"], [["a", "red"], []]))
    short = ParsedCaption(Decomposition(["2"], [["a"]]))
    targets = WordCollator(VOCABULARIES, 9)([[short, long], [long]])
    options = TeacherForcingOptions(label_smoothing=0.1, scheduled_sampling=0.9)
    losses = decoder(FEATURES, targets, np.ones(3, np.float32), options)
    sum(loss for loss, _ in losses.values()).backward()
    assert all(weights.grad is not None for weights in decoder.parameters())


@torch.no_grad()
@pytest.mark.parametrize("in_context", [False, True])
def test_search_reads_values_only_to_drop_settled_groups(in_context, monkeypatch):
    generator = Generator([on_meta(attribute_context=in_context, word_cosines=in_context).eval()])
    settings = DecodeConfig(skeleton_words=2, attribute_words=1, no_repeat=2)
    memories = generator.decoders.encode([FEATURES], settings)
    sentences = generator.plan(memories, settings, 1)
    model, state, first = generator.decoders.start_skeletons(memories, sentences)
    config = generator.skeleton_config(settings)
    with pytest.raises((RuntimeError, NotImplementedError), match="nonzero"):
        beam_search(model, state, first, 3, config)

    monkeypatch.setitem(search._STEPS_BETWEEN_DROPS, "meta", 99)
    barred = torch.empty(2, 1, 4, dtype=torch.long, device=META)
    assert beam_search(model, state, first, 3, config, 2, barred).sequences.shape == (2, 2, 4)
    [decoder] = generator.decoders.members
    trace, tokens = decoder.read(memories[0], sentences.image, sentences.place, np.full((2, 1), 5))
    words = decoder.skeleton_words(trace, tokens, decoder.alpha(trace, tokens))
    model, state, first = generator.decoders.start_attributes([words])
    config = generator.attribute_config(settings, [["2"], ["2"]])
    assert beam_search(model, state, first, 2, config).sequences.shape == (2, 1, 3)
