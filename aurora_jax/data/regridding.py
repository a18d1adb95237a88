"""Conservative and bilinear regridding between latitude-longitude grids.

Both are one sparse matrix for each axis, made from SciPy's linear splines. Bilinear regridding interpolates
the values. Conservative regridding interpolates their running integral, over the sine of latitude and over
longitude, and takes its differences between the edges of the new cells, which is exact.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import interpolate, sparse

from aurora_jax.data import angles
from aurora_jax.data.points import Regridding, unwrapped, wraps
from aurora_jax.errors import UserError
from aurora_jax.grid import TOLERANCE, Grid


class _Axis(NamedTuple):
    """Rising centres and the edges between them. `cells` has the position on the grid of each centre."""

    centres: np.ndarray
    edges: np.ndarray
    cells: np.ndarray


def regridder(stored: Grid, grid: Grid, how: Regridding) -> Callable[[np.ndarray], np.ndarray]:
    """A function from a field on `stored` to the field on `grid`."""
    if min(stored.shape) < 2:
        raise UserError(f"{stored} is too small to regrid.")
    rows, columns = _latitudes(stored, reach=1.01), _longitudes(stored)
    to_rows, to_columns = _latitudes(grid, reach=0.99), _longitudes(grid)
    if wraps(stored):
        around = np.concatenate([columns.centres + turn for turn in (-360, 0, 360)])
        columns = _Axis(around, _edges(around), np.tile(columns.cells, 3))
    else:
        turn = 360 * np.round((columns.centres.mean() - to_columns.centres.mean()) / 360)
        to_columns = _Axis(to_columns.centres + turn, to_columns.edges + turn, to_columns.cells)
    for axis, target in (rows, to_rows), (columns, to_columns):
        if target.centres[0] < axis.edges[0] - TOLERANCE or target.centres[-1] > axis.edges[-1] + TOLERANCE:
            raise UserError(f"it is on {stored}, which does not cover {grid}. Use data for the whole area.")

    if how.method == "conservative":
        rows, to_rows = (axis._replace(edges=np.sin(np.deg2rad(axis.edges))) for axis in (rows, to_rows))
    weigh = {"conservative": _overlaps, "bilinear": _linear, "nearest": _nearest}[how.method]
    down, across = (
        _placed(weigh(axis, target), axis, target)
        for axis, target in ((rows, to_rows), (columns, to_columns))
    )
    caps = _polar_caps(stored, grid, rows) if how.method == "bilinear" and not how.vector else []

    def apply(field: np.ndarray) -> np.ndarray:
        result = (across @ (down @ field).T).T
        for row, ring, share in caps:
            result[row] += share * (field[ring].mean() - result[row])
        return result

    def ignoring_holes(field: np.ndarray) -> np.ndarray:
        known = ~np.isnan(field)
        share = apply(known.astype(np.float32))
        share[share < how.least_known - 1e-6] = np.nan
        with np.errstate(invalid="ignore"):
            return apply(np.where(known, field, 0)) / share

    average = ignoring_holes if how.holes_expected else apply
    return (lambda field: angles.direction(average(angles.unit_vectors(field)))) if how.angle else average


def _edges(centres: np.ndarray) -> np.ndarray:
    if len(centres) == 1:
        return centres + np.array([-TOLERANCE, TOLERANCE])
    middles = (centres[1:] + centres[:-1]) / 2
    return np.concatenate([2 * centres[:1] - middles[:1], middles, 2 * centres[-1:] - middles[-1:]])


def _latitudes(grid: Grid, reach: float) -> _Axis:
    """A global grid's outermost cells extend to a pole that is within `reach` row spacings."""
    centres = grid.lat[::-1]
    edges = _edges(centres).clip(-90, 90)
    if wraps(grid) and len(centres) > 1:
        for end, inner, pole in (0, 1, -90), (-1, -2, 90):
            if abs(pole - centres[end]) < reach * abs(centres[end] - centres[inner]):
                edges[end] = pole
    return _Axis(centres, edges, np.arange(len(centres))[::-1])


def _longitudes(grid: Grid) -> _Axis:
    cells, centres = unwrapped(grid)
    return _Axis(centres, _edges(centres), cells)


def _interpolation(nodes: np.ndarray, at: np.ndarray) -> sparse.csr_array:
    knots = np.concatenate([nodes[:1], nodes, nodes[-1:]])
    return interpolate.BSpline.design_matrix(at.clip(nodes[0], nodes[-1]), knots, 1)


def _linear(axis: _Axis, target: _Axis) -> sparse.csr_array:
    return _interpolation(axis.centres, target.centres)


def _nearest(axis: _Axis, target: _Axis) -> sparse.csr_array:
    nearest = _linear(axis, target).argmax(axis=1)
    return sparse.eye_array(len(axis.centres), format="csr")[nearest]


def _overlaps(axis: _Axis, target: _Axis) -> sparse.csr_array:
    # [target edge, stored cell]: the share of the cell that lies below the edge.
    below = _interpolation(axis.edges, target.edges).toarray()[:, :0:-1].cumsum(axis=1)[:, ::-1]
    overlaps = np.diff(below, axis=0) * np.diff(axis.edges)
    return sparse.csr_array(overlaps / overlaps.sum(axis=1, keepdims=True))


def _placed(weights: sparse.csr_array, axis: _Axis, target: _Axis) -> sparse.csr_array:
    """Weights in the grids' own order, without the rounding dust through which a NaN would spread."""
    listed = weights.tocoo()
    kept = listed.data > 1e-9
    places = target.cells[listed.row[kept]], axis.cells[listed.col[kept]]
    shape = len(target.cells), axis.cells.max() + 1
    return sparse.csr_array((listed.data[kept].astype(np.float32), places), shape=shape)


def _polar_caps(stored: Grid, grid: Grid, rows: _Axis) -> list[tuple[int, int, float]]:
    """Beyond a global grid's outermost ring, a scalar tends to that ring's mean, its value at the pole."""
    caps = []
    for ring, pole, edge in (0, 90, rows.edges[-1]), (-1, -90, rows.edges[0]):
        last = stored.latitudes[ring]
        if wraps(stored) and edge == pole != last:
            shares = (grid.lat - last) / (pole - last)
            caps += [(int(row), ring, float(shares[row])) for row in np.flatnonzero(shares > 0)]
    return caps
