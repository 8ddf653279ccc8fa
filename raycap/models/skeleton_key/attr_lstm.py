"""The Attr-LSTM (Skeleton Key, section 3.2): the words that describe one skeleton word."""

from torch import Tensor, nn

from raycap.models.generation.search import select_rows
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.sequence import PackedTokens
from raycap.models.skeleton_key.show_and_tell import ConditionedLSTM, LSTMState
from raycap.models.skeleton_key.vocabulary import END, START


class AttrLSTM(ConditionedLSTM):
    def __init__(self, words: int, channels: int, config: SkeletonKeyConfig) -> None:
        super().__init__(words, config.attribute_hidden, config)
        if config.attention:
            self.from_image = nn.Linear(channels, config.embedding, bias=False)  # W_I
        self.from_word = nn.Linear(config.embedding, config.embedding)  # W_t
        self.from_hidden = nn.Linear(config.hidden, config.embedding, bias=False)  # W_h

    def first_input(self, context: Tensor | None, word: Tensor, hidden: Tensor) -> Tensor:
        """Eq. 5: x_{-1} = MLP(W_I z_T + W_t s_T + W_h h_T) -> [skeleton words, embedding].

        A model without attention has no z_T.
        """
        summed = self.from_word(word) + self.from_hidden(hidden)
        return (summed if context is None else summed + self.from_image(context)).relu()

    def forward(self, first_input: Tensor, packed: PackedTokens) -> Tensor:
        """Teacher forcing -> h_t [tokens, H], a row for each token of `packed`."""
        state = self.start(first_input[packed.row[: packed.sizes[0]]])
        return self._unroll(state, packed)[0]


_State = tuple[LSTMState, Tensor]  # With the skeleton word that each row describes.


class WordByWord:
    """The Attr-LSTM through whole sentences: after END it starts afresh, at the next word."""

    def __init__(self, lstm: AttrLSTM, first_inputs: Tensor) -> None:
        self.lstm, self.starts = lstm, lstm.start(first_inputs)

    def begin(self, lengths: Tensor) -> _State:
        slot = lengths.cumsum(0) - lengths
        return LSTMState(self.starts.hidden[slot], self.starts.cell[slot]), slot

    def step(self, state: _State, words: Tensor) -> tuple[Tensor, _State]:
        (own, slot), starts, moves = state, self.starts, words == END
        slot = (slot + moves).clamp(max=len(starts.hidden) - 1)
        hidden = starts.hidden[slot].where(moves[:, None], own.hidden)
        cell = starts.cell[slot].where(moves[:, None], own.cell)
        fed = words.masked_fill(moves, START)
        logits, after = self.lstm.step(LSTMState(hidden, cell, own.width), fed)
        return logits, (after, slot)

    def reorder(self, state: _State, groups: Tensor, parents: Tensor) -> _State:
        own, slot = state
        slot = select_rows(slot, own.width, groups, parents)
        return self.lstm.reorder(own, groups, parents), slot
