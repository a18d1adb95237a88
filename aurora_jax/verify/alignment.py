"""Finding the points that several grids share, whatever their order, origin or extent."""

from collections.abc import Mapping, Sequence

import numpy as np

from aurora_jax.channels import Channel
from aurora_jax.data import angles
from aurora_jax.data.reader import View
from aurora_jax.errors import UserError
from aurora_jax.grid import TOLERANCE, Grid

east_of = angles.difference
"""Degrees east of an origin, within [-180, 180)."""


def positions(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The index in `among` of each wanted latitude or longitude, or -1 where there is none."""
    order = np.argsort(among % 360)
    ordered = np.asarray(among, float)[order] % 360
    after = np.searchsorted(ordered, wanted % 360)
    found = np.full(len(wanted), -1)
    for neighbour in (after - 1, after % len(ordered)):
        found = np.where(np.abs(east_of(ordered[neighbour], wanted)) <= TOLERANCE, order[neighbour], found)
    return found


def grids_of(sources: Mapping[str, object], channels: Sequence[Channel]) -> dict[str, Grid]:
    """By name, the grids on which the sources hold some channels. Waves often have one of their own."""
    grids: dict[str, Grid] = {}
    for name, source in sources.items():
        if isinstance(source, View):
            held = source.grids_of(channels)
            grids |= {f"{name}'s {held[grid][0].name}" if len(held) > 1 else name: grid for grid in held}
    return grids


def shared_grid(grids: Mapping[str, Grid], regrid: str | None = None) -> Grid:
    """The points that all the named grids have or, with `regrid`, those of the coarsest that all cover.

    Grids may differ in extent, and one may be a thinning of another. Grids that meet only by coincidence,
    as 0.25° and 0.4° do every 2°, are refused: scoring those few points would pass for scoring them all.
    """
    if regrid:
        return covered_part(
            max(grids.values(), key=lambda grid: spacing(grid.lat) * spacing(grid.lon)), grids
        )
    (first, shared), *others = grids.items()
    for name, grid in others:
        lat, lon = _shared_axis(shared.lat, grid.lat), _shared_axis(shared.lon, grid.lon)
        if not (lat.size and lon.size):
            covered_part(shared, grids)  # Refuses grids of different places, which no regridding would help.
            raise UserError(
                f"The {first} is on {grids[first]} and the {name} on {grid}, and their points do not line "
                "up. Pass --regrid conservative to score on the coarser of them, or regrid the files."
            )
        shared = Grid.of(lat, lon)
    return shared


def lies_between(coarse: Grid, fine: Grid) -> bool:
    """Whether a grid is coarser than another, and is no thinning of it."""
    shared = _shared_axis(coarse.lat, fine.lat).size and _shared_axis(coarse.lon, fine.lon).size
    return not shared and spacing(fine.lon) < spacing(coarse.lon)


def covered_part(whole: Grid, grids: Mapping[str, Grid]) -> Grid:
    """The part of a grid onto which all the named grids can be regridded."""
    lat, lon = whole.lat, whole.lon
    for grid in grids.values():
        lat, lon = _covered(lat, grid.lat), _covered(lon, grid.lon)
    if not (lat.size and lon.size):
        described = "; ".join(f"the {name} is on {grid}" for name, grid in grids.items())
        raise UserError(f"The grids do not overlap: {described}. Give data for the same region.")
    return Grid.of(lat, lon)


def _covered(points: np.ndarray, axis: np.ndarray) -> np.ndarray:
    """The points that lie in a cell of the axis."""
    return points[np.abs(east_of(points[:, None], axis)).min(axis=1) <= spacing(axis) / 2 + TOLERANCE]


def _shared_axis(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    shared = ours[positions(ours, theirs) >= 0]
    coarsest = max(spacing(ours), spacing(theirs))
    nested = spacing(shared) < 1.01 * coarsest if shared.size > 1 else min(ours.size, theirs.size) == 1
    return shared if nested else shared[:0]


def spacing(axis: np.ndarray) -> float:
    """The usual distance between neighbours, in degrees. A regional grid's gap across 0° does not count."""
    return float(np.median(np.abs(np.diff(np.sort(axis))))) if axis.size > 1 else 0.0


def as_slice(index: np.ndarray) -> np.ndarray | slice:
    """The same selection as a slice if it is one, so that taking it copies nothing."""
    return slice(int(index[0]), int(index[-1]) + 1) if np.all(np.diff(index) == 1) else index
