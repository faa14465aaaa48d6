"""The README.md of an export. It holds no local path and no training text, since cards get published."""

import json
import re
from pathlib import Path

from ..models.architecture import Model, is_multimodal, is_reward_model, unwrap_peft_model
from ..models.lora import Lora
from ..models.quantization import NF4_CONFIG, QUANTIZATION_FILE
from .schema import RunRecord

_TAG = "rdpo-lightning"
QUANTIZED_BASE_NOTICE = (
    "This adapter was trained and evaluated on its base model quantized to NF4. On the unquantized base "
    "model it gives other results. `rdpo export --adapter` merges it into a model that needs no quantization."
)


def summarize_run(record: RunRecord, step_count: int) -> dict[str, str]:
    """Return the card's fields. `step_count` is the exported step, which need not be the run's last."""
    summary = {
        "exported step": step_count,
        **{name: record.training[name] for name in ("objective", "uncertainty", "beta", "learning_rate")},
        "lora": record.model.lora and _select_changed_options(record.model.lora),
        "batch_size": record.data["batch_size"],
    }
    if record.model.quantization == "nf4":
        summary["quantization in training"] = "nf4"
    return {name: _format_value(value) for name, value in summary.items()}


def _select_changed_options(lora: dict[str, object]) -> dict[str, object]:
    """Return the rank, and each other LoRA option that differs from its default."""
    return {name: value for name, value in lora.items() if name == "r" or value != getattr(Lora(), name)}


def read_summary(path: Path | None) -> dict[str, str]:
    """Return the fields of a card that this package wrote, and none for any other file."""
    text = path.read_text(encoding="utf-8", errors="replace") if path else ""
    return dict(re.findall(r"^    ([\w ]+): (.*)$", text, re.MULTILINE)) if _TAG in text else {}


def write_model_card(directory: Path, base_model: str, summary: dict[str, str], model: Model) -> None:
    is_adapter, is_reward = (directory / "adapter_config.json").exists(), is_reward_model(model)
    is_on_hub = not is_local_path(base_model)
    front_matter = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if is_reward else "text-generation",
        "tags": [_TAG],
    } | ({"base_model": base_model} if is_on_hub else {})
    summary = summary | {"base model": base_model if is_on_hub else "a local directory"}
    lines = [
        "---",
        *(f"{name}: {json.dumps(value)}" for name, value in front_matter.items()),
        "---",
        "",
        f"# A {'reward' if is_reward else 'language'} model tuned with rdpo_lightning",
        "",
        *(f"    {name}: {value}" for name, value in summary.items()),
        "",
    ]
    if (directory / QUANTIZATION_FILE).exists():
        lines += [QUANTIZED_BASE_NOTICE, ""]
    code = _build_loading_code(directory, base_model if is_on_hub else "the base model's directory", model)
    lines += ["Load it with:", "", *(f"    {line}" for line in code)]
    (directory / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _build_loading_code(directory: Path, base_model: str, model: Model) -> list[str]:
    if is_reward_model(model):
        class_name = "AutoModelForSequenceClassification"
    elif is_multimodal(model):  # `AutoModelForCausalLM` may give a text-only class, with other keys.
        class_name = type(unwrap_peft_model(model)).__name__
    else:
        class_name = "AutoModelForCausalLM"
    if not (directory / "adapter_config.json").exists():
        return [
            f"from transformers import {class_name}",
            f'model = {class_name}.from_pretrained("this directory")',
        ]
    imports, arguments = class_name, json.dumps(base_model)
    if (directory / QUANTIZATION_FILE).exists():
        options = ", ".join(f"{name}={value!r}" for name, value in NF4_CONFIG.items())
        imports += ", BitsAndBytesConfig"
        arguments += f", quantization_config=BitsAndBytesConfig({options})"
    elif not is_multimodal(model):
        return [
            "from peft import AutoPeftModelForCausalLM",
            'model = AutoPeftModelForCausalLM.from_pretrained("this directory")',
        ]
    return [
        "from peft import PeftModel",
        f"from transformers import {imports}",
        f"base_model = {class_name}.from_pretrained({arguments})",
        'model = PeftModel.from_pretrained(base_model, "this directory")',
    ]


def is_local_path(text: str) -> bool:
    return Path(text).is_absolute() or text.startswith(("~", "./", "../")) or Path(text).exists()


def _format_value(value: object) -> str:
    if isinstance(value, str) and is_local_path(value):
        return "a local path"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_value, value))}]"
    if not isinstance(value, dict):
        return " ".join(str(value).split())
    options = value.get("options", value)
    arguments = ", ".join(f"{name}={_format_value(option)}" for name, option in options.items())
    return f"{value['name']}({arguments})" if "options" in value else arguments
