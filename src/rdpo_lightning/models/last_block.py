"""Skipping the last block's work on tokens that predict nothing. Only their keys and values are read."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from .architecture import is_projection

_ATTENTION_LAYER_NAMES = ("q_proj", "o_proj", "out_proj", "c_proj", "dense")


def _find_prunable_layers(block: nn.Module) -> list[nn.Module]:
    """Return the layers that map each token by itself, and whose output no other token reads."""
    layers = []
    for name, child in block.named_children():
        if "attn" in name or "attention" in name:
            layers += [
                layer for layer_name, layer in child.named_children() if layer_name in _ATTENTION_LAYER_NAMES
            ]
        elif name == "mlp" and _is_dense(child):
            layers.append(child)
    return layers


def _is_dense(mlp: nn.Module) -> bool:
    """A router may balance its experts over all tokens, and may return more than one tensor."""
    has_experts = any("expert" in name for name, _ in mlp.named_children())
    return not has_experts and any(map(is_projection, mlp.modules()))


class BlockPruner:
    """Replaces the forward methods of one block's prunable layers, for one call at a time."""

    def __init__(self, block: nn.Module) -> None:
        self.layers = _find_prunable_layers(block)
        # Compiled code is tied to the identity of the callables, so they are built once.
        self._pruned_forwards = [partial(self._run_pruned, layer.forward) for layer in self.layers]
        self._output_indices = torch.empty(0)

    def _run_pruned(self, forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        outputs = forward(inputs.index_select(1, self._output_indices))
        zeros = outputs.new_zeros(1, inputs.shape[1], outputs.shape[2])
        return zeros.index_copy_(1, self._output_indices, outputs)

    @contextmanager
    def prune(self, output_indices: Tensor) -> Iterator[None]:
        """Make the layers compute only these tokens of a [1, row, size] input. The others become 0."""
        self._output_indices = output_indices
        with ExitStack() as stack:
            for layer, pruned_forward in zip(self.layers, self._pruned_forwards, strict=True):
                if "forward" in vars(layer):
                    stack.callback(setattr, layer, "forward", layer.forward)
                else:
                    stack.callback(delattr, layer, "forward")
                layer.forward = pruned_forward
            yield
