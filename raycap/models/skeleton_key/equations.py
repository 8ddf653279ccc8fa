"""Eqs. 1 to 6 of Skeleton Key (Wang et al. 2017, section 3.2), in the paper's order.

Each LSTM has `forward` for teacher forcing, and `start` and `step` for a search. A row is one
caption or one beam, and `layout` says which image it describes, so no row copies its features.
An LSTM's gates are a sum with a term for each input, which lets Eq. 6 reuse the terms.

From `layers.py`: WordGates is an nn.Embedding and an nn.Linear, OutputLayer is an nn.Linear,
`packed_lstm` is nn.LSTM, `tanh_` is tanh in place, and `in_pieces(f, size, *xs)` is `f(*xs)`.
In the paper's model, `logits` and `next_logits` are just the output layer.

Shapes: L locations (the paper's L × L), D channels, E the embedding size, H hidden units, A the
width of the attention MLP, and V words (the paper's Q).
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raycap.models.outputs import Shape
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.layers import OutputLayer, WordGates, in_pieces, packed_lstm, tanh_
from raycap.models.skeleton_key.sequences import (
    AttendingModel,
    LanguageModel,
    Memory,
    PackedTokens,
    RowLayout,
    SkeletonWords,
    State,
    Trace,
    take,
)
from raycap.models.skeleton_key.vocabulary import END, START

# Eq. 6 holds a distribution over words for each location. This bounds it to 16 MB at a time.
_REFINED_LOGITS = 4 << 20


def lstm_cell(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The summed gates [..., 4H] and c_{t-1} -> h_t and c_t [..., H], as in nn.LSTMCell."""
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=-1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


class SoftAttention(nn.Module):
    """Eq. 1: α_ij,t = Softmax(MLP(v_ij, h_{t-1})), with MLP(v, h) = w · tanh(W_v v + W_h h)."""

    def __init__(self, channels: int, hidden: int, size: int) -> None:
        super().__init__()
        self.keys = nn.Linear(channels, size)  # W_v, which callers apply once for an image
        self.query = nn.Linear(hidden, size, bias=False)  # W_h
        self.score = nn.Linear(size, 1, bias=False)  # w

    def forward(self, keys: Tensor, hidden: Tensor, layout: RowLayout) -> Tensor:
        """keys = W_v v [images, L, A], hidden [rows, H] -> α [rows, L]."""

        def mlp(image: Tensor, query: Tensor) -> Tensor:
            summed = keys.index_select(0, image).add_(query[:, None])  # [rows, L, A]
            return tanh_(summed) @ self.score.weight[0]  # [rows, L]

        return in_pieces(mlp, keys[0].numel(), layout.image, self.query(hidden)).softmax(-1)


def context_vector(alpha: Tensor, values: Tensor, layout: RowLayout) -> Tensor:
    """Eq. 2: z_t = Σ_ij α_ij,t v_ij. alpha [rows, L], values [images, L, D] -> [rows, D]."""
    return layout.to_rows(layout.by_image(alpha) @ values)


