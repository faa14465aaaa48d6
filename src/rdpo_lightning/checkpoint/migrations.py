"""Converting what earlier releases stored to the current format. No other module knows the old ones.

Formats 1 and 2 keyed a checkpoint's settings by command-line flag. Format 2 stored each component as text,
such as "CDPO(epsilon=0.2)", without the options that had their default values. Format 3 differs from
format 4 in having no record of the training prompts, which is optional, and none of the optimizer.
"""

import ast
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
lazy from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

CURRENT_FORMAT = 4
# The first format with the typed schema, and with today's truncation and chat rendering.
FIRST_TYPED_FORMAT = 3
SHARDED_METADATA_FILE = "meta.pt"
Stored = dict[str, Any]
# Formats 1 to 3 had no other choice.
EARLIER_OPTIMIZATION: Stored = {
    "optimizer": "torch.optim.adamw.AdamW",
    "optimizer_kwargs": {},
    "lr_scheduler": "constant",
    "lr_scheduler_kwargs": {},
    "low_memory": False,
}

_OBJECTIVE = {"length_normalized": False, "nll_weight": 0.0}
# The short name and the default options that each class had in format 2.
_COMPONENTS: dict[str, tuple[str, Stored]] = {
    "DPO": ("dpo", _OBJECTIVE),
    "RDPO": ("rdpo", _OBJECTIVE),
    "IPO": ("ipo", _OBJECTIVE),
    "Hinge": ("hinge", _OBJECTIVE),
    "VoteVPO": ("vote_vpo", _OBJECTIVE),
    "ChosenLikelihood": ("chosen_likelihood", _OBJECTIVE),
    "CalDPO": ("cal_dpo", _OBJECTIVE | {"calibration": 0.5}),
    "VPO": ("vpo", _OBJECTIVE | {"alpha": 0.1}),
    "CDPO": ("cdpo", _OBJECTIVE | {"epsilon": 0.1}),
    "Chowdhury": ("chowdhury", _OBJECTIVE | {"epsilon": 0.1}),
    "UDPO": ("udpo", _OBJECTIVE | {"epsilon": 0.1}),
    "DrDPO": ("dr_dpo", _OBJECTIVE | {"temperature": 1.0}),
    "ROPO": ("ropo", _OBJECTIVE | {"alpha": 14.0}),
    "GradientVariance": ("gradient_variance", {"alpha": 0.2, "normalize": True, "sign": "subtract"}),
    "GraphUncertainty": ("graph", {"sign": "add"}),
    "FeatureUncertainty": ("features", {"multiplier": 1.0, "ridge": 0.1, "sign": "add"}),
    "LabelNoise": ("label_noise", {"encoder": "intfloat/e5-small-v2", "source": None}),
    "Ambiguity": ("ambiguity", {"rho": 1.0, "quantile": 0.8}),
    "ConstantShift": ("constant", {"coefficient": 0.2}),
    "LengthShift": ("length", {"coefficient": 0.2}),
    "RarityShift": ("rarity", {"coefficient": 0.2}),
    "ColumnUncertainty": ("column", {"coefficient": 1.0}),
    "Shuffled": ("shuffled", {}),
}
_RADIUS_DEFAULTS = {"kind": "calibrated", "delta": 0.05, "bound": 1.0, "ridge": None, "rho": None}


def migrate_metadata(stored: Stored, version: int) -> Stored:
    """Convert an export's `rdpo.json`, or a checkpoint's copy of it. Text rows had no template by default."""
    if version >= FIRST_TYPED_FORMAT:
        return stored
    holdout = stored["holdout"]
    return {
        "reference": stored["reference"],
        "reference_hash": stored["reference_weights"],
        "beta": stored["beta"],
        "holdout": {
            "prompts_hash": holdout["prompts"],
            "source_hash": holdout["source"],
            "fraction": holdout["fraction"],
            "seed": holdout["seed"],
            "groups_questions": False,
        },
        "template": stored.get("template") or "plain",
        "formatting": {},
    }


def migrate_record(record: Stored, parameter_names: list[str]) -> Stored:
    """Convert `checkpoint["rdpo"]`."""
    version = record["format"]
    if version >= FIRST_TYPED_FORMAT:
        return record
    settings, metadata = record["settings"], record.get("provenance")
    if metadata is None:
        task = "table"
    else:
        task = "reward" if any(name.endswith(".score.weight") for name in parameter_names) else "causal_lm"
    content_hash, columns_hash = settings["training data"]
    data = {
        "content_hash": content_hash,
        "columns_hash": columns_hash,
        "steps_per_epoch": settings["--trainer.limit_train_batches"],
        "batch_size": settings["--data.batch_size"],
        "seed": settings["--seed_everything"],
    }
    return {
        "model": {
            "task": task,
            "initial_parameter_hash": settings.get("--model.policy"),
            "lora": settings.get("--model.lora"),
        },
        "training": _migrate_training(settings, task, version),
        "data": data | ({"votes_hash": settings["votes"]} if "votes" in settings else {}),
        # Format 1 names only the reference, which is the policy unless --model.reference was set.
        "policy_name": metadata and record.get("policy", metadata["reference"]),
        "metadata": metadata and migrate_metadata(metadata, version),
    }


