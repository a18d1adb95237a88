"""Pictures of one variable of one forecast: what `aurora-jax plot` draws.

>>> view = View.open("forecast.zarr", "msl", truth="era5.nc")
>>> plume(view, "51.5N,0.1W").savefig("london.png")
"""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xarray as xr
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from aurora_jax.data import angles
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.variables import lookup
from aurora_jax.verify.alignment import east_of, spacing
from aurora_jax.verify.figures import fields, labels, maps, series
from aurora_jax.verify.figures.style import laid_out, styled
from aurora_jax.verify.hindsight import Hindsight
from aurora_jax.verify.rollouts import drift, hovmoller, seasonal_cycle, spectrum
from aurora_jax.verify.view import View

__all__ = ["View", "animate", "drift", "field_map", "hovmoller", "plume", "seasonal_cycle", "spectrum"]

_FRAME_MILLISECONDS = 200


def _maps(view: View, members: np.ndarray, truth: np.ndarray | None) -> dict[str, xr.DataArray]:
    found = fields.summaries(members, None if truth is None else truth[0], view.channel)
    if isinstance(view.forecast, Hindsight) and "Forecast" in found:
        found = {("Analysis" if name == "Forecast" else name): values for name, values in found.items()}
    return {name: fields.labelled(values, view.grid, view.region) for name, values in found.items()}


def field_map(view: View) -> Figure:
    """The last lead, or the mean over the chosen ones. An ensemble shows as its mean and spread."""
    usual = view.leads[:1] if isinstance(view.forecast, Hindsight) else view.leads[-1:]
    leads = view.leads if view.leads_chosen else usual
    is_angle = lookup(view.channel).is_angle
    totals: list = [0.0, 0.0]
    for pair in view.each(angles.unit_vectors if is_angle else lambda values: values / len(leads), leads):
        totals = [None if part is None else total + part for total, part in zip(totals, pair, strict=True)]
    totals = [angles.direction(total) if is_angle and total is not None else total for total in totals]
    view.check_known(totals[0], leads)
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
    laid_out(figure)
    chart.title.set_visible(False)
    canvas.draw()
    chart.title.set_visible(True)
    background = canvas.copy_from_bbox(figure.bbox)  # Drawing its labels again would double a frame's time.

    def frames() -> Iterator[Image.Image]:
        for index, pair in enumerate(view.each(np.asarray, view.leads)):
            chart.show(_maps(view, *pair), view.when(view.leads[[index]]))
            canvas.restore_region(background)
            for artist in chart.changing():
                figure.draw_artist(artist)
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
    if lookup(view.channel).is_angle:  # Lines that pass north go on beyond 360° rather than jump.
        both = _continuous(members if truth is None else np.hstack([members, truth]))
        members, truth = both[:, : members.shape[1]], None if truth is None else both[:, -1:]
    where = f"{maps.latitude_label(point.lat[0])} {maps.longitude_label(point.lon[0])}"
    title = f"{view.title} at {where}, {view.origin}"
    return series.plumes(view.start + view.leads, {title: (members, truth)}, look.units)


def _continuous(directions: np.ndarray) -> np.ndarray:
    """`[time, line]`, each within half a turn of a mean direction that never jumps."""
    middle = np.unwrap(angles.direction(np.nansum(angles.unit_vectors(directions), axis=1)), period=360)[
        :, None
    ]
    return middle + angles.difference(directions, middle)
