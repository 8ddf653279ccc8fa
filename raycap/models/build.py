"""The decoder that a config asks for."""

from raycap.config import ModelConfig
from raycap.models.decoders import Decoder, FlatDecoder, SkeletonDecoder
from raycap.models.paragraphs import FlatParagraphDecoder, SkeletonParagraphDecoder
from raycap.text.vocabulary import Vocabularies

_DECODERS: dict[tuple[str, str], type[Decoder]] = {
    ("sentence", "flat"): FlatDecoder,
    ("sentence", "skeleton"): SkeletonDecoder,
    ("paragraph", "flat"): FlatParagraphDecoder,
    ("paragraph", "skeleton"): SkeletonParagraphDecoder,
}


def build_decoder(
    vocabularies: Vocabularies, shape: tuple[int, int], config: ModelConfig
) -> Decoder:
    return _DECODERS[config.level, config.decoder](vocabularies, shape, config)
