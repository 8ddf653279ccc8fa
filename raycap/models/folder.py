"""The `model/` folder, which stands alone: JSON and safetensors, so loading never unpickles."""

import hashlib
from dataclasses import dataclass
from typing import Self

import safetensors
import safetensors.torch
from torch import Tensor

import raycap
from raycap.config import DecodeConfig, ModelConfig
from raycap.errors import RaycapError
from raycap.models.skeleton_key.build import build_decoder
from raycap.models.skeleton_key.decoders import Decoder
from raycap.models.skeleton_key.vocabulary import Vocabulary
from raycap.storage import Location
from raycap.text.tokens import NORMALISER_VERSION

FORMAT_VERSION = 1


def write_tensors(target: Location, tensors: dict[str, Tensor]) -> None:
    # Copies, as safetensors refuses tensors that share memory, and tied embeddings do.
    on_cpu = {name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}
    target.write_bytes(safetensors.torch.save(on_cpu))


def read_tensors(file: Location) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(file.read_bytes())
    except safetensors.SafetensorError as error:
        raise RaycapError(f"{file}: damaged weights ({error}). Copy the file again.") from error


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
    def weights(self) -> Location:
        return self.place / "decoder.safetensors"

    def checksum(self) -> str:
        return hashlib.sha256(self.weights.read_bytes()).hexdigest()

    def save(self, decoder: Decoder, encoder: Location, decoding: DecodeConfig) -> None:
        encoder.copy_folder(self.encoder)
        write_tensors(self.weights, decoder.state_dict())
        words = {part: vocabulary.words for part, vocabulary in decoder.vocabularies.items()}
        self._write("vocabularies.json", {"normaliser": NORMALISER_VERSION, "words": words})
        self.save_decoding(decoding)
        description = {
            "raycap": raycap.__version__,
            "model": decoder.config.model_dump(),
            "shape": decoder.shape,
            "post_word": decoder.post_word,
        }
        self._write(self.description.name, description)

    def save_decoding(self, settings: DecodeConfig) -> None:
        self._write("decoding.json", settings.model_dump())

    def decoding(self) -> DecodeConfig:
        return DecodeConfig.checked(self._read("decoding.json"), f"{self.place}/decoding.json")

    def config(self) -> ModelConfig:
        settings = self._read(self.description.name).get("model")
        return ModelConfig.checked(settings, str(self.description))

    def decoder(self) -> Decoder:
        description, words = self._read(self.description.name), self._read("vocabularies.json")
        weights = read_tensors(self.weights)
        try:
            vocabularies = {part: Vocabulary(listed) for part, listed in words["words"].items()}
            decoder = build_decoder(vocabularies, tuple(description["shape"]), self.config())
            decoder.post_word = description["post_word"]
            decoder.load_state_dict(weights)
        except (KeyError, TypeError, RuntimeError) as error:
            cause = " ".join(str(error).split())[:200]
            raise RaycapError(
                f"{self.place}: its files do not belong together ({cause}). Copy the folder again."
            ) from error
        return decoder.eval()

    def _write(self, name: str, content: dict) -> None:
        (self.place / name).write_json({"format_version": FORMAT_VERSION} | content)

    def _read(self, name: str) -> dict:
        content = (self.place / name).read_versioned(FORMAT_VERSION)
        del content["format_version"]
        return content
