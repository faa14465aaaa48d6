"""The LightningModule that trains a softmax table in the gridworld."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from ..checkpoint.schema import Checkpoint, ModelConfig, RunRecord, TrainingConfig
from ..checkpoint.table_export import find_newest_table, read_table, write_table
from ..data.loaders import MicroBatch
from ..errors import require, require_minimum
from ..internals.lightning import has_trainer
from ..modules.base import PairModule
from ..objectives import RDPO, Objective
from ..theory import closed_form_policy
from ..trainer_state import is_fitting, is_sharded
from ..uncertainty.graph import GraphUncertainty
from .datamodule import GridworldDataModule
from .environment import ACTIONS

log = logging.getLogger(__name__)
DEFAULT_BETA = 0.5


class TabularModule(PairModule):
    """A softmax over each state's actions, tuned by DPO or Robust DPO against a uniform reference.

    Args:
        policy: The export directory of a trained table. Without it or a checkpoint, `fit` starts from the
            reference, and `validate` and `test` use the newest export under the Trainer's root directory.
        objective: "rdpo" is DPO with each margin shifted by the comparison graph's κ. Any other works too.
        uncertainty: Settings for κ.
        beta: The strength of the KL penalty. If unset 0.5, or what the table was trained with.
        ridge: λ in the penalty λ‖r‖²/2 on the reward estimate. If unset, the radius's; 0 without κ.
        learning_rate: Adam's peak rate.
        warmup_fraction: The fraction of the steps over which the rate rises linearly. It then stays constant.
    """

    data_class = GridworldDataModule
    default_estimator_class = estimator_class = GraphUncertainty
    uncertainty: GraphUncertainty | None

    def __init__(
        self,
        policy: str | Path | None = None,
        objective: RDPO | Objective | str = "rdpo",
        uncertainty: GraphUncertainty | str | None = None,
        beta: float | None = None,
        ridge: float | None = None,
        learning_rate: float = 0.1,
        warmup_fraction: float = 0.02,
    ) -> None:
        super().__init__(objective, uncertainty, beta, learning_rate, warmup_fraction, weight_decay=0.0)
        require_minimum("--model.ridge", ridge, 0)
        self.learning_rate = learning_rate
        self._configured_ridge = ridge
        self._trained_beta = DEFAULT_BETA
        self.logits: nn.Parameter
        if policy:
            self._set_table(*read_table(policy))

    def _set_table(self, logits: Tensor, beta: float) -> None:
        self.logits, self._trained_beta = nn.Parameter(logits.to(self.device, copy=True)), beta

    @property
    def data(self) -> GridworldDataModule:
        return cast(GridworldDataModule, super().data)

    @property
    def beta(self) -> float:
        return self._configured_beta or self._trained_beta

    @property
    def ridge(self) -> float:
        if self._configured_ridge is not None:
            return self._configured_ridge
        return self.uncertainty.radius.penalty if self.uncertainty else 0.0

    @property
    def probabilities(self) -> Tensor:
        """[states, actions] the policy."""
        return self.logits.detach().softmax(1).cpu()

    def setup(self, stage: str) -> None:
        super().setup(stage)
        require(
            not is_sharded(self.trainer), "a tabular policy cannot be sharded; use --trainer.strategy ddp"
        )
        if stage == "fit":
            if not hasattr(self, "logits"):
                self._set_table(torch.zeros(self.data.environment.states, ACTIONS), DEFAULT_BETA)
            self._check_table_shape()

    def on_validation_start(self) -> None:
        if not hasattr(self, "logits"):
            directory = find_newest_table(self.trainer.default_root_dir)
            log.info("Evaluating the newest export, %s", directory)
            self._set_table(*read_table(directory))
        self._check_table_shape()

    on_test_start = on_validation_start

    def _check_table_shape(self) -> None:
        shape, expected = list(self.logits.shape), [self.data.environment.states, ACTIONS]
        require(
            shape == expected, f"the policy has {shape} states and actions, but the gridworld has {expected}"
        )

    def prepare_training(self) -> tuple[Tensor, None]:
        return torch.full((len(self.data.sampler.examples), 2), -math.log(ACTIONS)), None

    def forward(self, comparisons: Tensor) -> Tensor:
        """Map [pairs, 3] rows of (state, winner, loser) to [pairs, 2] log-probabilities."""
        return self.logits.log_softmax(1)[comparisons[:, :1], comparisons[:, 1:]]

    def compute_logps(self, batch: MicroBatch) -> Tensor:
        return self(batch.inputs)

    def compute_penalty(self) -> Tensor:
        # The loss fits βh + κ to the labels, so that is the estimate to shrink. Shrinking βh breaks Eq. 5.
        reward_estimate = self.beta * self.logits
        if self.uncertainty:
            reward_estimate = reward_estimate + self.uncertainty.reward_offsets.to(self.device)
        centered = reward_estimate - reward_estimate.mean(1, keepdim=True)
        return self.ridge / 2 * centered.square().sum() / self.training_context.pair_count

    def validation_step(self, slip: float, batch_idx: int) -> None:
        environment = self.data.environment
        policies = {
            "reference": torch.full_like(environment.rewards, 1 / ACTIONS),
            "policy": self.probabilities,
            "oracle": closed_form_policy(environment.rewards, self.beta),
        }
        metrics = environment.evaluate(torch.stack(list(policies.values())), self.beta, slip)
        prefix = "test" if self.trainer.testing else "eval"
        lines = [f"{f'slip {slip:g}':<12}" + "".join(f"{name:>11}" for name in policies)]
        for name, values in metrics.items():
            lines.append(f"{name:<12}" + "".join(f"{value:>11.4f}" for value in values))
            self.log(
                f"{prefix}/{name}", values[1].item(), batch_size=1, sync_dist=self.trainer.world_size > 1
            )
        self.report.start_evaluation([], {}, "" if self.trainer.sanity_checking else "\n".join(lines))

    test_step = validation_step

    def get_model_config(self) -> ModelConfig:
        return ModelConfig("table")

    def get_training_config(self) -> TrainingConfig:
        return replace(super().get_training_config(), ridge=self.ridge)

    def write_export(self, state_dict: Mapping[str, Tensor], step_count: int, directory: Path) -> None:
        write_table(directory, state_dict["logits"], self.beta)

    def restore_run(self, stored: RunRecord, checkpoint: Checkpoint) -> None:
        if not (has_trainer(self) and is_fitting(self.trainer)):
            self._set_table(checkpoint["state_dict"]["logits"], stored.training["beta"])
