"""Pictures of how a long rollout behaves: its drift, seasonal cycle, waves and spectra."""

import dataclasses

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from aurora_jax.data.points import wraps
from aurora_jax.errors import UserError
from aurora_jax.times import HOUR, format_duration
from aurora_jax.variables import lookup
from aurora_jax.verify import regions
from aurora_jax.verify.figures import labels, maps, series
from aurora_jax.verify.regions import Region
from aurora_jax.verify.view import View

_STORM_TRACK = Region(30, 60)
_SEASONAL = ("northern_hemisphere", "tropics", "southern_hemisphere")
_DAY = 24 * HOUR


def drift(view: View) -> Figure:
    """Whether a rollout stays like weather: each member's mean, variability and extremes over the region."""
    _check(view, "A drift")
    region, look = view.region or Region(), labels.look(view.channel)
    weights = view.weights(region)
    inside = weights > 0

    def measures(values: np.ndarray) -> np.ndarray:
        values = look(values.astype(float))
        mean = _area_means(values, weights[None])[0]
        variance = _area_means((values - mean[:, None, None]) ** 2, weights[None])[0]
        extremes = (end.reduce(values, (1, 2), where=inside, initial=np.nan) for end in (np.fmax, np.fmin))
        return np.array([mean, variance**0.5, *extremes])

    members, truth = view.stacked(measures, view.leads)
    days, means = view.leads / _DAY, members[:, 0].mean(axis=1)
    known = np.isfinite(means)
    slope = np.polyfit(days[known], means[known], 1)[0] if known.sum() > 1 else np.nan
    titles = (
        f"Mean: trend of {30 * slope:+.3g} {look.units} in 30 days",
        "Standard deviation over the area",
        f"Highest: at most {np.nanmax(members[:, 2]):.5g} {look.units}",
        f"Lowest: at least {np.nanmin(members[:, 3]):.5g} {look.units}",
    )
    lines = {title: (members[:, i], None if truth is None else truth[:, i]) for i, title in enumerate(titles)}
    return series.plumes(view.start + view.leads, lines, look.units, _heading(view, region), columns=2)


def seasonal_cycle(view: View) -> Figure:
    """Daily means over the region, or over each hemisphere and the tropics, for a long rollout or record."""
    _check(view, "A seasonal cycle")
    usual = [regions.NAMED[name] for name in _SEASONAL if regions.NAMED[name].overlaps(view.grid)]
    boxes = [view.region] if view.region else usual
    weights, look = np.array([view.weights(box) for box in boxes]), labels.look(view.channel)
    members, truth = view.stacked(lambda values: look(_area_means(values, weights)), view.leads)
    times = view.start + view.leads
    if times[-1] - times[0] >= 10 * _DAY and np.diff(times).min() < _DAY:
        days = (times - times[0]) // _DAY
        members, truth = _daily(members, days), None if truth is None else _daily(truth, days)
        kept = np.isfinite(members).any(axis=(1, 2))
        members, truth = members[kept], None if truth is None else truth[kept]
        times = times[0] + np.flatnonzero(kept) * _DAY + 12 * HOUR
    lines = {
        f"{view.title}, {_describe(box)}": (members[:, index], None if truth is None else truth[:, index])
        for index, box in enumerate(boxes)
    }
    return series.plumes(times, lines, look.units)


