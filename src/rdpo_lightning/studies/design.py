"""A study's YAML file, and the runs that it expands to."""

import json
import math
import re
import reprlib
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NotRequired, Self, TypedDict

import xxhash
import yaml

from ..configs import locate
from ..errors import InputError, prefix_errors, require
from ..storage.hashing import hash_file

type Config = dict[str, object]

MAX_RUNS = 10_000
SFT_METHOD = "_sft"
_MAX_CONFIG_BYTES = 2**20
# A method's or condition's name is also used as a directory name, a plot label and a CSV cell.
_NAME_PATTERN = re.compile(r"[^\W_][\w .,=+()-]{0,59}")
# Options that may name a local file or directory, whose content is then included in a run's key.
_PATH_OPTIONS = (
    "policy",
    "reference",
    "reward_model",
    "path",
    "val_path",
    "test_path",
    "classifier",
    "generator",
    "encoder",
    "chat_template",
)
# Truncates a YAML value of any size for an error message.
_format_value = reprlib.Repr(maxlevel=2, maxlist=20, maxstring=80).repr


@dataclass(frozen=True)
class Run:
    """One `rdpo fit`, and the tests after it.

    Attributes:
        configs: The `rdpo fit` configs, in increasing order of precedence.
        key: A hash of everything that the result depends on, including the content of local data and models.
        sft_run: The run whose export is this run's initial policy.
    """

    condition: str
    method: str
    seed: int
    configs: list[Config]
    key: str
    sft_run: Run | None = None

    @property
    def directory(self) -> Path:
        """The run's directory, relative to the study's."""
        return Path("runs", self.condition, self.method, f"seed-{self.seed}-{self.key[:8]}")

    def __str__(self) -> str:
        return f"{self.condition} / {self.method.lstrip('_')} / seed {self.seed}"


class RunRecord(TypedDict):
    """One line of results.jsonl.

    Attributes:
        export: The export directory, relative to the run's directory.
        seconds: The training time.
        figures: The test metrics, averaged over `checkpoints` checkpoints. An SFT run has none.
        test_hash: A hash of the test pairs and their labels. Versions before 0.6.0 stored none.
        curve: (KL, reward) points, beginning with the reference's. Empty without a reward model.
        diverged: The error message of a run that diverged. Such a run has no other result.
        keeps_rdpo_default: Whether an unnamed objective meant "rdpo", as it did in the versions up to 0.6.0,
            which stored no such key.
    """

    condition: str
    method: str
    seed: int
    key: str
    format: int
    export: NotRequired[str]
    seconds: NotRequired[float]
    figures: NotRequired[dict[str, float]]
    checkpoints: NotRequired[int]
    test_hash: NotRequired[str]
    curve: NotRequired[list[list[float]]]
    diverged: NotRequired[str]
    keeps_rdpo_default: NotRequired[bool]


