"""The data's rows in the summary that starts a run."""

from ..data.mixed_dataset import MixedDataset
from .preference import PreferenceDataModule

_SPLIT_TITLES = {"train": "Training", "val": "Validation", "test": "Test", "predict": "Prediction"}


def describe_data(data: PreferenceDataModule) -> list[tuple[str, str]]:
    """Return a title and a text for each source, its template, and each split of the current stage."""
    rows = []
    for role in dict.fromkeys(data.roles.values()):
        dataset = data.datasets[role]
        parts = (
            dataset.parts_by_name if isinstance(dataset, MixedDataset) else {data.sources[role].name: dataset}
        )
        for name, part in parts.items():
            rows.append(("Data", f"{name}: {part.describe_rows()}"))
            rows.append(("Template", part.profile.describe(part.formatting)))
    limit = f" at {data.limits.max_length:,} tokens"
    if data.max_prompt_length:
        limit += f" ({data.max_prompt_length:,} for a prompt)"
    rows += [(_SPLIT_TITLES[name], f"{split}{limit}") for name, split in data.splits.items()]
    if "train" in data.splits and "val" not in data.splits:
        rows.append((_SPLIT_TITLES["val"], "none"))
    return rows
