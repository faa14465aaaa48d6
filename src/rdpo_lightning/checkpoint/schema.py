"""The record of a run that every checkpoint holds, and the comparison with the current run."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self, TypedDict

from ..errors import require, require_supported_format
from ..models.lora import Lora
from .metadata import TrainingMetadata
from .migrations import CURRENT_FORMAT, EARLIER_OPTIMIZATION, FIRST_TYPED_FORMAT, migrate_record

RECORD_KEY = "rdpo"
Checkpoint = dict[str, Any]
# What each hash covers. Its name and value alone would not tell a user what to change.
_HASH_DESCRIPTIONS = {
    "initial_parameter_hash": "the initial policy",
    "reference_hash": "the reference model",
    "content_hash": "the training data",
    "columns_hash": "the training data's weight, margin or kappa column",
    "votes_hash": "the training data's votes column",
}


class ComponentConfig(TypedDict):
    """An objective or an estimator: its short name, or else its class path, and its options."""

    name: str
    options: dict[str, Any]


@dataclass(frozen=True)
class ModelConfig:
    """What must match for a checkpoint's parameters to have the same meaning.

    Attributes:
        initial_parameter_hash: The hash of the model that the run started from.
        lora: The fields of `Lora`.
    """

    task: Literal["causal_lm", "reward", "table"]
    initial_parameter_hash: str | None = None
    lora: dict[str, Any] | None = None
    quantization: Literal["nf4", "none"] | None = None


@dataclass(frozen=True)
class DataConfig:
    """The training examples and their order. The hashes are those of `Examples` and `ExampleLabels`."""

    content_hash: str
    columns_hash: str
    votes_hash: str
    steps_per_epoch: int
    batch_size: int
    seed: int


@dataclass(frozen=True)
class TrainingConfig:
    """The hyperparameters, which must match as well in order to resume."""

    objective: ComponentConfig
    uncertainty: ComponentConfig | None
    beta: float
    learning_rate: float
    weight_decay: float
    warmup_fraction: float
    optimizer: str
    optimizer_kwargs: dict[str, Any]
    lr_scheduler: str
    lr_scheduler_kwargs: dict[str, Any]
    low_memory: bool
    reference_hash: str | None = None
    ridge: float | None = None
    router_aux_loss_coef: float | None = None


@dataclass(frozen=True)
class RunRecord:
    """A run's configuration. In a record that was migrated, what its format did not store is absent.

    Attributes:
        model, training, data: The fields of `ModelConfig`, `TrainingConfig` and `DataConfig`.
        policy_name: The directory or hub name of the model that the run started from.
        source_format: The format in which the record was written.
    """

    model: ModelConfig
    training: dict[str, Any]
    data: dict[str, Any]
    policy_name: str | None = None
    metadata: TrainingMetadata | None = None
    source_format: int = CURRENT_FORMAT

    @classmethod
    def build(
        cls,
        model: ModelConfig,
        training: TrainingConfig,
        data: DataConfig,
        policy_name: str | None = None,
        metadata: TrainingMetadata | None = None,
    ) -> Self:
        return cls(model, asdict(training), asdict(data), policy_name, metadata)

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        require(RECORD_KEY in checkpoint, "the checkpoint was not written by rdpo_lightning")
        version = checkpoint[RECORD_KEY]["format"]
        require_supported_format("the checkpoint", version, CURRENT_FORMAT)
        stored = migrate_record(checkpoint[RECORD_KEY], list(checkpoint["state_dict"]))
        metadata = TrainingMetadata.from_dict(stored["metadata"]) if stored["metadata"] else None
        lora = stored["model"]["lora"]  # An option that an earlier release lacked had its default value.
        return cls(
            ModelConfig(**stored["model"] | {"lora": lora and asdict(Lora(**lora))}),
            EARLIER_OPTIMIZATION | stored["training"],
            stored["data"],
            stored["policy_name"],
            metadata,
            version,
        )

    def write(self, checkpoint: Checkpoint) -> None:
        checkpoint[RECORD_KEY] = {
            "format": CURRENT_FORMAT,
            "model": asdict(self.model),
            "training": self.training,
            "data": self.data,
            "policy_name": self.policy_name,
            "metadata": self.metadata.to_dict() if self.metadata else None,
        }

    def list_training_differences(self, current: RunRecord) -> list[str]:
        """Describe each difference that prevents resuming. The schedule may change with the run's length."""
        training = {name: value for name, value in self.training.items() if name != "warmup_fraction"}
        if {training["objective"]["name"], current.training["objective"]["name"]} == {"dpo", "rdpo"}:
            # They differ only in their default estimators, and the estimators are compared as well.
            training["objective"] = training["objective"] | {"name": current.training["objective"]["name"]}
        data = self.data
        if self.has_retokenized_data(current):
            data = {name: data[name] for name in ("batch_size", "seed")}
        return [*list_differences(training, current.training), *list_differences(data, current.data, "data.")]

    def has_retokenized_data(self, current: RunRecord) -> bool:
        """Return whether an earlier release tokenized the same file, hold-out and template differently."""
        if self.source_format >= FIRST_TYPED_FORMAT or not (self.metadata and current.metadata):
            return False
        stored_holdout, current_holdout = asdict(self.metadata.holdout), asdict(current.metadata.holdout)
        del stored_holdout["groups_questions"]
        return (
            self.data["content_hash"] != current.data["content_hash"]
            and stored_holdout.items() <= current_holdout.items()
            and self.metadata.formatting.template == current.metadata.formatting.template
        )


def list_differences(stored: dict[str, Any], current: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Describe each stored value that differs. An option that the checkpoint lacks is skipped."""
    for name, stored_value in stored.items():
        current_value: Any = current.get(name)
        if name.endswith("_kwargs") and isinstance(stored_value, dict) and isinstance(current_value, dict):
            # An absent keyword argument was at its default, so it is compared too.
            arguments = dict.fromkeys(current_value) | stored_value
            yield from list_differences(arguments, current_value, f"{prefix}{name}.")
        elif _is_same_component(stored_value, current_value):
            yield from list_differences(stored_value["options"], current_value["options"], f"{prefix}{name}.")
        elif (
            isinstance(stored_value, dict) and isinstance(current_value, dict) and "name" not in stored_value
        ):
            yield from list_differences(stored_value, current_value, f"{prefix}{name}.")
        elif stored_value != current_value:
            difference = (
                f"{prefix}{name} is {_describe_value(stored_value)} in the checkpoint "
                f"and {_describe_value(current_value)} in this run"
            )
            description = _HASH_DESCRIPTIONS.get(name)
            yield f"{description} differs ({difference})" if description else difference


def _is_same_component(stored: object, current: object) -> bool:
    """Formats 1 and 2 have a custom class's name without its module."""
    if not (
        isinstance(stored, dict) and isinstance(current, dict) and "name" in stored and "name" in current
    ):
        return False
    return stored["name"] in (current["name"], current["name"].rpartition(".")[2])


def _describe_value(value: object) -> object:
    return value["name"] if isinstance(value, dict) and "name" in value else value
