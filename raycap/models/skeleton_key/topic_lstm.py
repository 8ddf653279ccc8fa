"""The H-LSTM (Sketchy Scene Captioning, section 4.2): a topic LSTM above a word LSTM."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from raycap.models.skeleton_key.attention import SoftAttention
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.sequence import lstm_cell
from raycap.models.skeleton_key.skel_lstm import SkelLSTM


@dataclass(frozen=True)
class Topics:
    vectors: Tensor  # [images, steps, H + D] h_t^T and z_t^T
    alpha: Tensor  # [images, steps, L]
    stop: Tensor  # [images, steps] The logit of g_t = 0: that there is no sentence t.


class TopicLSTM(nn.Module):
    """It never sees the words, so one pass serves all paragraphs of an image."""

    def __init__(self, channels: int, config: SkeletonKeyConfig) -> None:
        super().__init__()
        assert config.attention
        self.initial = nn.Linear(channels, 2 * config.hidden)
        self.attention = SoftAttention(channels, config.hidden, config.attention)
        # The gates' terms for g_0, the starting signal, and for g_t = 1.
        self.signal_gates = nn.Parameter(torch.zeros(2, 4 * config.hidden))
        self.gates = nn.Linear(config.hidden + channels, 4 * config.hidden, bias=False)
        self.dropout = nn.Dropout(config.dropout)
        self.stop = nn.Linear(config.hidden, 1)

    def forward(self, values: Tensor, steps: int) -> Topics:
        hidden, cell = self.initial(values.mean(1)).tanh().chunk(2, dim=-1)  # Eqs. 1 and 6
        keys, by_step = self.attention.encode(values), []
        for step in range(steps):
            alpha = self.attention.for_beams(keys, hidden)  # Eqs. 3 and 4
            context = (alpha @ values).squeeze(1)  # Eq. 5
            gates = self.gates(torch.cat([hidden, context], dim=1))
            hidden, cell = lstm_cell(gates + self.signal_gates[min(step, 1)], cell)
            stop = self.stop(self.dropout(hidden)).squeeze(1)
            by_step.append((torch.cat([hidden, context], dim=1), alpha.squeeze(1), stop))
        return Topics(*(torch.stack(column, dim=1) for column in zip(*by_step, strict=True)))


class WordLSTM(SkelLSTM):
    """The sentence decoder, with a topic vector in place of v_0 in Eq. 6."""

    def __init__(self, words: int, shape: tuple[int, int], config: SkeletonKeyConfig) -> None:
        super().__init__(words, shape, config)
        self.initial = nn.Linear(config.hidden + self.value_size, 2 * config.hidden)
        self.topics = TopicLSTM(self.value_size, config)
