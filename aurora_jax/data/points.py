"""From the order in which a file stores its points to the order of a `Grid`, by coordinates."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from aurora_jax.errors import UserError
from aurora_jax.grid import TOLERANCE, Grid

Placement = Callable[[np.ndarray, np.ndarray], None]
"""Writes a stored field into an array on a grid."""


class Regridding(NamedTuple):
    method: str
    vector: bool = False
    """Whether the field is a wind component, which has no single value at a pole."""
    holes_expected: bool = False
    """Whether to leave NaN out of each average. Otherwise it spreads, to be refused."""
    least_known: float = 0.0
    """The share of an average's weight that must be known. One half keeps a coast where it is."""
    angle: bool = False
    """Whether the field is a direction in degrees, which is averaged as a unit vector."""


@dataclasses.dataclass(frozen=True, eq=False)
class Points:
    """Latitudes and longitudes in stored order. `of` gives one object for equal coordinates."""

    lat: np.ndarray
    lon: np.ndarray

    @staticmethod
    def of(lat: np.ndarray, lon: np.ndarray) -> "Points":
        return _points(_degrees(lat).tobytes(), _degrees(lon).tobytes())

    @functools.cached_property
    def grid(self) -> Grid:
        # A column repeated at 360° falls away here.
        return Grid.of(np.unique(self.lat)[::-1], np.unique(self.lon))


@functools.lru_cache(maxsize=64)
def _points(lat: bytes, lon: bytes) -> Points:
    wrapped = np.round(np.frombuffer(lon) % 360, 8)
    return Points(np.frombuffer(lat), np.where(wrapped > 360 - TOLERANCE / 10, 0.0, wrapped))


def _degrees(values: np.ndarray) -> np.ndarray:
    """Coordinates as they were meant: 0.1 in single precision is 0.1."""
    if values.dtype == np.float32:
        values = _without_drift(values.astype(str).astype(float))
    return np.round(values.astype(float), 8) + 0.0


def _without_drift(axis: np.ndarray) -> np.ndarray:
    """NumPy's `arange` in single precision repeats the first step's rounding, up to 0.02° round the globe."""
    if len(axis) < 3:
        return axis
    count, step = np.arange(len(axis)), (axis[-1] - axis[0]) / (len(axis) - 1)
    is_even = np.abs(axis[0] + count * step - axis).max() < 1e-4
    return axis[0] + count * step.round(2) if is_even and abs(step - step.round(2)) < 2e-5 else axis


def between_poles(rows: int, columns: int) -> Grid:
    """The global grid of cells of equal height whose outermost edges are the poles, as Swift's is."""
    return Grid.of(np.linspace(90, -90, 2 * rows + 1)[1::2], np.linspace(0, 360, columns, endpoint=False))


def wraps(grid: Grid) -> bool:
    """Whether the columns go all the way round."""
    gaps = np.diff(grid.lon, append=grid.lon[0] + 360)
    return len(gaps) > 2 and bool(gaps.max() < 1.5 * np.median(gaps))


def unwrapped(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """The columns from west to east, and their longitudes, which pass 360° in a region across 0°."""
    gaps = np.diff(grid.lon, append=grid.lon[0] + 360)
    first = 0 if wraps(grid) else (int(gaps.argmax()) + 1) % len(gaps)
    columns = np.roll(np.arange(len(gaps)), -first)
    return columns, grid.lon[columns] + 360 * (columns < first)


@functools.lru_cache(maxsize=256)
def placement(points: Points, grid: Grid, regrid: Regridding | None = None) -> Placement:
    """How to put stored fields on a grid: by picking its points, or by the regridding method named."""
    selection = _selection(points, grid)
    # Picking every tenth point is bilinear interpolation, but it does not conserve anything.
    if selection and (regrid is None or regrid.method != "conservative" or _neighbours(points.grid, grid)):
        return selection
    if regrid is None:
        raise UserError(
            f"it is on {points.grid}, which lacks points of {grid}. "
            "Regrid it with --regrid conservative or --regrid bilinear."
        )
    from aurora_jax.data.regridding import regridder

    own, convert = placement(points, points.grid), regridder(points.grid, grid, regrid)

    def place(values: np.ndarray, out: np.ndarray) -> None:
        ordered = np.empty(points.grid.shape, np.float32)
        own(values, ordered)
        out[...] = convert(ordered)

    return place


def _neighbours(stored: Grid, grid: Grid) -> bool:
    """Whether a grid that is part of another has the same spacing."""
    pairs = (stored.lat, grid.lat), (stored.lon, grid.lon)
    return all(len(b) < 2 or np.abs(np.diff(b)).min() < 1.5 * np.abs(np.diff(a)).min() for a, b in pairs)


@functools.lru_cache(maxsize=256)
def _selection(points: Points, grid: Grid) -> Placement | None:
    rows, columns = _positions(points.lat, grid.lat), _positions(points.lon, grid.lon)
    if rows is None or columns is None:
        return None
    blocks = list(itertools.product(_runs(rows), _runs(columns)))

    def place(values: np.ndarray, out: np.ndarray) -> None:
        if len(blocks) > 16:
            out[...] = values[np.ix_(rows, columns)]
            return
        for (to_rows, from_rows), (to_columns, from_columns) in blocks:
            out[to_rows, to_columns] = values[from_rows, from_columns]

    return place


def _positions(stored: np.ndarray, wanted: np.ndarray) -> np.ndarray | None:
    order = np.argsort(stored, kind="stable")
    positions = order[np.searchsorted(stored[order], wanted - TOLERANCE).clip(max=len(stored) - 1)]
    return positions if np.abs(stored[positions] - wanted).max() <= TOLERANCE else None


def _runs(positions: np.ndarray) -> list[tuple[slice, slice]]:
    """Evenly spaced stretches as (target, origin) slices, which copy far faster than lists of indices."""
    runs, start, listed = [], 0, positions.tolist()
    while start < len(listed):
        end = start + 1
        step = (listed[end] - listed[start] or 1) if end < len(listed) else 1
        while end < len(listed) and listed[end] - listed[end - 1] == step:
            end += 1
        stop = listed[end - 1] + step
        runs.append((slice(start, end), slice(listed[start], stop if stop >= 0 else None, step)))
        start = end
    return runs
