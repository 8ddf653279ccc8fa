"""The baseline: the Skel-LSTM as one would write it from the paper, with a decoder's weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raycap.models.generation.config import PAD
from raycap.models.skeleton_key.equations import SkelLSTM
from raycap.models.skeleton_key.vocabulary import END, START, UNKNOWN

State = tuple[Tensor, Tensor]


def _copy(layer: nn.Module) -> nn.Linear:
    assert isinstance(layer, nn.Linear)
    plain = nn.Linear(layer.in_features, layer.out_features, bias=layer.bias is not None)
    plain.load_state_dict(layer.state_dict())
    return plain


class Textbook(nn.Module):
    def __init__(self, lstm: SkelLSTM) -> None:
        super().__init__()
        attention, words = lstm.attention, lstm.word_gates
        self.project, self.initial = _copy(next(lstm.project.children())), _copy(lstm.initial)
        self.keys, self.query = _copy(attention.keys), _copy(attention.query)
        self.score, self.output = _copy(attention.score), _copy(lstm.output)
        self.embedding = nn.Embedding.from_pretrained(words.embedding.weight.clone(), freeze=False)
        self.dropout = nn.Dropout(lstm.dropout.p)
        inputs = torch.cat([words.gates.weight, lstm.context_gates.weight], dim=1)
        self.cell = nn.LSTMCell(inputs.shape[1], lstm.hidden_gates.in_features)
        weights = {"weight_ih": inputs, "weight_hh": lstm.hidden_gates.weight}
        biases = {"bias_ih": words.gates.bias, "bias_hh": torch.zeros_like(words.gates.bias)}
        self.cell.load_state_dict(weights | biases)
        self.cell.bias_hh.requires_grad_(False)
        self.to(inputs.device).train(lstm.training)

    def start(self, features: Tensor) -> tuple[Tensor, Tensor, State]:
        features = F.layer_norm(features.float(), features.shape[-1:])
        values = self.dropout(self.project(features).relu())
        hidden, cell = self.initial(values.mean(1)).tanh().chunk(2, dim=1)
        return values, self.keys(values), (hidden, cell)

    def step(self, values: Tensor, keys: Tensor, word: Tensor, state: State) -> State:
        alpha = self.score(torch.tanh(keys + self.query(state[0])[:, None])).softmax(1)  # Eq. 1
        context = (alpha.transpose(1, 2) @ values).squeeze(1)  # Eq. 2
        return self.cell(torch.cat([word, context], dim=1), state)

    def embed_inputs(self, targets: Tensor) -> Tensor:
        inputs = F.pad(targets[:, :-1], (1, 0), value=START).clamp(min=0)
        return self.dropout(self.embedding(inputs))

    def loss(self, features: Tensor, targets: Tensor) -> Tensor:
        """The mean over real tokens. Both arguments have a row for each caption."""
        values, keys, state = self.start(features)
        logits = []
        for word in self.embed_inputs(targets).unbind(1):
            state = self.step(values, keys, word, state)
            logits.append(self.output(self.dropout(state[0])))
        return F.cross_entropy(torch.cat(logits), targets.T.flatten(), ignore_index=PAD)

    @torch.no_grad()
    def beam_search(self, features: Tensor, beam: int, gamma: float, max_words: int) -> list[int]:
        """One image's caption. It ends hypotheses, and stops early, by the rules of raycap's."""
        values, keys, state = self.start(features[None])
        last, scores = torch.tensor([START], device=keys.device), torch.zeros(1, device=keys.device)
        live: list[list[int]] = [[]]
        best_score, best = -torch.inf, None
        for length in range(max_words + 1):
            state = self.step(values, keys, self.embedding(last), state)
            totals = scores[:, None] + self.output(state[0]).float().log_softmax(1)
            ending, row = totals[:, END].max(0)
            totals[:, [END, START, UNKNOWN]] = -torch.inf
            scores, places = (totals + gamma).flatten().topk(beam)
            if length > 0 and ending >= scores[-1] and ending > best_score:
                best_score, best = float(ending), live[int(row)]
            reach = scores[0] + max(gamma, 0) * (max_words - length - 1)
            if length == max_words or reach <= best_score:
                break
            parents, last = places // totals.shape[1], places % totals.shape[1]
            live = [[*live[p], w] for p, w in zip(parents.tolist(), last.tolist(), strict=True)]
            state = state[0][parents], state[1][parents]
        return best or live[0]

    @torch.no_grad()
    def post_word_alpha(self, values: Tensor, word: Tensor, before: State, after: Tensor) -> Tensor:
        """Eq. 6 for one word of each image: the step again, on every v_ij in place of z."""
        images, locations, _ = values.shape
        word, hidden, cell = (x.repeat_interleave(locations, 0) for x in (word, *before))
        hidden, _ = self.cell(torch.cat([word, values.flatten(0, 1)], dim=1), (hidden, cell))
        at_location = self.output(hidden).softmax(1).view(images, locations, -1)
        agreement = (at_location @ self.output(after).softmax(1)[:, :, None]).squeeze(2)
        return agreement / agreement.sum(1, keepdim=True)
