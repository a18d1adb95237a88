"""Figures along time, longitude or wavenumber: plumes, Hovmöller diagrams and spectra."""

from collections.abc import Mapping

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib import dates
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from aurora_jax.verify.figures import fields, maps
from aurora_jax.verify.figures.style import BLANK, COLOURS, INK, panels, shared_legend, styled

# For ticks that are years, months, days, hours, minutes and seconds apart; then for the first of each.
_DATES = ["%Y", "%b", "%d %b", "%H:%M", "%H:%M", "%H:%M"]
_FIRST_DATES = ["%Y", "%b %Y", "%d %b", "%d %b", "%H:%M", "%H:%M"]


def _dated(axis: Axis, most: int = 13) -> None:
    locator = dates.AutoDateLocator(minticks=4, maxticks=most)
    axis.set_major_locator(locator)
    axis.set_major_formatter(
        dates.ConciseDateFormatter(locator, formats=_DATES, zero_formats=_FIRST_DATES, show_offset=False)
    )


@styled
def plumes(
    times: np.ndarray,
    lines: Mapping[str, tuple[np.ndarray, np.ndarray | None]],
    units: str,
    heading: str = "",
    columns: int = 1,
) -> Figure:
    """A panel for each title, of members `[time, member]` and perhaps the truth `[time, 1]`."""
    figure, axes = panels(len(lines), columns, (8.6 / columns**0.8, 4.2 if len(lines) == 1 else 2.3))
    blue, marker = COLOURS[0], "o" if len(times) == 1 else ""
    for panel, (title, (members, truth)) in zip(axes, lines.items(), strict=True):
        if members.shape[1] > 1:
            for low, label, alpha in ((10, "10% to 90%", 0.13), (25, "25% to 75%", 0.28)):
                band = np.percentile(members, [low, 100 - low], axis=1)
                panel.fill_between(times, *band, color=blue, alpha=alpha, linewidth=0, label=label)
            panel.plot(times, members, color=blue, linewidth=0.5, alpha=0.4, marker=marker)
        label = "Median" if members.shape[1] > 1 else "Forecast"
        panel.plot(times, np.median(members, axis=1), color=blue, linewidth=2.2, label=label, marker=marker)
        if truth is not None:
            known = np.isfinite(truth[:, 0])
            dots = "o" if known.sum() <= 60 // columns else ""
            panel.plot(times[known], truth[known, 0], color=INK, marker=dots, markersize=3, label="Truth")
        panel.set(title=title, ylabel=units)
        panel.margins(x=0)
        panel.grid(True)
        _dated(panel.xaxis, 13 if columns == 1 else 7)
    if heading:
        figure.suptitle(heading, fontweight="bold")
    shared_legend(figure)
    return figure


@styled
def hovmoller(diagrams: Mapping[str, xr.DataArray], units: str, title: str) -> Figure:
    """Fields `[time, longitude]` on one colour scale, with time running down."""
    figure, axes = panels(len(diagrams), 2, (7.5 if len(diagrams) == 1 else 4.9, 5.5))
    colours, norm = fields.scale(np.concatenate(list(diagrams.values())), "RdBu_r")
    for panel, (name, field) in zip(axes, diagrams.items(), strict=True):
        mesh = panel.pcolormesh(
            field["longitude"], field["time"], field, cmap=colours, norm=norm, rasterized=True
        )
        panel.set(title=name if len(diagrams) > 1 else "", facecolor=BLANK)
        panel.set_ylim(*sorted(axes[0].get_ylim(), reverse=True))
        maps.label_degrees(panel)
        _dated(panel.yaxis)
    figure.colorbar(
        mesh,
        ax=axes,
        label=f"Departure from the time mean, {units}".strip(", "),
        extend="both",
        aspect=35,
        pad=0.02,
    )
    figure.suptitle(title, fontweight="bold")
    return figure


@styled
def spectra(lines: Mapping[str, np.ndarray], truth: np.ndarray | None, units: str, title: str) -> Figure:
    """Mean power of `[member, wavenumber]`, darker for later lines, and each member's over the truth's."""
    figure, axes = panels(1, 1, (7.5, 4.6)) if truth is None else panels(2, 2, (4.9, 3.9))
    shades = mpl.colormaps["Blues"](np.linspace(1, 0.4, len(lines)))[::-1]
    for index, (label, power) in enumerate(lines.items()):
        wavenumbers = np.arange(1, power.shape[1] + 1)
        axes[0].loglog(wavenumbers, power.mean(axis=0), color=shades[index], label=label)
        if truth is not None:
            ratios = power / np.where(truth[index] > 0, truth[index], np.nan)
            if len(ratios) > 1:
                axes[1].plot(wavenumbers, ratios.T, color=shades[index], linewidth=0.5, alpha=0.3)
            axes[1].plot(wavenumbers, ratios.mean(axis=0), color=shades[index], zorder=3)
    axes[0].set_ylabel(f"Power ({units})²" if units else "Power")
    if truth is not None:
        axes[0].loglog(wavenumbers, np.ma.masked_invalid(truth).mean(axis=0), "--", color=INK, label="Truth")
        axes[1].axhline(1, color=INK, linestyle="--")
        axes[1].set(ylabel="Power over the truth's", xscale="log", yscale="log", xlim=axes[0].get_xlim())
        low, high = axes[1].get_ylim()
        axes[1].set_ylim(min(low, 0.5), max(high, 2))
    for panel in axes:
        panel.set_xlabel("Zonal wavenumber")
        panel.xaxis.set_major_formatter("{x:g}")
        panel.xaxis.set_minor_formatter("")
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_locator(LogLocator(subs=(2, 5)))
        panel.yaxis.set_minor_formatter("{x:g}" if np.ptp(np.log10(panel.get_ylim())) < 2.5 else "")
        panel.grid(True)
    axes[0].legend()
    figure.suptitle(title, fontweight="bold")
    return figure
