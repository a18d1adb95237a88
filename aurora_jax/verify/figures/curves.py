"""Scores against lead, and rank histograms."""

import re
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from aurora_jax.verify.figures.style import GREY, INK, colour, lead_axis, panels, shared_legend, styled

_MARKERS = "osD^vPX"

Lines = Mapping[str, np.ndarray]
"""Values by the label of their line."""


@styled
def lead_curves(
    hours: np.ndarray, lines: Mapping[tuple[str, str], Lines], ideal: float | None = None, baseline: str = ""
) -> Figure:
    """A panel for each (title, units). `ideal` is marked, the `baseline` dashed, and a median dotted."""
    figure, axes = panels(len(lines))
    families = {label: re.sub(" (mean|median)$", "", label) for curves in lines.values() for label in curves}
    order = list(dict.fromkeys(families.values()))
    for panel, ((title, units), curves) in zip(axes, lines.items(), strict=True):
        for label, values in curves.items():
            known = np.isfinite(values)
            if known.any():
                panel.plot(
                    hours[known],
                    values[known],
                    ":" if label.endswith(" median") else "--" if label == baseline else "-",
                    marker="o" if known.sum() <= 20 else "",
                    markersize=3,
                    color=GREY if label == baseline else colour(order.index(families[label])),
                    label=label,
                )
        if ideal is not None:
            panel.axhline(ideal, color=INK, linewidth=0.7)
        if 0 <= panel.dataLim.ymin < np.inf:
            panel.set_ylim(0, 1.06 * panel.dataLim.ymax or 1)
        panel.set(title=title, ylabel=units)
        panel.set_xlim(left=0)
        lead_axis(panel, hours)
    shared_legend(figure)
    return figure


@styled
def cost_points(
    costs: Mapping[str, float],
    errors: Mapping[tuple[str, str], Mapping[str, float]],
    axis: str,
    baseline: str,
) -> Figure:
    """A panel for each (title, units), with a point for each forecast that has a cost, coloured as above."""
    figure, axes = panels(len(errors), max(len(errors) // 2, 2))
    ticks = sorted(set(costs.values()))
    for panel, ((title, units), values) in zip(axes, errors.items(), strict=True):
        for index, (label, error) in enumerate(values.items()):
            if label in costs:
                shade = GREY if label == baseline else colour(index)
                panel.plot(costs[label], error, _MARKERS[index % len(_MARKERS)], color=shade, label=label)
        panel.set(
            title=title, xlabel=axis, ylabel=units, xscale="log", xlim=(ticks[0] / 1.5, ticks[-1] * 1.5)
        )
        panel.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        panel.minorticks_off()
        panel.margins(y=0.15)
        panel.grid(True)
    shared_legend(figure)
    return figure


@styled
def rank_histograms(histograms: Mapping[str, Lines], columns: int = 3) -> Figure:
    """A panel for each title. Ranks run from 0 to 1 and heights average 1, whatever the size."""
    figure, axes = panels(len(histograms), columns, (9.9 / columns, 2.3))
    order = list(dict.fromkeys(label for counts in histograms.values() for label in counts))
    for panel, (title, counts) in zip(axes, histograms.items(), strict=True):
        for label, values in counts.items():
            if (total := values.sum()) > 0:
                edges, heights = np.linspace(0, 1, len(values) + 1), values * len(values) / total
                shade = colour(order.index(label))
                panel.stairs(heights, edges, fill=True, color=shade, alpha=0.18)
                panel.step(edges, np.r_[heights[0], heights], color=shade, label=label, linewidth=1.4)
        panel.axhline(1, color=INK, linewidth=0.7)
        panel.set(title=title, xlabel="Normalised rank", xlim=(0, 1), ylim=(0, max(panel.get_ylim()[1], 2)))
        panel.xaxis.set_major_locator(MaxNLocator(2))
        if panel.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            panel.set_ylabel("Relative frequency")
    shared_legend(figure)
    return figure