def _migrate_training(settings: Stored, task: str, version: int) -> Stored:
    objective = settings["--model.objective"]
    uncertainty = settings.get("--model.uncertainty")
    if task == "table":
        radius = {name: uncertainty[name] for name in _RADIUS_DEFAULTS} if uncertainty else None
        uncertainty = uncertainty and {
            "name": "graph",
            "options": {"sign": uncertainty["sign"], "radius": radius},
        }
    elif version == 1:  # It had "dpo" and "rdpo" only, and omitted κ̂'s options.
        uncertainty = {"name": "gradient_variance", "options": {}} if objective == "rdpo" else None
    else:
        uncertainty = _parse_component(uncertainty or "None")
    objective = _parse_component(objective.upper() if version == 1 else objective)
    return {
        "objective": objective | {"name": "bradley_terry"} if task == "reward" else objective,
        "uncertainty": uncertainty,
        "beta": settings["--model.beta"],
        "learning_rate": settings["--model.learning_rate"],
        "weight_decay": settings["--model.weight_decay"],
        "reference_hash": settings.get("--model.reference"),
        "ridge": settings.get("--model.ridge"),
    }


def _parse_component(text: str) -> Any:
    return _convert_expression(ast.parse(text, mode="eval").body)


def _convert_expression(node: ast.expr) -> Any:
    if isinstance(node, ast.List):
        return list(map(_convert_expression, node.elts))
    if isinstance(node, ast.Name) and node.id == "inf":
        return float("inf")
    if not isinstance(node, ast.Name | ast.Call):
        return ast.literal_eval(node)
    class_name = ast.unparse(node.func if isinstance(node, ast.Call) else node)
    keywords = node.keywords if isinstance(node, ast.Call) else []
    options = {str(keyword.arg): _convert_expression(keyword.value) for keyword in keywords}
    opaque_names = {keyword.arg for keyword in keywords if _is_opaque(keyword.value)}
    if class_name == "Radius":
        return _RADIUS_DEFAULTS | options
    name, defaults = _COMPONENTS.get(class_name, (class_name, {}))
    if name == "gradient_variance" and "estimator" in options:  # It was the object: Fast(buffer_size=10).
        estimator = options["estimator"]
        options |= {"estimator": estimator["name"].lower(), **estimator["options"]}
    options = {key: value for key, value in (defaults | options).items() if key not in opaque_names}
    return {"name": name, "options": options}


def _is_opaque(node: ast.expr) -> bool:
    """Format 2 has no comparable value for other types. It stored a dictionary as `dict`, for example."""
    names = {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
    return not names <= {*_COMPONENTS, "Radius", "Fast", "Exact", "inf"}


def migrate_variance_state(state: Stored) -> Stored:
    """Convert `checkpoint["gradient_variance"]`. Format 1 lacks "step"."""
    if "kind" not in state:
        return state
    recorded_step, measured_step, metrics = state.get("step", (-1, -1, {}))
    return {
        "estimator": state["kind"][0],
        "buffer_size": state["kind"][1],
        "history": state["history"],
        "probe_distance": state["reach"],
        "moving_average": state["average"],
        "kappa": state["kappa"],
        "recorded_step": recorded_step,
        "measured_step": measured_step,
        "metrics": metrics,
    }


def migrate_optimizer_state(stored: Stored, parameter_names: list[str]) -> Stored:
    """Key the state by index among the trainable parameters. Format 1's FSDP used names, or other indices."""
    (group,) = stored["param_groups"]
    keys = parameter_names if isinstance(group["params"][0], str) else sorted(group["params"])
    state = {index: stored["state"][key] for index, key in enumerate(keys) if key in stored["state"]}
    return {"state": state, "param_groups": [group | {"params": list(range(len(parameter_names)))}]}


def read_sharded_checkpoint(directory: Path) -> Stored:
    """Read the directory that FSDP wrote in format 1."""
    with TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory) / "consolidated.pt"
        dcp_to_torch_save(directory, path)
        tensors = torch.load(path, "cpu")
    checkpoint = torch.load(directory / SHARDED_METADATA_FILE, "cpu")
    return checkpoint | {"state_dict": tensors["model"], "optimizer_states": [tensors["optimizer_0"]]}
