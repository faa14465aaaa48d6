"""Each objective's gradient in a training step, against TRL and against its formula."""

from itertools import combinations

import pytest
import torch
from support.gradients import compute_unpacked_margins, get_applied_gradients
from support.models import make_model, save_model
from support.rows import make_rows, write_rows
from support.scoring import compute_unpacked_logps
from support.trl_reference_free import run_reference_free_trl_step
from support.trl_step import run_trl_step

from rdpo_lightning import Ambiguity, Columns
from rdpo_lightning.models.reference import Reference
from rdpo_lightning.objectives import (
    CDPO,
    DPO,
    IPO,
    LDDPO,
    ORPO,
    UDPO,
    APODown,
    APOZero,
    Chowdhury,
    DrDPO,
    Hinge,
    Mix,
    SimPO,
    dpo_loss,
)

SHP_ROW = {
    "history": "cat",
    "human_ref_A": "no",
    "human_ref_B": "yes",
    "labels": 0,
    "score_A": 2,
    "score_B": 6,
}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("reference"), seed=1)


@pytest.mark.parametrize(
    ("objective", "trl_options", "pair_count"),
    [
        (IPO(length_normalized=True), {"loss_type": ["ipo"]}, 6),
        (Hinge(), {"loss_type": ["hinge"]}, 6),
        (Chowdhury(epsilon=0.2), {"loss_type": ["robust"], "label_smoothing": 0.2}, 6),
        (UDPO(epsilon=0.2), {"loss_type": ["udpo"], "label_smoothing": 0.2}, 6),
        (DPO(length_normalized=True), {"loss_type": ["sigmoid_norm"]}, 6),
        (APOZero(), {"loss_type": ["apo_zero"]}, 6),
        (APODown(), {"loss_type": ["apo_down"]}, 6),
        (
            Mix(objectives=["dpo", IPO(length_normalized=True), "apo_down"], loss_weights=[1, 0.2, 2]),
            {"loss_type": ["sigmoid", "ipo", "apo_down"], "loss_weights": [1, 0.2, 2]},
            6,
        ),
        # TRL averages its NLL over a micro-batch's tokens, so the losses are equal only for a single pair.
        (DPO(nll_weight=0.7), {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.7]}, 1),
    ],
)
def test_loss_and_gradients_match_trl(
    record_steps, policy, reference, tmp_path, objective, trl_options, pair_count
):
    rows = make_rows(pair_count)
    data = {"path": write_rows(tmp_path / "rows.jsonl", rows), "batch_size": pair_count}
    actual = record_steps({"objective": objective, "reference": reference, "beta": 0.3}, data)
    expected = run_trl_step(policy, reference, rows, beta=0.3, **trl_options)
    assert actual.metrics[0]["train/loss"] == pytest.approx(expected.loss, abs=1e-5)
    torch.testing.assert_close(actual.gradients[0], expected.gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("packing", [True, False])
def test_ld_dpo_matches_trl_when_pairs_share_completions(record_steps, policy, reference, tmp_path, packing):
    completions = [" red cat runs far", " no", " a dog sits near the blue river", " yes please never cat"]
    rows = make_rows(3) + [
        {"prompt": "Say:", "chosen": chosen, "rejected": rejected}
        for chosen, rejected in combinations(completions, 2)
    ]
    data = {"path": write_rows(tmp_path / "rows.jsonl", rows), "batch_size": len(rows), "token_budget": 60}
    options = {"objective": LDDPO(ld_alpha=0.3), "reference": reference, "beta": 0.3, "packing": packing}
    actual = record_steps(options, data)
    expected = run_trl_step(policy, reference, rows, beta=0.3, ld_alpha=0.3)
    assert actual.metrics[0]["train/loss"] == pytest.approx(expected.loss, abs=1e-5)
    torch.testing.assert_close(actual.gradients[0], expected.gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("objective", "trl_options", "packing"),
    [
        (
            SimPO(simpo_gamma=0.8),
            {"method": "cpo", "loss_type": "simpo", "simpo_gamma": 0.8, "cpo_alpha": 0},
            True,
        ),
        (SimPO(nll_weight=1), {"method": "cpo", "loss_type": "simpo"}, True),
        (ORPO(), {"method": "orpo"}, True),
        (ORPO(), {"method": "orpo"}, False),
    ],
)
def test_reference_free_objective_matches_trl(
    record_steps, policy, tmp_path, monkeypatch, objective, trl_options, packing
):
    monkeypatch.delattr(Reference, "score_splits")
    rows = [*make_rows(5), {"prompt": "7", "chosen": " yes", "rejected": " no cat"}]  # One prompt token.
    data = {"path": write_rows(tmp_path / "rows.jsonl", rows), "batch_size": len(rows), "token_budget": 80}
    actual = record_steps({"objective": objective, "beta": 2.0, "packing": packing}, data)
    expected = run_reference_free_trl_step(policy, rows, beta=2.0, **trl_options)
    assert actual.metrics[0]["train/loss"] == pytest.approx(expected.loss, abs=1e-5)
    assert actual.metrics[0]["train/rewards/chosen"] == pytest.approx(
        expected.metrics["rewards/chosen"], abs=1e-5
    )
    torch.testing.assert_close(actual.gradients[0], expected.gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("method", "token_budget"), [("dr_dpo", 40), ("ambiguity", 90), ("both", 40), ("both", 1000)]
)
def test_weighted_gradient_matches_formula(fit_module, reference, tmp_path, method, token_budget):
    rows = [row | {"w": 1 + index % 3} for index, row in enumerate(make_rows(9))]
    module = fit_module(
        {
            "reference": reference,
            "beta": 0.3,
            "objective": DPO() if method == "ambiguity" else DrDPO(temperature=0.5),
            "uncertainty": None if method == "dr_dpo" else Ambiguity(rho=3),
        },
        {
            "path": write_rows(tmp_path / "weighted.jsonl", rows),
            "columns": Columns(weight="w"),
            "batch_size": 6,
            "token_budget": token_budget,
        },
        {"max_steps": 1, "gradient_clip_val": 0},
    )

    model, context = make_model(), module.training_context
    pair_indices = context.sampler.list_global_batches(0)[0]
    losses = dpo_loss(compute_unpacked_margins(model, context, pair_indices))
    column_weights = torch.tensor([rows[index]["w"] for index in pair_indices])
    fractions = column_weights / column_weights.sum()
    if method == "dr_dpo":
        loss = -0.5 * (fractions * (-losses / 0.5).exp()).sum().log()
    else:
        loss_weights = fractions * ((-losses.detach() / 0.5).exp() if method == "both" else 1)
        loss = (loss_weights * module.uncertainty.weights[pair_indices] * losses).sum() / loss_weights.sum()
    expected = list(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(get_applied_gradients(module), expected, atol=1e-5, rtol=1e-3)


def test_dr_dpo_with_low_temperature_and_nll_does_not_underflow(fit_module):
    objective = DrDPO(temperature=0.05, nll_weight=2.0)
    module = fit_module(
        {"objective": objective}, {"token_budget": 40}, {"max_steps": 1, "gradient_clip_val": 0}
    )

    model, context = make_model(), module.training_context
    pair_indices = context.sampler.list_global_batches(0)[0]
    logps = compute_unpacked_logps(
        model, [context.language_model.split.get_example(index) for index in pair_indices]
    )
    nll = -logps[:, 0] / context.labels.completion_lengths[pair_indices, 0]
    losses = dpo_loss(compute_unpacked_margins(model, context, pair_indices)) + 2 * nll
    assert not (-losses / 0.05).exp().any()
    expected = list(torch.autograd.grad(-0.05 * (-losses / 0.05).logsumexp(0), list(model.parameters())))
    torch.testing.assert_close(get_applied_gradients(module), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("row", "columns"),
    [(SHP_ROW, None), (make_rows(1)[0] | {"v": [6, 2]}, Columns(votes="v"))],
    ids=["shp_scores", "votes_column"],
)
def test_vote_vpo_reads_votes_and_resumes(record_steps, fit_module, reference, tmp_path, row, columns):
    options = {"objective": "vote_vpo", "reference": reference}
    data = {"path": write_rows(tmp_path / "votes.jsonl", [row]), "columns": columns}
    actual = record_steps(options, data)
    expected = record_steps(options | {"objective": CDPO(epsilon=0.3)}, data)
    torch.testing.assert_close(actual.gradients, expected.gradients)

    actual.module.trainer.save_checkpoint("run.ckpt")
    assert fit_module(options, data, {"max_epochs": 2}, ckpt_path="run.ckpt").trainer.global_step == 2
