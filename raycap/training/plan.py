"""A run's phases: what each starts from, where it is kept, and what comes out at the end."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

import raycap
from raycap.config import DecodeConfig, Phase, TrainingArguments
from raycap.data.cache import NO_CACHE, Block, DatasetIndex, NodeCache
from raycap.data.shards import Shard
from raycap.models.base import CaptionModel, model_class
from raycap.models.folder import ModelFolder
from raycap.models.vision.encoder import ImageEncoder
from raycap.models.vision.word_vectors import WordVectors
from raycap.storage import Location, fingerprint
from raycap.training.checkpoints import Checkpoints


@dataclass(frozen=True)
class TrainingPlan:
    args: TrainingArguments
    data: DatasetIndex
    folder: Location  # Of the checkpoints.
    shards: Mapping[Location, Shard] = field(default_factory=dict)  # By their captions file.
    start: ModelFolder | None = None  # train.start_from
    validation: list[Block] | None = None  # The index's validation images, compacted.
    checkpoint_seconds: float = 60.0
    cache: NodeCache = NO_CACHE  # Of token ids, and of what is fetched from remote storage.
    word_vectors: Location | None = None  # A file of the cache, for `CaptionModel.init_words`.

    def checkpoints(self, phase: Phase) -> Checkpoints:
        return Checkpoints(self.folder / phase.name)

    def inputs(self) -> list[Location]:
        """A file of each place outside the run's storage that the workers read."""
        files = [self.start.weights] if self.start else []
        if any(phase.features == "live" for phase in self.args.phases):
            files.append(next(iter(self.shards.values())).location)
        return files

    def rounds(self) -> list[range]:
        """Groups of phases that run in one go. After fine-tuning, features must be cached anew."""
        tunes = [phase.tunes_encoder for phase in self.args.phases]
        ends = [n for n in range(1, len(tunes)) if tunes[n - 1] and not tunes[n]]
        return list(map(range, [0, *ends], [*ends, len(tunes)]))

    def key(self, number: int) -> str:
        """Two runs that have the same key for a phase have trained the same thing up to its end."""
        phases = self.args.phases[: number + 1]
        settings, listed = self.args.of_phase(phases[-1]).for_key(), [x.for_key() for x in phases]
        start = self.start and self.start.checksum()
        return fingerprint(raycap.__version__, self.data.key, settings, listed, start)

    def new_model(self, number: int, weights_of: Phase | None = None) -> CaptionModel:
        """Configured for that phase. It is untrained, or has the best epoch of `weights_of`."""
        *earlier, phase = self.args.phases[: number + 1]
        args = self.args.of_phase(phase)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(args.seed)
            model = model_class(args.model).from_data(args.model, args.text, self.data)
        if weights_of:
            model.load_trained_state_dict(self.checkpoints(weights_of).best_weights("decoder"))
        model.configure(phase, earlier)
        return model

    def starting_model(self) -> tuple[CaptionModel, DecodeConfig]:
        """`train.start_from`, or else the pretrained model, with its own decoding settings."""
        if self.start:
            return self.start.load_model(), self.start.decoding()
        decoding = self.args.model.untrained_decoding.updated(prompt=self.args.decode.prompt)
        return self.new_model(0).eval(), decoding

    def model_before(self, number: int) -> CaptionModel:
        """The best epoch of the phase before, unless that trained a scaffold and this does not."""
        *earlier, phase = self.args.phases[: number + 1]
        if earlier and earlier[-1].is_scaffold == phase.is_scaffold:
            return self.new_model(number, earlier[-1])
        model = self.new_model(number)
        if self.word_vectors and model.uses_word_vectors(model.config):
            model.init_words(WordVectors.load(self.word_vectors))
        if self.start:
            model.init_from(self.start.load_model())
        return model

    def encoder_before(self, number: int) -> ImageEncoder:
        encoder = model_class(self.args.model).encoder_class.load(self.data.encoder)
        if number and (earlier := self.args.phases[number - 1]).tunes_encoder:
            encoder.load_state_dict(self.checkpoints(earlier).best_weights("encoder"))
        return encoder

    def best_model(self, number: int = -1) -> CaptionModel:
        """The best epoch of that phase, or of the last."""
        phases = self.args.phases
        return self.new_model(number % len(phases), phases[number]).eval()
