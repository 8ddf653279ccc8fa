import pytest
import torch
from torch.nn import functional as F

from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.layers import OutputLayer, packed_lstm, tanh_
from raycap.models.skeleton_key.variants import ContextLSTM


@pytest.mark.parametrize("spread", [1, 3000])  # The second makes most probabilities underflow.
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_logits_loss_and_gradients_are_torchs_own(spread, smoothing):
    torch.manual_seed(0)
    layer, targets = (
        OutputLayer(6, torch.nn.Embedding(2500, 4), tied=False).double(),
        torch.randint(2500, (9,)),
    )
    readout = (spread * torch.randn(9, 6)).double().requires_grad_()
    logits = F.linear(readout, layer.weight, layer.bias)
    plain = F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
    losses, scale = (layer.losses(readout, targets, smoothing), plain), torch.randn(9).double()
    torch.testing.assert_close(*losses)
    inputs = [readout, *layer.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(loss @ scale, inputs) for loss in losses))
    with torch.no_grad():
        torch.testing.assert_close(layer(readout.view(3, 3, 6)), logits.view(3, 3, -1))


def test_tanh_and_its_gradient_are_torchs():
    x = torch.tensor([-1e30, -50, -2, -1e-3, 0, 0.5, 9, 50, 1e30], requires_grad=True)
    ours, theirs = tanh_(x.clone()), x.tanh()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-7)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)))


def test_the_packed_lstm_equals_the_loop_in_states_and_gradients():
    torch.manual_seed(0)
    config = SkeletonKeyConfig(embedding=5, attribute_hidden=7, attention=None)
    lstm, sizes = ContextLSTM(9, 4, config), [4, 4, 2, 1]
    inputs, hidden, cell = (torch.randn(x, requires_grad=True) for x in [(11, 10), (4, 7), (4, 7)])
    weights = [lstm.input_weights(), lstm.hidden_gates.weight, lstm.word_gates.gates.bias]
    leaves = (
        inputs,
        hidden,
        cell,
        lstm.word_gates.gates.weight,
        lstm.slot_gates.weight,
        *weights[1:],
    )
    packed = packed_lstm(inputs, sizes, (hidden, cell), weights)
    looped = lstm.unroll(inputs, sizes, hidden, cell)
    torch.testing.assert_close(packed, looped)
    gradients = (torch.autograd.grad(x.square().sum(), leaves) for x in (packed, looped))
    torch.testing.assert_close(*gradients)
