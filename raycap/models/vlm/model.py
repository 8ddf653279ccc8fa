"""The family's CaptionModel: a frozen base model, LoRA adapters, and the tokens' roles."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from raycap.config import DecodeConfig, ModelConfig, Phase, TextConfig
from raycap.data.cache import DatasetIndex, first_images
from raycap.data.loader import Batch, Collator
from raycap.machine import release_freed_memory
from raycap.migrations import read_stored, write_stored
from raycap.models.base import CaptionModel
from raycap.models.devices import autocast, to_device
from raycap.models.generation.constrained_search import ConstrainedSearch
from raycap.models.generation.constraints import Constraints, Ranked, enforce, shown
from raycap.models.generation.search import NucleusSampler
from raycap.models.losses import weighted_sum
from raycap.models.outputs import Hypothesis, Losses, ModelDescription, best_first
from raycap.models.vlm.backbone import Backbone, add_adapters
from raycap.models.vlm.config import DEFAULT_MAX_TOKENS, VLMConfig
from raycap.models.vlm.decoding import Scored, Steering, TokenConstraints, token_roles
from raycap.models.vlm.encoder import VLMEncoder
from raycap.models.vlm.fast_path import FastPath, image_tokens
from raycap.models.vlm.inputs import collate
from raycap.models.vlm.plain_path import PlainPath
from raycap.storage import Location
from raycap.text.decompose import Decomposition
from raycap.text.detokenize import Detokenizer
from raycap.text.parsers import Parser, load_parser
from raycap.text.tokens import normalise, split_sentences, whole_sentences
from raycap.text.word_counts import WordRoles

_IMAGES_FOR_LENGTH = 1000
_LENGTH_MARGIN, _MOST_TOKENS = 1.5, 1024
_ROWS_AT_ONCE = {"cpu": 48, "cuda": 256}  # Images times beams.


class VLM(CaptionModel):
    config: VLMConfig
    encoder_class = VLMEncoder

    def __init__(
        self, config: ModelConfig, backbone: Backbone, roles: WordRoles, max_tokens: int
    ) -> None:
        super().__init__(config, backbone.description.shape)
        self.backbone, self.template = backbone, backbone.template
        self.roles, self.max_tokens = roles, max_tokens
        self._smoothing = 0.0
        self._detokenizer: Detokenizer | None = None  # For the captions that it trains on.
        self.template.resolve(self.config.prompt)  # A bad prompt fails before the weights load.
        network = backbone.load_network()
        if self.config.rank:
            add_adapters(network, self.config)
        self.decoder = network.get_decoder()  # First, as the adapters are stored by its names.
        self.path: FastPath | PlainPath
        if backbone.is_fast:
            self.head = network.get_output_embeddings()
            axes = cast(int, backbone.description.axes)
            self.path = FastPath(self.decoder, self.head, self.template, axes)
            del network  # With it goes the vision tower.
            release_freed_memory()
        else:
            self.network = network
            self.path = PlainPath(network, self.template)

    @classmethod
    def from_data(cls, config: ModelConfig, text: TextConfig, data: DatasetIndex) -> Self:
        backbone = Backbone.at(data.encoder)
        blocks = first_images(data.blocks("train"), _IMAGES_FOR_LENGTH)
        captions = (x for block in blocks for row in block.read_parsed() for x in row.captions)
        longest = max(len(backbone.template.encode(caption.text)) for caption in captions)
        limit = min(max(math.ceil(_LENGTH_MARGIN * longest), DEFAULT_MAX_TOKENS), _MOST_TOKENS)
        config = cast(VLMConfig, config).for_data(text, data.word_counts)
        roles = WordRoles.of_captions(data.word_counts, flat=config.dials == "length")
        model = cls(config, backbone, roles, limit)
        if text.detokenize:
            model._detokenizer = Detokenizer.for_words(data.word_counts)
        return model

    @classmethod
    def from_files(cls, config: ModelConfig, folder: Location, metadata: dict[str, Any]) -> Self:
        stored = read_stored(folder / "roles.json")
        roles = WordRoles(stored["words"], stored["english"])
        limit = operator.index(metadata["max_tokens"])
        if not 1 <= limit <= _MOST_TOKENS:
            raise ValueError(f"max_tokens is {limit}")
        return cls(config, Backbone.at(folder / "encoder"), roles, limit)

    @classmethod
    def check_weights(cls, config: ModelConfig, weights: Mapping[str, Tensor]) -> None:
        stored = next((len(x) for name, x in weights.items() if ".lora_A." in name), 0)
        rank = cast(VLMConfig, config).rank
        if stored != rank:
            raise ValueError(f"the rank is {rank}, and that of the adapters {stored}")

    def save(self, folder: Location) -> dict[str, Any]:
        write_roles(folder, self.roles)
        return super().save(folder) | {"max_tokens": self.max_tokens}

    def load_trained_state_dict(self, weights: Mapping[str, Tensor]) -> None:
        if missing := self.trained_state_dict().keys() - weights.keys():
            raise KeyError(min(missing))
        super().load_trained_state_dict(weights)

    def _autocast(self) -> AbstractContextManager[Any]:
        """Beside bf16 weights the fp32 adapters compute in bf16 too, on any device."""
        if self.decoder.get_input_embeddings().weight.dtype == torch.bfloat16:
            return torch.autocast(self.device.type, torch.bfloat16)
        return autocast(self.device)

    # Training

    def collator(self, max_words: int) -> Collator:
        return partial(collate, max_words, self._detokenizer)

    def configure(self, phase: Phase, earlier: list[Phase]) -> None:
        self._smoothing = phase.label_smoothing
        if self.config.gradient_checkpointing:
            self.decoder.activation_checkpointing_enable({"use_reentrant": False})

    def train(self, mode: bool = True) -> Self:
        """The vision tower gets no dropout."""
        super().train(False)
        self.training = self.decoder.train(mode).training
        return self

    def forward(self, batch: Batch, features: Tensor) -> Losses:
        images, limit = batch.targets
        captions = [[self.template.encode(text)[:limit] for text in texts] for texts in images]
        rows = list(chain.from_iterable(captions))
        targets = to_device(np.concatenate(rows), self.device)
        smoothing = self._smoothing if self.training else 0.0
        cross_entropy = partial(F.cross_entropy, reduction="none", label_smoothing=smoothing)
        losses, start = [], 0
        with self._autocast():
            for logits in self.path.logits(features, captions, self.config.prompt):
                losses.append(cross_entropy(logits.float(), targets[start : start + len(logits)]))
                start += len(logits)
        loss = torch.cat(losses)
        if batch.advantages is None:
            return {"caption": (loss.sum(), len(targets))}
        weights = batch.advantages.repeat(list(map(len, rows)))
        return {"caption": (weighted_sum(loss, weights), len(targets))}

    # Generation

    def check_settings(self, settings: DecodeConfig) -> None:
        super().check_settings(settings)
        self.template.resolve(settings.prompt)

    def generate(
        self, features: np.ndarray | Tensor, settings: DecodeConfig, count: int = 1
    ) -> list[list[Hypothesis]]:
        return self._generate(features, [settings], count)[0]

    def generate_grid(
        self, features: np.ndarray, grid: Sequence[DecodeConfig]
    ) -> Iterator[list[Hypothesis]]:
        for images in self._generate(features, grid, 1):
            yield [best for best, *_ in images]

    @torch.no_grad()
    def _generate(
        self, features: np.ndarray | Tensor, grid: Sequence[DecodeConfig], count: int
    ) -> list[list[list[Hypothesis]]]:
        """[settings][image][caption]"""
        searches = list(map(self._steering, grid))
        width = max(count, *(settings.skeleton_beam for settings in grid), 3)
        size = max(_ROWS_AT_ONCE.get(self.device.type, 1) // width, 1)
        results: list[list[list[Hypothesis]]] = [[] for _ in grid]
        for start in range(0, len(features), size):
            some = to_device(features[start : start + size], self.device)
            with self._autocast():
                found = self.path.generate(some, searches, count)
            for result, steering, images in zip(results, searches, found, strict=True):
                for scored in images:
                    captions = [self._hypothesis(one, steering) for one in scored]
                    result.append(captions if steering.settings.top_p else best_first(captions))
        for place, settings in enumerate(grid):
            if settings.constraints:
                constraints = Constraints(settings)
                search = partial(self._constrained, constraints, features)
                results[place] = enforce(constraints, results[place], search, count)
        return results

    def _constrained(
        self, constraints: Constraints, features: np.ndarray | Tensor, image: int, count: int
    ) -> list[Ranked]:
        """Search one image. The user's words count towards neither `max_tokens` nor `sentences`."""
        settings = constraints.settings

        def finish(text: str) -> str:
            return shown(self._caption(whole_sentences(text, sentences, False), 0, 0), settings)

        rules = TokenConstraints(self.template, constraints, finish)
        sentences = settings.sentences + rules.given_sentences
        steering = self._steering(settings)
        steering = replace(
            steering,
            settings=steering.settings.model_copy(update={"sentences": sentences}),
            max_tokens=steering.max_tokens + rules.given_tokens,
        )
        rows = max(constraints.rows(settings.skeleton_beam), count)
        sampler = NucleusSampler.of(settings)
        search = ConstrainedSearch(
            [rules.start()], steering.generation_config, rows, count, sampler
        )
        with self._autocast():
            self.path.run(search, to_device(features[image], self.device), steering.settings.prompt)
        found = []
        for beam in search.ended[0]:
            text = whole_sentences(rules.text(beam.tokens), sentences, False)
            caption = self._caption(text, beam.score, steering.total_bonus(beam.tokens))
            found.append((caption, beam.rank))
        return found

    def embed(self, features: np.ndarray) -> np.ndarray | None:
        if not self.backbone.is_fast:
            return None  # Its features are pixels.
        means = [image_tokens(torch.tensor(rows).float()).mean(0) for rows in features]
        return torch.stack(means).numpy()

    def _steering(self, settings: DecodeConfig) -> Steering:
        if settings.prompt is None:
            settings = settings.updated(prompt=self.config.prompt)
        if self.config.dials == "length":
            settings = settings.updated(attribute_gamma=0)
        roles = self._token_roles.to(self.device)
        return Steering(self.template, roles, settings, settings.max_tokens or self.max_tokens)

    def _hypothesis(self, found: Scored, steering: Steering) -> Hypothesis:
        tokens, score = found
        was_cut = len(tokens) >= steering.max_tokens
        text = whole_sentences(self.template.decode(tokens), steering.settings.sentences, was_cut)
        return self._caption(text, score, steering.total_bonus(tokens))

    def _caption(self, text: str, score: float, bonus: float) -> Hypothesis:
        if self.config.level == "paragraph":
            parts = Decomposition.paragraph(self._parse(split_sentences(text)))
        else:
            [parts] = self._parse([text])
        return Hypothesis(parts, score, written=text, log_p=score - bonus)

    def _parse(self, sentences: list[str]) -> list[Decomposition]:
        if self.roles.english:
            return self._parser.parse(sentences)
        return [Decomposition.flat(normalise(sentence)) for sentence in sentences]

    @cached_property
    def _parser(self) -> Parser:
        return load_parser("chunker")

    @cached_property
    def _token_roles(self) -> Tensor:
        return token_roles(self.template, self.roles.words)

    def describe(self) -> ModelDescription:
        facts, config = self.backbone.description, self.config
        learned = sum(tensor.numel() for tensor in self.trained_state_dict().values())
        path = f"up to {self.shape[0]:,} tokens" if self.backbone.is_fast else "the plain path"
        rows = {
            "Input": f"by the model's own processor, {path}",
            "Base weights": f"{facts.weights:,}, frozen, in {facts.dtype}",
            "Trained weights": f"{learned:,}, LoRA of rank {config.rank}",
        }
        about = (
            "LoRA adapters in its language model learned the captions as they were written. "
            "`raycap export` merges them into a folder that plain transformers loads."
        )
        seen = "The base model may have seen public test images in pretraining, and score higher."
        return ModelDescription(rows, about, limits=(seen,))


def write_roles(folder: Location, roles: WordRoles) -> None:
    content = {"english": roles.english, "words": roles.words}
    write_stored(folder / "roles.json", content, indent=None)
