"""The Skel-LSTM (Skeleton Key, section 3.2): an LSTM with soft attention.

On whole captions it is also the paper's flat baseline.
Shapes: L locations, D channels, H hidden units, V words.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from raycap.models.generation.search import select_rows
from raycap.models.skeleton_key import attention
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.output import OutputLayer
from raycap.models.skeleton_key.sequence import DecoderOutput, PackedTokens, WordGates, lstm_cell
from raycap.models.skeleton_key.step_linear import StepLinear

# Eq. 6 holds a distribution over words for each location; this bounds it to 16 MB at a time.
_REFINED_LOGITS = 4 << 20


@dataclass(frozen=True)
class AttentionMemory:
    values: Tensor  # [images, L, D] v_ij
    keys: Tensor  # [images, L, A]


@dataclass(frozen=True)
class SkelState:
    memory: AttentionMemory
    hidden: Tensor  # [rows, H]
    cell: Tensor  # [rows, H]


class SkelLSTM(attention.AttendingModel):
    def __init__(self, words: int, shape: tuple[int, int], config: SkeletonKeyConfig) -> None:
        super().__init__(shape, config)
        assert config.attention
        size = self.value_size
        self.initial = nn.Linear(size, 2 * config.hidden)
        self.attention = attention.SoftAttention(size, config.hidden, config.attention)
        self.word_gates = WordGates(words, config.embedding, config.hidden, config.dropout)
        self.context_gates = nn.Linear(size, 4 * config.hidden, bias=False)
        self.hidden_gates = nn.Linear(config.hidden, 4 * config.hidden, bias=False)
        self.output = OutputLayer(config.hidden, self.embedding, config.tie_embeddings)
        self.deep_output = None
        if config.deep_output:
            self.deep_output = nn.Linear(config.hidden + size, config.hidden, bias=False)

    @property
    def embedding(self) -> nn.Embedding:
        return self.word_gates.embedding

    def encode(self, features: Tensor) -> AttentionMemory:
        values = self._values(features)
        return AttentionMemory(values, self.attention.encode(values))

    def first_state(self, origin: Tensor) -> tuple[Tensor, Tensor]:
        hidden, cell = self.initial(origin).tanh().chunk(2, dim=-1)
        return hidden, cell

    def start(self, memory: AttentionMemory) -> SkelState:
        return SkelState(memory, *self.first_state(memory.values.mean(1)))

    def step(self, state: SkelState, words: Tensor) -> tuple[Tensor, SkelState]:
        alpha = self.attention.for_beams(state.memory.keys, state.hidden)  # Eq. 1
        context = (alpha @ state.memory.values).flatten(0, 1)  # Eq. 2
        gates = torch.addmm(self.word_gates.look_up(words), context, self.context_gates.weight.T)
        gates = torch.addmm(gates, state.hidden, self.hidden_gates.weight.T)
        hidden, cell = lstm_cell(gates, state.cell)
        logits = self.output(self.dropout(self._readout(hidden, context)))
        return logits, SkelState(state.memory, hidden, cell)

    def reorder(self, state: SkelState, groups: Tensor, parents: Tensor) -> SkelState:
        memory = state.memory
        width = len(state.hidden) // len(memory.values)
        if len(groups) < len(memory.values):
            memory = AttentionMemory(memory.values[groups], memory.keys[groups])
        hidden, cell = (select_rows(x, width, groups, parents) for x in (state.hidden, state.cell))
        return SkelState(memory, hidden, cell)

    def forward(
        self, memory: AttentionMemory, image: Tensor, packed: PackedTokens
    ) -> DecoderOutput:
        """Teacher forcing. image [captions]."""
        return self.unroll(memory, image, packed, memory.values.mean(1)[image])

    def unroll(
        self, memory: AttentionMemory, image: Tensor, packed: PackedTokens, origin: Tensor
    ) -> DecoderOutput:
        """The same, with each caption's first state made from its row of `origin`."""
        longest_first = packed.row[: packed.sizes[0]]
        layout = attention.RowLayout.of(image[longest_first])
        hidden, cell = self.first_state(origin[longest_first])
        gates, query = self._step_linears(packed)
        steps, before = [], []
        for live in packed.sizes:
            hidden, cell, layout = hidden[:live], cell[:live], layout.first(live)
            before.append((hidden, cell))
            alpha = self.attention(memory.keys, query(hidden), layout.image)  # Eq. 1
            context = attention.weighted_sum(alpha, memory.values, layout)  # Eq. 2
            hidden, cell = lstm_cell(gates(context, hidden), cell)
            steps.append((hidden, context, alpha))
        hidden, context, alpha = map(torch.cat, zip(*steps, strict=True))
        readout, images = self._readout(hidden, context), image[packed.row]
        return DecoderOutput(packed, memory.values, images, hidden, readout, alpha, before)

    @torch.no_grad()
    def post_word_alpha(self, output: DecoderOutput, tokens: Tensor) -> Tensor:
        """Eq. 6 for those `tokens` of the output: α_ij ∝ P_attend · P_ij -> [tokens, L].

        P_ij is the step run on v_ij in place of z. Its gates are a term of the token plus a term
        of the location, so each is computed once.
        """
        hidden, cell = (torch.cat(x)[tokens] for x in zip(*output.states_before, strict=True))
        by_token = self.word_gates.look_up(output.packed.inputs[tokens]) + self.hidden_gates(hidden)
        by_location = self.context_gates(output.values)  # [images, L, 4H]
        attended = self.output(output.readout[tokens]).softmax(-1)
        locations, words = by_location.shape[1], self.output.out_features
        refined = output.alpha.new_empty(len(tokens), locations)
        size = max(_REFINED_LOGITS // (locations * words), 1)
        for part in (slice(start, start + size) for start in range(0, len(tokens), size)):
            gates = by_location[output.image[tokens[part]]].add_(by_token[part, None])
            readout = lstm_cell(gates, cell[part, None])[0]
            if self.deep_output:
                readout = self._readout(readout, output.values[output.image[tokens[part]]])
            at_location = self.output(readout).softmax(-1)
            agreement = (at_location @ attended[part, :, None]).squeeze(-1).float()
            agreement.clamp_(min=torch.finfo(agreement.dtype).tiny)
            refined[part] = agreement / agreement.sum(-1, keepdim=True)
        return refined

    def _readout(self, hidden: Tensor, context: Tensor) -> Tensor:
        """With a deep output, E_1 h_t + E_2 z_t: Eq. 8 of Sketchy Scene Captioning."""
        return self.deep_output(torch.cat([hidden, context], -1)) if self.deep_output else hidden

    def _step_linears(self, packed: PackedTokens) -> tuple[StepLinear, StepLinear]:
        """For a teacher-forced pass: the gates from z and h, and Eq. 1's query from h."""
        of_words = self.word_gates if torch.is_grad_enabled() else self.word_gates.look_up
        by_word, query = of_words(packed.inputs), self.attention.query.weight
        weights = [self.context_gates.weight, self.hidden_gates.weight]
        return (
            StepLinear(by_word, packed.sizes, weights),
            StepLinear(by_word.new_zeros(len(by_word), len(query)), packed.sizes, [query]),
        )
