"""`rdpo study gridworld`."""

from pathlib import Path

import pandas as pd
import pytest
import torch

from rdpo_lightning import Gridworld, theory
from rdpo_lightning.cli import main


def test_study_writes_report_plots_and_expected_metrics(capsys):
    main(["study", "gridworld", "--output", "out", "--seeds", "6", "--environment.violation_cost", "9"])
    report = Path("out/report.md").read_text()
    plot_paths = list(Path("out").glob("*.png"))
    assert len(plot_paths) == 6
    assert all(f"({path.name})" in report for path in plot_paths)
    assert "out/report.md" in capsys.readouterr().out

    environment = Gridworld(violation_cost=9)
    policies = [theory.robust_policy(environment.sample_wins(seed)).policy for seed in range(6)]
    returns = torch.stack([environment.evaluate(policy, 0.5, 0.1)["return"] for policy in policies])
    methods = pd.read_csv("out/methods.csv", index_col="method")
    assert methods["return"]["Robust DPO"] == pytest.approx(returns.mean().item())
    assert methods["return ±"]["Robust DPO"] == pytest.approx(
        2.5706 * returns.std().item() / 6**0.5, rel=1e-4
    )
    violations = methods["violations, %"]
    assert violations["Robust DPO"] < violations["ridge DPO"] < violations["optimistic DPO"]
    distances = pd.read_csv("out/sample_complexity.csv").pivot(index="N", columns="method", values="TV")
    assert distances["Robust DPO"].tolist() == pytest.approx(distances["ridge DPO"].tolist())
