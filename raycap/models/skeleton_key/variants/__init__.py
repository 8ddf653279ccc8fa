"""Models that Skeleton Key's section 3.2 lacks, and the choice among them."""

from typing import Any

from raycap.models.outputs import Shape
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.decoder import Decoder
from raycap.models.skeleton_key.equations import AttrLSTM, SkelLSTM
from raycap.models.skeleton_key.generator import Generator
from raycap.models.skeleton_key.variants.lstms import ContextLSTM, NoAttentionLSTM
from raycap.models.skeleton_key.variants.paragraphs import (
    ParagraphDecoder,
    ParagraphGenerator,
    WordLSTM,
)
from raycap.models.skeleton_key.variants.transformer import Transformer
from raycap.models.skeleton_key.vocabulary import Vocabularies


def new_decoder(vocabularies: Vocabularies, shape: Shape, config: SkeletonKeyConfig) -> Decoder:
    attributes = ContextLSTM if config.attribute_context else AttrLSTM
    if config.level == "paragraph":
        return ParagraphDecoder(vocabularies, shape, config, WordLSTM, attributes)
    skeleton: Any = SkelLSTM if config.attention else NoAttentionLSTM
    if config.sequence == "transformer":
        skeleton = Transformer
    return Decoder(vocabularies, shape, config, skeleton, attributes)


def new_generator(members: list[Decoder]) -> Generator:
    is_paragraph = members[0].config.level == "paragraph"
    return ParagraphGenerator(members) if is_paragraph else Generator(members)
