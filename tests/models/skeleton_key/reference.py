"""The paper's equations, one caption and one word at a time, with torch's own LSTMCell."""

from collections import namedtuple

import torch
from torch.nn import functional as F

from raycap.config import DecodeConfig
from raycap.models.skeleton_key.decoder import TeacherForcingOptions
from raycap.models.skeleton_key.model import SkeletonKeyModel
from raycap.models.skeleton_key.variants import new_generator
from raycap.models.skeleton_key.vocabulary import END, START, WordCollator
from tests.datasets import small_config

Step = namedtuple("Step", "log_p before hidden pre_word post_word")


def paper_decoding(**settings):
    """Decoding settings without the rules against repeats, which the paper lacks."""
    return DecodeConfig(**{"attribute_words": 5, "no_repeat": 0, "repeat_penalty": 0} | settings)


def make_model(index, post_word=False, **settings):
    config = small_config(**{k if "." in k else f"model.{k}": x for k, x in settings.items()})
    torch.manual_seed(0)
    model = SkeletonKeyModel.from_data(config.model, config.text, index).double()
    # Fresh weights give nearly uniform outputs, which would hide mistakes.
    for weights in model.parameters():
        torch.nn.init.normal_(weights, std=0.4)
    for table in model.buffers():  # Of word cosines.
        torch.nn.init.normal_(table)
    model.decoder.post_word = post_word
    return model.eval()


def make(index, post_word=False, **settings):
    return make_model(index, post_word, **settings).decoder


def losses_of(decoder, rows, **options):
    targets = WordCollator(decoder.vocabularies, 30)(rows.captions)
    return decoder(rows.features, targets, options=TeacherForcingOptions(**options))


def decode(decoder, features, settings):
    return [best for best, *_ in new_generator([decoder]).generate([features], settings)]


def _cell(input_weights, bias, hidden_weights, x, state):
    cell = torch.nn.LSTMCell(len(x), len(state[0]), dtype=x.dtype)
    weights = {
        "weight_ih": input_weights,
        "weight_hh": hidden_weights,
        "bias_ih": bias,
        "bias_hh": torch.zeros_like(bias),
    }
    return torch.func.functional_call(cell, weights, (x, state))


def normalised(raw_features):
    return F.layer_norm(torch.tensor(raw_features).double(), raw_features.shape[-1:])


def next_log_p(lstm, readout, features):
    """With word cosines, `features` end with the image's embedding."""
    logits = lstm.output(readout)
    if cosines := lstm.cosines:
        image = features[-1] - cosines.mean_image
        each = torch.stack([word @ image / image.norm() for word in cosines.words])
        logits = logits + cosines.gated(readout, each)
    return logits.log_softmax(0)


def _values(lstm, features):
    values = lstm.project(features[: lstm.cells])
    values = values + (lstm.from_embedding(features[-1]) if lstm.from_embedding else 0)
    return values + (0 if lstm.positions is None else lstm.positions)


def _alpha(attention, values, hidden):
    energy = [
        attention.score(torch.tanh(attention.keys(v) + attention.query(hidden))) for v in values
    ]
    return torch.cat(energy).softmax(0)


def topic_steps(word_lstm, features, steps):
    """For each step: the topic vector, and the probability of stopping."""
    lstm, values = word_lstm.topics, _values(word_lstm, features)
    state = tuple(torch.tanh(lstm.initial(values.mean(0))).chunk(2))
    hidden_weights, input_weights = lstm.gates.weight.split([len(state[0]), values.shape[1]], dim=1)
    for step in range(steps):
        context = (_alpha(lstm.attention, values, state[0])[:, None] * values).sum(0)
        state = _cell(
            input_weights, lstm.signal_gates[int(step > 0)], hidden_weights, context, state
        )
        yield torch.cat([state[0], context]), lstm.stop(state[0]).sigmoid()[0]


def skeleton_steps(lstm, features, targets, topic=None):
    """For each target: log-probabilities, h_{t-1}, h_t, pre-word α and post-word α."""
    values = _values(lstm, features)
    state = tuple(torch.tanh(lstm.initial(values.mean(0) if topic is None else topic)).chunk(2))
    input_weights = torch.cat([lstm.word_gates.gates.weight, lstm.context_gates.weight], dim=1)

    def run(word, context, state):
        x = torch.cat([lstm.word_gates.embedding.weight[word], context])
        after = _cell(input_weights, lstm.word_gates.gates.bias, lstm.hidden_gates.weight, x, state)
        readout = after[0]
        if lstm.deep_output:
            e_1, e_2 = lstm.deep_output.weight.split([len(readout), len(context)], dim=1)
            readout = e_1 @ readout + e_2 @ context
        return after, next_log_p(lstm, readout, features)

    for word in [START, *targets[:-1]]:
        alpha = _alpha(lstm.attention, values, state[0])  # Eq. 1
        after, log_p = run(word, (alpha[:, None] * values).sum(0), state)  # Eq. 2
        agreement = torch.stack([log_p.exp() @ run(word, v, state)[1].exp() for v in values])
        yield Step(
            log_p, state[0], after[0], alpha, (agreement / agreement.sum()).detach()
        )  # Eq. 6
        state = after


