"""A transformers model as it is, as a `model/` folder in the user's cache, with no adapters."""

import shutil
from pathlib import Path

import raycap
from raycap.config.decoding import CONSTRAINTS
from raycap.models.folder import ModelFolder
from raycap.models.vlm.config import VLMConfig
from raycap.models.vlm.encoder import VLMEncoder
from raycap.models.vlm.model import DEFAULT_MAX_TOKENS, write_roles
from raycap.models.weights import write_tensors
from raycap.recipes import load_config
from raycap.storage import Location, fingerprint
from raycap.storage.mirror import cached_folder
from raycap.text.roles import WordRoles


def pretrained_folder(name: str, version: int) -> ModelFolder:
    config = VLMConfig(family="vlm", name=name, rank=0, dials="both")
    # As in the vlm recipe, with which it then shares features.
    images = load_config("vlm", {"model.name": name}, version).encoder
    encoder, roles = VLMEncoder.from_config(images, config), WordRoles.shipped()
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
