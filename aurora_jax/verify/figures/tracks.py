"""Maps of cyclone tracks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from aurora_jax.times import HOUR, format_time
from aurora_jax.verify.alignment import east_of
from aurora_jax.verify.cyclones.best_tracks import Storm
from aurora_jax.verify.figures import maps
from aurora_jax.verify.figures.style import INK, colour, panels, shared_legend, styled
from aurora_jax.verify.regions import Region

_SHAPE = 0.8
_HALO = [withStroke(linewidth=2.5, foreground="white")]


class Case(NamedTuple):
    """One storm from one start: every member's positions, and each forecast's central track by its label."""

    storm: Storm
    init: np.datetime64
    members: Mapping[str, pd.DataFrame]
    central: Mapping[str, pd.DataFrame]


def storm_name(storm: Storm) -> str:
    unnamed = storm.name.upper() in ("", "UNNAMED", "NOT_NAMED")
    return storm.sid if unnamed else f"{storm.name.title()} ({storm.sid})"


@styled
def track_maps(cases: Sequence[Case], labels: Sequence[str]) -> Figure:
    """A map for each case, with dots a day apart. `labels` fixes the order of the colours."""
    width = 8.0 if len(cases) == 1 else 4.95
    figure, axes = panels(len(cases), 2, (width, (width - 0.6) * _SHAPE + 0.55))
    for panel, case in zip(axes, cases, strict=True):
        _draw_case(panel, case, labels)
    shared_legend(figure)
    return figure


def _draw_case(axes: Axes, case: Case, labels: Sequence[str]) -> None:
    storm, init = case.storm, case.init
    origin = np.array(storm.position(init))
    origin[1] = east_of(origin[1], 0)

    def line(lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
        """Longitudes and latitudes from the start, without a jump at 180°."""
        return np.array([np.unwrap(np.r_[origin[1], lon], period=360), np.r_[origin[0], lat]])

    def daily(points: np.ndarray, hours: np.ndarray, **style: object) -> None:
        dots = np.flatnonzero(np.r_[False, (hours % 24 == 0) & (hours > 0)]).tolist()
        axes.plot(*points, marker="o", markevery=dots, markersize=5, markeredgecolor="white", **style)  # type: ignore[arg-type]

    longest = max(rows["lead_hours"].max() for rows in case.members.values())
    hours = np.arange(3.0, min(longest, (storm.times[-1] - init) / HOUR) + 1, 3)
    best = line(*storm.position(init + hours * HOUR))
    shown = [best]
    for label, rows in case.members.items():
        shade = colour(labels.index(label))
        for _, member in rows.groupby("member"):
            shown.append(line(member["latitude"].to_numpy(), member["longitude"].to_numpy()))
            axes.plot(*shown[-1], color=shade, linewidth=0.7, alpha=0.35, zorder=3)
        if len(track := case.central[label]):
            points = line(track["latitude"].to_numpy(), track["longitude"].to_numpy())
            daily(points, track["lead_hours"].to_numpy(), color=shade, linewidth=2.2, zorder=4, label=label)
    daily(best, hours, color=INK, linewidth=1.8, zorder=5, label="Best track")
    for hour, position in zip(hours, best.T[1:], strict=True):
        if hour % 24 == 0:
            text = axes.annotate(f"{hour:g} h", position, (6, -2), textcoords="offset points", fontsize=7.5)
            text.set(zorder=6, path_effects=_HALO)
    axes.plot(origin[1], origin[0], "*", color=INK, markersize=12, markeredgecolor="white", zorder=6)
    maps.draw_map(axes, _around(np.concatenate(shown, axis=1)), filled=True)
    errors = pd.DataFrame({label: t.set_index("lead_hours")["error_km"] for label, t in case.central.items()})
    if not (errors := errors[errors.index > 0].dropna()).empty:
        means = "".join(f"\n{label}: {km:.0f} km" for label, km in errors.mean().items())
        title = f"Mean error to {errors.index.max():g} h{means}"
        # A legend with no entries is a text box that finds a place clear of the tracks.
        axes.legend([], [], title=title, title_fontsize=8, frameon=True, edgecolor="none").set_zorder(7)
    axes.set_title(f"{storm_name(storm)}, from {format_time(init)} UTC")


def _around(points: np.ndarray) -> Region:
    """A box of the panels' shape around all but the most stray of `points: [(lon, lat), point]`."""
    (west, south), (east, north) = np.percentile(points, [0.5, 99.5], axis=1)
    stretch = maps.stretch(Region(south, north))
    height = min(max(north - south + 6, (east - west + 6) * _SHAPE / stretch, 14), 150)
    middle = np.clip((north + south) / 2, height / 2 - 90, 90 - height / 2)
    width = min(height * stretch / _SHAPE, 359)
    return Region(
        middle - height / 2, middle + height / 2, (west + east - width) / 2, (west + east + width) / 2
    )


@styled
def season_map(storms: Mapping[str, Sequence[Storm]]) -> Figure:
    """The best tracks of each basin, on a map that is cut through Africa, where no storm goes."""
    figure, (axes,) = panels(1, size=(9.9, 3.75))
    for index, (basin, listed) in enumerate(storms.items()):
        for storm in listed:
            lon = storm.longitudes - storm.longitudes[0] + (storm.longitudes[0] - 20) % 360 + 20
            axes.plot(lon, storm.latitudes, color=colour(index), linewidth=1.1, label=basin, zorder=3)
    maps.draw_map(axes, Region(-60, 70, 20, 380), filled=True)
    shared_legend(figure)
    return figure