@dataclass
class Design:
    """The methods, conditions and seeds to compare.

    A run applies the `rdpo fit` configs of `base`, its condition, its method and `override_configs` in that
    order, and then `options`. Later values override earlier ones.

    Attributes:
        baseline: The method that the others are compared with, paired by seed.
        clean: The condition with uncorrupted labels, against which the recovered fraction is measured.
        kl: With a reward model, the KL in nats at which rewards are compared.
        checkpoints: A run's metrics are averaged over this many of its last checkpoints.
        sft: Configs of a stage that runs once for each condition. Its export is the initial policy.
        override_configs: The configs from the command line.
        options: The `rdpo fit` options from the command line.
    """

    methods: dict[str, list[Config]]
    conditions: dict[str, list[Config]] = field(default_factory=lambda: {"as labelled": []})
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])
    base: list[Config] = field(default_factory=list)
    title: str = "Comparison"
    baseline: str = ""
    clean: str = ""
    kl: float = 4.0
    checkpoints: int = 1
    sft: list[Config] = field(default_factory=list)
    override_configs: list[Config] = field(default_factory=list)
    options: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, path: str | Path, configs: list[str], options: list[str]) -> Self:
        """Read the study file at `path`. The config paths and `options` apply last, to every run."""
        path = locate(path)
        settings = _read_yaml_mapping(path)
        allowed_keys = [
            entry.name for entry in fields(cls) if entry.name not in ("override_configs", "options")
        ]
        with prefix_errors(str(path)):
            for key in settings:
                require(
                    key in allowed_keys, f"each key must be one of {', '.join(allowed_keys)}, got {key!r}"
                )
            require("methods" in settings, f"methods is required, got only the keys {list(settings)}")
            for key, value in settings.items():
                if key in ("base", "sft"):
                    settings[key] = _load_configs(value, key, path.parent)
                elif key in ("methods", "conditions"):
                    settings[key] = _load_named_configs(value, key, path.parent)
            return cls(
                **settings, override_configs=_load_configs(configs, "--config", Path()), options=options
            )

    def __post_init__(self) -> None:
        self.baseline = str(self.baseline or next(iter(self.methods)))
        self.clean = str(self.clean or "")
        require(
            self.baseline in self.methods,
            f"baseline must be one of {', '.join(self.methods)}, got {self.baseline!r}",
        )
        require(
            not self.clean or self.clean in self.conditions,
            f"clean must be one of {', '.join(self.conditions)}, got {self.clean!r}",
        )
        self._validate_seeds()
        # `type` rather than `isinstance`, which would accept a bool.
        require(
            type(self.kl) in (int, float) and 0 < self.kl < math.inf,
            f"kl must be a number above 0, got {_format_value(self.kl)}",
        )
        require(
            type(self.checkpoints) is int and self.checkpoints >= 1,
            f"checkpoints must be an integer of at least 1, got {_format_value(self.checkpoints)}",
        )
        run_count = len(self.methods) * len(self.conditions) * len(self.seeds)
        require(
            run_count <= MAX_RUNS,
            f"methods × conditions × seeds must be at most {MAX_RUNS:,} runs, got {run_count:,}",
        )
        self._file_hashes: dict[str, list[str]] = {}

    def _validate_seeds(self) -> None:
        message = (
            "seeds must be a non-empty list of distinct integers from 0 to 2^32 - 1, "
            f"got {_format_value(self.seeds)}"
        )
        require(isinstance(self.seeds, list) and self.seeds, message)
        require(all(type(seed) is int and 0 <= seed < 2**32 for seed in self.seeds), message)
        require(len(set(self.seeds)) == len(self.seeds), message)

    @cached_property
    def runs(self) -> list[Run]:
        """All runs but the SFT ones, ordered by seed so that an unfinished study has paired results."""
        sft_runs = {}
        if self.sft:
            for condition in self.conditions:
                sft_runs[condition] = self._create_run(condition, SFT_METHOD, self.seeds[0], self.sft)
        return [
            self._create_run(condition, method, seed, method_configs, sft_runs.get(condition))
            for seed in self.seeds
            for condition in self.conditions
            for method, method_configs in self.methods.items()
        ]

    def _create_run(
        self, condition: str, method: str, seed: int, method_configs: list[Config], sft_run: Run | None = None
    ) -> Run:
        templates = [*self.base, *self.conditions[condition], *method_configs, *self.override_configs]
        configs = json.loads(json.dumps(templates, default=str).replace('"$seed"', str(seed)))
        # `--name=value` and `--name value` must give the same key.
        arguments = [argument for option in self.options for argument in option.split("=", 1)]
        settings = [setting for config in configs for setting in _flatten_config(config)]
        settings.extend(pairwise(arguments))
        settings += [("path", path) for setting in settings for path in _list_mixture_paths(*setting)]
        input_hashes = [
            self._hash_files(str(value))
            for name, value in settings
            if value and name.split(".")[-1] in _PATH_OPTIONS
        ]
        sft_key = sft_run.key if sft_run else None
        # Stored results are looked up by key, so any change to this list makes existing studies run again.
        key_fields = [
            condition,
            method,
            seed,
            configs,
            arguments,
            input_hashes,
            float(self.kl),
            self.checkpoints,
            sft_key,
        ]
        key = xxhash.xxh3_128_hexdigest(json.dumps(key_fields, sort_keys=True).encode())
        return Run(condition, method, seed, configs, key, sft_run)

    @property
    def varies_data_by_method(self) -> bool:
        """Whether any method sets a `data` option."""
        configs = [config for method_configs in self.methods.values() for config in method_configs]
        return any(str(key).split(".")[0] == "data" for config in configs for key in config)

    def list_input_paths(self) -> list[Path]:
        """Return the data files and models that any run names."""
        return [locate(name_or_path) for name_or_path in self._file_hashes] if self.runs else []

    def _hash_files(self, name_or_path: str) -> list[str]:
        """Return the hash of a file, or of each file under a directory. A hub name gives an empty list."""
        if name_or_path not in self._file_hashes:
            root = locate(name_or_path)
            paths = [root, *sorted(root.rglob("*"))]
            self._file_hashes[name_or_path] = [hash_file(path) for path in paths if path.is_file()]
        return self._file_hashes[name_or_path]


