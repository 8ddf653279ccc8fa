"""The family's `model` settings, what follows from them, and which phases can train it."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import model_validator

from raycap.config import (
    Capabilities,
    Count,
    DecodeConfig,
    Dial,
    Grid,
    Ignored,
    ModelConfig,
    Phase,
    Share,
    TextConfig,
    TrainConfig,
    TuneConfig,
    WordCounts,
    ignored_if,
)
from raycap.config.decoding import (
    CONSTRAINTS,
    MOST_ATTRIBUTES,
    MOST_SENTENCES,
    MOST_WORDS,
    PLAIN_BEAM_SEARCH,
)
from raycap.config.model import MOST_WORD_VECTORS
from raycap.errors import RaycapError
from raycap.migrations import WHEN_ABSENT
from raycap.models.skeleton_key.vocabulary import Vocabularies, all_words, build_vocabularies
from raycap.text.decompose import ParsedCaption, with_trailing_attributes
from raycap.text.tokens import is_unspaced
from raycap.text.word_counts import english_warning, unknown_warning

ATTRIBUTE_SETTINGS = {"attribute_beam", "attribute_gamma", "attribute_words"}
_COMMON = {
    "skeleton_beam",
    "skeleton_gamma",
    "skeleton_words",
    "no_repeat",
    "repeat_penalty",
    "top_p",
    "temperature",
    *CONSTRAINTS,
}
_OF_ATTRIBUTES = ("attribute_hidden", "attribute_state", "attribute_context", "trailing_attributes")
# Those of Skeleton Key's Figure 4.
_GAMMA_PAIRS = ((-1.0, -1.0), (1.5, -1.0), (-1.0, 1.5), (1.5, 1.5))
_FLAT_WORDS, _CHARACTERS = 24, 64  # Of a long caption.
_FLAT_GAMMAS = (-1.0, -0.5, 0.5, 1.5)
_SENTENCES = Dial("Sentences", "fewer", "more", "stop at", 0, 1, 0.01, (0, 1))

# For `grows_with_data`. The output layers are most of a step, and a rare word can still be written.
_MOST_WHOLE_WORDS = 10_000
_WORDS_FOR_FULL_SIZE = 8_000_000
FULL_SIZE = {"embedding": 512, "hidden": 1024, "attribute_hidden": 512, "dropout": 0.1}


class SkeletonKeyConfig(ModelConfig):
    model_path = "raycap.models.skeleton_key.model:SkeletonKeyModel"
    files = ("decoder.safetensors", "vocabularies.json")
    left_out_of_keys = WHEN_ABSENT["skeleton_key"]

    decoder: Literal["skeleton", "flat"] = "skeleton"
    """`skeleton`, or `flat` to write whole captions in one pass. Prefer `--recipe flat`."""
    sequence: Literal["lstm", "transformer"] = "lstm"
    """The network that writes the skeleton: `lstm` or `transformer`"""
    layers: Count = 2
    """Transformer layers"""
    heads: Count = 4
    """Transformer attention heads. Must divide `hidden`."""
    projection: Count | None = 384
    """Width of a ReLU layer applied to the image features. Null: none."""
    positions: bool = False
    """Add learned position embeddings to the image features"""
    embedding: Count = 256
    """Word embedding size"""
    tie_embeddings: bool = False
    """Tie each output layer's weights to its word embeddings"""
    hidden: Count = 512
    """Hidden size of the network that writes the skeleton"""
    attention: Count | None = 256
    """Width of the attention over the image's locations. Null: the decoder sees only their mean."""
    image_input: Literal["word", "state"] = "word"
    """Without attention: feed the image as the LSTM's first input (`word`) or as its initial
    `state`"""
    deep_output: bool = False
    """With attention: predict each word from the attended features as well as the hidden state"""
    word_cosines: bool = False
    """Add each word's SigLIP cosine with the image to its logit"""
    attribute_hidden: Count = 256
    """Hidden size of the attribute LSTM"""
    attribute_context: bool = True
    """Write attributes with the rest of the sentence in view. False: for each word separately."""
    trailing_attributes: bool = True
    """Treat phrases such as "in a red shirt" and "a cup of" as attributes"""
    attribute_state: Literal["previous", "current", "final"] = "current"
    """The skeleton LSTM's state from which a word's attributes are written: `previous`, `current`
    or `final`"""
    dropout: Share = 0.4
    """Dropout on features, LSTM inputs and LSTM outputs"""
    grows_with_data: bool = False
    """From 8 million training words on, use a wider decoder with less dropout. Each vocabulary
    keeps at most 10,000 whole words."""

    @model_validator(mode="after")
    def _check_architecture(self) -> Self:
        if self.level == "paragraph" and self.attention is None:
            raise ValueError("a paragraph's topic LSTM needs attention, which is set to null.")
        if self.sequence != "transformer":
            return self
        if self.level == "paragraph":
            raise ValueError("a transformer writes sentences. Paragraphs need `sequence: lstm`.")
        if self.attention is None:
            raise ValueError("a transformer always attends, but attention is set to null.")
        if self.hidden % self.heads:
            raise ValueError(f"{self.heads} heads do not divide the width, hidden {self.hidden}.")
        return self

    @property
    def is_flat(self) -> bool:
        return self.decoder == "flat"

    @property
    def moves_trailing_attributes(self) -> bool:
        return self.trailing_attributes and not self.is_flat

    def vocabularies(self, text: TextConfig, word_counts: WordCounts) -> Vocabularies:
        return build_vocabularies(word_counts, text, self.is_flat, self.trailing_attributes)

    @property
    def capabilities(self) -> Capabilities:
        flat, paragraphs = self.is_flat, self.level == "paragraph"
        settings, dials = frozenset(_COMMON), {}
        if paragraphs:
            settings |= {"stop_threshold", "sentences"}
            dials["stop_threshold"] = _SENTENCES
        if flat:
            dials["skeleton_gamma"] = Dial("Length", "shorter", "longer")
            examples = tuple({"skeleton_gamma": gamma} for gamma in _FLAT_GAMMAS)
        else:
            settings |= ATTRIBUTE_SETTINGS | {"candidates"}
            dials["skeleton_gamma"] = Dial("Objects", "fewer things", "more things")
            dials["attribute_gamma"] = Dial("Detail", "plain", "richly described")
            examples = tuple({"skeleton_gamma": s, "attribute_gamma": a} for s, a in _GAMMA_PAIRS)
        decoder = "flat" if flat else "skeleton-attribute"
        kind = f"{decoder} paragraph captioner" if paragraphs else f"{decoder} captioner"
        return Capabilities(kind, settings, dials, examples, not flat, self.attention is not None)

    def select_phases(self, phases: list[Phase]) -> list[Phase]:
        """A flat model skips the attributes' phases, so that one list serves both decoders."""
        return [p for p in phases if not (self.is_flat and trains_attributes_alone(p))]

    def check_phases(self, train: TrainConfig) -> None:
        _check_order(train, self.is_flat)
        if any(phase.post_word for phase in self.select_phases(train.phases)):
            if self.attention is None:
                raise ValueError("train.phases: post_word refines attention, which is set to null.")
            if self.sequence != "lstm":
                raise ValueError("train.phases: post_word (Eq. 6) needs `model.sequence: lstm`.")

    def ignored_settings(self) -> Ignored:
        lstm, attends = self.sequence == "lstm", self.attention is not None
        of_transformer = "model.layers", "model.heads"
        of_lstm = "model.attention", "model.deep_output"
        of_attention = "model.projection", "model.positions", "model.deep_output"
        attributes = [f"model.{name}" for name in _OF_ATTRIBUTES] + ["text.attribute_threshold"]
        return (
            ignored_if(lstm, "model.sequence is lstm, not transformer", *of_transformer)
            | ignored_if(not lstm, "model.sequence is transformer, not lstm", *of_lstm)
            | ignored_if(attends, "the model has attention", "model.image_input")
            | ignored_if(not attends, "model.attention is null", *of_attention)
            | ignored_if(self.is_flat, "a flat model has no attribute decoder", *attributes)
        )

    def ignored_in_phase(self, phase: Phase) -> Ignored:
        alone = trains_attributes_alone(phase)
        of_skeleton = "topic_weight", "scheduled_sampling"
        found = ignored_if(alone, "the phase trains only the attributes", *of_skeleton)
        return found | ignored_if(self.level == "sentence", "it is for paragraphs", "topic_weight")

    def changes_for_data(
        self, text: TextConfig, word_counts: WordCounts
    ) -> tuple[dict[str, Any], str]:
        if text.language == "en":
            return {}, ""
        words = all_words(word_counts)
        changes: dict[str, Any] = {}
        reason = ""
        is_foreign = text.language != "auto" or english_warning(words)
        if is_foreign and not (self.is_flat or text.has_own_parser):
            changes = {"model.decoder": "flat", "decode.skeleton_words": _FLAT_WORDS}
            reason = (
                "The captions are not English, which is all that the parser knows. So this run "
                "trains a flat model, with one dial. For both dials, run `raycap fetch stanza-de` "
                "and add --set text.parser=stanza --set text.language=de, or another language."
            )
        if 2 * sum(n for word, n in words.items() if is_unspaced(word[0])) > words.total():
            changes |= dict.fromkeys(("decode.skeleton_words", "train.max_words"), _CHARACTERS)
            # Three characters are often one word, and a character is part of many.
            changes |= {"decode.no_repeat": 6, "decode.repeat_penalty": 0.0}
        return changes, reason

    def changes_for_size(self, text: TextConfig, word_counts: WordCounts) -> dict[str, Any]:
        words = all_words(word_counts)
        by_threshold = {"skeleton_threshold": words if self.is_flat else word_counts["skeleton"]}
        if not self.is_flat:
            by_threshold["attribute_threshold"] = word_counts["attributes"]
        changes: dict[str, Any] = {}
        # Only a whole word has a cosine, and so few can each have a logit at little cost.
        if self.word_cosines and len(words) <= MOST_WORD_VECTORS:
            changes = {f"text.{name}": 1 for name in by_threshold if getattr(text, name) > 1}
        if not self.grows_with_data:
            return changes
        if words.total() >= _WORDS_FOR_FULL_SIZE:
            changes |= {f"model.{name}": value for name, value in FULL_SIZE.items()}
        for name, counts in by_threshold.items():
            beyond = sorted(counts.values(), reverse=True)[_MOST_WHOLE_WORDS:]
            if beyond and beyond[0] >= getattr(text, name):
                changes[f"text.{name}"] = beyond[0] + 1
        return changes

    def lengths_needed(self, captions: Sequence[ParsedCaption]) -> dict[str, int]:
        """Training sees every caption whole. A search need not be able to match the longest few."""
        sentences = [one for caption in captions for one in caption.parts.sentences()]
        if self.moves_trailing_attributes:
            sentences = list(map(with_trailing_attributes, sentences))
        skeletons = [len(x.words() if self.is_flat else x.skeleton) for x in sentences]
        phrases = [] if self.is_flat else [len(some) for x in sentences for some in x.attributes]
        if _usual(skeletons) > MOST_WORDS:
            raise RaycapError(
                f"Many captions have {_usual(skeletons):,} words or more, and a model can write "
                f"{MOST_WORDS:,}. Shorten them, or train on paragraphs (docs/papers.md)."
            )
        needed = {
            "train.max_words": min(max(skeletons + phrases, default=0), MOST_WORDS),
            "decode.skeleton_words": _usual(skeletons),
            "decode.attribute_words": min(_usual(phrases), MOST_ATTRIBUTES),
        }
        if self.level == "paragraph":
            counts = [len(caption.parts.sentences()) for caption in captions]
            needed["decode.sentences"] = min(_usual(counts), MOST_SENTENCES)
        return needed

    def check_data(self, text: TextConfig, word_counts: WordCounts) -> list[str]:
        self.vocabularies(text, word_counts)
        words = all_words(word_counts)
        language = None if self.is_flat or text.has_own_parser else english_warning(words)
        unknown = None if text.rare_words else unknown_warning(words, text.skeleton_threshold)
        return list(filter(None, [language, unknown]))

    def scaffold(self, text: TextConfig, train: TrainConfig) -> dict[str, Any]:
        """The same flat model for both decoders, so that a run and its baseline can share it."""
        flat = {"decoder": "flat", "attribute_hidden": 1, "attribute_state": "current"}
        flat |= {"attribute_context": False, "trailing_attributes": False}
        return {
            "model": self.model_copy(update=flat),
            "text": text.model_copy(update={"attribute_threshold": 1}),
            "decode": PLAIN_BEAM_SEARCH.updated(skeleton_words=min(train.max_words, MOST_WORDS)),
        }

    def trained_parts(self, phase: Phase) -> list[str]:
        names = {"skeleton": "decoder", "attributes": "decoder"} if self.is_flat else {}
        return list(dict.fromkeys(names.get(part, part) for part in phase.trains))

    def partial_scores(self, phases: list[Phase]) -> str | None:
        whole = self.is_flat or phases[-1].is_scaffold
        return None if whole or any("attributes" in p.trains for p in phases) else "skeletons only"

    def ignored_in_transfer(self, source: Self) -> set[str]:
        ignored = {
            "decoder",
            "dropout",
            "grows_with_data",
            "attribute_state",
            "trailing_attributes",
        }
        if not source.word_cosines:  # They can be added, but weights that rely on them need them.
            ignored.add("word_cosines")
        return ignored | {*_OF_ATTRIBUTES} if self.is_flat or source.is_flat else ignored

    def search_space(self, tune: TuneConfig, decode: DecodeConfig) -> tuple[Grid, Grid]:
        """A trial decodes its skeletons once, which is most of the cost, then tries attributes."""
        read = self.capabilities.settings
        if not self.is_flat:  # A beam is never narrower than the candidates that it has to give.
            beams = [max(beam, decode.candidates) for beam in tune.skeleton_beam]
            tune = tune.model_copy(update={"skeleton_beam": beams})
        return tune.grid(read - ATTRIBUTE_SETTINGS), tune.grid(read & ATTRIBUTE_SETTINGS)


