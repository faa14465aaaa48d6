"""What TensorBoard shows for a run: its groups of tags, its custom charts and its hyperparameter table."""

from collections.abc import Collection, Iterator, Mapping

from lightning.pytorch.loggers import TensorBoardLogger
lazy from torch.utils.tensorboard.summary import hparams

# The charts of the "Custom Scalars" tab, by category. Each has these metrics' training and held-out curves.
_CHARTS = {
    "Overview": {
        "Loss": ["loss"],
        "Reward accuracy": ["rewards/accuracies"],
        "Reward margin": ["rewards/margins"],
    },
    "Drift from the reference": {
        "Chosen and rejected rewards": ["rewards/chosen", "rewards/rejected"],
        "Chosen NLL per token": ["nll"],
        "Longer completion wins": ["rewards/longer_wins"],
    },
    "Optimization": {
        "Learning rate": ["learning_rate"],
        "Gradient norm": ["grad_norm"],
        "Pairs per second": ["pairs_per_second"],
        "Mean κ̂": ["kappa/mean"],
    },
}
# `eval/` would otherwise be the first group, and after one epoch each of its curves is a single point.
# The hyperparameter table also shows the first five tags.
_DASHBOARD_TAGS = {
    "train/loss": "dashboard/train_loss",
    "train/rewards/accuracies": "dashboard/train_reward_accuracy",
    "train/rewards/margins": "dashboard/train_reward_margin",
    "eval/loss": "dashboard/val_loss",
    "eval/rewards/accuracies": "dashboard/val_reward_accuracy",
}


class RunLogger(TensorBoardLogger):
    """Starts TensorBoard's alphabetical list with the main curves, and moves `epoch` to `train/`."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        renamed = {"train/epoch" if name == "epoch" else name: value for name, value in metrics.items()}
        copies = {tag: metrics[name] for name, tag in _DASHBOARD_TAGS.items() if name in metrics}
        super().log_metrics(renamed | copies, step)


def write_layout(logger: TensorBoardLogger, logged_names: Collection[str]) -> None:
    """Add the charts of the training metrics that this run logs."""
    layout = {
        category: {
            title: ["Multiline", [f"^{prefix}/{name}$" for name in names for prefix in ("train", "eval")]]
            for title, names in charts.items()
            if f"train/{names[0]}" in logged_names
        }
        for category, charts in _CHARTS.items()
    }
    logger.experiment.add_custom_scalars({category: charts for category, charts in layout.items() if charts})


def write_hyperparameters(logger: TensorBoardLogger, values: Mapping[str, object]) -> None:
    """Tie the values to real metrics. Lightning would add `hp_metric`, or a false point to each curve."""
    logger.log_hyperparams(dict(values), metrics={})  # This only fills hparams.yaml.
    # Without an experiment summary, TensorBoard takes the columns from all runs, the varied ones first.
    _, session_start, _ = hparams(dict(_flatten_values(values)), {})
    logger.experiment.file_writer.add_summary(session_start)


def _flatten_values(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield numbers and strings under their options' dotted names, such as `uncertainty.alpha`."""
    for name, value in values.items():
        if isinstance(value, dict) and value.keys() == {"name", "options"}:
            yield prefix + name, value["name"]
            value = value["options"]
        if isinstance(value, dict):
            yield from _flatten_values(value, f"{prefix}{name}.")
        elif value is not None or name == "uncertainty":
            yield prefix + name, value if type(value) in (int, float) else str(value)
