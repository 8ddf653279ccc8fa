"""Starting a decoder from another model's weights, with a vocabulary of its own."""

import torch

from raycap.config import Config
from raycap.errors import RaycapError
from raycap.models.folder import ModelFolder
from raycap.models.skeleton_key.decoders import Decoder
from raycap.models.skeleton_key.vocabulary import UNKNOWN, Vocabulary
from raycap.models.vision.encoder import stored_config

_ROW_A_WORD = ("word_gates.embedding.weight", "embedding.weight", "output.weight", "output.bias")


def check_fit(source: ModelFolder, config: Config) -> None:
    """Refuse settings under which the weights would have other shapes or meanings."""
    free = {"decoder", "dropout", "attribute_state"}
    theirs = {"encoder": stored_config(source.encoder), "model": source.config()}
    if "flat" in (source.config().decoder, config.model.decoder):
        free.add("attribute_hidden")
    needed = [
        f"--set {section}.{name}={'null' if value is None else value}"
        for section, settings in theirs.items()
        for name, value in settings.model_dump(exclude=free).items()
        if value != getattr(getattr(config, section), name)
    ]
    if needed:
        raise RaycapError(
            f"train.start_from: {source.place} has another encoder or other sizes. "
            f"To match it, add {' '.join(needed)}"
        )


@torch.no_grad()
def transfer(source: Decoder, target: Decoder) -> None:
    """Copy the parts that both have. A word that only `target` knows keeps its fresh weights."""
    for part in target.vocabularies.keys() & source.vocabularies.keys():
        rows = _shared_rows(source.vocabularies[part], target.vocabularies[part])
        theirs, mine = (list(column) for column in zip(*rows, strict=True))
        weights = source.get_submodule(part).state_dict()
        for name, tensor in target.get_submodule(part).state_dict().items():
            if name in _ROW_A_WORD:
                tensor[mine] = weights[name][theirs]
            else:
                tensor.copy_(weights[name])


def _shared_rows(source: Vocabulary, target: Vocabulary) -> list[tuple[int, int]]:
    special = [(row, row) for row in range(len(target) - len(target.words))]
    pairs = zip(source.encode(target.words), target.encode(target.words), strict=True)
    return special + [pair for pair in pairs if pair[0] != UNKNOWN]
