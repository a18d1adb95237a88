"""Where a forecast is saved: on the whole grid, in a region, or at named points."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.data import angles
from aurora_jax.data.points import unwrapped, wraps
from aurora_jax.errors import UserError
from aurora_jax.forecast.options import Options
from aurora_jax.grid import TOLERANCE, Grid
from aurora_jax.verify.regions import Region, parse_region
from aurora_jax.verify.tables import numbers, read_table

_LATITUDE = {"standard_name": "latitude", "units": "degrees_north"}
_LONGITUDE = {"standard_name": "longitude", "units": "degrees_east"}


class Box:
    """The grid's cells within a region. Across 0°, western longitudes are negative, so that all rise."""

    dims: tuple[str, ...] = ("latitude", "longitude")

    def __init__(self, grid: Grid, region: Region) -> None:
        if not region.overlaps(grid):
            raise UserError(f"The region has no point of {grid}. Choose a larger one.")
        rows, columns = np.flatnonzero(region.rows(grid)), np.flatnonzero(region.columns(grid))
        west = region.west % 360
        lon = grid.lon[columns]
        if west + region.width >= 360 and west:
            lon = np.where(lon >= west - TOLERANCE, lon - 360, lon)
        self._rows, self._columns = slice(rows[0], rows[-1] + 1), columns[np.argsort(lon)]
        self._whole_rows = np.array_equal(self._columns, np.arange(grid.shape[1]))
        self.shape: tuple[int, ...] = (len(rows), len(columns))
        self.coordinates: dict[str, Any] = {
            "latitude": ("latitude", grid.lat[rows], _LATITUDE),
            "longitude": ("longitude", np.sort(lon), _LONGITUDE),
        }

    def take(self, channel: Channel, fields: np.ndarray) -> np.ndarray:
        rows = fields[..., self._rows, :]
        return rows if self._whole_rows else rows[..., self._columns]


class Points:
    """Named places, each interpolated bilinearly between the four cells around it."""

    dims: tuple[str, ...] = ("point",)

    def __init__(self, grid: Grid, places: Mapping[str, tuple[float, float]]) -> None:
        lat, lon = np.array(list(places.values()), float).reshape(-1, 2).T
        row_height = np.abs(np.diff(grid.lat)).max() + TOLERANCE
        columns, around = unwrapped(grid)
        if wraps(grid):
            around = np.append(around, around[0] + 360)
        east = (lon - around[0] + TOLERANCE) % 360 + around[0] - TOLERANCE
        # The row that is cropped off, at the south pole, counts as inside.
        inside = (np.abs(lat) <= 90) & (np.abs(lon) <= 360) & (east <= around[-1] + TOLERANCE)
        inside &= (lat <= grid.lat[0] + row_height) & (lat >= grid.lat[-1] - row_height)
        if not inside.all():
            name = list(places)[inside.argmin()]
            raise UserError(f"The point {name!r} at {places[name]} is outside {grid}. Give latitude first.")
        self._row, self._south = _split(np.interp(-lat, -grid.lat, np.arange(grid.shape[0])))
        self._column, self._east = _split(np.interp(east, around, columns[0] + np.arange(len(around))))
        self.shape: tuple[int, ...] = (len(lat),)
        self.coordinates: dict[str, Any] = {
            "point": ("point", np.array(list(places), object)),
            "latitude": ("point", lat, _LATITUDE),
            "longitude": ("point", lon, _LONGITUDE),
        }

    def take(self, channel: Channel, fields: np.ndarray) -> np.ndarray:
        """Cells with no value, as on land beside a buoy, are left out. Directions add as vectors."""
        rows, columns = fields.shape[-2:]
        pair = np.arange(2)[:, None]
        down, across = np.minimum(self._row + pair, rows - 1), (self._column + pair) % columns
        corners = fields[..., down[:, None], across]  # [..., north and south, west and east, point]
        known = ~np.isnan(corners)
        is_angle = variables.lookup(channel).is_angle
        values = self._between(np.where(known, angles.unit_vectors(corners) if is_angle else corners, 0))
        with np.errstate(invalid="ignore"):
            values /= self._between(known.astype(float))
        return (angles.direction(values) if is_angle else values).astype(np.float32)

    def _between(self, corners: np.ndarray) -> np.ndarray:
        west, east = np.moveaxis(corners, -2, 0)
        north, south = np.moveaxis(west + self._east * (east - west), -2, 0)
        return north + self._south * (south - north)


