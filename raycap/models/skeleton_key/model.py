"""The family's CaptionModel: a decoder behind the interface that the rest of raycap uses."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any, Self, cast

import numpy as np
from torch import Tensor

from raycap.config import DecodeConfig, ModelConfig, Phase, TextConfig
from raycap.data.cache import DatasetIndex, sample_of
from raycap.data.loader.batches import Batch
from raycap.errors import RaycapError
from raycap.models.base import FORMAT_VERSION, AllGather, CaptionModel, Ensemble, References
from raycap.models.generation.constraints import Constraints
from raycap.models.outputs import AttentionStep, Hypothesis, Losses, ModelDescription
from raycap.models.skeleton_key import explain
from raycap.models.skeleton_key.attention import grid_cells
from raycap.models.skeleton_key.collator import WordCollator
from raycap.models.skeleton_key.config import ATTRIBUTE_SETTINGS, SkeletonKeyConfig
from raycap.models.skeleton_key.constrained.generator import ConstrainedGenerator
from raycap.models.skeleton_key.decoders import Decoder, SkeletonDecoder, TeacherForcingOptions
from raycap.models.skeleton_key.generator import Generator
from raycap.models.skeleton_key.paragraphs import ParagraphDecoder, SkeletonParagraphDecoder
from raycap.models.skeleton_key.refinement import RefinementCache
from raycap.models.skeleton_key.transfer import transfer
from raycap.models.skeleton_key.vocabulary import Vocabularies, Vocabulary
from raycap.models.weights import no_larger_than
from raycap.storage import Location
from raycap.text.decompose import Decomposition, ParsedCaption
from raycap.text.style import Style, unsigned
from raycap.text.tokens import NORMALISER_VERSION

_IMAGES_FOR_STYLE = 6000
_DECODERS: dict[tuple[str, str], type[Decoder]] = {
    ("sentence", "flat"): Decoder,
    ("sentence", "skeleton"): SkeletonDecoder,
    ("paragraph", "flat"): ParagraphDecoder,
    ("paragraph", "skeleton"): SkeletonParagraphDecoder,
}


class SkeletonKeyModel(CaptionModel):
    config: SkeletonKeyConfig

    def __init__(self, config: ModelConfig, shape: tuple[int, int], vocabularies: Vocabularies):
        super().__init__(config, shape)
        kind = _DECODERS[self.config.level, self.config.decoder]
        self.decoder = kind(vocabularies, shape, self.config)
        # None writes normalised words. Training needs no style, so it is learnt on first use.
        self._style: Callable[[], Style] | None = None
        self._options = TeacherForcingOptions()
        self._refinements: RefinementCache | None = None
        self._skeletons_only = False

    @property
    def has_attention(self) -> bool:
        return super().has_attention and grid_cells(self.shape[0]) > 1

    @classmethod
    def from_data(cls, config: ModelConfig, text: TextConfig, data: DatasetIndex) -> Self:
        vocabularies = cast(SkeletonKeyConfig, config).vocabularies(text, data.word_counts)
        model = cls(config, data.shape, vocabularies)
        if text.written:
            model._style = cache(partial(_learn_style, data))
        return model

    @classmethod
    def from_files(cls, config: ModelConfig, folder: Location, metadata: dict[str, Any]) -> Self:
        stored = (folder / "vocabularies.json").read_versioned(FORMAT_VERSION)
        words, rare = stored["words"], stored.get("rare", {})
        vocabularies = {part: Vocabulary(words[part], rare.get(part, ())) for part in words}
        with no_larger_than(folder / config.files[0]):
            model = cls(config, metadata["shape"], vocabularies)
        model.decoder.post_word = metadata["post_word"]
        if "style" in stored:
            style = Style.from_json(stored["style"])
            model._style = lambda: style
        return model

    def save(self, folder: Location) -> dict[str, Any]:
        header = {"format_version": FORMAT_VERSION, "normaliser": NORMALISER_VERSION}
        style = {"style": asdict(self._style())} if self._style else {}
        (folder / "vocabularies.json").write_json(header | self._words() | style)
        return super().save(folder) | {"post_word": self.decoder.post_word}

    def trained_state_dict(self) -> dict[str, Tensor]:
        """The whole decoder: it has no pretrained part."""
        return self.decoder.state_dict()

    def load_trained_state_dict(self, weights: Mapping[str, Tensor]) -> None:
        self.decoder.load_state_dict(weights)

    def init_from(self, source: Self) -> None:
        transfer(source.decoder, self.decoder)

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
        self._refinements = RefinementCache(self.decoder)
        self._skeletons_only = bool(self.config.partial_scores([*earlier, phase]))

    def on_epoch_begin(self, phase: Phase, epoch: int) -> None:
        share = phase.scheduled_sampling * (epoch / max(phase.epochs - 1, 1))
        self._options = replace(self._options, scheduled_sampling=share)

    def on_epoch_end(self, all_gather: AllGather) -> None:
        if self._refinements:
            self._refinements.share(all_gather)

    def train(self, mode: bool = True) -> Self:
        """A frozen part gets no dropout."""
        self.training = mode
        for part, module in self.decoder.named_children():
            module.train(mode and part in self._options.parts)
        return self

    def forward(self, batch: Batch, features: Tensor) -> Losses:
        options = self._options if self.training else TeacherForcingOptions(self._options.parts)
        if self._refinements:
            options = replace(options, refine=partial(self._refinements.refine, batch))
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
                for one in own
            ]
            for own in references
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
        generator, last, passes = Generator([self.decoder]), None, []
        for settings in grid:
            if settings.constraints:
                yield self.generate_best(features, settings)
                continue
            if last != (last := settings.model_dump(exclude=ATTRIBUTE_SETTINGS)):
                passes = list(generator.generate_skeletons([features], settings))
            batches = (generator.add_attributes(skeletons, settings) for skeletons in passes)
            yield [self._written(best, settings) for batch in batches for best, *_ in batch]

    def ensemble(self, others: Sequence[Self]) -> Ensemble:
        if any(other._kind() != self._kind() for other in others):
            raise RaycapError(
                "its vocabulary, decoder or level differs. "
                "Train both on the same data, with the same text settings."
            )
        return partial(self._generate, [model.decoder for model in (self, *others)])

    def attention_steps(self, features: np.ndarray, caption: Hypothesis) -> list[AttentionStep]:
        return explain.attention_steps(self.decoder, features, caption)

    def describe(self) -> ModelDescription:
        return explain.describe(self.decoder, self.has_attention)

    def _generate(
        self,
        members: Sequence[Decoder],
        features: Sequence[np.ndarray | Tensor],
        settings: DecodeConfig,
        count: int,
    ) -> list[list[Hypothesis]]:
        generator, written = Generator(members), partial(self._written, settings=settings)
        if settings.constraints:
            constrained = ConstrainedGenerator(generator, features, Constraints(settings), written)
            return constrained.generate(count)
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
        words = {"words": {part: vocabulary.words for part, vocabulary in parts}}
        return words | {"rare": rare} if rare else words


def _learn_style(data: DatasetIndex) -> Style:
    rows = sample_of(data.blocks("train"), _IMAGES_FOR_STYLE)
    captions = [caption for row in rows for caption in row.captions]
    return Style.learn(captions, data.word_counts["forms"])
