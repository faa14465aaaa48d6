"""The attention kernels agree with each other, and an incorrect CUDA kernel is not used."""

import pytest
import torch
from support.models import make_model
from support.scorers import compute_flat_gradient, make_scorer, score_pairs
from support.scoring import make_random_pairs
from support.varlen_kernel import make_fake_varlen_kernel

from rdpo_lightning.data.packing import TreeAttentionMetadata
from rdpo_lightning.kernels import attention, attention_blocks, blocked_attention, varlen_attention


@pytest.fixture
def clear_verification_cache():
    attention.verify_varlen_kernel.cache_clear()
    yield
    attention.verify_varlen_kernel.cache_clear()


@pytest.mark.parametrize("seed", range(6))
def test_blocked_kernels_match_unpacked_sequences(monkeypatch, seed):
    torch.manual_seed(seed)
    monkeypatch.setattr(attention_blocks, "CPU_QUERIES_PER_BLOCK", 3 + 2 * seed)
    monkeypatch.setattr(blocked_attention, "MAX_SAVED_KEYS", 10)
    monkeypatch.setattr(varlen_attention, "varlen_attn", make_fake_varlen_kernel())
    tree_lengths = [
        [int(torch.randint(1, 12, ())), *torch.randint(12, (completion_count,)).tolist()]
        for completion_count in (1, 4, 2)
    ]
    row_length = sum(map(sum, tree_lengths))
    inputs = [torch.randn(1, num_heads, row_length, 8, requires_grad=True) for num_heads in (4, 2, 2)]

    metadata, window = TreeAttentionMetadata.build(tree_lengths), 6 if seed % 2 else None

    def run_kernel(kernel, *options):
        output = kernel(*inputs, *options)
        return [output, *torch.autograd.grad(output.square().sum(), inputs)]

    expected = run_kernel(varlen_attention.compute_attention, metadata, 0.4, window)
    # The operator is what compiled code calls.
    for kernel in (blocked_attention.compute_attention, torch.ops.rdpo.blocked_attention):
        actual = run_kernel(kernel, metadata.sequence_bounds, 0.4, window, None, torch.float32, None)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("num_kv_heads", "window", "max_saved_keys"), [(2, None, 99), (4, 5, 99), (1, None, 12)]
)
def test_bf16_attention_is_close_to_fp32(monkeypatch, num_kv_heads, window, max_saved_keys):
    monkeypatch.setattr(attention_blocks, "CPU_QUERIES_PER_BLOCK", 4)
    monkeypatch.setattr(blocked_attention, "MAX_SAVED_KEYS", max_saved_keys)
    generator = torch.Generator().manual_seed(0)
    tensors = [
        torch.randn(1, num_heads, 40, 8, generator=generator)
        for num_heads in (4, num_kv_heads, num_kv_heads, 4)
    ]
    tensors[0][..., 0] = tensors[1][..., 0] = 40  # Scores near 500, which bf16 rounds to even numbers.

    def run_kernel(dtype):
        *inputs, output_gradient = (tensor.bfloat16().to(dtype).requires_grad_() for tensor in tensors)
        metadata = TreeAttentionMetadata.build([[11, 8, 0, 3], [1, 9, 8]])
        output = attention.compute_tree_attention(*inputs, metadata, 8**-0.5, window, None, dtype)
        query_gradient, key_gradient, value_gradient = torch.autograd.grad(
            output, inputs, output_gradient.transpose(1, 2)
        )
        results = (output, query_gradient[..., 1:], key_gradient[..., 1:], value_gradient)
        return [result.float() for result in results]

    torch.testing.assert_close(run_kernel(torch.bfloat16), run_kernel(torch.float32), atol=0.04, rtol=0.02)


@pytest.mark.usefixtures("clear_verification_cache")
@pytest.mark.parametrize("defect", [None, "exception", "gradient", "alignment", "window"])
def test_defective_varlen_kernel_falls_back_to_blocked_attention(monkeypatch, caplog, defect):
    scorer = make_scorer(make_model("mistral", sliding_window=5), uses_checkpointing=True)

    def compute_logps_and_gradient():
        logps = score_pairs(scorer, make_random_pairs())
        return logps, compute_flat_gradient(scorer, logps)

    expected = compute_logps_and_gradient()
    monkeypatch.setattr(varlen_attention, "is_supported", lambda _: True)
    monkeypatch.setattr(varlen_attention, "varlen_attn", make_fake_varlen_kernel(defect))
    torch.testing.assert_close(compute_logps_and_gradient(), expected, atol=1e-4, rtol=1e-5)
    assert caplog.text.count("Using blocked attention") == (1 if defect else 0)
    is_verified = attention.verify_varlen_kernel(torch.device("cpu"), torch.bfloat16, (4, 2, 64, 64), 300)
    assert is_verified == (defect is None)


@pytest.mark.parametrize("window", [None, 1000])
def test_mask_memory_is_linear_in_row_length(window):
    def count_mask_values(length):
        bounds = TreeAttentionMetadata.build([[length, length, 5, length]]).sequence_bounds
        blocks = attention_blocks.get_attention_blocks(bounds, window, torch.device("cpu"))
        return sum(mask.numel() for block in blocks for _, mask in block.masks)

    assert count_mask_values(4000) < 2.2 * count_mask_values(2000)


def test_gpu_blocks_span_trees():
    bounds = TreeAttentionMetadata.build([[100, 50, 50]] * 10).sequence_bounds
    assert len(attention_blocks.get_attention_blocks(bounds, None, torch.device("meta"))) == 4
