"""Decoded validation scores. Workers share the decoding, and each scores the whole set."""

from raycap.config import DecodeConfig
from raycap.data.index import Block
from raycap.metrics.scorer import Scorer
from raycap.models.decoders import Decoder
from raycap.text.decompose import Decomposition
from raycap.training import ranks


def validate(
    decoder: Decoder, blocks: list[Block], settings: DecodeConfig, skeletons_only: bool
) -> dict[str, float]:
    """Before the Attr-LSTM has trained, only skeletons can be compared: `skeletons_only`."""

    def words(parts: Decomposition) -> list[str]:
        return parts.skeleton if skeletons_only else parts.words()

    decoder.eval()
    if skeletons_only:
        settings = settings.updated(attribute_words=0)
    pairs = []
    for block in blocks[ranks.rank() :: ranks.workers()]:
        rows = block.read()
        for row, caption in zip(rows.parsed, decoder.decode(rows.features, settings), strict=True):
            pairs.append((words(caption.parts), list(map(words, row.parses))))
    candidates, references = zip(*ranks.gathered(pairs), strict=True)
    return Scorer(references).score(candidates)
