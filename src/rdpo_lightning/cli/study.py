"""`rdpo study NAME`."""

from argparse import ArgumentParser
from pathlib import Path

from jsonargparse import auto_cli

from ..errors import require, require_minimum
from ..gridworld.study import gridworld_study
lazy from ..studies.design import Design
lazy from ..studies.study import Study

_WORKER_MODULE = f"{__package__}.trial"
_INTERVAL_NOTE = "± is a 95% interval. It is omitted with one seed, or too few prompts or differing values."
# The option that selects runs by each of their attributes.
_FILTER_OPTIONS = {"methods": "method", "conditions": "condition", "seeds": "seed"}


def run_gridworld_study(args: list[str]) -> None:
    auto_cli(gridworld_study, args, prog="rdpo study gridworld", as_positional=False, exit_on_error=False)


def build_comparison_parser() -> ArgumentParser:
    """It is argparse's, because jsonargparse cannot pass unknown options on to `rdpo fit`."""
    parser = ArgumentParser("rdpo study compare", allow_abbrev=False, exit_on_error=False)
    parser.add_argument("file", help="Read the study from this YAML file, which must be the first argument.")
    parser.add_argument(
        "--output", type=Path, required=True, help="Write the runs and the report to this directory."
    )
    parser.add_argument(
        "-c", "--config", dest="configs", action="append", default=[], help="Apply this config to every run."
    )
    parser.add_argument(
        "--workers", type=int, default=1, help="Start this many runs at a time, which divide the CPU's cores."
    )
    for name in _FILTER_OPTIONS:
        parser.add_argument(f"--{name}", nargs="+", help=f"Run only these of the study's {name} for now.")
    return parser


def run_comparison(args: list[str]) -> None:
    config, fit_args = build_comparison_parser().parse_known_args(args)
    require_minimum("--workers", config.workers, 1)
    for name in ("seed_everything", "ckpt_path", "trainer.default_root_dir"):
        require(
            f"--{name}" not in (arg.split("=")[0] for arg in fit_args),
            f"--{name} is not allowed: the study sets it for each run",
        )
    design = Design.read(config.file, config.configs, fit_args)
    runs = design.runs
    for name, attribute in _FILTER_OPTIONS.items():
        if selected := getattr(config, name):
            allowed = list(map(str, getattr(design, name)))
            require(set(selected) <= set(allowed), f"--{name} must be among {allowed}, got {selected}")
            runs = [run for run in runs if str(getattr(run, attribute)) in selected]
    tables = Study(design, config.output, _WORKER_MODULE).run(runs, config.workers)
    print(f"{tables}\n\n{_INTERVAL_NOTE}\nThe full report is {config.output / 'report.html'}")
