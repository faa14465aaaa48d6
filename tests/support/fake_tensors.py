"""Running the CUDA path on fake CPU tensors, which have shapes but no values."""

import torch
from torch._subclasses import FakeTensorMode

from rdpo_lightning.kernels import attention, varlen_attention


def select_varlen_kernel(monkeypatch):
    """Use torch's variable-length kernel in half precision, as on CUDA. It runs only on fake tensors here."""
    monkeypatch.setattr(varlen_attention, "is_supported", lambda value: value.dtype != torch.float32)
    monkeypatch.setattr(attention, "verify_varlen_kernel", lambda *_: True)


def replace_with_fake_parameters(model):
    """Return a dict from each parameter to its replacement. Whatever depends on one is then fake too."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    replacements = {parameter: mode.from_tensor(parameter) for parameter in model.parameters()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, replacements[parameter])
    return replacements