def _area_means(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`[region, member]` from `[member, lat, lon]` and `[region, lat, lon]`, leaving out what is missing.

    `einsum` starts no threads. Those of a matrix product would fight the readers' for the cores.
    """
    known = np.isfinite(values)
    total, area = (np.einsum("ryx,myx->rm", weights, v) for v in (np.where(known, values, 0), known))
    return total / np.where(area > 0, area, np.nan)


def _daily(values: np.ndarray, days: np.ndarray) -> np.ndarray:
    """Means by day. One with fewer times than most is NaN, as it would show the daily cycle."""
    known = np.isfinite(values)
    total, count = np.zeros((2, days[-1] + 1, *values.shape[1:]))
    np.add.at(total, days, np.where(known, values, 0))
    np.add.at(count, days, known)
    usual = np.median(count[count > 0]) if count.any() else 1
    return total / np.where(count >= usual, count, np.nan)


def hovmoller(view: View) -> Figure:
    """Longitude against time, averaged over the region's latitudes (by default 30°N to 60°N).

    It shows one member, since waves cancel in a mean, as departures from its own time mean at each longitude.
    """
    _check(view, "A Hovmöller diagram")
    view = dataclasses.replace(view, members=view.members or view.forecast.members[:1] or None)
    region = view.region or (_STORM_TRACK if _STORM_TRACK.overlaps(view.grid) else Region())
    weights, look = region.rows(view.grid) * view.grid.area_weights, labels.look(view.channel)

    def band(values: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            total, area = (
                np.einsum("y,yx", weights, v) for v in (np.nan_to_num(values[0]), np.isfinite(values[0]))
            )
            return look(total / area)

    coordinates = {"time": view.start + view.leads, "longitude": view.grid.lon}
    member, truth = view.stacked(band, view.leads)
    forecast = xr.DataArray(member, coordinates)
    diagrams = {"Forecast": forecast - forecast.mean("time")}
    if truth is not None:
        observed = xr.DataArray(truth, coordinates).dropna("time", how="all")
        diagrams["Truth"] = observed - observed.mean("time")
    shown = {n: maps.west_to_east(d[:, region.columns(view.grid)], region.west) for n, d in diagrams.items()}
    return series.hovmoller(shown, look.units, _heading(view, region))


def zonal_power(values: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
    """Power at zonal wavenumbers 1, 2, … of each of `[member, lat, lon]`, averaged over weighted rows.

    It sums to the mean variance along a circle of latitude. Rows with gaps are left out.
    """
    weights = row_weights * np.isfinite(values).all(axis=(0, 2))
    rows, columns = values[:, weights > 0], values.shape[-1]
    power = 2 * np.abs(np.fft.rfft(rows - rows.mean(axis=-1, keepdims=True), norm="forward")[..., 1:]) ** 2
    power[..., -1] /= 2 - columns % 2  # The shortest wave of an even grid has no twin.
    return np.einsum("y,myk->mk", weights[weights > 0], power) / (weights.sum() or np.nan)


def spectrum(view: View) -> Figure:
    """Each member's zonal power at up to four leads, which shows whether a forecast blurs or grows noise.

    A lead that the truth does not reach is set against the truth's mean spectrum over those that it does.
    """
    _check(view, "A zonal spectrum", times=1)
    region = view.region or Region()
    if not wraps(view.grid) or region.width < 360:
        raise UserError(
            "A zonal spectrum needs whole circles of latitude. Give a global grid, and no west or east."
        )
    weights, look = region.rows(view.grid) * view.grid.area_weights, labels.look(view.channel)

    def power_of(values: np.ndarray) -> np.ndarray:
        return zonal_power(values, weights) * look.factor**2

    whole_days = view.leads[view.leads % _DAY == 0 * HOUR]
    leads = _spread_over(whole_days if len(whole_days) >= 10 and not view.leads_chosen else view.leads, 4)
    power, truth = view.stacked(power_of, leads)
    if not (power > 0).any():
        raise UserError(f"{view.channel} does not vary with longitude, so it has no zonal spectrum.")
    names = [format_duration(lead) if lead < 10 * _DAY else f"day {lead / _DAY:g}" for lead in leads]
    if view.truth is not None and truth is not None:
        truth, lacking = truth[:, 0], np.isnan(truth[:, 0, 0])
        if lacking.any():
            held = view.leads[[view.truth.has(view.channel, view.start + lead) for lead in view.leads]]
            one = dataclasses.replace(view, members=view.forecast.members[:1] or None, progress=False)
            spectra = [observed for _, observed in one.each(power_of, _spread_over(held, 16))]
            truth[lacking] = np.ma.masked_invalid(np.array(spectra)).mean(axis=0).filled(np.nan)
            names = [
                name + " (against the truth's mean)" * bool(lacks)
                for name, lacks in zip(names, lacking, strict=True)
            ]
        [theirs] = view.truth.grids_of([view.channel])
        truth[:, theirs.shape[1] // 2 :] = np.nan  # A coarser truth has no such short waves.
    return series.spectra(dict(zip(names, power, strict=True)), truth, look.units, _heading(view, region))


def _spread_over(leads: np.ndarray, most: int) -> np.ndarray:
    return leads[np.unique(np.linspace(0, len(leads) - 1, most).round().astype(int))]


def _check(view: View, kind: str, times: int = 2) -> None:
    if lookup(view.channel).is_angle:
        raise UserError(f"{kind} of a direction has no meaning. Draw {view.channel} as a map or a plume.")
    if len(view.leads) < times:
        raise UserError(f"{kind} needs two times or more. Give --lead a range, or leave it out.")


def _heading(view: View, region: Region) -> str:
    return f"{view.title}, {_describe(region)}, {view.origin}"


def _describe(region: Region) -> str:
    if region == Region():
        return "whole grid"
    text = f"{maps.latitude_label(region.south)} to {maps.latitude_label(region.north)}"
    sides = f", {maps.longitude_label(region.west)} to {maps.longitude_label(region.east)}"
    return text + sides if region.width < 360 else text
