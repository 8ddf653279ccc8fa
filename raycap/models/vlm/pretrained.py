"""A transformers model as it is, as a `model/` folder in the user's cache, with no adapters."""

import shutil
from pathlib import Path

import raycap
from raycap.config import EncoderConfig
from raycap.config.decoding import CONSTRAINTS
from raycap.models.folder import ModelFolder
from raycap.models.vlm.config import VLMConfig
from raycap.models.vlm.encoder import VLMEncoder
from raycap.models.vlm.model import DEFAULT_MAX_TOKENS, write_roles
from raycap.models.weights import write_tensors
from raycap.storage import Location, fingerprint
from raycap.storage.lock import cached_folder
from raycap.text.word_counts import WordRoles

_SIZE = 512  # As in the vlm recipe, with which it then shares features.


def pretrained_folder(name: str) -> ModelFolder:
    config = VLMConfig(family="vlm", name=name, rank=0, dials="both")
    encoder, roles = VLMEncoder.from_config(EncoderConfig(size=_SIZE), config), WordRoles.shipped()
    decoding, base = config.untrained_decoding, encoder.backbone.folder

    def write(place: Path) -> None:
        folder = ModelFolder(Location.of(place))
        shutil.copytree(base, folder.encoder.path, symlinks=True)
        write_tensors(folder.place / config.files[0], {})
        write_roles(folder.place, roles)
        folder.save_decoding(decoding)
        folder.save_description(
            config, {"shape": encoder.shape(), "max_tokens": DEFAULT_MAX_TOKENS}
        )

    settings = decoding.model_dump(exclude=set(CONSTRAINTS))  # Stored keys lack them.
    key = fingerprint(raycap.__version__, base.name, name, settings, roles.words)
    return ModelFolder(Location.of(cached_folder(key, write)))
