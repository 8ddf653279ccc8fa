"""The decoder that a config asks for."""

from raycap.config import ModelConfig
from raycap.models.skeleton_key.decoders import Decoder, SkeletonDecoder
from raycap.models.skeleton_key.paragraphs import ParagraphDecoder, SkeletonParagraphDecoder
from raycap.models.skeleton_key.vocabulary import Vocabularies

_DECODERS: dict[tuple[str, str], type[Decoder]] = {
    ("sentence", "flat"): Decoder,
    ("sentence", "skeleton"): SkeletonDecoder,
    ("paragraph", "flat"): ParagraphDecoder,
    ("paragraph", "skeleton"): SkeletonParagraphDecoder,
}


def build_decoder(
    vocabularies: Vocabularies, shape: tuple[int, int], config: ModelConfig
) -> Decoder:
    return _DECODERS[config.level, config.decoder](vocabularies, shape, config)