def _usual(lengths: list[int]) -> int:
    """The length that all but a fiftieth keep to."""
    return sorted(lengths)[len(lengths) * 49 // 50] if lengths else 0


def trains_attributes_alone(phase: Phase) -> bool:
    return set(phase.trains) == {"attributes"}


def _check_order(train: TrainConfig, flat: bool) -> None:
    for number, phase in enumerate(train.phases):
        if cause := _conflict(phase):
            raise ValueError(f"train.phases.{number}: {cause}")
    kept = [phase for phase in train.phases if not phase.is_scaffold]
    if not kept or "skeleton" not in kept[0].trains:
        raise ValueError(
            "train.phases: the first phase, after any scaffold, must train the skeleton."
        )
    if not flat and "attributes" not in kept[-1].trains:
        raise ValueError(
            "train.phases: the last phase must train the attributes, which depend on the rest."
        )
    trained: set[str] = set()
    parts = {"skeleton"} if flat else {"skeleton", "attributes"}
    for phase in train.phases:
        untrained = ({"scaffold"} if phase.is_scaffold else parts) - trained
        if phase.is_self_critical and untrained and not train.start_from:
            raise ValueError(
                f"train.phases: '{phase.name}' is self_critical, which refines a model that "
                f"already writes. Train the {' and '.join(sorted(untrained))} in an earlier "
                "phase, or set train.start_from."
            )
        trained.update(phase.trains)


def _conflict(phase: Phase) -> str | None:
    if phase.post_word and not trains_attributes_alone(phase):
        return (
            "post_word is affordable only with the Skel-LSTM frozen. "
            "Put it in a later phase with `trains: [attributes]`."
        )
    if phase.is_scaffold and {"skeleton", "attributes"} & set(phase.trains):
        return "the scaffold trains alone or with the encoder."
    if phase.tunes_encoder and not {"scaffold", "skeleton"} & set(phase.trains):
        return "the encoder trains together with the scaffold or the skeleton."
    return None