def _flatten_config(config: Config) -> Iterator[tuple[str, object]]:
    """Yield the innermost key and the value of each leaf."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten_config(value)
        else:
            yield key, value


def _list_mixture_paths(name: str, value: object) -> list[object]:
    """Return the paths in a value of `data.mixture`, which the command line gives as YAML text."""
    if name.split(".")[-1] not in ("mixture", "mixture+"):
        return []
    with suppress(yaml.YAMLError):  # The argument parser reports it.
        value = yaml.safe_load(value) if isinstance(value, str) else value
    entries = value if isinstance(value, list) else [value]
    return [entry.get("path") if isinstance(entry, dict) else entry for entry in entries]


class _UniqueKeyLoader(yaml.SafeLoader):
    """Rejects duplicate keys. PyYAML would keep only the last of two methods with the same name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        keys = [str(key_node.value) for key_node, _ in node.value]
        for key in keys:
            count = keys.count(key)
            require(count == 1, f"keys must be unique, got {key!r} {count} times")
        return super().construct_mapping(node, deep)


def _read_yaml_mapping(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"no such file: {path}")
    byte_count = path.stat().st_size
    require(
        byte_count <= _MAX_CONFIG_BYTES, f"the config {path} must be at most 1 MiB, got {byte_count:,} bytes"
    )
    try:
        content = yaml.load(path.read_bytes(), _UniqueKeyLoader)
    except (yaml.YAMLError, InputError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    require(isinstance(content, dict), f"{path} must be a YAML mapping, got {_format_value(content)}")
    return content


def _load_configs(value: object, parameter: str, directory: Path) -> list[Config]:
    """Load `value`, which is empty, a config, a config's path, or a list of those.

    A path is resolved against `directory` first, and then as `rdpo fit --config` resolves it.
    """
    entries = value if isinstance(value, list) else [value]
    configs = []
    for entry in entries:
        if not entry:
            continue
        if isinstance(entry, dict):
            configs.append(entry)
        elif isinstance(entry, str):
            path = directory / entry
            configs.append(_read_yaml_mapping(path if path.is_file() else locate(entry)))
        else:
            raise InputError(
                f"{parameter} must be a config, a path or a list of those, got {_format_value(entry)}"
            )
    return configs


def _load_named_configs(value: object, parameter: str, directory: Path) -> dict[str, list[Config]]:
    """Load the `methods` or `conditions` mapping."""
    if not isinstance(value, dict) or not value:
        raise InputError(f"{parameter} must map at least one name to its configs, got {_format_value(value)}")
    for name in value:
        require(
            _NAME_PATTERN.fullmatch(str(name)),
            f"a name in {parameter} must be up to 60 letters, digits, spaces or _.,=+()- "
            f"and start with a letter or digit, got {name!r}",
        )
    return {
        str(name): _load_configs(entry, f"{parameter}.{name}", directory) for name, entry in value.items()
    }
