"""The gridworld study's plots, each drawn from its experiment's table."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ..reports.panels import PALETTE, create_panels
from ..reports.tables import INTERVAL_SUFFIX
from .experiments import METHODS, fit_power_law_exponent

_METHOD_COLORS = dict(zip(METHODS, PALETTE, strict=True))
_MARKERS = "os^vDx"
_MAX_STATE_TICKS = 10


def _plot_curves(panel: Axes, table: pd.DataFrame, x: str, y: str, group_by: str = "method") -> None:
    """Plot column `y` against column `x` with error bars, one curve for each value of `group_by`."""
    for index, (name, rows) in enumerate(table.groupby(group_by, sort=False)):
        panel.errorbar(
            rows[x],
            rows[y],
            yerr=rows[y + INTERVAL_SUFFIX],
            label=name,
            color=_METHOD_COLORS.get(str(name), PALETTE[index]),
            marker=_MARKERS[index],
            markersize=4,
        )
    panel.set(xlabel=x)


def plot_risky_actions(table: pd.DataFrame, margins_by_method: dict[str, tuple[NDArray, NDArray]]) -> Figure:
    """Plot the risky action's probability in each state, and a histogram of each method's margins."""
    figure, (left, right) = create_panels(2, panel_width=6)
    bin_edges = np.linspace(-3, 4, 57).tolist()
    for index, (method, (margins, counts)) in enumerate(margins_by_method.items()):
        rows = table[table.method == method]
        color = _METHOD_COLORS[method]
        bar_centers = rows.state + (index - 1.5) / 5
        half_widths = rows["probability" + INTERVAL_SUFFIX]
        left.bar(bar_centers, rows.probability, width=0.2, yerr=half_widths, color=color, label=method)
        mean = np.average(margins, weights=counts)
        standard_deviation = np.cov(margins, aweights=counts) ** 0.5
        label = f"{method}\nmean {mean:.2f}, sd {standard_deviation:.2f}"
        right.hist(
            margins, bin_edges, weights=counts, density=True, histtype="step", color=color, label=label
        )
    state_rows = table.drop_duplicates("state")
    ticks = state_rows.iloc[:: math.ceil(len(state_rows) / _MAX_STATE_TICKS)]
    tick_labels = [f"{state}\n({count})" for state, count in zip(ticks.state, ticks.N, strict=True)]
    left.set_xticks(ticks.state, tick_labels)
    left.set(xlabel="state (number of comparisons)", ylabel="probability", ylim=(0, 1))
    left.set(title="Probability of the risky action")
    right.set(xlabel="winner's implicit reward minus loser's", ylabel="density")
    right.set(title="Margins of the training comparisons")
    left.legend(ncols=2, frameon=False, loc="upper left")
    right.legend(frameon=False, loc="upper left", fontsize="small")
    return figure


def plot_kappa_scaling(table: pd.DataFrame) -> Figure:
    figure, panels = create_panels(2, sharey=True)
    table = table.sort_values("(Nλ₂)^-1/2")
    scale = table["(Nλ₂)^-1/2"]
    for panel, radius_name in zip(panels, ("calibrated", "Eq. 8"), strict=True):
        bound, max_kappa = table[f"bound, {radius_name}"], table[f"κ_max, {radius_name}"]
        panel.plot(scale, bound, color="grey", linewidth=1, label="bound of Theorem 7")
        panel.scatter(
            scale, max_kappa, s=6, c=_METHOD_COLORS["Robust DPO"], alpha=0.3, label="one state and seed"
        )
        panel.set(xlabel=r"$(N\lambda_2)^{-1/2}$", title=f"Formula for κ: {radius_name}", xlim=0)
    panels[0].set(ylabel=r"$\kappa_{\max}$", ylim=0)
    panels[0].legend(frameon=False)
    return figure


def plot_sample_complexity(table: pd.DataFrame) -> Figure:
    figure, (panel,) = create_panels(1, panel_width=6)
    _plot_curves(panel, table, "N", "TV")
    first_row = table.iloc[0]
    sample_sizes = table.N.unique()
    reference_line = 1.2 * first_row.TV * (sample_sizes / first_row.N) ** -0.5
    panel.loglog(sample_sizes, reference_line, ":", color="grey", label="slope −1/2")
    panel.set(
        xlabel="comparisons in each state, N",
        ylabel="total variation distance from the oracle",
        title="All pairs of actions are compared equally often",
    )
    handles, labels = panel.get_legend_handles_labels()
    method_labels = {
        method: f"{method}, slope {fit_power_law_exponent(rows):.2f}"
        for method, rows in table.groupby("method")
    }
    panel.legend(handles, [method_labels.get(label, label) for label in labels], frameon=False)
    return figure


def plot_coverage(table: pd.DataFrame) -> Figure:
    cases = table.sort_values("graph", kind="stable").groupby(["graph", "rewards"], sort=False)
    figure, panels = create_panels(
        table.rewards.nunique(), table.graph.nunique(), panel_width=3.2, sharex=True, sharey=True
    )
    for panel, ((graph_name, case_name), rows) in zip(panels, cases, strict=True):
        _plot_curves(panel, rows, "N", "coverage", group_by="radius")
        panel.axhline(0.95, color="grey", linestyle=":", label="target")
        panel.set(xscale="log", title=f"rewards {case_name}\n{graph_name} graph", ylabel="coverage")
        panel.set(xlabel="number of comparisons")
        panel.label_outer()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    return figure


def plot_risky_rewards(table: pd.DataFrame) -> Figure:
    figure, (panel,) = create_panels(1, panel_width=7.5)
    _plot_curves(panel, table, "risky reward", "gain")
    panel.axhline(0, color=_METHOD_COLORS["DPO"], linestyle=":", label="DPO")
    panel.set(
        xlabel="the risky action's reward", ylabel="return minus DPO's", title="Gain in return over DPO"
    )
    figure.legend(loc="outside right center", frameon=False)
    return figure


def plot_regimes(table: pd.DataFrame) -> Figure:
    figure, panels = create_panels(3, panel_width=4, sharey=True)
    for panel, (regime, rows) in zip(panels, table.groupby("regime", sort=False), strict=True):
        _plot_curves(panel, rows, "N", "regret")
        panel.set(xscale="log", yscale="log", title=regime.capitalize(), xlabel="number of comparisons")
    panels[0].set(ylabel="regret (lower is better)")
    panels[0].legend(frameon=False)
    return figure
