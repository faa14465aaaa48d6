"""Small random projections of every pair's gradient, from one backward pass over a packed row.

A linear layer's gradient for a pair is G = Σ δxᵀ over that pair's tokens. With random sign matrices P and Q,
Σ (Pᵀδ)(Qᵀx)ᵀ is linear in G and keeps its squared norm in expectation, and G itself is never formed.
Each layer returns its sketch as the gradient of a leaf tensor, so a block still compiles as one graph.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.packing import PackedBatch
from ..distributed.device import copy_to_device
from ..errors import require
from ..models.architecture import is_projection
from ..models.layer_taps import transform_outputs
from ..models.padded_passes import get_current_pass
from .probe_passes import ProbePasses

SKETCH_SIZE = 64
# Layers alternate among a few projections: independent errors average out, and memory stays small.
_PROJECTION_COUNT = 8


@lru_cache(maxsize=256)
def _get_sign_matrix(size: int, seed: int, device: torch.device, dtype: torch.dtype) -> Tensor | None:
    """Return a [size, SKETCH_SIZE] projection, or None if `size` needs none."""
    if size <= SKETCH_SIZE:
        return None
    generator = torch.Generator().manual_seed(seed * 1_000_003 + size)
    signs = torch.randint(2, (size, SKETCH_SIZE), generator=generator) * 2 - 1
    return (signs / SKETCH_SIZE**0.5).to(device, dtype)


def _project(values: Tensor, signs: Tensor | None) -> Tensor:
    return values if signs is None else values @ signs


def _sum_outer_products(membership: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Return [pairs, left size, right size] Σ left rightᵀ over each pair's tokens. `left` is the smaller."""
    masked_left = (membership[:, :, None] * left[:, None]).flatten(1)
    return (masked_left.T @ right).unflatten(0, (membership.shape[1], -1)).float()


class _SketchInBackward(torch.autograd.Function):
    """The identity on a layer's `output`. The gradient of `leaf` is the layer's [pairs, size] sketch.

    `inputs` are the layer's [tokens, size] inputs: normalized for a norm, and projected for a large matrix.
    """

    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        leaf: Tensor,
        membership: Tensor,
        inputs: Tensor,
        input_signs: Tensor | None,
        output_signs: Tensor | None,
        is_norm: bool,
    ) -> Tensor:
        ctx.save_for_backward(membership, inputs, input_signs, output_signs)
        ctx.is_norm = is_norm
        # A model may modify the result in place, which a view does not allow. The compiler removes the copy.
        return output.clone() if torch.compiler.is_compiling() else output.detach()

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        membership, inputs, input_signs, output_signs = ctx.saved_tensors
        with torch.autocast(inputs.device.type, enabled=False):
            gradient = output_gradient.flatten(0, -2).to(membership.dtype)
            if ctx.is_norm:  # Σ δ ⊙ x̂ is small enough to keep without projecting.
                sketch = membership.T.float() @ (gradient * inputs)
            elif input_signs is not None and output_signs is not None:
                sketch = _sum_outer_products(membership, gradient @ output_signs, inputs)
            # An adapter's gradient is small, so it is cheaper to form it first and project it afterwards.
            elif input_signs is None:
                sketch = _project(_sum_outer_products(membership, inputs, gradient), output_signs)
            else:
                sketch = _sum_outer_products(membership, gradient, inputs) @ input_signs
        return output_gradient, sketch.flatten(1), None, None, None, None, None


