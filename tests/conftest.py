"""Settings of the test process. The fixtures are in `support/fixtures.py`."""

import gc
import os

# These start first, so that no worker is left with a long file at the end.
SLOWEST_PATHS = (
    "tests/strategies/test_distributed",
    "tests/studies/test_study.py",
    "tests/docs/",
    "tests/test_packaging.py",
    "tests/configs/test_paper.py",
    "tests/gridworld/test_module.py",
    "tests/checkpoint/",
    "tests/models/",
    "tests/modules/",
)

# TRL imports both clients whenever they are installed.
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


def pytest_collection(session):
    """xdist's controller does not reach this hook, so it starts its workers without importing torch."""
    gc.disable()  # The imports create a million objects, which every full collection would traverse.
    session.config.pluginmanager.import_plugin("support.fixtures")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(path) for path in SLOWEST_PATHS])


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(100_000)  # The value that the `rdpo` command sets.
    gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings report frozen objects as leaks at exit.
