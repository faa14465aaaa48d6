"""`rdpo export --push_to_hub`, against a mock of the hub's API on localhost."""

import base64
import json
import shlex
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from rdpo_lightning import InputError, Lora
from rdpo_lightning.checkpoint.private_file import PRIVATE_FILE
from rdpo_lightning.cli.export import run_export

TOKEN = "mock-token"
COMMIT_ID = "a" * 40


@dataclass
class MockRepository:
    is_private: bool
    files: dict = field(default_factory=dict)


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers["Authorization"] == f"Bearer {TOKEN}":
            status_code, response = self.route_request(urlsplit(self.path).path.split("/")[2:], body)
        else:
            status_code, response = 401, {"error": "Invalid credentials"}
        self.send_response(status_code)
        if status_code == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    do_POST = do_GET

    def route_request(self, segments, body):
        repositories, repository_id = self.server.repositories, "/".join(segments[1:3])
        repository, url = repositories.get(repository_id), constants.ENDPOINT
        match segments:
            case ["whoami-v2"] | ["validate-yaml"]:
                return 200, {"name": "user"}
            case ["repos", "create"]:
                options = json.loads(body)
                repository_id = f"{options['organization']}/{options['name']}"
                repositories.setdefault(repository_id, MockRepository(options["visibility"] == "private"))
                return 200, {"url": f"{url}/{repository_id}"}
            case ["models", _, _] if repository:
                siblings = [{"rfilename": name} for name in repository.files]
                info = {"id": repository_id, "private": repository.is_private, "sha": COMMIT_ID}
                return 200, info | {"siblings": siblings}
            case ["models", _, _, "tree", _]:
                return 200, [
                    {"type": "file", "path": name, "size": 1, "oid": ""} for name in repository.files
                ]
            case ["models", _, _, "preupload", _]:
                mode = {"uploadMode": "regular", "shouldIgnore": False}
                return 200, {"files": [file | mode for file in json.loads(body)["files"]]}
            case ["models", _, _, "commit", _]:
                for operation in map(json.loads, body.splitlines()):
                    value = operation["value"]
                    if operation["key"] == "file":
                        repository.files[value["path"]] = base64.b64decode(value["content"])
                    elif operation["key"] == "deletedFile":
                        del repository.files[value["path"]]
                return 200, {"commitUrl": f"{url}/{repository_id}/commit/{COMMIT_ID}", "commitOid": COMMIT_ID}
        return 404, {"error": "Repository not found"}

    def log_message(self, *_):
        pass


@pytest.fixture
def repositories(monkeypatch):
    """The repositories of a mock hub, to which huggingface_hub sends every request."""
    with HTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.repositories = {}
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.repositories
        server.shutdown()


def read_public_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def test_export_is_uploaded_privately_without_private_file(fit_module, repositories, capsys):
    fit_module({"lora": Lora()}, trainer={"enable_checkpointing": True, "max_steps": 1})
    run_export(shlex.split("--ckpt_path . --output tuned --push_to_hub"))
    assert ("tuned" / PRIVATE_FILE).is_file()
    assert repositories == {"user/tuned": MockRepository(True, read_public_files("tuned"))}
    assert f"{constants.ENDPOINT}/user/tuned" in capsys.readouterr().out

    with pytest.raises(InputError, match="user/tuned already has files"):
        run_export(shlex.split("--ckpt_path . --output second --push_to_hub true --hub_model_id tuned"))
    assert not Path("second").exists()
    with pytest.raises(InputError, match="names its base model by the local path"):
        run_export(shlex.split("--output tuned --push_to_hub --hub_model_id public --hub_private_repo false"))
    assert list(repositories) == ["user/tuned"]


def test_existing_repository_changes_only_on_request(policy, repositories):
    repository = repositories["team/model"] = MockRepository(False, {"adapter_config.json": b"{}"})
    arguments = f"--output {policy} --push_to_hub --hub_model_id team/model".split()
    publish, overwrite = ["--hub_private_repo", "false"], ["--hub_overwrite", "true"]
    for options, message in [(overwrite, "team/model is public"), (publish, "--hub_overwrite true")]:
        with pytest.raises(InputError, match=message):
            run_export(arguments + options)
    assert repository.files == {"adapter_config.json": b"{}"}
    run_export(arguments + publish + overwrite)
    assert repository.files == read_public_files(policy)


def test_invalid_token_or_directory_is_named(policy, repositories, monkeypatch):
    with pytest.raises(InputError, match="is not a model's export"):
        run_export(shlex.split("--output . --push_to_hub"))
    monkeypatch.setenv("HF_TOKEN", "expired")
    with pytest.raises(InputError, match="cannot push to team/model: Invalid user token"):
        run_export(f"--output {policy} --push_to_hub --hub_model_id team/model".split())
    assert not repositories
