"""DoRA, saved modules and adapted experts compute the same under FSDP, in half precision."""

import pytest
import torch
from support.models import make_model
from support.process_groups import join_process_group
from support.scorers import score_pairs
from support.scoring import make_random_pairs

from rdpo_lightning import Lora
from rdpo_lightning.distributed.device import DeviceContext
from rdpo_lightning.distributed.parameters import get_trainable_parameters
from rdpo_lightning.models import probe
from rdpo_lightning.models.builder import ModelSpec, build_scorer
from rdpo_lightning.models.loader import ModelLoader
from rdpo_lightning.models.precision import PrecisionPolicy
from rdpo_lightning.models.sharding import shard_scorer


@pytest.mark.parametrize(
    ("model_type", "lora"),
    [
        ("llama", Lora(use_dora=True, modules_to_save=["embed_tokens", "norm"])),
        ("gpt_neox", Lora(use_dora=True, modules_to_save=["lm_head"])),
        ("mixtral", Lora(targets="all-linear")),
    ],
)
def test_sharded_adapter_equals_unsharded_adapter(monkeypatch, model_type, lora):
    if model_type == "gpt_neox":  # Every fp32 override applies.
        monkeypatch.setattr(probe, "MAX_LOGIT_OFFSET", 0)
        monkeypatch.setattr(probe, "MAX_ATTENTION_SCORE", 0)
    make_model(model_type).bfloat16().save_pretrained("model")
    spec, context = (
        ModelSpec(ModelLoader("model"), lora=lora),
        DeviceContext(torch.device("cpu"), torch.bfloat16),
    )

    def compute_logps(is_sharded):
        torch.manual_seed(0)
        scorer = build_scorer(spec, PrecisionPolicy(context.dtype, is_deferred=is_sharded), 64)
        for parameter in get_trainable_parameters(scorer).values():
            parameter.data = parameter.data.float() + 0.01 * torch.randn(parameter.shape)
        if is_sharded:
            shard_scorer(scorer, context)
        with context.autocast():
            return score_pairs(scorer, make_random_pairs())

    with join_process_group():
        torch.testing.assert_close(compute_logps(is_sharded=True), compute_logps(is_sharded=False))
