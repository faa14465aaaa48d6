"""The gridworld study: runs the experiments, and writes their tables and plots."""

import math
from pathlib import Path

from ..errors import require
from ..reports.progress import Progress
from ..storage.outputs import Outputs
from .environment import Gridworld
lazy from ..reports.pages import render_png
lazy from ..reports.tables import render_markdown
lazy from . import plots
lazy from .experiments import METHODS_DESCRIPTION, GridworldExperiments

_MAX_SEEDS = 10_000
_TITLE = "# Gridworld study"
_TABLE_NOTE = (
    "A violation is a risky action that fails, and TV is the total variation distance from the oracle, the\n"
    "optimal policy for the true rewards. ± is a 95% interval. The report defines each method."
)


def gridworld_study(
    output: Path, seeds: int = 200, beta: float = 0.5, environment: Gridworld | None = None
) -> None:
    """Compare DPO and Robust DPO in closed form, in the gridworld and in random environments.

    Args:
        output: Write report.md, its plots and a CSV file of each table to this directory.
        seeds: Sample this many data sets for each estimate.
        beta: Set β, the strength of the KL penalty toward the uniform reference policy.
        environment: Change the gridworld's size, rewards or sampling.
    """
    require(2 <= seeds <= _MAX_SEEDS, f"--seeds must be between 2 and {_MAX_SEEDS:,}, got {seeds}")
    require(0 < beta < math.inf, f"--beta must be a finite number above 0, got {beta}")
    output_directory = Path(output).expanduser()
    experiments = GridworldExperiments(environment or Gridworld(), seeds, beta)
    # Each section is (stem of its output files, experiment, plot function).
    sections = [
        ("methods", experiments.compare_methods, None),
        (
            "risky_actions",
            experiments.measure_risky_actions,
            lambda table: plots.plot_risky_actions(table, experiments.compute_margins()),
        ),
        ("kappa_scaling", experiments.measure_kappa_scaling, plots.plot_kappa_scaling),
        ("sample_complexity", experiments.measure_sample_complexity, plots.plot_sample_complexity),
        ("coverage", experiments.measure_coverage, plots.plot_coverage),
        ("risky_rewards", experiments.sweep_risky_rewards, plots.plot_risky_rewards),
        ("regimes", experiments.compare_regimes, plots.plot_regimes),
    ]
    file_names = ["report.md"]
    for name, _, plot_table in sections:
        file_names += [f"{name}.csv", f"{name}.png"] if plot_table else [f"{name}.csv"]
    paths = [output_directory / file_name for file_name in file_names]
    has_earlier_run = paths[0].is_file() and paths[0].read_bytes().startswith(_TITLE.encode())
    outputs = Outputs("study gridworld", paths, has_earlier_run=has_earlier_run)
    paragraphs = [
        _TITLE,
        METHODS_DESCRIPTION,
        f"Each value is a mean over {seeds} sampled data sets at β = {beta:g}, and ± is its 95% interval.",
    ]
    summaries, contents = {}, {}
    for name, run_experiment, plot_table in Progress(sections, desc="Study", unit="experiments"):
        result = run_experiment()
        contents[f"{name}.csv"] = result.table.to_csv(index=False).encode()
        paragraphs += [f"## {result.title}", result.caption]
        if plot_table is not None:
            contents[f"{name}.png"] = render_png(plot_table(result.table), dpi=120)
            paragraphs.append(f"![{result.title}]({name}.png)")
        summaries[name] = render_markdown(result.summary)
        paragraphs.append(summaries[name])
    outputs.write(contents | {"report.md": ("\n\n".join(paragraphs) + "\n").encode()})
    print(f"{summaries['methods']}\n\n{_TABLE_NOTE}\nThe full report is {output_directory / 'report.md'}")
