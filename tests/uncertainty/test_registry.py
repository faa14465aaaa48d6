"""Registered estimators in combination with registered objectives."""

from itertools import cycle

import pytest
import torch
from support.estimator_inputs import write_path_graphs
from support.models import flatten_trainable_parameters

from rdpo_lightning import ColumnUncertainty, LengthShift, Lora
from rdpo_lightning.objectives import OBJECTIVES
from rdpo_lightning.uncertainty.registry import ESTIMATORS

# These are fitted to the labels, which takes more pairs. Each has its own test file.
ESTIMATOR_NAMES = [name for name in ESTIMATORS if name not in ("label_noise", "style")]
ESTIMATOR_FACTORIES = {
    # With coefficient 1 it equals the run without an estimator, which also applies the column.
    "column": lambda: ColumnUncertainty(2),
    # It is combined with the hinge loss, whose gradient changes only if a shifted margin exceeds 1.
    "length": lambda: LengthShift(2),
}


@pytest.mark.parametrize(("objective", "estimator_name"), list(zip(OBJECTIVES, cycle(ESTIMATOR_NAMES))))
def test_estimator_changes_training_under_objective(fit_module, tmp_path, objective, estimator_name):
    data = write_path_graphs(tmp_path)

    def fit_parameters(uncertainty):
        # Without an estimator, "rdpo" would use κ̂.
        options = {"objective": "dpo" if objective == "rdpo" else objective, "lora": Lora()}
        trainer = {"max_epochs": 2, "gradient_clip_val": 0}
        return flatten_trainable_parameters(fit_module(options | {"uncertainty": uncertainty}, data, trainer))

    factory = ESTIMATOR_FACTORIES.get(estimator_name)
    parameters = fit_parameters(factory() if factory else estimator_name)
    assert parameters.isfinite().all()
    assert not torch.equal(parameters, fit_parameters(None))
