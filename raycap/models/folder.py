"""The `model/` folder, which stands alone: JSON and safetensors, so loading never unpickles."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field
from torch import Tensor

import raycap
from raycap.config import AnyModelConfig, Checked, Count, DecodeConfig, ModelConfig
from raycap.errors import RaycapError
from raycap.migrations import read_stored, write_stored
from raycap.models.base import CaptionModel, model_class
from raycap.models.confidence import CALIBRATION_FILES
from raycap.models.vision.encoder import DESCRIPTION, EncoderDescription, ImageEncoder
from raycap.models.weights import Checksums, checksums_of, read_tensors
from raycap.storage import Location

_DECODING = "decoding.json"


class _Description(Checked):
    """What every family's `model.json` has."""

    model: AnyModelConfig
    shape: tuple[Count, Count]
    sha256: Checksums = Field(default_factory=dict)


@dataclass(frozen=True)
class ModelFolder:
    place: Location

    @classmethod
    def find(cls, model: Location) -> Self:
        """`model` is a run or its model folder."""
        for folder in (cls(model / "model"), cls(model)):
            if folder.description.is_file():
                return folder
        raise RaycapError(
            f"{model}: holds no trained model. Name a run that has finished training, "
            "or its model/ folder."
        )

    @property
    def description(self) -> Location:
        """Written last: the folder is complete when it exists."""
        return self.place / "model.json"

    @property
    def encoder(self) -> Location:
        return self.place / "encoder"

    @property
    def dials(self) -> Location:
        return self.place / "dials.json"

    @property
    def weights(self) -> Location:
        return self.place / self.config().files[0]

    def checksum(self) -> str:
        return hashlib.sha256(self.weights.read_bytes()).hexdigest()

    def copy_to(self, place: Location) -> Self:
        self.place.copy_folder(place, last=self.description.name)
        return type(self)(place)

    def save(self, model: CaptionModel, encoder: Location, decoding: DecodeConfig) -> None:
        self.remove_calibration()  # Of any weights that were here before.
        encoder.copy_folder(self.encoder)
        self._add_encoder_checksums()
        metadata = model.save(self.place)
        self.save_decoding(decoding)
        self.save_description(model.config, metadata)

    def remove_calibration(self) -> None:
        for name in CALIBRATION_FILES:
            (self.place / name).remove()

    def save_description(self, config: ModelConfig, metadata: dict[str, Any]) -> None:
        settings = config.model_dump()
        header = {"raycap": raycap.__version__, "family": settings.pop("family"), "model": settings}
        write_stored(self.description, header | metadata | {"sha256": checksums_of(self.place)})

    def save_decoding(self, settings: DecodeConfig) -> None:
        write_stored(self.place / _DECODING, settings.model_dump())

    def decoding(self) -> DecodeConfig:
        file = self.place / _DECODING
        stored = DecodeConfig.checked(read_stored(file), str(file))
        # A run ignores a prompt that its model cannot take, while captioning would refuse it.
        if stored.prompt is not None and "prompt" not in self.config().capabilities.settings:
            return stored.model_copy(update={"prompt": None})
        return stored

    def config(self) -> ModelConfig:
        return self._description().model

    def settings_to_match(self, model: ModelConfig) -> dict[str, Any]:
        """By dotted name, what `model` and its encoder need to start from these weights."""
        source = self.config()
        if source.family != model.family:
            raise RaycapError(
                f"train.start_from: {self.place} is of another family, {source.family}."
            )
        encoder = EncoderDescription.read(self.encoder).config
        free = model.ignored_in_transfer(source)
        settings = {f"encoder.{name}": value for name, value in encoder}
        return settings | {f"model.{name}": value for name, value in source if name not in free}

    def check(self) -> Self:
        """Whatever is wrong with its two descriptions, without loading any weights."""
        self._check_shape(EncoderDescription.read(self.encoder).shape)
        return self

    def read_weights(self) -> dict[str, Tensor]:
        description = self._description()
        weights = read_tensors(self.place / description.model.files[0], description.sha256)
        with self._explaining():
            model_class(description.model).check_weights(description.model, weights)
        return weights

    def load_encoder(self) -> ImageEncoder:
        encoder = model_class(self.config()).encoder_class.load(self.encoder)
        with self._explaining():
            self._check_shape(encoder.shape())
        return encoder

    def load_model(self, trained: bool = True) -> CaptionModel:
        """Without its `trained` weights, a pretrained model is what it was before the run."""
        description, weights = self._description(), self.read_weights()
        metadata = read_stored(self.description) | {"shape": description.shape}
        with self._explaining():
            config = description.model
            model = model_class(config).from_files(config, self.place, metadata)
            if trained:
                model.load_trained_state_dict(weights)
        return model.eval()

    def _description(self) -> _Description:
        stored = read_stored(self.description)
        if isinstance(settings := stored.get("model"), dict):
            settings["family"] = stored.get("family")
        return _Description.checked(stored, str(self.description))

    def _check_shape(self, given: tuple[int, int]) -> None:
        if given != (read := self._description().shape):
            raise RaycapError(
                f"{self.place}: its files do not belong together (by {DESCRIPTION} the features "
                f"are {given}, and by {self.description.name} {read}). Copy the folder again."
            )

    def _add_encoder_checksums(self) -> None:
        """A cached encoder may have none, and a model that is shared should."""
        file = self.encoder / DESCRIPTION
        if file.exists() and "sha256" not in (stored := read_stored(file)):
            write_stored(file, stored | {"sha256": checksums_of(self.encoder)})

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            cause = " ".join(str(error).split())[:200]
            cause = f"{cause} is missing" if isinstance(error, KeyError) else cause
            raise RaycapError(
                f"{self.place}: its files do not belong together ({cause}). Copy the folder again."
            ) from error
