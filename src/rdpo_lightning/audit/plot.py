"""The plots of an audit: the distribution of its scores, and a check of its fit."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..reports.intervals import compute_binomial_interval
from ..reports.panels import PALETTE, create_panels

if TYPE_CHECKING:
    from .audit import Audit

_PANEL_HEIGHT = 1.8


def plot_audit(audit: Audit) -> Figure:
    """Return one figure with all panels."""
    draw_functions = _select_panels(audit).values()
    figure, panels = create_panels(len(draw_functions), height=_PANEL_HEIGHT)
    for draw_panel, panel in zip(draw_functions, panels, strict=True):
        draw_panel(audit, panel)
    return figure


def plot_separate_panels(audit: Audit) -> dict[str, Figure]:
    """Return a figure for each panel, by its description, so that a narrow page can stack them."""
    figures = {}
    for description, draw_panel in _select_panels(audit).items():
        figures[description], (panel,) = create_panels(1, height=_PANEL_HEIGHT)
        draw_panel(audit, panel)
    return figures


def _select_panels(audit: Audit) -> dict[str, Callable[[Audit, Axes], None]]:
    agreement = {"Agreement with the labels against the strength of the prediction": _draw_agreement}
    if audit.labels.informative:
        return {"A histogram of the probability of a wrong label": _draw_probabilities, **agreement}
    return {"A histogram of the uncertainty": _draw_uncertainties, **agreement}


def _draw_probabilities(audit: Audit, panel: Axes) -> None:
    panel.hist(audit.pairs.p_wrong, bins=40, range=(0, 1), color=PALETTE[2])
    panel.set(xlabel="probability that the label is wrong", ylabel="number of pairs")


def _draw_uncertainties(audit: Audit, panel: Axes) -> None:
    panel.hist(audit.pairs.uncertainty, bins=40, range=(0, audit.pairs.uncertainty.max()), color=PALETTE[2])
    panel.set(xlabel="uncertainty (κ)", ylabel="number of pairs")


def _draw_agreement(audit: Audit, panel: Axes) -> None:
    predictions = audit.pairs.prediction.to_numpy()[audit.pairs.prediction.abs().argsort()]
    bins = np.array_split(predictions, min(max(len(predictions) // 100, 1), 10))
    agreement = np.array([(np.sign(values).mean() + 1) / 2 for values in bins])
    intervals = [compute_binomial_interval(*pair) for pair in zip(agreement, map(len, bins), strict=True)]
    errors = abs(np.array(intervals).T - agreement)
    panel.errorbar([abs(values).mean() for values in bins], agreement, errors, marker="o", color=PALETTE[2])
    panel.axhline(0.5, color="grey", linestyle=":", label="random guess")
    if audit.labels.informative:
        panel.axhline(1 - audit.labels.noise_rate, color=PALETTE[0], label="limit set by random flips")
    panel.set(xlabel="strength of the prediction from the other labels", ylim=(None, 1.02))
    panel.set(ylabel="fraction of labels that agree")
    panel.legend(frameon=False)
