"""Each objective's loss: known values, margin shifts and option validation."""

import math
from dataclasses import replace
from itertools import product

import pytest
import torch

from rdpo_lightning import InputError
from rdpo_lightning.objectives import (
    CDPO,
    DPO,
    IPO,
    LDDPO,
    OBJECTIVES,
    ORPO,
    ROPO,
    UDPO,
    VPO,
    APODown,
    APOZero,
    CalDPO,
    Chowdhury,
    DrDPO,
    Hinge,
    Mix,
    PairScores,
    SimPO,
    VoteVPO,
    dpo_loss,
)

# h = (0.2, −0.6), so D = 0.8 and z = 0.4. ℓ(0.4) = 0.513015, ℓ(−0.4) = 0.913015, σ(−0.4) = 0.401312.
SCORES = PairScores(
    logps=torch.tensor([[-6.0, -5.0]]),
    reference_logps=torch.tensor([[-6.2, -4.4]]),
    beta=0.5,
    lengths=torch.tensor([[2, 3]]),
    votes=torch.tensor([[6, 2]]),
)


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        pytest.param(DPO(), 0.513015, id="dpo"),
        pytest.param(IPO(), (0.8 - 1) ** 2, id="ipo"),
        pytest.param(IPO(length_normalized=True), (0.3 - 1) ** 2, id="ipo-length_normalized"),
        pytest.param(Hinge(), 0.6, id="hinge"),
        pytest.param(CalDPO(), 0.371101 + 0.5 * (0.8**2 + 0.4**2), id="cal_dpo"),
        pytest.param(VPO(alpha=2), 0.513015 - 2 * 0.5 * 0.2, id="vpo"),
        pytest.param(CDPO(epsilon=0.2), 0.593015, id="cdpo"),
        pytest.param(Chowdhury(epsilon=0.2), 0.379682, id="chowdhury"),
        pytest.param(UDPO(epsilon=0.2), -3 * math.log(0.598688 + 0.25 * 0.401312), id="udpo"),
        pytest.param(ROPO(), 56 / 225 * (0.513015 + 14 * 0.401312), id="ropo"),
        pytest.param(VoteVPO(), 0.7 * 0.513015 + 0.3 * 0.913015, id="vote_vpo"),
        pytest.param(DPO(nll_weight=0.5), 0.513015 + 1.5, id="dpo-nll_weight"),
        pytest.param(DPO(length_normalized=True), 0.620957, id="dpo-length_normalized"),
        pytest.param(APOZero(), 0.475021 + 0.425557, id="apo_zero"),
        pytest.param(APODown(), 0.524979 + 0.401312, id="apo_down"),
        # m = (−3, −5/3), whose log-odds differ by −1.491598.
        pytest.param(ORPO(scores_prompt=False), 3 + 0.5 * math.log1p(math.exp(1.491598)), id="orpo"),
        # SimPO's margin is 0.5 × (−3 + 5/3) − 0.5, although the mix has a reference.
        pytest.param(
            Mix(objectives=["hinge", "simpo"], loss_weights=[2, 0.5], nll_weight=1),
            2 * 0.6 + 0.5 * math.log1p(math.exp(7 / 6)) + 3,
            id="mix",
        ),
    ],
)
def test_loss_matches_known_value(objective, expected):
    assert objective(SCORES).item() == pytest.approx(expected, abs=2e-6)


def test_shifted_dpo_loss_matches_known_value():
    assert DPO()(replace(SCORES, shift=torch.tensor([0.3]))).item() == pytest.approx(0.403186, abs=1e-6)


def test_dr_dpo_reduction_matches_known_value():
    losses = dpo_loss(torch.tensor([0.4, -1, 2]))
    assert DrDPO().reduce_losses(losses).item() == pytest.approx(0.539896, abs=1e-6)


def test_dr_dpo_attributed_losses_average_to_reduction():
    losses = dpo_loss(torch.tensor([0.4, -1, 2]))
    assert DrDPO().attribute_losses(losses).mean().item() == pytest.approx(0.539896, abs=1e-6)


def test_orpo_shift_adds_to_log_odds_ratio():
    loss = ORPO(scores_prompt=False)(replace(SCORES, shift=torch.tensor([1.491598])))
    assert loss.item() == pytest.approx(3 + 0.5 * math.log(2), abs=2e-6)


def test_orpo_is_finite_for_certain_completion():
    logps = torch.tensor([[-1.0, 0.0]], requires_grad=True)
    loss = ORPO()(replace(SCORES, logps=logps))
    assert loss.isfinite().all() and torch.autograd.grad(loss, logps)[0].isfinite().all()


@pytest.mark.parametrize(
    ("name", "length_normalized"),
    [
        *product([name for name in OBJECTIVES if name not in ("simpo", "orpo", "mix")], [False, True]),
        ("simpo", True),
        ("mix", False),
    ],
)
def test_shift_equals_margin_change(name, length_normalized):
    objective = OBJECTIVES[name]()
    objective.length_normalized = length_normalized
    logp_offsets = torch.tensor([-0.3, 0.3]) * (SCORES.lengths if length_normalized else 1)
    shifted_loss = objective(replace(SCORES, shift=torch.tensor([-0.3])))
    torch.testing.assert_close(shifted_loss, objective(replace(SCORES, logps=SCORES.logps + logp_offsets)))
    assert not torch.isclose(shifted_loss, objective(SCORES))


@pytest.mark.parametrize(
    ("objective_class", "option", "value"),
    [
        (CDPO, "epsilon", 0.5),
        (UDPO, "epsilon", 0),
        (DrDPO, "temperature", 0.001),
        (IPO, "nll_weight", math.nan),
        (LDDPO, "ld_alpha", 1.5),
        (SimPO, "simpo_gamma", -1),
    ],
)
def test_invalid_option_raises_input_error(objective_class, option, value):
    with pytest.raises(InputError, match=f"{option} must be .*, got {value}"):
        objective_class(**{option: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objectives": []}, "at least one objective"),
        ({"objectives": ["dpo", "sigmoid"]}, "must be one of dpo, .*got 'sigmoid'"),
        ({"objectives": ["dpo", "dr_dpo"]}, "cannot include DrDPO"),
        ({"objectives": ["rdpo", "ipo"]}, "--model.uncertainty gradient_variance"),
        ({"objectives": ["dpo", "ipo"], "loss_weights": [1]}, "each of 2 objectives, got .1."),
        ({"loss_weights": [-1]}, "loss_weights must be above 0, got -1"),
    ],
)
def test_invalid_mix_raises_input_error(options, message):
    with pytest.raises(InputError, match=message):
        Mix(**options)
