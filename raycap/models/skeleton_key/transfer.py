"""Starting a decoder from another model's weights, with a vocabulary of its own."""

import torch

from raycap.models.skeleton_key.decoders import Decoder
from raycap.models.skeleton_key.vocabulary import END, START, UNKNOWN, Vocabulary

_PER_WORD_WEIGHTS = (
    "word_gates.embedding.weight",
    "embedding.weight",
    "output.weight",
    "output.bias",
)


@torch.no_grad()
def transfer(source: Decoder, target: Decoder) -> None:
    """Copy the parts that both have. A word that only `target` knows keeps its fresh weights."""
    for part in target.vocabularies.keys() & source.vocabularies.keys():
        rows = _shared_rows(source.vocabularies[part], target.vocabularies[part])
        theirs, mine = (list(column) for column in zip(*rows, strict=True))
        weights = source.get_submodule(part).state_dict()
        for name, tensor in target.get_submodule(part).state_dict().items():
            if name in _PER_WORD_WEIGHTS:
                tensor[mine] = weights[name][theirs]
            else:
                tensor.copy_(weights[name])


def _shared_rows(source: Vocabulary, target: Vocabulary) -> list[tuple[int, int]]:
    """A rare word's tokens mean the same only in the same table."""
    pairs = [(row, row) for row in (END, START, UNKNOWN)]
    for word in target.words:
        if len(theirs := source.ids_of(word)) == 1 and theirs != [UNKNOWN]:
            pairs.append((theirs[0], target.ids_of(word)[0]))
    if source.rare == target.rare:
        tables = (range(x.rows.start, len(x)) for x in (source, target))
        pairs += zip(*tables, strict=True)
    return pairs
