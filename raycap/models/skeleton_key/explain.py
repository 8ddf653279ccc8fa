"""What the report and the model card show of a decoder: its attention, and its description."""

import numpy as np
import torch

from raycap.models.devices import autocast, to_device
from raycap.models.outputs import AttentionStep, Hypothesis, ModelDescription
from raycap.models.skeleton_key.attention import grid_cells
from raycap.models.skeleton_key.decoders import Decoder
from raycap.models.skeleton_key.sequence import PackedTokens, with_end_tokens
from raycap.models.skeleton_key.skel_lstm import SkelLSTM
from raycap.text.decompose import FULL_STOP, Decomposition, ParsedCaption


def attention_steps(
    decoder: Decoder, features: np.ndarray, caption: Hypothesis
) -> list[AttentionStep]:
    parts = caption.parts
    if decoder.config.level == "paragraph":  # The attention of a full stop is the topic LSTM's.
        ends = [n + 1 for n, word in enumerate(parts.skeleton) if word == FULL_STOP]
        sentences = zip(parts.sentences(), np.split(caption.attention, ends[:-1]), strict=True)
        return [
            AttentionStep(ParsedCaption(one), {"topic": alpha[-1], "words": alpha[:-1].mean(0)})
            for one, alpha in sentences
        ]
    maps = [{"attention": alpha} for alpha in caption.attention]
    if _has_post_word_maps(decoder):
        both = _both_alphas(decoder, features, parts.skeleton)
        maps = [{"pre-word": before, "post-word": after} for before, after in both]
    return [
        AttentionStep(ParsedCaption(Decomposition([word], [attributes])), alphas)
        for word, attributes, alphas in zip(parts.skeleton, parts.attributes, maps, strict=True)
    ]


def describe(decoder: Decoder, attends: bool) -> ModelDescription:
    config, used = decoder.config, "post-word" if decoder.post_word else "pre-word"
    kind = "" if config.is_flat else f"{used}, "
    rows = {"Attention": f"{kind}{grid_cells(decoder.shape[0])} locations" if attends else "none"}
    if config.sequence == "transformer":
        rows["Sequence model"] = f"transformer, {config.layers} layers of {config.heads} heads"
    rows["Decoder weights"] = f"{sum(tensor.numel() for tensor in decoder.parameters()):,}"
    labels = {"skeleton": "Word" if config.is_flat else "Skeleton", "attributes": "Attribute"}
    for part, vocabulary in decoder.vocabularies.items():
        rows[f"{labels[part]} vocabulary"] = f"{len(vocabulary.words) + len(vocabulary.rare):,}"
    about, attention, limits = "", "", ["It can write only the words of its vocabulary."]
    if not config.is_flat:
        first = "One LSTM" if config.sequence == "lstm" else "A transformer"
        about = (
            f"{first} writes a caption's skeleton, and a second decoder adds attributes to its "
            "words (*Skeleton Key*, Wang et al. 2017). So there are two dials: how many things "
            "are named, and how richly each is described."
        )
        limits.append("Its skeletons and attributes were learnt from a parser, with its mistakes.")
    if config.level == "paragraph":
        attention = (
            "For each sentence, “topic” is where the topic LSTM looked to plan it, and “words” is "
            "the mean attention of its words."
        )
    elif _has_post_word_maps(decoder):
        attention = (
            "“Pre-word” is where it looked in order to choose a skeleton word. “Post-word” is "
            f"where the image supports that word. This model chooses attributes by the {used} map."
        )
    return ModelDescription(rows, about, attention, tuple(limits))


def _has_post_word_maps(decoder: Decoder) -> bool:
    return not decoder.config.is_flat and decoder.config.sequence == "lstm"


@torch.no_grad()
def _both_alphas(decoder: Decoder, features: np.ndarray, skeleton: list[str]) -> np.ndarray:
    """Pre-word and post-word α along one image's skeleton -> [words, 2, L]."""
    assert isinstance(decoder.skeleton, SkelLSTM)
    words = to_device(np.array([decoder.vocabularies["skeleton"].encode(skeleton)]), decoder.device)
    first = words.new_zeros(1)
    with autocast(decoder.device):
        packed = PackedTokens.of(with_end_tokens(words))
        tokens = decoder.word_tokens(packed)
        output = decoder.teacher_force(decoder.encode(features, 1), first, first, packed)
        both = output.alpha[tokens], decoder.skeleton.post_word_alpha(output, tokens)
    return torch.stack([alpha.float() for alpha in both], dim=1).cpu().numpy()
