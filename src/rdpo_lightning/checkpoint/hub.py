"""Uploading an export to the Hugging Face hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

lazy from huggingface_hub import HfApi
lazy from huggingface_hub.errors import RepositoryNotFoundError

from ..errors import InputError, require
from .model_card import is_local_path


@dataclass(frozen=True)
class HubRepository:
    """The model repository that receives an export.

    Attributes:
        model_id: `OWNER/NAME`, or a name in the account that is logged in.
        is_private: Whether the export must not become public.
        overwrites: Whether the repository's files may be replaced.
    """

    model_id: str
    is_private: bool = True
    overwrites: bool = False

    def check_writable(self) -> str | None:
        """Raise if an upload would publish or overwrite unasked. Return the current commit, if any."""
        with self._translate_errors():
            try:
                info = HfApi().model_info(self._full_id)
            except RepositoryNotFoundError:
                return None
        require(
            info.private or not self.is_private,
            f"{self._full_id} is public; pass --hub_private_repo false to publish the export there",
        )
        file_names = {sibling.rfilename for sibling in info.siblings or []} - {".gitattributes"}
        require(
            self.overwrites or not file_names,
            f"{self._full_id} already has files ({', '.join(sorted(file_names)[:3])}); "
            "pass another --hub_model_id, or --hub_overwrite true to replace them all",
        )
        return info.sha

    def upload(self, directory: Path) -> str:
        """Make the repository hold an export's files, except the private one, and return its URL."""
        adapter_path = directory / "adapter_config.json"
        require(
            adapter_path.is_file() or (directory / "config.json").is_file(),
            f"{directory} is not a model's export: it has no config.json or adapter_config.json",
        )
        if adapter_path.is_file() and not self.is_private:
            base_name = json.loads(adapter_path.read_bytes())["base_model_name_or_path"]
            require(
                not is_local_path(base_name),
                f"the adapter in {directory} names its base model by the local path {base_name}, so it "
                "cannot be published; merge it with --adapter, or keep --hub_private_repo true",
            )
        parent_commit, api = self.check_writable(), HfApi()
        with self._translate_errors():
            url = api.create_repo(self._full_id, private=self.is_private, exist_ok=True)
            api.upload_folder(
                repo_id=self._full_id,
                folder_path=directory,
                commit_message="Upload a model tuned with rdpo_lightning",
                ignore_patterns=[".*", "*/.*"],
                # A stale adapter or shard would be loaded together with the new model.
                delete_patterns="*" if self.overwrites else None,
                parent_commit=parent_commit,
            )
        return str(url)

    @cached_property
    def _full_id(self) -> str:
        """`whoami` also checks the token, without which a private repository would appear not to exist."""
        user_name = HfApi().whoami()["name"]
        return self.model_id if "/" in self.model_id else f"{user_name}/{self.model_id}"

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The hub client and its HTTP library share no base class.
            raise InputError(f"cannot push to {self.model_id}: {' '.join(str(error).split())}") from error
