"""The paper's equations, one caption and one word at a time, with torch's own LSTMCell."""

from collections import namedtuple

import torch
from torch.nn import functional as F

from raycap.text.vocabulary import END, START

Step = namedtuple("Step", "log_p before hidden pre_word post_word")


def _cell(input_weights, bias, hidden_weights, x, state):
    cell = torch.nn.LSTMCell(len(x), len(state[0]), dtype=x.dtype)
    weights = {
        "weight_ih": input_weights,
        "weight_hh": hidden_weights,
        "bias_ih": bias,
        "bias_hh": torch.zeros_like(bias),
    }
    return torch.func.functional_call(cell, weights, (x, state))


def skeleton_steps(lstm, features, targets):
    """For each target: log-probabilities, h_{t-1}, h_t, pre-word α and post-word α."""
    values = lstm.project(features) + (0 if lstm.positions is None else lstm.positions)
    state = tuple(torch.tanh(lstm.initial(values.mean(0))).chunk(2))
    input_weights = torch.cat([lstm.word_gates.gates.weight, lstm.context_gates.weight], dim=1)

    def run(word, context, state):
        x = torch.cat([lstm.word_gates.embedding.weight[word], context])
        after = _cell(input_weights, lstm.word_gates.gates.bias, lstm.hidden_gates.weight, x, state)
        return after, lstm.output(after[0]).log_softmax(0)

    attention = lstm.attention
    for word in [START, *targets[:-1]]:
        energy = [
            attention.score(torch.tanh(attention.keys(v) + attention.query(state[0])))
            for v in values
        ]
        alpha = torch.cat(energy).softmax(0)  # Eq. 1
        after, log_p = run(word, (alpha[:, None] * values).sum(0), state)  # Eq. 2
        agreement = torch.stack([log_p.exp() @ run(word, v, state)[1].exp() for v in values])
        yield Step(
            log_p, state[0], after[0], alpha, (agreement / agreement.sum()).detach()
        )  # Eq. 6
        state = after


def primed_steps(lstm, first_input, targets):
    """The same for an LSTM whose first input is `first_input`. It has no α."""
    gates, zero = lstm.word_gates, first_input.new_zeros(lstm.hidden_gates.in_features)
    weights = (gates.gates.weight, gates.gates.bias, lstm.hidden_gates.weight)
    state = _cell(*weights, first_input, (zero, zero))
    for word in [START, *targets[:-1]]:
        before, state = state[0], _cell(*weights, gates.embedding.weight[word], state)
        yield Step(lstm.output(state[0]).log_softmax(0), before, state[0], None, None)


def attribute_log_probability(decoder, features, word, hidden, alpha, targets):
    lstm = decoder.attributes
    x = lstm.from_word(decoder.skeleton.word_gates.embedding.weight[word]) + lstm.from_hidden(
        hidden
    )
    if alpha is not None:
        x = x + lstm.from_image((alpha[:, None] * features).sum(0))
    steps = primed_steps(lstm, F.relu(x), targets)  # Eq. 5
    return sum(step.log_p[target] for step, target in zip(steps, targets, strict=True))


def log_probability(decoder, raw_features, parts):
    """Of a whole caption, by part."""
    features = F.layer_norm(torch.tensor(raw_features).double(), raw_features.shape[-1:])
    described = "attributes" in decoder.vocabularies
    words = parts.skeleton if described else parts.words()
    targets = [*decoder.vocabularies["skeleton"].encode(words), END]
    totals = dict.fromkeys(decoder.vocabularies, 0)
    lstm = decoder.skeleton
    if decoder.config.attention:
        steps = list(skeleton_steps(lstm, features, targets))
    else:
        steps = list(primed_steps(lstm, lstm.embed_image(features.mean(0)), targets))
    for time, step in enumerate(steps):
        totals["skeleton"] += step.log_p[targets[time]]
        if described and time < len(words):
            ids = [*decoder.vocabularies["attributes"].encode(parts.attributes[time]), END]
            alpha = step.post_word if decoder.post_word else step.pre_word
            states = {"previous": step.before, "current": step.hidden, "final": steps[-1].hidden}
            hidden = states[decoder.config.attribute_state]
            totals["attributes"] += attribute_log_probability(
                decoder, features, targets[time], hidden, alpha, ids
            )
    return totals
