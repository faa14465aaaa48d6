"""Operations on lists of tensors."""

import torch

from rdpo_lightning.internals.foreach import add_scalar_to_all, add_to_all, clone_all, copy_all


def test_operations_apply_to_every_tensor():
    originals = [torch.tensor([1.0, 2.0]), torch.empty(0), torch.tensor([[3.0]])]
    copies = clone_all(originals)
    add_to_all(copies, originals, -3)
    add_scalar_to_all(copies, 1)
    assert [tensor.tolist() for tensor in copies] == [[-1, -3], [], [[-5]]]
    copy_all(copies, originals)
    assert [tensor.tolist() for tensor in copies] == [[1, 2], [], [[3]]]
