"""What would make the host wait for a GPU. The meta device has no values, so there it raises."""

import pytest
import torch
from raycap.models.skeleton_key.attention import RowLayout
from raycap.models.skeleton_key.attr_lstm import AttrLSTM
from raycap.models.skeleton_key.sequence import PackedTokens

from raycap.models.generation import search
from raycap.models.generation.beam_search import beam_search
from raycap.models.generation.config import PAD, GenerationConfig
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.equations import SkelLSTM
from raycap.models.skeleton_key.vocabulary import END, SPECIAL_TOKENS

CONFIG = SkeletonKeyConfig(projection=8, embedding=8, hidden=8, attention=8, attribute_hidden=8)
META = torch.device("meta")


@pytest.fixture
def lstm():
    return SkelLSTM(2000, (4, 12), CONFIG).to(META)


def on_meta(layout):
    fields = vars(layout).values()
    return type(layout)(*(x.to(META) if torch.is_tensor(x) else x for x in fields))


def test_training_reads_no_value_once_the_batch_is_laid_out(lstm, monkeypatch):
    targets, image = torch.tensor([[5, 6, END], [7, END, PAD]]), torch.tensor([0, 1])
    packing, slots = on_meta(PackedTokens.of(targets)), on_meta(RowLayout.of(image))
    monkeypatch.setattr(RowLayout, "of", lambda _: slots)
    trace = lstm(lstm.encode(torch.empty(2, 4, 12, device=META)), image.to(META), packing)
    lstm.loss(trace.readout, packing)[0].backward()
    assert all(weights.grad is not None for weights in lstm.parameters())
    assert lstm.post_word_alpha(trace, packing.row).shape == (5, 4)


def test_search_reads_values_only_to_drop_settled_groups(lstm, monkeypatch):
    monkeypatch.setitem(search._STEPS_BETWEEN_DROPS, "meta", 4)
    memory = lstm.eval().encode(torch.empty(2, 4, 12, device=META))
    rules = GenerationConfig(SPECIAL_TOKENS, 0.1, 3, no_repeat=2)
    tokens = torch.empty(5, dtype=torch.long, device=META)
    barred = torch.empty(2, 1, 3, dtype=torch.long, device=META)
    assert beam_search(
        lstm, lstm.start(memory), tokens[:2], 3, rules, 2, barred
    ).sequences.shape == (2, 2, 3)
    attributes, first = AttrLSTM(9, 12, CONFIG).to(META).eval(), torch.empty(5, 8, device=META)
    assert beam_search(attributes, attributes.start(first), tokens, 2, rules).sequences.shape == (
        5,
        1,
        3,
    )
    with pytest.raises((RuntimeError, NotImplementedError), match="nonzero"):
        beam_search(
            lstm, lstm.start(memory), tokens[:2], 3, GenerationConfig(SPECIAL_TOKENS, 0.1, 4)
        )
