"""The last block skips the tokens that predict nothing."""

import pytest
import torch
from support.models import make_model
from support.scorers import compute_flat_gradient, make_scorer
from support.scoring import make_random_pairs
from torch.utils.flop_counter import FlopCounterMode

from rdpo_lightning.data.packing import pack_completions


@pytest.mark.parametrize(
    ("model_type", "parameter_count"), [("llama", 32 * (64 + 240)), ("gpt_neox", 32 * 192)]
)
def test_pruning_skips_prompt_tokens_and_preserves_results(model_type, parameter_count):
    scorer, batch = make_scorer(make_model(model_type)), pack_completions(make_random_pairs())
    results, flops = [], []
    for is_pruned in (True, False):
        scorer.configure(prunes_last_block=is_pruned)
        with FlopCounterMode(display=False) as counter:
            logps = scorer(batch).values
        flops.append(counter.get_total_flops())
        results.append((logps, compute_flat_gradient(scorer, logps)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5)
    skipped_count = len(batch.input_ids) - len(batch.output_indices)
    assert flops[1] - flops[0] == 2 * parameter_count * skipped_count > 0
