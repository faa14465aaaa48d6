import pytest
import torch
import torch.nn.functional as F

from rdpo_lightning.kernels import mixed_linear


@pytest.mark.parametrize("has_bias", [False, True])
def test_mixed_linear_matches_autocast(monkeypatch, has_bias):
    monkeypatch.setattr(mixed_linear, "multiply_to_fp32", lambda left, right: left.float() @ right.float())
    torch.manual_seed(0)
    inputs, layer = torch.randn(1, 7, 16, requires_grad=True), torch.nn.Linear(16, 12, has_bias)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = [
            mixed_linear.MixedLinear.apply(inputs, layer.weight, layer.bias, torch.bfloat16),
            F.linear(inputs, layer.weight, layer.bias),
        ]
    assert torch.equal(*outputs)
    actual, expected = (
        torch.autograd.grad(output.square().sum(), [inputs, *layer.parameters()]) for output in outputs
    )
    torch.testing.assert_close(actual, expected, rtol=2**-8, atol=0)
