"""Writing the scores of `predict`."""

import logging
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ..distributed.collectives import all_gather_list
from ..storage.atomic import encode_json_lines
from ..storage.outputs import Outputs

log = logging.getLogger(__name__)


class PredictionWriter(Callback):
    """Writes one JSON line for each pair, in the order of the input."""

    def __init__(self, path: Path, input_paths: list[Path]) -> None:
        self._outputs = Outputs("predict", [path], input_paths)
        self.path = path
        self._records: list[dict[str, Any]] = []

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: list[dict[str, Any]],
        *_: object,
        **__: object,
    ) -> None:
        self._records += outputs

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        records = sorted(
            all_gather_list(self._records), key=lambda record: (record["row"], record["responses"])
        )
        if trainer.is_global_zero:
            self._outputs.write({self.path.name: encode_json_lines(records)})
            log.info("Wrote %d scores to %s", len(records), self.path)
