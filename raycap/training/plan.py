"""A run's phases: what each starts from, where it is kept, and what comes out at the end."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

import raycap
from raycap.config import Config, DecodeConfig, Phase
from raycap.data.cache.index import Block, DatasetIndex
from raycap.data.shards.shard import Shard
from raycap.models.folder import ModelFolder
from raycap.models.skeleton_key.build import build_decoder
from raycap.models.skeleton_key.decoders import Decoder
from raycap.models.skeleton_key.transfer import transfer
from raycap.models.vision.encoder import GridEncoder
from raycap.storage import Location, fingerprint
from raycap.training.checkpoints import Checkpoints


@dataclass(frozen=True)
class TrainingPlan:
    config: Config
    data: DatasetIndex
    checkpoints: Location
    shards: Mapping[Location, Shard] = field(default_factory=dict)  # By their captions file.
    start: ModelFolder | None = None
    validation: list[Block] | None = None  # The same images as the index's, gathered.

    def of_phase(self, phase: Phase) -> Checkpoints:
        return Checkpoints(self.checkpoints / phase.name)

    def inputs(self) -> list[Location]:
        """A file of each place outside the run's storage that the workers read."""
        files = [self.start.weights] if self.start else []
        if any(phase.features == "live" for phase in self.config.phases):
            files.append(next(iter(self.shards.values())).location)
        return files

    def rounds(self) -> list[range]:
        """Phases that can run in one go. After fine-tuning, the cached features are out of date."""
        tunes = [phase.tunes_encoder for phase in self.config.phases]
        ends = [n for n in range(1, len(tunes)) if tunes[n - 1] and not tunes[n]]
        return list(map(range, [0, *ends], [*ends, len(tunes)]))

    def settings_of(self, phase: Phase) -> Config:
        """A scaffold is the same for every decoder, so that a model and its baseline share it."""
        config = self.config
        if not phase.is_scaffold:
            return config
        unused = {"attribute_hidden": 1, "attribute_state": "current"}
        flat = {
            "model": config.model.model_copy(update={"decoder": "flat"} | unused),
            "text": config.text.model_copy(update={"attribute_threshold": 1}),
            "decode": DecodeConfig(
                skeleton_beam=3, skeleton_words=min(config.train.max_words, 200)
            ),
        }
        return config.model_copy(update=flat)

    def key(self, number: int) -> str:
        """Two runs that have the same key for a phase have trained the same thing up to its end."""
        phases = self.config.phases[: number + 1]
        settings = self.settings_of(phases[-1]).for_key(
            include={"seed", "text", "model", "train", "decode"},
            exclude={"train": {"phases", "start_from"}, "text": {"parser_model"}},
        )
        start = self.start and self.start.checksum()
        listed = [phase.for_key() for phase in phases]
        return fingerprint(raycap.__version__, self.data.key, settings, listed, start)

    def new_decoder(self, phase: Phase) -> Decoder:
        config = self.settings_of(phase)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(config.seed)
            return build_decoder(self.data.vocabularies(config), self.data.shape, config.model)

    def decoder_before(self, number: int) -> Decoder:
        """The best epoch of the phase before, unless that trained a scaffold and this does not."""
        *earlier, phase = self.config.phases[: number + 1]
        decoder = self.new_decoder(phase)
        if earlier and earlier[-1].is_scaffold == phase.is_scaffold:
            decoder.load_state_dict(self.of_phase(earlier[-1]).best_weights("decoder"))
        elif self.start:
            transfer(self.start.decoder(), decoder)
        decoder.post_word = _post_word([*earlier, phase])
        return decoder

    def encoder_before(self, number: int) -> GridEncoder:
        encoder = GridEncoder.load(self.data.encoder)
        if number and (earlier := self.config.phases[number - 1]).tunes_encoder:
            encoder.load_state_dict(self.of_phase(earlier).best_weights("encoder"))
        return encoder

    def best_decoder(self) -> Decoder:
        """The result: the best epoch of the last phase."""
        phases = self.config.phases
        decoder = self.new_decoder(phases[-1])
        decoder.load_state_dict(self.of_phase(phases[-1]).best_weights("decoder"))
        decoder.post_word = _post_word(phases)
        return decoder.eval()


def _post_word(phases: list[Phase]) -> bool:
    """The Attr-LSTM must be fed the kind of attention that it last trained on."""
    return next((phase.post_word for phase in phases[::-1] if "attributes" in phase.trains), False)
