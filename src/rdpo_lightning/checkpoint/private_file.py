"""The part of an export that is never published: its training prompts, and a local reference's path."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ..data.trained_prompts import TrainedPrompts
from ..errors import InputError

# huggingface_hub skips this directory in every upload, and refuses to commit a file in it.
PRIVATE_FILE = Path(".cache/huggingface/rdpo.safetensors")


def write_private_file(
    directory: Path, reference: str | None, trained_prompts: TrainedPrompts | None
) -> None:
    path = directory / PRIVATE_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    (path.parent / ".gitignore").write_text("*\n")
    tensors = {"prompt_hashes": trained_prompts.hashes} if trained_prompts else {}
    fields = {"reference": reference, "is_complete": bool(trained_prompts and trained_prompts.is_complete)}
    path.write_bytes(save(tensors, {"fields": json.dumps(fields)}))


def read_private_file(directory: Path) -> tuple[str | None, TrainedPrompts | None]:
    """Return the reference and the training prompts of an export. Each is None if it is not recorded."""
    path = directory / PRIVATE_FILE
    if not path.is_file():
        return None, None
    try:
        with safe_open(path, "np") as file:
            fields = json.loads(file.metadata()["fields"])
            if not file.keys():
                return fields["reference"], None
            return fields["reference"], TrainedPrompts(
                file.get_tensor("prompt_hashes"), fields["is_complete"]
            )
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
