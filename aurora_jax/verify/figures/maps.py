"""Latitude-longitude maps, with coastlines from Natural Earth (1:50 million, public domain)."""

import functools
from importlib import resources

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.image import AxesImage
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator

from aurora_jax.verify.alignment import east_of, spacing
from aurora_jax.verify.figures.style import BLANK, INK
from aurora_jax.verify.regions import Region


@functools.cache
def _rings() -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Each shore as `[point, (longitude, latitude)]`, with its least and greatest corner."""
    with resources.files(__package__).joinpath("coastlines.npz").open("rb") as file, np.load(file) as stored:
        points = stored["steps"].cumsum(axis=1).T / 100  # Stored as steps in hundredths of a degree.
        rings = np.split(points, stored["lengths"].cumsum()[:-1])
    return [(ring, ring.min(axis=0), ring.max(axis=0)) for ring in rings]


def shores(box: Region) -> list[np.ndarray]:
    """The shores that reach into a box, shifted by whole turns to its longitudes."""
    return [
        ring + np.array([turn, 0])
        for ring, (west, south), (east, north) in _rings()
        if south <= box.north and north >= box.south and max(east - west, north - south) > box.width / 700
        for turn in (-360, 0, 360, 720)
        if west + turn <= box.west + box.width and east + turn >= box.west
    ]


def draw_map(axes: Axes, box: Region, filled: bool = False) -> None:
    """Frame `axes` as a map of the box and draw its coasts, with land and sea in colour if `filled`."""
    rings = shores(box)
    if filled:
        axes.set_facecolor("#e9f2f9")
        axes.grid(True, color="white")
    if filled and rings:
        land = Path.make_compound_path(*(Path(ring, closed=True) for ring in rings))
        axes.add_artist(PathPatch(land, facecolor="#f3efe4", edgecolor="#9aa5b1", linewidth=0.5, zorder=1))
    else:
        # Antarctica's ring is closed through the pole, which is not coast.
        coasts = [ring[:-3] if ring[:, 1].min() <= -90 else ring for ring in rings]
        axes.add_collection(LineCollection(coasts, colors=INK, linewidths=0.45, zorder=2), autolim=False)
    axes.set(xlim=(box.west, box.west + box.width), ylim=(box.south, box.north))
    axes.set_aspect(stretch(box))
    label_degrees(axes)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 3, 5, 6, 10]))
    axes.yaxis.set_major_formatter(lambda lat, _: latitude_label(lat))
    axes.spines[:].set_visible(True)


def stretch(box: Region) -> float:
    """Height over width of a square degree, so that shapes are true in the middle of the map."""
    return 1 / np.cos(np.deg2rad(min(abs(box.north + box.south) / 2, 60)))


def shape(box: Region) -> float:
    """Height over width of the map."""
    return float(np.clip(stretch(box) * (box.north - box.south) / box.width, 0.15, 1.3))


def label_degrees(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 3, 5, 6, 10]))
    axes.xaxis.set_major_formatter(lambda lon, _: longitude_label(lon))


def latitude_label(lat: float) -> str:
    lat = round(float(lat), 3)
    return f"{abs(lat):g}°{'N' if lat > 0 else 'S' if lat < 0 else ''}"


def longitude_label(lon: float) -> str:
    lon = round(float(east_of(lon, 0)), 3)
    return f"{abs(lon):g}°{'E' if lon > 0 else 'W' if -180 < lon < 0 else ''}"


def west_to_east(field: xr.DataArray, west: float | None = None) -> xr.DataArray:
    """`field` with longitudes in one rising run: from `west`, from a regional grid's edge, or from 180°W."""
    lon = np.sort(field["longitude"].values % 360)
    gaps = np.diff(lon, append=lon[0] + 360)
    if gaps.max() > 1.5 * spacing(lon):
        west = float(east_of(lon[(gaps.argmax() + 1) % len(lon)], 0))
    start = (-180 if west is None else west) - 1e-6
    return field.assign_coords(longitude=(field["longitude"] - start) % 360 + start).sortby("longitude")


def box_of(field: xr.DataArray) -> Region:
    """The box that a west-to-east field's cells cover."""
    lat, lon = field["latitude"].values, field["longitude"].values
    tall, wide = (spacing(axis) / 2 or 0.5 for axis in (lat, lon))
    west = lon[0] - wide
    east = west + min(lon[-1] + wide - west, 360 - 1e-6)
    return Region(max(lat.min() - tall, -90), min(lat.max() + tall, 90), west, east)


def pixels(field: xr.DataArray) -> np.ndarray:
    """A west-to-east field on evenly spaced rows and columns, north first, which Gaussian rows are not."""
    even = {dim: np.linspace(axis[0], axis[-1], len(axis)) for dim, axis in field.indexes.items()}
    return field.sel(even, method="nearest").values


def draw_field(
    axes: Axes, field: xr.DataArray, colours: str, norm: Normalize, smooth: bool = True
) -> AxesImage:
    """Shade a west-to-east field `[latitude, longitude]` under coastlines. Where it is NaN, it is grey."""
    box, lat = box_of(field), field["latitude"].values
    half = spacing(lat) / 2 or 0.5
    extent = (box.west, box.east, lat[-1] - half, lat[0] + half)
    between = "bilinear" if smooth else "nearest"
    image = axes.imshow(
        pixels(field), colours, norm, extent=extent, interpolation=between, interpolation_stage="data"
    )
    axes.set_facecolor(BLANK)
    draw_map(axes, box)
    return image