def primed_steps(lstm, first_input, targets, as_state=False, features=None):
    """The same for an LSTM whose first input is `first_input`. It has no α."""
    gates, zero = lstm.word_gates, first_input.new_zeros(lstm.hidden_gates.in_features)
    weights = (gates.gates.weight, gates.gates.bias, lstm.hidden_gates.weight)
    state = first_input.tanh().chunk(2) if as_state else _cell(*weights, first_input, (zero, zero))
    for word in [START, *targets[:-1]]:
        before, state = state[0], _cell(*weights, gates.embedding.weight[word], state)
        yield Step(next_log_p(lstm, state[0], features), before, state[0], None, None)


def transformer_steps(model, features, targets):
    """The same by torch's own multi-head attention. It has no Eq. 6."""
    values, width = _values(model, features), model.widen.out_features
    words = torch.tensor([START, *targets[:-1]])
    angles = torch.arange(len(words))[:, None] / 1000 ** (torch.arange(width // 2) / (width // 2))
    x = model.widen(model.embedding(words) * model.embedding.embedding_dim**0.5)
    x = x + torch.cat([angles.sin(), angles.cos()], dim=1)
    later = torch.ones(len(words), len(words), dtype=torch.bool).triu(1)
    for layer in model.layers:
        normed = layer.norms[0](x)
        weights = layer.own.weight.chunk(3), layer.own.bias, layer.from_words
        x = x + _multi_head(normed, normed, layer.heads, *weights, later)[0]
        both = layer.keys_and_values
        weights = [layer.query.weight, *both.weight.chunk(2)]
        bias = torch.cat([layer.query.bias, both.bias])
        normed = layer.norms[1](x)
        seen, alpha = _multi_head(normed, values, layer.heads, weights, bias, layer.from_image)
        x = x + seen
        x = x + layer.feed_forward(layer.norms[2](x))
    hidden = model.norm(x)
    for before, now, where in zip([0 * hidden[0], *hidden], hidden, alpha, strict=False):
        yield Step(next_log_p(model, now, features), before, now, where, None)


def _multi_head(queries, source, heads, weights, bias, out, mask=None):
    names = dict(zip(("q_proj_weight", "k_proj_weight", "v_proj_weight"), weights, strict=True))
    sizes, outwards = (queries.shape[1], heads), (out.weight, out.bias)
    options = names | {"attn_mask": mask, "use_separate_proj_weight": True}
    return F.multi_head_attention_forward(
        queries, source, source, *sizes, None, bias, None, None, False, 0, *outwards, **options
    )


def attribute_log_probability(decoder, features, word, hidden, alpha, targets):
    lstm = decoder.attributes
    x = lstm.from_word(decoder.skeleton.embedding.weight[word]) + lstm.from_hidden(hidden)
    if alpha is not None:
        x = x + lstm.from_image((alpha[:, None] * features).sum(0))
    steps = primed_steps(lstm, F.relu(x), targets, features=features)  # Eq. 5
    return sum(step.log_p[target] for step, target in zip(steps, targets, strict=True))


def log_probability(decoder, raw_features, parts, topic=None):
    """Of a whole caption, by part."""
    features = normalised(raw_features)
    described = "attributes" in decoder.vocabularies
    words = parts.skeleton if described else parts.words()
    targets = [*decoder.vocabularies["skeleton"].encode(words), END]
    totals = dict.fromkeys(decoder.vocabularies, 0)
    lstm = decoder.skeleton
    if decoder.config.sequence == "transformer":
        steps = list(transformer_steps(lstm, features, targets))
    elif decoder.config.attention:
        steps = list(skeleton_steps(lstm, features, targets, topic))
    else:
        as_state = decoder.config.image_input == "state"
        first = lstm.embed_image(features.mean(0))
        steps = list(primed_steps(lstm, first, targets, as_state, features))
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


def paragraph_log_probability(decoder, raw_features, paragraph):
    """Eq. 9 of Sketchy Scene Captioning, by term."""
    sentences = paragraph.sentences()
    *topics, (_, stop) = topic_steps(decoder.skeleton, normalised(raw_features), len(sentences) + 1)
    totals = dict.fromkeys(decoder.vocabularies, 0) | {"topics": stop.log()}
    for sentence, (topic, stop) in zip(sentences, topics, strict=True):
        totals["topics"] = totals["topics"] + (1 - stop).log()
        for part, value in log_probability(decoder, raw_features, sentence, topic).items():
            totals[part] += value
    return totals
