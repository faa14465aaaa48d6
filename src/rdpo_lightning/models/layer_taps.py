"""Access to the input and output of trainable layers that, unlike a module hook, works in compiled code."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from .architecture import is_projection

# Maps a layer's input and output to the output that the model continues with.
OutputTransform = Callable[[Tensor, Tensor], Tensor]


def install_taps(backbone: nn.Module) -> list[nn.Module]:
    """Wrap the forward method of each trainable linear layer and norm, and return those layers.

    Experts are left out, since each gets only some of the tokens.
    """
    layers = [
        layer
        for name, layer in backbone.named_modules()
        if (is_projection(layer) or type(layer).__name__.endswith(("RMSNorm", "LayerNorm")))
        and getattr(getattr(layer, "weight", None), "requires_grad", False)
        and "experts" not in name.split(".")
    ]
    for layer in layers:
        # The state is in the layer, because compiled code is tied to the identity of a bound method and of
        # any other argument of `partial`. Every block would then compile again.
        forward = vars(layer).get("forward", partial(type(layer).forward, layer))
        if getattr(forward, "func", None) is not _run_tapped:
            vars(layer).update(untapped_forward=forward, output_transform=None)
            layer.forward = partial(_run_tapped, layer)
    return layers


def _run_tapped(layer: Any, *args: Tensor, **kwargs: object) -> Tensor:
    output = layer.untapped_forward(*args, **kwargs)
    return output if layer.output_transform is None else layer.output_transform(args[0], output)


@contextmanager
def transform_outputs(transforms: Mapping[nn.Module, OutputTransform]) -> Iterator[None]:
    """Apply each transform to its tapped layer. With activation checkpointing, include the backward pass."""
    for layer, transform in transforms.items():
        vars(layer)["output_transform"] = transform
    try:
        yield
    finally:
        for layer in transforms:
            vars(layer)["output_transform"] = None
