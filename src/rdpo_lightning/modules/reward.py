"""The LightningModule that trains a Bradley–Terry reward model."""

from dataclasses import replace
from typing import Any

from ..checkpoint.schema import Checkpoint, RunRecord
from ..datamodules.context import DataContext
from ..errors import require
from ..metrics import Metrics, compute_reward_metrics
from ..objectives import BradleyTerry, PairScores
from .language import LanguageModule


class RewardModule(LanguageModule):
    """A language model with one output, read where transformers reads it and trained by ℓ(r⁺ − r⁻).

    It has the options of its base class. `policy` may be a reward model too. The export merges any adapter.
    """

    task = "reward"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, objective=BradleyTerry(), uncertainty=None, beta=1.0, **kwargs)

    def build_data_context(self, starts_new_run: bool = False) -> DataContext:
        pad_token_id: int | None = self.loader.get_reward_pad_token_id(self.tokenizer)
        if self.metadata and not starts_new_run:  # It is None for a model of formats 1 to 3.
            pad_token_id = self.metadata.formatting.reward_pad_token_id
        return replace(super().build_data_context(starts_new_run), reward_pad_token_id=pad_token_id)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._has_trained_head = stage == "fit" or self.loader.is_classifier or hasattr(self, "policy")

    def restore_run(self, stored: RunRecord, checkpoint: Checkpoint) -> None:
        super().restore_run(stored, checkpoint)
        self._has_trained_head = True

    def on_test_start(self) -> None:
        require(
            self._has_trained_head,
            f"--model.policy {self.loader.name} is not a trained reward model; pass a RewardModule export",
        )

    on_validation_start = on_predict_start = on_test_start

    def compute_metrics(self, scores: PairScores) -> Metrics:
        return compute_reward_metrics(scores)