@dataclass(frozen=True)
class _LayerSketcher:
    """One layer's `OutputTransform` for one batch. models/compilation.py names the first two attributes.

    Attributes:
        pair_membership: [tokens, pairs] flags for the packed row.
        sketch_leaf: [pairs, size]. Its values are never read, and its gradient is the sketch.
        norm_type: "rms" or "layer", or None for a linear layer.
    """

    pair_membership: Tensor
    sketch_leaf: Tensor
    is_packed: bool
    input_signs: Tensor | None = None
    output_signs: Tensor | None = None
    norm_type: str | None = None

    def __call__(self, inputs: Tensor, output: Tensor) -> Tensor:
        inputs, membership = inputs.detach().flatten(0, -2), self.pair_membership
        # Compiled code, which is always packed, cannot read the current pass.
        if not self.is_packed and (padded_pass := get_current_pass()):
            membership = membership[padded_pass.token_indices.flatten()]  # Padding has no gradient.
        if output.ndim > 3 or inputs.shape[0] != membership.shape[0]:
            return output  # It is not one vector for each token, as with a norm for each head.
        with torch.autocast(output.device.type, enabled=False):
            if self.norm_type:
                normalize = F.rms_norm if self.norm_type == "rms" else F.layer_norm
                inputs = normalize(inputs.float(), inputs.shape[1:], eps=1e-6)
            else:
                inputs = inputs.to(membership.dtype)
                if self.output_signs is not None:
                    inputs = _project(inputs, self.input_signs)
        signs = (self.input_signs, self.output_signs)
        return _SketchInBackward.apply(
            output, self.sketch_leaf, membership, inputs, *signs, self.norm_type is not None
        )


def _build_sketcher(layer_index: int, layer: Any, membership: Tensor, is_packed: bool) -> _LayerSketcher:
    def create_leaf(size: int) -> Tensor:
        return torch.empty(membership.shape[1], size, device=membership.device, requires_grad=True)

    if not is_projection(layer):
        norm_type = "rms" if "RMS" in type(layer).__name__ else "layer"
        return _LayerSketcher(membership, create_leaf(layer.weight.shape[-1]), is_packed, norm_type=norm_type)
    sizes = layer.weight.shape
    input_size, output_size = reversed(sizes) if isinstance(layer, nn.Linear) else sizes
    seed = 2 * (layer_index % _PROJECTION_COUNT)
    dtype = membership.dtype if min(sizes) > SKETCH_SIZE else torch.float32
    return _LayerSketcher(
        membership,
        create_leaf(min(input_size, SKETCH_SIZE) * min(output_size, SKETCH_SIZE)),
        is_packed,
        _get_sign_matrix(input_size, seed, membership.device, dtype),
        _get_sign_matrix(output_size, seed + 1, membership.device, dtype),
    )


def _build_membership(batch: PackedBatch, dtype: torch.dtype) -> Tensor:
    """Return [tokens, pairs] flags. There are at least two columns, since a size of 1 would compile again."""
    token_counts, device = list(map(sum, batch.attention.tree_lengths)), batch.input_ids.device
    token_pairs = torch.from_numpy(np.repeat(np.arange(len(token_counts)), token_counts))
    columns = torch.arange(max(len(token_counts), 2), device=device)
    return (copy_to_device(token_pairs, device)[:, None] == columns).to(dtype)


def sketch_margin_gradients(passes: ProbePasses, pair_indices: list[int]) -> tuple[Tensor, Tensor]:
    """Return [pairs] margins z and [pairs, size] sketches of ∇z over trainable linear layers and norms."""
    policy = passes.context.language_model.policy
    is_packed = policy.options.is_packed
    batch = passes.collate(pair_indices)
    # Under bf16 the gradients have no more digits than that.
    dtype = torch.bfloat16 if passes.context.device_context.dtype == torch.bfloat16 else torch.float32
    membership = _build_membership(batch, dtype)
    pruned_layers, pruned_membership = policy.get_pruned_modules(), membership[batch.output_indices]
    sketchers = {
        layer: _build_sketcher(
            layer_index, layer, pruned_membership if layer in pruned_layers else membership, is_packed
        )
        for layer_index, layer in enumerate(policy.tapped_layers)
    }
    with transform_outputs(sketchers), ExitStack() as stack:
        for parameter in passes.parameters:  # Their gradients are not needed.
            stack.callback(parameter.requires_grad_(False).requires_grad_, True)
        margins = passes.compute_margins(pair_indices, batch)
        if margins.requires_grad:
            margins.sum().backward()
    gradients = [sketcher.sketch_leaf.grad for sketcher in sketchers.values()]
    sketches = [gradient for gradient in gradients if gradient is not None]
    require(sketches, "the fast κ̂ needs trainable linear layers; set --model.uncertainty.estimator exact")
    return margins.detach(), torch.cat(sketches, 1)[: len(margins)]
