"""Pictures of one variable of one forecast: what `aurora-jax plot` draws.

>>> view = View.open("forecast.zarr", "msl", truth="era5.nc")
>>> plume(view, "51.5N,0.1W").savefig("london.png")
"""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from PIL import Image

from aurora_jax.channels import Channel
from aurora_jax.data import ForecastSource, Source, open_sources
from aurora_jax.data.opening import Sources
from aurora_jax.data.points import wraps
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.times import HOUR, describe_times, format_duration, format_time
from aurora_jax.verify import regions
from aurora_jax.verify.alignment import covered_part, east_of, spacing
from aurora_jax.verify.figures import fields, labels, maps, series
from aurora_jax.verify.figures.style import styled
from aurora_jax.verify.hindsight import Hindsight
from aurora_jax.verify.inputs import chosen_leads, chosen_starts, describe_leads, one_channel
from aurora_jax.verify.naming import one_forecast
from aurora_jax.verify.regions import Region
from aurora_jax.verify.workers import Workers

_STORM_TRACK = Region(30, 60)
_FRAME_MILLISECONDS = 200


@dataclasses.dataclass(frozen=True)
class View:
    """One variable from one start, at some leads, with the truth if there is one."""

    forecast: ForecastSource
    channel: Channel
    start: np.datetime64
    leads: np.ndarray
    grid: Grid
    members: Sequence[int] | None = None
    truth: Source | None = None
    region: Region | None = None
    leads_chosen: bool = False
    progress: bool = False

    @classmethod
    def open(
        cls,
        forecast: Sources,
        variable: str,
        *,
        truth: Sources | None = None,
        init: str | None = None,
        leads: str | None = None,
        member: int | None = None,
        region: str | None = None,
        progress: bool = False,
    ) -> Self:
        """The arguments are the options of `aurora-jax plot`. Analyses count as a forecast from `init`."""
        source = one_forecast(forecast)
        channel = one_channel(variable, source.channels)
        start = chosen_starts(source.starts, init)[0]
        if not source.leads.any():
            source = Hindsight(source, np.array([start]), source.starts[-1] - start)
        if member is not None and member not in (source.members or (0,)):
            raise UserError(f"There is no member {member}. Choose among {list(source.members) or [0]}.")
        held = source.leads[[source.has(channel, start, lead, member) for lead in source.leads]]
        if not len(held):
            raise UserError(
                f"{source.name} has no {channel} from {format_time(start)}. Choose another --init."
            )
        chosen, observed, grid = chosen_leads(held, leads), None, source.grid
        if truth is not None:
            observed = open_sources(truth, regrid="bilinear")
            if not any(observed.has(channel, time) for time in start + chosen):
                raise UserError(
                    f"{observed.name} has no {channel} at {describe_times(start + chosen)}. Give a truth "
                    "that covers the forecast, or leave --truth out."
                )
            grid = covered_part(grid, {"forecast": grid, "truth": observed.grid})
        box = None if region is None else regions.region_on(grid, region)[1]
        members = None if member is None else [member]
        return cls(source, channel, start, chosen, grid, members, observed, box, leads is not None, progress)

    @property
    def title(self) -> str:
        return labels.title(self.channel) + (f", member {self.members[0]}" if self.members else "")

    @property
    def origin(self) -> str:
        return f"from {format_time(self.start)} UTC"

    def when(self, leads: np.ndarray) -> str:
        """The time, or the stretch of time, of a map."""
        member = f"member {self.members[0]}, " if self.members else ""
        valid = " to ".join(dict.fromkeys(format_time(self.start + lead) for lead in leads[[0, -1]]))
        text = f"{member}{'mean of ' * (len(leads) > 1)}{valid} UTC"
        if isinstance(self.forecast, Hindsight):
            return text
        ahead = " to ".join(dict.fromkeys(map(format_duration, leads[[0, -1]])))
        return f"{text}\n{ahead} {self.origin}"

    def each(
        self, reduce: Callable[[np.ndarray], np.ndarray], leads: np.ndarray, grid: Grid | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """At each lead, `reduce` of the members and of the truth, both as `[member, lat, lon]`."""
        grid = grid or self.grid

        def read(lead: np.timedelta64) -> tuple[np.ndarray, np.ndarray | None]:
            members = reduce(
                self.forecast.read([self.channel], self.start, lead, self.members, grid=grid)[:, 0]
            )
            if self.truth is None:
                return members, None
            return members, reduce(
                self.truth.read([self.channel], [self.start + lead], grid=grid, missing="nan")[0]
            )

        task_bytes = 12 * (len(self.forecast.members) or 1) * int(np.prod(grid.shape))
        workers = Workers(progress=self.progress and len(leads) > 1)
        return (result for _, result in workers.map(read, leads, len(leads), "Reading", task_bytes))

    def stacked(
        self, reduce: Callable[[np.ndarray], np.ndarray], leads: np.ndarray, grid: Grid | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """`each`, with leads along a new first axis."""
        members, truth = zip(*self.each(reduce, leads, grid), strict=True)
        self.check_known(members, leads)
        return np.array(members), None if self.truth is None else np.array(truth)

    def check_known(self, values: ArrayLike, leads: np.ndarray) -> None:
        """Refuse to draw an empty figure."""
        if not np.isfinite(values).any():
            raise UserError(
                f"{self.channel} {self.origin} is blank, or has too many gaps, at {describe_leads(leads)}. "
                "Choose another --init, --lead, --member or place."
            )

    def weights(self, region: Region) -> np.ndarray:
        """Area weights `[lat, lon]` that are zero outside a region."""
        return np.outer(region.rows(self.grid) * self.grid.area_weights, region.columns(self.grid))


def _maps(view: View, members: np.ndarray, truth: np.ndarray | None) -> dict[str, xr.DataArray]:
    found = fields.summaries(members, None if truth is None else truth[0], view.channel)
    if isinstance(view.forecast, Hindsight) and "Forecast" in found:
        found = {("Analysis" if name == "Forecast" else name): values for name, values in found.items()}
    return {name: fields.labelled(values, view.grid, view.region) for name, values in found.items()}


def field_map(view: View) -> Figure:
    """The last lead, or the mean over the chosen ones. An ensemble shows as its mean and spread."""
    usual = view.leads[:1] if isinstance(view.forecast, Hindsight) else view.leads[-1:]
    leads = view.leads if view.leads_chosen else usual
    totals: list = [0.0, 0.0]
    for pair in view.each(lambda values: values / len(leads), leads):
        totals = [None if part is None else total + part for total, part in zip(totals, pair, strict=True)]
    view.check_known(totals[0].sum(axis=0), leads)
    return fields.FieldMaps(_maps(view, *totals), view.channel, view.when(leads)).figure


@styled
def animate(view: View, path: str | Path) -> None:
    """Write a GIF with a frame for each lead, on colour scales that stay fixed."""
    quiet = dataclasses.replace(view, progress=False)
    sampled = view.leads[np.unique([0, len(view.leads) // 2, len(view.leads) - 1])]
    samples = [_maps(view, *pair) for pair in quiet.each(np.asarray, sampled)]
    view.check_known([next(iter(sample.values())) for sample in samples], sampled)
    shading = fields.scales({name: np.array([s[name] for s in samples]) for name in samples[0]}, view.channel)
    chart = fields.FieldMaps(samples[0], view.channel, view.when(view.leads[:1]), shading)
    figure = chart.figure
    figure.set_dpi(100)
    canvas = FigureCanvasAgg(figure)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")

    def frames() -> Iterator[Image.Image]:
        for index, pair in enumerate(view.each(np.asarray, view.leads)):
            chart.show(_maps(view, *pair), view.when(view.leads[[index]]))
            canvas.draw()
            yield (
                Image.fromarray(np.asarray(canvas.buffer_rgba()))
                .convert("RGB")
                .quantize(method=Image.Quantize.FASTOCTREE)
            )

    later = frames()
    next(later).save(path, "GIF", save_all=True, append_images=later, duration=_FRAME_MILLISECONDS, loop=0)


def parse_place(text: str) -> tuple[float, float]:
    """Latitude and longitude from `51.5,-0.1` or `51.5N 0.1W`."""
    number = r"([-+]?\d+(?:\.\d*)?)°? ?"
    match = re.fullmatch(rf"{number}([NS]?)[,; ]+{number}([EW]?)", text.strip().upper().replace("−", "-"))
    if not match or abs(float(match[1])) > 90 or abs(float(match[3])) > 360:
        raise UserError(f"{text!r} is not a place. Write its latitude first, as in 51.5,-0.1 or 51.5N,0.1W.")
    return float(match[1]) * (-1 if match[2] == "S" else 1), float(match[3]) * (-1 if match[4] == "W" else 1)


def plume(view: View, place: str) -> Figure:
    """Every member through time at the grid point nearest a place."""
    (lat, lon), grid = parse_place(place), view.grid
    north, east = np.abs(grid.lat - lat), np.abs(east_of(grid.lon, lon))
    if north.min() > spacing(grid.lat) + 1e-3 or east.min() > spacing(grid.lon) + 1e-3:
        raise UserError(f"{place} lies outside {grid}. Choose a place within it, latitude first.")
    point = Grid.of(grid.lat[[north.argmin()]], grid.lon[[east.argmin()]])
    look = labels.look(view.channel)
    members, truth = view.stacked(lambda values: look(values[:, 0, 0]), view.leads, point)
    where = f"{maps.latitude_label(point.lat[0])} {maps.longitude_label(point.lon[0])}"
    title = f"{view.title} at {where}, {view.origin}"
    return series.plumes(view.start + view.leads, {title: (members, truth)}, look.units)


def seasonal_cycle(view: View) -> Figure:
    """Daily means over the region, or over the tropics and each hemisphere, for a long rollout or record."""
    boxes = regions.regions_on(view.grid)
    boxes.pop("global")
    boxes = {"region": view.region} if view.region else boxes
    weights, look = np.array([view.weights(box) for box in boxes.values()]), labels.look(view.channel)

    def means(values: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            total, area = (
                np.einsum("ryx,myx->rm", weights, v) for v in (np.nan_to_num(values), np.isfinite(values))
            )
            return look(total / area)

    members, truth = view.stacked(means, view.leads)
    times = view.start + view.leads
    if times[-1] - times[0] >= 10 * 24 * HOUR:
        # Days count from the first time. One with gaps is left out, as it would show the daily cycle.
        days = (times - times[0]) // (24 * HOUR)
        counts = np.bincount(days)[days]
        whole = counts >= np.median(counts)

        def daily(values: np.ndarray) -> np.ndarray:
            table = pd.DataFrame(values[whole].reshape(whole.sum(), -1))
            return table.groupby(days[whole]).mean().to_numpy().reshape(-1, *values.shape[1:])

        members, truth = daily(members), None if truth is None else daily(truth)
        times = times[0] + (np.unique(days[whole]) * 24 + 12) * HOUR
    lines = {
        f"{view.title}, {_describe(box)}": (members[:, index], None if truth is None else truth[:, index])
        for index, box in enumerate(boxes.values())
    }
    return series.plumes(times, lines, look.units)


def hovmoller(view: View) -> Figure:
    """Longitude against time, averaged over the region's latitudes (by default 30°N to 60°N).

    It shows one member, since waves cancel in a mean, as departures from its own time mean at each longitude.
    """
    if len(view.leads) < 2:
        raise UserError("A Hovmöller diagram needs two times or more. Give --lead a range, or leave it out.")
    view = dataclasses.replace(view, members=view.members or view.forecast.members[:1] or None)
    region = view.region or (_STORM_TRACK if _STORM_TRACK.overlaps(view.grid) else Region())
    weights, look = region.rows(view.grid) * view.grid.area_weights, labels.look(view.channel)

    def band(values: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return look(weights @ np.nan_to_num(values[0]) / (weights @ np.isfinite(values[0])))

    diagrams = {}
    coordinates = {"time": view.start + view.leads, "longitude": view.grid.lon}
    for name, values in zip(("Forecast", "Truth"), view.stacked(band, view.leads), strict=True):
        if values is not None:
            field = xr.DataArray(values, coordinates)[:, region.columns(view.grid)]
            diagrams[name] = maps.west_to_east(field - field.mean("time"), region.west)
    return series.hovmoller(diagrams, look.units, f"{view.title}, {_describe(region)}, {view.origin}")


def zonal_power(values: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
    """Power at zonal wavenumbers 1, 2, … of `[member, lat, lon]`, averaged over members and weighted rows.

    It sums to the mean variance along a circle of latitude. Rows with gaps are left out.
    """
    weights = row_weights * np.isfinite(values).all(axis=(0, 2))
    rows, columns = values[:, weights > 0], values.shape[-1]
    power = 2 * np.abs(np.fft.rfft(rows - rows.mean(axis=-1, keepdims=True), norm="forward")[..., 1:]) ** 2
    power[..., -1] /= 2 - columns % 2  # The shortest wave of an even grid has no twin.
    return weights[weights > 0] @ power.mean(axis=0) / (weights.sum() or np.nan)


def spectrum(view: View) -> Figure:
    """Members' zonal power spectra at up to four leads, which show whether a forecast blurs."""
    region = view.region or Region()
    if not wraps(view.grid) or region.width < 360:
        raise UserError(
            "A zonal spectrum needs whole circles of latitude. Give a global grid, and no west or east."
        )
    weights, look = region.rows(view.grid) * view.grid.area_weights, labels.look(view.channel)
    leads = view.leads[np.unique(np.linspace(0, len(view.leads) - 1, 4).round().astype(int))]
    power, truth = view.stacked(lambda values: zonal_power(values, weights) * look.factor**2, leads)
    if not (power > 0).any():
        raise UserError(f"{view.channel} does not vary with longitude, so it has no zonal spectrum.")
    lines = {format_duration(lead): values for lead, values in zip(leads, power, strict=True)}
    return series.spectra(lines, truth, look.units, f"{view.title}, {_describe(region)}, {view.origin}")


def _describe(region: Region) -> str:
    if region == Region():
        return "whole grid"
    text = f"{maps.latitude_label(region.south)} to {maps.latitude_label(region.north)}"
    sides = f", {maps.longitude_label(region.west)} to {maps.longitude_label(region.east)}"
    return text + sides if region.width < 360 else text
