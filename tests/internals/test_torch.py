"""The private API of torch that this package relies on."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rdpo_lightning.internals.torch import (
    apply_onednn_linear,
    backpropagate_softmax,
    has_cpu_bf16,
    scale_in_place,
    substitute_parameters,
)


def test_has_cpu_bf16_matches_cpu_capabilities():
    assert has_cpu_bf16() is torch.cpu.get_capabilities().get("avx512_bf16", False)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs a build of torch with oneDNN")
@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("is_transposed", [True, False])
def test_onednn_linear_matches_functional_linear(has_bias, is_transposed):
    inputs, bias = torch.randn(2, 3, 5), torch.randn(7) if has_bias else None
    weight = torch.randn(5, 7).T if is_transposed else torch.randn(7, 5)
    torch.testing.assert_close(apply_onednn_linear(inputs, weight, bias), F.linear(inputs, weight, bias))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_backpropagate_softmax_matches_autograd(dtype):
    scores, output_gradient = torch.randn(2, 2, 3, 5, dtype=dtype)
    output = scores.requires_grad_().softmax(-1)
    (expected,) = torch.autograd.grad(output, scores, output_gradient)
    torch.testing.assert_close(backpropagate_softmax(output_gradient, output.detach()), expected)


def test_scale_in_place_modifies_every_tensor():
    tensors = [torch.ones(2), torch.full((1, 1), 3.0)]
    scale_in_place(tensors, 0.5)
    assert [tensor.tolist() for tensor in tensors] == [[0.5, 0.5], [[1.5]]]


def test_substitute_parameters_replaces_and_restores():
    layer = nn.Linear(2, 2)
    weight, inputs = layer.weight, torch.ones(2)
    with pytest.raises(ZeroDivisionError), substitute_parameters(layer, {"weight": torch.zeros(2, 2)}):
        assert torch.equal(layer(inputs), layer.bias)
        raise ZeroDivisionError
    assert layer.weight is weight and list(dict(layer.named_parameters())) == ["weight", "bias"]
