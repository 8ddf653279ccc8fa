"""The family's CaptionModel: a decoder behind the interface that the rest of raycap uses."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from raycap.config import DecodeConfig, ModelConfig, Phase, TextConfig
from raycap.data.cache import DatasetIndex, sample_of
from raycap.data.loader import Batch
from raycap.errors import RaycapError
from raycap.migrations import read_stored, write_stored
from raycap.models.base import AllGather, CaptionModel, Ensemble, References
from raycap.models.devices import autocast, to_device
from raycap.models.generation.config import PAD
from raycap.models.outputs import AttentionStep, Hypothesis, Losses, ModelDescription
from raycap.models.skeleton_key.config import ATTRIBUTE_SETTINGS, SkeletonKeyConfig
from raycap.models.skeleton_key.constrained import generate_constrained
from raycap.models.skeleton_key.decoder import Decoder, TeacherForcingOptions
from raycap.models.skeleton_key.ensemble import Features
from raycap.models.skeleton_key.equations import SkelLSTM, post_word_alpha
from raycap.models.skeleton_key.sequences import Trace, grid_cells, places_in_groups, take
from raycap.models.skeleton_key.variants import new_decoder, new_generator
from raycap.models.skeleton_key.vocabulary import (
    END,
    START,
    UNKNOWN,
    Vocabularies,
    Vocabulary,
    WordCollator,
)
from raycap.models.vision.word_vectors import WordVectors
from raycap.models.weights import no_larger_than
from raycap.storage import Location
from raycap.text.decompose import FULL_STOP, Decomposition, ParsedCaption
from raycap.text.detokenize import Detokenizer
from raycap.text.style import Style, unsigned
from raycap.text.tokens import NORMALISER_VERSION

_IMAGES_FOR_STYLE = 6000
_CACHED_MAP_BYTES = 256 << 20
_PER_WORD_WEIGHTS = ("embedding.weight", "output.weight", "output.bias", "cosines.words")


class SkeletonKeyModel(CaptionModel):
    config: SkeletonKeyConfig

    def __init__(self, config: ModelConfig, shape: tuple[int, int], vocabularies: Vocabularies):
        super().__init__(config, shape)
        self.decoder = new_decoder(vocabularies, shape, self.config)
        # None writes normalised words. Training needs no style, so it is learnt on first use.
        self._style: Callable[[], Style] | None = None
        self._options = TeacherForcingOptions()
        self._maps = _MapCache()
        self._skeletons_only = False

    @property
    def has_attention(self) -> bool:
        return super().has_attention and grid_cells(self.shape[0]) > 1

    @classmethod
    def from_data(cls, config: ModelConfig, text: TextConfig, data: DatasetIndex) -> Self:
        vocabularies = cast(SkeletonKeyConfig, config).vocabularies(text, data.word_counts)
        model = cls(config, data.shape, vocabularies)
        if text.written:
            model._style = cache(partial(_learn_style, data, text))
        return model

    @classmethod
    def from_files(cls, config: ModelConfig, folder: Location, metadata: dict[str, Any]) -> Self:
        stored = read_stored(folder / "vocabularies.json")
        words, rare = stored["words"], stored["rare"]
        vocabularies = {part: Vocabulary(words[part], rare.get(part, ())) for part in words}
        with no_larger_than(folder / config.files[0]):
            model = cls(config, metadata["shape"], vocabularies)
        model.decoder.post_word = metadata["post_word"]
        if stored["style"]:
            style = Style.from_json(stored["style"])
            model._style = lambda: style
        return model

    def save(self, folder: Location) -> dict[str, Any]:
        style = asdict(self._style()) if self._style else None
        content = {"normaliser": NORMALISER_VERSION, **self._words(), "style": style}
        write_stored(folder / "vocabularies.json", content)
        return super().save(folder) | {"post_word": self.decoder.post_word}

    def trained_state_dict(self) -> dict[str, Tensor]:
        """The whole decoder: it has no pretrained part."""
        return self.decoder.state_dict()

    def load_trained_state_dict(self, weights: Mapping[str, Tensor]) -> None:
        self.decoder.load_state_dict(weights)

    @classmethod
    def uses_word_vectors(cls, config: ModelConfig) -> bool:
        return cast(SkeletonKeyConfig, config).word_cosines

    def init_words(self, vectors: WordVectors) -> None:
        for part, vocabulary in self.decoder.vocabularies.items():
            language_model = getattr(self.decoder, part)
            cosines = language_model.cosines
            cosines.fill(vocabulary, vectors)
            cosines.initialise(language_model.output.weight, std=0.03)
            cosines.initialise(language_model.embedding.weight, std=0.5)  # Last, in case of a tie.

    def word_cosine(self, features: np.ndarray, caption: Hypothesis) -> float:
        """The mean over the skeleton's words. The attributes' cosines add nothing to it."""
        cosines, words = self.decoder.skeleton.cosines, caption.parts.skeleton
        if not (cosines and words):
            return 0.0
        return cosines.mean_of(self.decoder.vocabularies["skeleton"].encode(words), features[-1])

    @torch.no_grad()
    def init_from(self, source: Self) -> None:
        """Copy the parts that both have. A word that the source lacks keeps its fresh weights."""
        old, new = source.decoder, self.decoder
        for part in new.vocabularies.keys() & old.vocabularies.keys():
            old_rows, new_rows = _shared_rows(old.vocabularies[part], new.vocabularies[part])
            targets = new.get_submodule(part).state_dict()
            for name, tensor in old.get_submodule(part).state_dict().items():
                if name.removeprefix("word_gates.") in _PER_WORD_WEIGHTS:
                    targets[name][new_rows] = tensor[old_rows]
                else:
                    targets[name].copy_(tensor)

    def collator(self, max_words: int) -> WordCollator:
        signs, trailing = self._style is not None, self.config.moves_trailing_attributes
        return WordCollator(self.decoder.vocabularies, max_words, signs, trailing)

    def configure(self, phase: Phase, earlier: list[Phase]) -> None:
        parts = [x for x in self.decoder.vocabularies if phase.is_scaffold or x in phase.trains]
        for part, module in self.decoder.named_children():
            module.requires_grad_(part in parts)
        self.loss_weights = dict.fromkeys(parts, phase.word_weight)
        if self.config.level == "paragraph" and "skeleton" in parts:
            self.loss_weights = {"topics": phase.topic_weight} | self.loss_weights
        # The Attr-LSTM must be fed the kind of attention that it last trained on.
        fed = [one.post_word for one in [*earlier, phase] if "attributes" in one.trains]
        self.decoder.post_word = any(fed[-1:])
        self._options = TeacherForcingOptions(parts, phase.label_smoothing)
        self._maps = _MapCache()
        self._skeletons_only = bool(self.config.partial_scores([*earlier, phase]))

    def on_epoch_begin(self, phase: Phase, epoch: int) -> None:
        share = phase.scheduled_sampling * (epoch / max(phase.epochs - 1, 1))
        self._options = replace(self._options, scheduled_sampling=share)

    def on_epoch_end(self, all_gather: AllGather) -> None:
        self._maps.share(all_gather)

    def train(self, mode: bool = True) -> Self:
        """A frozen part gets no dropout."""
        self.training = mode
        for part, module in self.decoder.named_children():
            module.train(mode and part in self._options.parts)
        return self

    def forward(self, batch: Batch, features: Tensor) -> Losses:
        options = self._options if self.training else TeacherForcingOptions(self._options.parts)
        if "skeleton" not in options.parts:  # The Skel-LSTM is frozen, so its maps are too.
            options = replace(options, refine=partial(self._maps.post_word_alpha, batch))
        return self.decoder(features, batch.targets, batch.advantages, options)

    def for_validation(
        self, settings: DecodeConfig, references: References
    ) -> tuple[DecodeConfig, References]:
        """Until the Attr-LSTM has trained, only skeletons can be compared."""
        if not self._skeletons_only:
            return settings, references
        sentences = self.collator(1).sentences
        skeletons = [
            [
                ParsedCaption(Decomposition.flat([w for x in sentences(one) for w in x.skeleton]))
                for one in of_image
            ]
            for of_image in references
        ]
        return settings.updated(attribute_words=0), skeletons

    def generate(
        self, features: np.ndarray | Tensor, settings: DecodeConfig, count: int = 1
    ) -> list[list[Hypothesis]]:
        return self._generate([self.decoder], [features], settings, count)

    def generate_grid(
        self, features: np.ndarray, grid: Sequence[DecodeConfig]
    ) -> Iterator[list[Hypothesis]]:
        """Settings that differ only in the attributes share one skeleton pass."""
        generator, last, passes = new_generator([self.decoder]), None, []
        for settings in grid:
            if settings.constraints:
                yield self.generate_best(features, settings)
                continue
            of_skeletons = settings.model_dump(exclude=ATTRIBUTE_SETTINGS)
            if of_skeletons != last:
                last = of_skeletons
                passes = list(generator.skeleton_pass([features], settings))
            batches = (generator.attribute_pass(skeletons, settings) for skeletons in passes)
            yield [self._written(best, settings) for batch in batches for best, *_ in batch]

    def ensemble(self, others: Sequence[Self]) -> Ensemble:
        if any(other._kind() != self._kind() for other in others):
            raise RaycapError(
                "its vocabulary, decoder or level differs. "
                "Train both on the same data, with the same text settings."
            )
        return partial(self._generate, [model.decoder for model in (self, *others)])

    def _generate(
        self, members: list[Decoder], features: Features, settings: DecodeConfig, count: int
    ) -> list[list[Hypothesis]]:
        generator, written = new_generator(members), partial(self._written, settings=settings)
        if settings.constraints:
            return generate_constrained(generator, features, settings, count, written)
        return [list(map(written, some)) for some in generator.generate(features, settings, count)]

    def _written(self, caption: Hypothesis, settings: DecodeConfig) -> Hypothesis:
        """Numbers lose their signs in `parts`. Even a plain sample keeps them, to be trained on."""
        parts = caption.parts
        attributes = sum(map(len, parts.attributes))
        bonus = settings.attribute_gamma * attributes
        bonus += settings.skeleton_gamma * (len(parts.words()) - attributes)
        caption = replace(caption, log_p=caption.score - bonus)
        if not self._style:
            return caption
        text = parts.text() if settings.plain else self._style().write(parts)
        return replace(caption, parts=parts.with_words(map(unsigned, parts.words())), written=text)

    def _kind(self) -> tuple[object, ...]:
        """What the members of an ensemble share."""
        in_context = self.config.attribute_context and not self.config.is_flat
        return self.config.level, in_context, self._words()

    def _words(self) -> dict[str, dict[str, list[str]]]:
        parts = self.decoder.vocabularies.items()
        rare = {part: vocabulary.rare for part, vocabulary in parts if vocabulary.rare}
        return {"words": {part: vocabulary.words for part, vocabulary in parts}, "rare": rare}

    def attention_steps(self, features: np.ndarray, caption: Hypothesis) -> list[AttentionStep]:
        parts = caption.parts
        if self.config.level == "paragraph":  # The attention of a full stop is the topic LSTM's.
            ends = [n + 1 for n, word in enumerate(parts.skeleton) if word == FULL_STOP]
            sentences = zip(parts.sentences(), np.split(caption.attention, ends[:-1]), strict=True)
            return [
                AttentionStep(ParsedCaption(x), {"topic": alpha[-1], "words": alpha[:-1].mean(0)})
                for x, alpha in sentences
            ]
        maps = [{"attention": alpha} for alpha in caption.attention]
        if self._has_post_word_maps:
            both = self._both_alphas(features, parts.skeleton)
            maps = [{"pre-word": before, "post-word": after} for before, after in both]
        return [
            AttentionStep(ParsedCaption(Decomposition([word], [attributes])), alphas)
            for word, attributes, alphas in zip(parts.skeleton, parts.attributes, maps, strict=True)
        ]

    @property
    def _has_post_word_maps(self) -> bool:
        return self.has_attention and not self.config.is_flat and self.config.sequence == "lstm"

    @torch.no_grad()
    def _both_alphas(self, features: np.ndarray, skeleton: list[str]) -> np.ndarray:
        """Pre-word and post-word α along one image's skeleton -> [words, 2, L]."""
        decoder, zero = self.decoder, np.zeros(1, int)
        ids = np.array([decoder.vocabularies["skeleton"].encode(skeleton)])
        with autocast(self.device):
            trace, tokens = decoder.read(decoder.encode(features, 1), zero, zero, ids)
            both = trace.alpha[tokens], post_word_alpha(decoder.skeleton, trace, tokens)
        return torch.stack([alpha.float() for alpha in both], dim=1).cpu().numpy()

    def describe(self) -> ModelDescription:
        decoder, config = self.decoder, self.config
        used = "post-word" if decoder.post_word else "pre-word"
        kind = "" if config.is_flat else f"{used}, "
        locations = f"{kind}{grid_cells(self.shape[0])} locations"
        rows = {"Attention": locations if self.has_attention else "none"}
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
                f"{first} writes a caption's skeleton, and a second decoder adds attributes to "
                "its words (*Skeleton Key*, Wang et al. 2017). So there are two dials: how many "
                "things are named, and how richly each is described."
            )
            limits.append(
                "Its skeletons and attributes were learnt from a parser, with its mistakes."
            )
        if config.level == "paragraph":
            attention = (
                "For each sentence, “topic” is where the topic LSTM looked to plan it, and "
                "“words” is the mean attention of its words."
            )
        elif self._has_post_word_maps:
            attention = (
                "“Pre-word” is where it looked in order to choose a skeleton word. “Post-word” "
                "is where the image supports that word. This model chooses attributes by the "
                f"{used} map."
            )
        return ModelDescription(rows, about, attention, tuple(limits))


