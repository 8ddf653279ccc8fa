"""The Attr-LSTM (Skeleton Key, section 3.2): the words that describe one skeleton word."""

from torch import Tensor, nn

from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.sequence import PackedTokens
from raycap.models.skeleton_key.show_and_tell import ConditionedLSTM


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