class SkelLSTM(AttendingModel):
    """It writes the skeleton. Trained on whole captions, it is the paper's flat baseline."""

    def __init__(self, words: int, shape: Shape, config: SkeletonKeyConfig) -> None:
        super().__init__(shape, config)
        assert config.attention
        channels, hidden = self.channels, config.hidden
        self.initial = nn.Linear(channels, 2 * hidden)
        self.attention = SoftAttention(channels, hidden, config.attention)
        self.word_gates = WordGates(words, config.embedding, hidden, config.dropout)
        self.context_gates = nn.Linear(channels, 4 * hidden, bias=False)
        self.hidden_gates = nn.Linear(hidden, 4 * hidden, bias=False)
        self.output = OutputLayer(hidden, self.embedding, config.tie_embeddings)
        self.deep_output = None
        if config.deep_output:
            self.deep_output = nn.Linear(hidden + channels, hidden, bias=False)

    @property
    def embedding(self) -> nn.Embedding:
        return self.word_gates.embedding

    def encode(self, features: Tensor) -> Memory:
        values = self.values(features)  # v_ij [images, L, D]
        return Memory(features, values, self.attention.keys(values))

    def start(self, memory: Memory, layout: RowLayout) -> State:
        """h_0 and c_0 come from the image's mean feature (Xu et al. 2015)."""
        hidden, cell = self.initial(memory.values.mean(1))[layout.image].tanh().chunk(2, dim=-1)
        return State(memory, layout, (hidden, cell))

    def advance(
        self, memory: Memory, layout: RowLayout, word_gates: Tensor, hidden: Tensor, cell: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """One time step: the last word's gates, h_{t-1} and c_{t-1} -> h_t, c_t, α_t and z_t."""
        alpha = self.attention(memory.keys, hidden, layout)  # Eq. 1 [rows, L]
        context = context_vector(alpha, memory.values, layout)  # Eq. 2 [rows, D]
        gates = word_gates + self.context_gates(context) + self.hidden_gates(hidden)  # [rows, 4H]
        hidden, cell = lstm_cell(gates, cell)
        return hidden, cell, alpha, context

    def readout(self, hidden: Tensor, context: Tensor) -> Tensor:
        """What predicts the word: h_t in the paper. `deep_output` mixes z_t into it."""
        return self.deep_output(torch.cat([hidden, context], -1)) if self.deep_output else hidden

    def step(self, state: State, words: Tensor) -> tuple[Tensor, State]:
        gates = self.word_gates(words)
        hidden, cell, _, context = self.advance(state.memory, state.layout, gates, *state.rows)
        return self.next_logits(self.readout(hidden, context), state), state.with_rows(hidden, cell)

    def forward(self, state: State, packed: PackedTokens) -> Trace:
        memory, layout, steps = state.memory, state.layout, []
        hidden, cell = state.rows
        for gates in self.word_gates(packed.inputs).split(packed.sizes):
            live = slice(len(gates))  # The sentences that have not ended come first.
            before = hidden[live], cell[live]
            hidden, cell, alpha, context = self.advance(memory, layout[live], gates, *before)
            steps.append((hidden, context, alpha, *before))
        hidden, context, alpha, hidden_before, cell_before = map(
            torch.cat, zip(*steps, strict=True)
        )
        readout = self.readout(hidden, context)
        return Trace(packed, memory, hidden, readout, alpha, hidden_before, cell_before)


class ShowAndTellLSTM(LanguageModel):
    """The LSTM of Vinyals et al. (2015), on which the Attr-LSTM is built.

    Eq. 3: x_{-1} = CNN(I). The image is the first input, and is not seen again.
    Eq. 4: x_t = W_e y_t. The start token and then the words follow.
    """

    def __init__(self, words: int, hidden: int, config: SkeletonKeyConfig) -> None:
        super().__init__()
        self.word_gates = WordGates(words, config.embedding, hidden, config.dropout)  # Eq. 4
        self.hidden_gates = nn.Linear(hidden, 4 * hidden, bias=False)
        self.dropout = nn.Dropout(config.dropout)
        self.output = OutputLayer(hidden, self.embedding, config.tie_embeddings)
        # With its forget gates half shut, it would lose x_{-1} before learning to use it.
        nn.init.constant_(self.word_gates.gates.bias[hidden : 2 * hidden], 2.0)

    @property
    def embedding(self) -> nn.Embedding:
        return self.word_gates.embedding  # W_e

    def first_state(self, first_input: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 3: x_{-1} [rows, E] is fed to a zero state -> h and c [rows, H]."""
        gates = self.word_gates.gates(self.dropout(first_input))
        return lstm_cell(gates, gates.new_zeros(()))

    def advance(self, input_gates: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        """One time step: the gates of x_t [rows, 4H], h_{t-1} and c_{t-1} -> h_t and c_t."""
        return lstm_cell(input_gates + self.hidden_gates(hidden), cell)

    def input_weights(self) -> Tensor:
        """Those from x_t to the gates [4H, E]."""
        return self.word_gates.gates.weight

    def unroll(self, inputs: Tensor, sizes: list[int], hidden: Tensor, cell: Tensor) -> Tensor:
        """All steps of a packed batch: each x_t [tokens, E] -> h_t [tokens, H]."""
        weights, bias = self.input_weights(), self.word_gates.gates.bias
        if torch.backends.cudnn.is_acceptable(weights):
            all_weights = [weights, self.hidden_gates.weight, bias]
            return packed_lstm(inputs, sizes, (hidden, cell), all_weights)
        # Without cuDNN, nn.LSTM loops too, and on a CPU it takes a fifth to a third longer.
        steps = []
        for gates in F.linear(inputs, weights, bias).split(sizes):
            hidden, cell = self.advance(gates, hidden[: len(gates)], cell[: len(gates)])
            steps.append(hidden)
        return torch.cat(steps)


class AttrLSTM(ShowAndTellLSTM):
    """It writes the attributes of each skeleton word, with Eq. 5 in the place of Eq. 3."""

    def __init__(self, words: int, channels: int, config: SkeletonKeyConfig) -> None:
        super().__init__(words, config.attribute_hidden, config)
        self.from_image = None  # As on Stock3M, where the Skel-LSTM has no attention.
        if config.attention:
            self.from_image = nn.Linear(channels, config.embedding, bias=False)  # W_I
        self.from_word = nn.Linear(config.embedding, config.embedding)  # W_t
        self.from_hidden = nn.Linear(config.hidden, config.embedding, bias=False)  # W_h

    def first_input(
        self, alpha: Tensor, features: Tensor, layout: RowLayout, word: Tensor, hidden: Tensor
    ) -> Tensor:
        """Eq. 5: x_{-1} = MLP(W_I z_T + W_t s_T + W_h h_T) [words, E]. The MLP is a ReLU.

        T is the step that wrote the skeleton word: alpha [words, L] is its attention, word
        [words, E] the Skel-LSTM's embedding s_T, and hidden [words, H] that LSTM's state h_T.
        """
        summed = self.from_word(word) + self.from_hidden(hidden)
        if self.from_image:
            summed = summed + self.from_image(context_vector(alpha, features, layout))
        return summed.relu()

    def forward(
        self, words: SkeletonWords, attributes: np.ndarray
    ) -> tuple[Tensor, Tensor, np.ndarray]:
        """attributes [words, steps] -> each token's h_t, its target and its skeleton word."""
        packed = PackedTokens.of(attributes, words.apart().image, words.first_inputs.device)
        hidden, cell = self.first_state(take(words.first_inputs, packed.order))
        hidden = self.unroll(self.word_gates.embed(packed.inputs), packed.sizes, hidden, cell)
        return hidden, packed.targets, packed.row

    def start(self, words: SkeletonWords) -> State:
        hidden, cell = self.first_state(words.first_inputs)  # [words, H]
        word = words.first_word  # [rows] The skeleton word that each row is describing.
        return State((hidden, cell), words.layout, (hidden[word], cell[word], word))

    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        """A row that is fed END starts afresh at the next skeleton word."""
        first_hidden, first_cell = state.memory
        hidden, cell, word = state.rows
        has_ended = tokens == END
        word = (word + has_ended).clamp(max=len(first_hidden) - 1)
        hidden = torch.where(has_ended[:, None], first_hidden[word], hidden)
        cell = torch.where(has_ended[:, None], first_cell[word], cell)
        gates = self.word_gates(tokens.masked_fill(has_ended, START))
        hidden, cell = self.advance(gates, hidden, cell)
        return self.next_logits(hidden, state), state.with_rows(hidden, cell, word)


@torch.no_grad()
def post_word_alpha(lstm: SkelLSTM, trace: Trace, tokens: np.ndarray) -> Tensor:
    """Eq. 6: α_post(ij) = P_attend · P_ij / Z, for those tokens of the trace -> [tokens, L].

    P_attend is the step's distribution over words. P_ij is that of the same step, with v_ij in
    the place of z_t.
    """
    values = trace.memory.values
    location_gates = lstm.context_gates(values)  # [images, L, 4H]
    token_gates = lstm.word_gates(trace.packed.inputs) + lstm.hidden_gates(trace.hidden_before)
    size = max(_REFINED_LOGITS // (values.shape[1] * lstm.output.out_features), 1)
    logits = lstm.logits(take(trace.readout, tokens), trace.memory, trace.packed.image[tokens])
    p_attend = logits.softmax(-1)  # [tokens, V]
    agreements = []
    for start in range(0, len(tokens), size):
        some = tokens[start : start + size]
        image = trace.packed.image[some]
        gates = take(location_gates, image).add_(take(token_gates, some)[:, None])  # [n, L, 4H]
        hidden, _ = lstm_cell(gates, take(trace.cell_before, some)[:, None])  # [n, L, H]
        readout = lstm.readout(hidden, take(values, image))
        p_ij = lstm.logits(readout, trace.memory, image).softmax(-1)  # [n, L, V]
        agreements.append(p_ij @ p_attend[start : start + size, :, None])  # [n, L, 1]
    agreement = torch.cat(agreements).squeeze(-1).to(trace.alpha.dtype)
    agreement.clamp_(min=torch.finfo(agreement.dtype).tiny)  # Z must not be 0.
    return agreement / agreement.sum(-1, keepdim=True)
