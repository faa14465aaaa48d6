"""A run's config.yaml, with the values that the run resolved instead of the defaults' nulls."""

from collections.abc import Mapping
from pathlib import Path

from jsonargparse import Namespace
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import SaveConfigCallback

from ..datamodules.preference import PreferenceDataModule
from ..modules.base import DEFAULT_CLIP_NORM, PairModule
from ..modules.components import get_class_path
from ..modules.default_method import UnnamedObjective
from ..modules.language import LanguageModule
from ..objectives import OBJECTIVES
from ..storage.atomic import find_unused_path, write_atomically
from ..trainer_state import get_run_directory
from ..uncertainty.registry import ESTIMATORS

_CLASSES: dict[str, type] = {**OBJECTIVES, **ESTIMATORS}
# Other hardware may need other values for these, and they change only rounding.
_DEVICE_NOTE = "# If null, token_budget, activation_checkpointing and compile are chosen for each machine.\n"


class ResolvedConfigWriter(SaveConfigCallback):
    """Saves to the run's directory. Without a logger runs share one, so each config gets a distinct name.

    Attributes:
        path: On rank 0, the file that was written.
    """

    path: Path

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._directory = get_run_directory(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().setup(trainer, pl_module, "fit")  # The model and the data have now resolved their options.

    def save_config(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        assert isinstance(pl_module, PairModule)
        config = self.config.clone()
        trainer_values = {"gradient_clip_val": DEFAULT_CLIP_NORM, "gradient_clip_algorithm": "norm"}
        trainer_values |= {"enable_checkpointing": True, "enable_progress_bar": True}
        _replace_nulls(config.trainer, trainer_values)
        _resolve_model_options(config.model.get("init_args", Namespace()), pl_module)
        note = ""
        if isinstance(data := pl_module.data, PreferenceDataModule):
            _resolve_data_options(config.data.get("init_args", Namespace()), data, bool(config.ckpt_path))
            note = _DEVICE_NOTE + _describe_template(data)
        config.ckpt_path = (
            None  # Otherwise `test --config` would evaluate the step that the run resumed from.
        )
        self.path = find_unused_path(self._directory / self.config_filename)
        with write_atomically(self.path) as temporary_path:
            temporary_path.write_text(note + self.parser.dump(config, skip_none=False), encoding="utf-8")


def _replace_nulls(options: Namespace, values: Mapping[str, object]) -> None:
    """An option that the class lacks is skipped."""
    for name, value in values.items():
        if name in options and options[name] is None:
            options[name] = value


def _build_class_config(value: object) -> object:
    """Convert the result of `serialize_config` for a built-in class to the parser's form."""
    if not (isinstance(value, dict) and value.keys() == {"name", "options"}):
        return value
    return Namespace(
        class_path=get_class_path(_CLASSES[value["name"]]),
        init_args=Namespace(**{name: _build_class_config(item) for name, item in value["options"].items()}),
    )


def _resolve_model_options(options: Namespace, module: PairModule) -> None:
    if options.get("objective.class_path") == get_class_path(UnnamedObjective):
        options.objective = None
    values: dict[str, object] = dict(vars(module.get_training_config()))
    values["optimizer"] = module.optimization.default_optimizer
    for name in ("objective", "uncertainty"):
        # Only a built-in class is sure to keep all of its options as attributes.
        is_built_in = type(getattr(module, name)) in _CLASSES.values()
        is_unset = name in options and options[name] is None
        values[name] = _build_class_config(values[name]) if is_built_in and is_unset else None
    if isinstance(module, LanguageModule):
        values["quantization"] = module.loader.quantization
        if module.spec.lora:
            values["lora.alpha"] = module.spec.lora.alpha
    _replace_nulls(options, values)


def _resolve_data_options(options: Namespace, data: PreferenceDataModule, is_resuming: bool) -> None:
    if data.roles["val"] == "train":
        _replace_nulls(options, {"val_fraction": data.holdout.fraction})
    # A named template also applies to a test file and to message rows, which "auto" may format differently
    # under "plain". A checkpoint that is not loaded yet may decide it too.
    templates = {part.formatting.template for dataset in data.datasets.values() for part in dataset.parts}
    is_equivalent = templates in ({"chat"}, {"inst"}) and "test" not in data.paths and not is_resuming
    if is_equivalent and options.get("template") == "auto":
        options.template = templates.pop()


def _describe_template(data: PreferenceDataModule) -> str:
    dataset = data.datasets["train"]
    return f"# The training data's template was {dataset.profile.describe(dataset.formatting)}.\n"