Place = Box | Points


def _split(position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return position.astype(int), position % 1


def find_place(grid: Grid, options: Options) -> Place:
    if options.points is not None:
        if options.region is not None:
            raise UserError("Give either --region or --points, not both.")
        return Points(grid, _named_places(options.points))
    if options.region is None:
        return Box(grid, Region())
    text = options.region if isinstance(options.region, str) else ",".join(map(str, options.region))
    return Box(grid, parse_region(text)[1])


def _named_places(
    points: str | os.PathLike[str] | Iterable[str] | Mapping[str, tuple[float, float]],
) -> dict[str, tuple[float, float]]:
    if isinstance(points, Mapping):
        texts = (f"{name}={','.join(map(str, np.ravel(place)))}" for name, place in points.items())
        listed = [_read_point(text) for text in texts]
    else:
        entries = [points] if isinstance(points, str | os.PathLike) else points
        listed = [point for entry in entries for point in _read_entry(str(entry))]
    places: dict[str, tuple[float, float]] = {}
    for name, place in listed:
        if not np.array_equal(places.setdefault(name, place), place, equal_nan=True):
            raise UserError(f"Two different points are named {name!r}. Give each a name of its own.")
    if not places:
        raise UserError("--points lists no point. Give a name, a latitude and a longitude for each.")
    return places


def _read_entry(text: str) -> list[tuple[str, tuple[float, float]]]:
    if (path := Path(text).expanduser()).is_file():
        return _read_file(path)
    return [_read_point(text)]


def _read_point(text: str) -> tuple[str, tuple[float, float]]:
    name, _, place = text.rpartition("=")
    try:
        north, east = place.split(",")
        lat, lon = _degrees(north, "NS"), _degrees(east, "EW")
    except ValueError:
        raise UserError(
            f"{text!r} is neither a file nor a point. Give a CSV file, or NAME=LATITUDE,LONGITUDE such as "
            "Oslo=59.9,10.7."
        ) from None
    return name.strip() or place, (lat, lon)


def _degrees(text: str, hemispheres: str) -> float:
    """An angle with a sign, or with the letter of its hemisphere, as in 77°W."""
    number = text.strip().upper()
    if number[-1:] not in tuple(hemispheres):
        return float(number.removesuffix("°"))
    return abs(float(number[:-1].strip("° "))) * (1 if number[-1] == hemispheres[0] else -1)


def _read_file(path: Path) -> list[tuple[str, tuple[float, float]]]:
    labels = (
        "name",
        "station_name",
        "point",
        "station",
        "city",
        "place",
        "site",
        "location",
        "station_id",
        "id",
    )
    refusals = []
    for lat, lon in ((a, b) for a in ("latitude", "lat") for b in ("longitude", "lon", "long", "lng")):
        try:
            table = read_table(path, (lat, lon), labels, "a list of points")
        except UserError as refusal:
            refusals.append(refusal)
            continue
        table = table[(table != "").any(axis=1)]
        if (unplaced := (table[[lat, lon]] == "").any(axis=1)).any():
            raise UserError(
                f"Line {unplaced.idxmax()} of {path} lacks a latitude or a longitude. Complete it."
            )
        places = list(zip(numbers(table[lat], path), numbers(table[lon], path), strict=True))
        names = next((table[label] for label in labels if label in table), [""] * len(table))
        return [
            (name or "{:g},{:g}".format(*place), place) for name, place in zip(names, places, strict=True)
        ]
    raise next((refusal for refusal in refusals if "no header" not in str(refusal)), refusals[0])