class _MapCache:
    """The post-word α of captions that were seen before. Eq. 6 costs far more than the step.

    It is on the device, so no step waits for it, and it stops growing when full. Every epoch visits
    every caption, so evicting would gain nothing.
    """

    def __init__(self) -> None:
        self._table: Tensor | None = None  # [words, L]
        self._rows: dict[bytes, slice] = {}  # Of each caption's words.
        self._used = self._shared = 0  # Rows, and captions.

    def post_word_alpha(
        self, batch: Batch, lstm: SkelLSTM, trace: Trace, tokens: np.ndarray
    ) -> Tensor:
        """`tokens` are those of all the batch's words, in reading order."""
        if self._table is None:
            locations = trace.alpha.shape[1]
            rows = max(_CACHED_MAP_BYTES // (4 * locations), 1)
            self._table = trace.alpha.new_empty(rows, locations, dtype=torch.float32)
        keys, caption = _caption_keys(batch), trace.packed.row[tokens]
        starts = np.array([self._rows[key].start if key in self._rows else -1 for key in keys])
        is_new = starts[caption] < 0
        maps = take(self._table, np.where(is_new, 0, starts[caption] + places_in_groups(caption)))
        if is_new.any():
            fresh = post_word_alpha(lstm, trace, tokens[is_new]).float()
            maps.index_copy_(0, to_device(np.flatnonzero(is_new), maps.device), fresh)
            new, lengths = np.unique(caption[is_new], return_counts=True)
            self._append([keys[n] for n in new], lengths.tolist(), fresh)
        return maps.to(trace.alpha.dtype)

    def share(self, all_gather: AllGather) -> None:
        """Exchange new maps, since the next epoch deals the images to other workers."""
        if self._table is None:  # Its peers may have validated images, and wait for it.
            all_gather([])
            return
        table = self._table[: self._used].cpu().numpy()
        unshared = list(self._rows.items())[self._shared :]
        gathered = all_gather([(key, table[rows]) for key, rows in unshared])
        if others := {key: maps for key, maps in gathered if key not in self._rows}:
            joined = to_device(np.concatenate(list(others.values())), self._table.device)
            self._append(list(others), list(map(len, others.values())), joined)
        self._shared = len(self._rows)

    def _append(self, keys: list[bytes], lengths: list[int], maps: Tensor) -> None:
        assert self._table is not None
        first = self._used
        for key, length in zip(keys, lengths, strict=True):
            if self._used + length > len(self._table):
                break
            self._rows[key] = slice(self._used, self._used + length)
            self._used += length
        self._table[first : self._used] = maps[: self._used - first]


def _caption_keys(batch: Batch) -> list[bytes]:
    images = [hashlib.blake2b(features.tobytes(), digest_size=12) for features in batch.features]
    targets = batch.targets
    rows = zip(targets.image, targets.skeleton, targets.sentence, strict=True)
    return [
        images[image].digest() + np.append(words[words != PAD], place).astype(np.int32).tobytes()
        for image, words, place in rows
    ]


def _shared_rows(old: Vocabulary, new: Vocabulary) -> tuple[list[int], list[int]]:
    """The ids in each of the tokens that both have. Rare words' match only in the same table."""
    known = set(old.words)
    words = [word for word in new.words if word in known]
    old_rows = [END, START, UNKNOWN, *old.encode(words)]
    new_rows = [END, START, UNKNOWN, *new.encode(words)]
    if old.rare == new.rare:
        old_rows += range(old.rows.start, len(old))
        new_rows += range(new.rows.start, len(new))
    return old_rows, new_rows


def _learn_style(data: DatasetIndex, text: TextConfig) -> Style:
    rows = sample_of(data.blocks("train"), _IMAGES_FOR_STYLE)
    captions = [caption for row in rows for caption in row.captions]
    if text.detokenize:
        captions = list(map(Detokenizer.for_words(data.word_counts), captions))
    return Style.learn(captions, data.word_counts["forms"])
