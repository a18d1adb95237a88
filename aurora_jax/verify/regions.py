"""The latitude-longitude boxes that scores are averaged over."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aurora_jax.errors import UserError
from aurora_jax.grid import TOLERANCE, Grid


class Region(NamedTuple):
    """A box in degrees, edges included, running eastwards from `west` to `east`."""

    south: float = -90
    north: float = 90
    west: float = 0
    east: float = 360

    @property
    def width(self) -> float:
        return (self.east - self.west) % 360 or (360 if self.east != self.west else 0)

    def rows(self, grid: Grid) -> np.ndarray:
        return (grid.lat >= self.south - TOLERANCE) & (grid.lat <= self.north + TOLERANCE)

    def columns(self, grid: Grid) -> np.ndarray:
        return (grid.lon - self.west + TOLERANCE) % 360 <= self.width + 2 * TOLERANCE

    def overlaps(self, grid: Grid) -> bool:
        return bool(self.rows(grid).any() and self.columns(grid).any())


NAMED = {
    "global": Region(),
    "northern_extratropics": Region(20, 90),
    "tropics": Region(-20, 20),
    "southern_extratropics": Region(-90, -20),
    "northern_hemisphere": Region(0, 90),
    "southern_hemisphere": Region(-90, 0),
    "arctic": Region(60, 90),
    "antarctic": Region(-90, -60),
    "europe": Region(35, 75, -12.5, 42.5),
    "north_america": Region(25, 60, -120, -75),
    "north_atlantic": Region(25, 60, -70, -20),
    "north_pacific": Region(25, 60, 145, -130),
    "east_asia": Region(25, 60, 102.5, 150),
    "australia_new_zealand": Region(-45, -12.5, 120, 175),
}
DEFAULT = ("global", "northern_extratropics", "tropics", "southern_extratropics")


def parse_region(text: str) -> tuple[str, Region]:
    """A region from its name, or from `[NAME=]SOUTH,NORTH,WEST,EAST`."""
    name, _, box = text.rpartition("=")
    if (known := "_".join(text.lower().replace("-", " ").split())) in NAMED:
        return known, NAMED[known]
    try:
        south, north, west, east = map(float, box.split(","))
    except ValueError:
        raise UserError(
            f"{text!r} is not a region. Give a box as NAME=SOUTH,NORTH,WEST,EAST, such as alps=44,48,5,16, "
            f"or one of {', '.join(NAMED)}."
        ) from None
    if not (-90 <= south <= north <= 90 and np.isfinite(west - east)):
        raise UserError(f"The box {text!r} must be SOUTH,NORTH,WEST,EAST with -90 ≤ SOUTH ≤ NORTH ≤ 90.")
    if name.strip() in NAMED:
        raise UserError(f"The region {name.strip()!r} is built in. Give your box another name.")
    return name.strip() or f"box {box}", Region(south, north, west, east)


def regions_on(grid: Grid, asked: Sequence[str] = ()) -> dict[str, Region]:
    """The default regions that the grid reaches, then those asked for. `global` is the whole grid."""
    regions = {name: NAMED[name] for name in DEFAULT if NAMED[name].overlaps(grid)}
    return regions | dict(region_on(grid, text) for text in ([asked] if isinstance(asked, str) else asked))


def region_on(grid: Grid, text: str) -> tuple[str, Region]:
    name, region = parse_region(text)
    if not region.overlaps(grid):
        raise UserError(f"The region {name!r} has no point of {grid}. Choose one that overlaps it.")
    return name, region
