"""How a model was trained. Exports and checkpoints carry this, so that evaluation matches training."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch

from ..data.formatting import Formatting
from ..data.trained_prompts import TrainedPrompts
from ..errors import InputError, require_supported_format
from ..models.loader import ModelLoader, hash_parameters
from ..models.quantization import Quantization
from .migrations import CURRENT_FORMAT, migrate_metadata
from .private_file import read_private_file, write_private_file

FILE_NAME = "rdpo.json"
DEFAULT_BETA = 0.1


@dataclass(frozen=True)
class Holdout:
    """Which prompts of a source were held out from training.

    Attributes:
        prompts_hash: The hash of all the source's prompt ids.
        source_hash: The hash of its files.
        groups_questions: Whether implicit prompts were held out by question, rather than one by one.
    """

    prompts_hash: str
    source_hash: str
    fraction: float
    seed: int
    groups_questions: bool = True


@dataclass(frozen=True)
class TrainingMetadata:
    """The reference's name and parameter hash, β, the held-out prompts, and how rows became text.

    Attributes:
        reference: None if it was a local directory, and the export's private file is absent.
        trained_prompts: None before format 4, and if the export's private file is absent.
        quantization: How the reference was quantized when it was loaded.
    """

    reference: str | None
    reference_hash: str
    beta: float
    holdout: Holdout
    formatting: Formatting
    trained_prompts: TrainedPrompts | None = field(default=None, compare=False)
    quantization: Quantization | None = None

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        prompts = stored.get("trained_prompts")
        return cls(
            stored["reference"],
            stored["reference_hash"],
            stored["beta"],
            Holdout(**stored["holdout"]),
            Formatting(stored["template"], **stored["formatting"]),
            prompts and TrainedPrompts(prompts["hashes"].cpu().numpy().copy(), prompts["is_complete"]),
            stored.get("quantization"),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return values that a checkpoint can hold under `weights_only=True`."""
        fields = asdict(self)
        if prompts := fields.pop("trained_prompts"):
            fields["trained_prompts"] = prompts | {"hashes": torch.from_numpy(prompts["hashes"])}
        return fields | {"template": fields["formatting"].pop("template")}

    @classmethod
    def read(cls, directory: str | Path) -> Self | None:
        """Return the metadata of an export's directory, or None if it has no `rdpo.json`."""
        path = Path(directory) / FILE_NAME
        if not path.is_file():
            return None
        try:
            stored = json.loads(path.read_bytes())
            require_supported_format(path, stored["format"], CURRENT_FORMAT)
            public = cls.from_dict(migrate_metadata(stored, stored["format"]))
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error}") from error
        reference, trained_prompts = read_private_file(path.parent)
        return replace(public, reference=public.reference or reference, trained_prompts=trained_prompts)

    @classmethod
    def find(cls, loader: ModelLoader) -> Self | None:
        """Return the metadata of a model in a directory or on the hub, if it is an export."""
        path = loader.find_file(FILE_NAME)
        return cls.read(path.parent) if path else None

    def write(self, directory: Path) -> None:
        """Write `rdpo.json`, which may be published, and the private file."""
        is_local = self.reference and (Path(self.reference).is_absolute() or Path(self.reference).is_dir())
        public = replace(
            self,
            reference=None if is_local else self.reference,
            formatting=replace(self.formatting, chat_template=None),  # The exported tokenizer holds it.
            trained_prompts=None,
        )
        fields = {"format": CURRENT_FORMAT, **public.to_dict()}
        (directory / FILE_NAME).write_text(json.dumps(fields, indent=2) + "\n")
        write_private_file(directory, self.reference, self.trained_prompts)

    def build_reference_loader(self, policy: ModelLoader, option: str = "--model.reference") -> ModelLoader:
        """Return the recorded reference, or else the base of the adapter `policy` if it is the same model.

        Args:
            option: The option that replaces the reference, for the error message.
        """
        cause = "it was a local directory, whose path is not published with an export"
        if self.reference:
            try:
                return ModelLoader(self.reference, policy.trust_remote_code, quantization=self.quantization)
            except InputError as error:
                cause = str(error)
        if policy.base and hash_parameters(policy.base.load_causal_lm()) == self.reference_hash:
            return policy.base
        raise InputError(f"the reference of {policy.name} is missing; pass {option} ({cause})")


def get_trained_prompts(metadata: TrainingMetadata | None, ancestor: ModelLoader | None) -> TrainedPrompts:
    """Return the record in `metadata`, which covers every ancestor, or else what `ancestor` records."""
    if metadata and metadata.trained_prompts:
        return metadata.trained_prompts
    return find_trained_prompts(ancestor) | TrainedPrompts(is_complete=metadata is None)


def find_trained_prompts(loader: ModelLoader | None) -> TrainedPrompts:
    """Return the record of a model. It is empty if this package trained neither the model nor its base."""
    return get_trained_prompts(TrainingMetadata.find(loader), loader.base) if loader else TrainedPrompts()
