"""Maps of fields: a forecast, its spread, the truth and the error, side by side."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.colors import Normalize
from matplotlib.contour import ContourSet
from matplotlib.ticker import MaxNLocator

from aurora_jax.channels import Channel
from aurora_jax.data import angles
from aurora_jax.grid import Grid
from aurora_jax.variables import lookup
from aurora_jax.verify.figures import labels, maps
from aurora_jax.verify.figures.style import panels, styled
from aurora_jax.verify.regions import Region

SPREAD, TRUTH, ERROR = "Ensemble spread", "Truth", "Forecast minus truth"


def summaries(members: np.ndarray, truth: np.ndarray | None, channel: Channel) -> dict[str, np.ndarray]:
    """The fields worth a map, by title and in the units of charts, from `members: [member, lat, lon]`."""
    look, is_angle = labels.look(channel), lookup(channel).is_angle
    mean = angles.mean(members) if is_angle else members.mean(axis=0, dtype=float)
    fields = {"Ensemble mean" if len(members) > 1 else "Forecast": look(mean)}
    if len(members) > 1:
        fields[SPREAD] = (angles.unwrap(members) if is_angle else members).std(axis=0, ddof=1) * look.factor
    if truth is not None:
        error = angles.difference(mean, truth) if is_angle else mean - truth
        fields |= {TRUTH: look(truth), ERROR: error * look.factor}
    return {name: fields[name] for name in sorted(fields, key=lambda name: name in (SPREAD, ERROR))}


def labelled(values: np.ndarray, grid: Grid, region: Region | None = None) -> xr.DataArray:
    """A field `[lat, lon]` with its coordinates, west to east, and cut to the region."""
    field = xr.DataArray(values, {"latitude": grid.lat, "longitude": grid.lon})
    if region is None:
        return maps.west_to_east(field)
    return maps.west_to_east(field[region.rows(grid), region.columns(grid)], region.west)


class Scale(NamedTuple):
    colours: str
    norm: Normalize


def scale(values: np.ndarray, colours: str, from_zero: bool = False) -> Scale:
    """A colour scale that a few extreme points do not stretch. A diverging one is centred on zero."""
    if colours == labels.COMPASS:
        return Scale(colours, Normalize(0, 360))
    finite = values[np.isfinite(values)]
    low, high = np.percentile(finite, [0.2, 99.8]) if finite.size else (0.0, 0.0)
    if low == high and finite.size:
        low, high = finite.min(), finite.max()
    if colours == "RdBu_r":
        high = max(-low, high) or 1.0
        low = -high
    low = 0.0 if from_zero else low
    return Scale(colours, Normalize(low, high if high > low else low + 1))


def scales(fields: Mapping[str, np.ndarray], channel: Channel) -> dict[str, Scale]:
    """A scale for each of `summaries`. The forecast and the truth share one."""
    states = np.stack([values for name, values in fields.items() if name not in (SPREAD, ERROR)])
    result = dict.fromkeys(fields, scale(states, labels.look(channel).colours))
    if SPREAD in fields:
        result[SPREAD] = scale(fields[SPREAD], "PuBuGn", from_zero=True)
    if ERROR in fields:
        result[ERROR] = scale(fields[ERROR], "RdBu_r")
    return result


class FieldMaps:
    """A `figure` with a map for each of `summaries`. Pressure and height get contours, as on a chart."""

    @styled
    def __init__(
        self,
        fields: Mapping[str, xr.DataArray],
        channel: Channel,
        when: str,
        shading: Mapping[str, Scale] | None = None,
    ) -> None:
        shading = shading or scales({name: field.values for name, field in fields.items()}, channel)
        first = next(iter(fields))
        shape = maps.shape(maps.box_of(fields[first]))
        stacked = len(fields) == 1 or (len(fields) == 2 and shape < 0.6)
        width = min(8.6, 7 / shape) if stacked else 5.1
        self.figure, axes = panels(len(fields), 1 if stacked else 2, (width, (width - 1.25) * shape + 0.6))
        self.figure.set_layout_engine("compressed")
        self._channel, self._images, self._contours = channel, [], list[ContourSet]()
        norm = shading[first].norm
        self._levels = MaxNLocator(12, steps=[1, 2, 4, 5, 8, 10]).tick_values(norm.vmin or 0, norm.vmax or 0)
        for panel, (name, field) in zip(axes, fields.items(), strict=True):
            self._images.append(
                maps.draw_field(panel, field, *shading[name], smooth=not lookup(channel).keeps_nan)
            )
            panel.set_title(name)
            bar = panel.inset_axes((1.02, 0, 0.025, 1))
            extend = (
                "max" if name == SPREAD else "neither" if shading[name].colours == labels.COMPASS else "both"
            )
            self.figure.colorbar(self._images[-1], cax=bar, label=labels.look(channel).units, extend=extend)
        self.title = self.figure.suptitle("", fontweight="bold")
        self.show(fields, when)

    def changing(self) -> list[Artist]:
        """What `show` changes and what lies over that, in the order of drawing."""
        layers = [(i.axes.patch, i, *i.axes.collections, *i.axes.spines.values()) for i in self._images]
        return [self.title, *itertools.chain(*layers)]

    def show(self, fields: Mapping[str, xr.DataArray], when: str) -> None:
        """Put other fields on the same maps and scales."""
        self.title.set_text(f"{labels.title(self._channel)}, {when}")
        while self._contours:
            self._contours.pop().remove()
        mean = next(iter(fields.values()))
        charted = self._channel.name == "msl" or (self._channel.name == "z" and self._channel.level)
        for image, (name, field) in zip(self._images, fields.items(), strict=True):
            image.set_data(maps.pixels(field))
            lines = mean if name == SPREAD else field
            if charted and name != ERROR and min(lines.shape) > 1 and np.isfinite(lines).any():
                x, y = lines["longitude"], lines["latitude"]
                self._contours.append(
                    image.axes.contour(x, y, lines, self._levels, colors="white", linewidths=0.6, alpha=0.8)
                )
