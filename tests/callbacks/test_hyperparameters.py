"""With any logger, the hyperparameters are logged, and the run's files are under its root directory."""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest
import yaml
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from support.command_line import run_on_cpu

from rdpo_lightning import Lora
from rdpo_lightning.errors import InputError


@pytest.fixture
def fit_with_logger(policy, data_path):
    """Return a function that runs `rdpo fit`, and checks that its files are in one directory under `root`."""

    def fit(class_name, **arguments):
        logger = {"class_path": class_name, "init_args": arguments}
        Path("logger.yaml").write_text(yaml.safe_dump({"trainer": {"logger": logger}}))
        run_on_cpu(
            f"fit --model.policy {policy} --model.objective dpo --data.path {data_path} --config logger.yaml "
            "--trainer.default_root_dir root"
        )
        (config_path,) = Path().rglob("config.yaml")
        run_directory = config_path.parent
        assert {path.name for path in run_directory.iterdir()} == {"config.yaml", "checkpoints", "export"}
        assert {path.parents[1] for path in Path().rglob("*.ckpt")} == {run_directory}
        return run_directory

    return fit


@pytest.fixture
def mlflow_server():
    """An MLflow tracking server on the loopback interface, which keeps the logged `parameters`."""

    class RequestHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            server.parameters |= {entry["key"]: entry["value"] for entry in body.get("params", [])}
            run_info = {"run_id": "abc", "experiment_id": "7", "user_id": "user", "status": "RUNNING"}
            experiment = {"experiment_id": "7", "lifecycle_stage": "active"}
            response = {"experiment": experiment, "run": {"info": run_info}, "run_info": run_info}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(response).encode())

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        server.parameters = {}
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_tensorboard_gets_resolved_values(fit_module, policy):
    logger = TensorBoardLogger("logs")
    options = {"objective": "rdpo", "lora": Lora(r=4), "learning_rate": None}
    fit_module(options, trainer={"logger": logger, "max_steps": 1})
    logged = yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())
    assert {"policy": policy, "beta": 0.1, "learning_rate": 1e-4, "batch_size": 4}.items() <= logged.items()
    assert (logged["lora"]["r"], logged["uncertainty"]["options"]["alpha"]) == (4, 0.2)


def test_wandb_offline(fit_with_logger, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_CONSOLE", "off")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    for name in ("exit", "excepthook"):  # The client replaces them for the rest of the process.
        monkeypatch.setattr(sys, name, getattr(sys, name))
    import wandb

    # The test needs no system metrics or machine description.
    wandb.setup(wandb.Settings(x_disable_meta=True, x_disable_stats=True, x_disable_machine_info=True))
    try:
        assert fit_with_logger("WandbLogger", project="project", id="abc") == Path("root/project/abc")
        assert (wandb.run.config["beta"], wandb.run.config["objective"]["name"]) == (0.1, "dpo")
    finally:
        wandb.teardown()


def test_remote_mlflow(fit_with_logger, mlflow_server, monkeypatch):
    url = f"http://127.0.0.1:{mlflow_server.server_port}"
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url)  # The client sets it, and this restores it.
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert fit_with_logger("MLFlowLogger", tracking_uri=url) == Path("root/7/abc")
    assert {"beta": "0.1", "objective/name": "dpo"}.items() <= mlflow_server.parameters.items()


def test_url_as_root_is_refused(fit_module, policy, data_path):
    url = "memory://run"
    with pytest.raises(InputError, match="default_root_dir must be a local or mounted path"):
        fit_module(trainer={"default_root_dir": url})
    with pytest.raises(SystemExit, match="default_root_dir must be a local or mounted path"):
        run_on_cpu(f"fit --model.policy {policy} --data.path {data_path} --trainer.default_root_dir {url}")
    assert not list(Path().glob("*:"))


def test_url_as_checkpoint_directory_is_refused(fit_module):
    with pytest.raises(InputError, match="dirpath must be a local or mounted path"):
        fit_module(trainer={"callbacks": [ModelCheckpoint("memory://run")], "enable_checkpointing": True})
