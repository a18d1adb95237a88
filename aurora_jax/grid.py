"""The one notion of a grid: latitudes falling, longitudes rising within [0, 360)."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from aurora_jax.errors import UserError

TOLERANCE = 1e-3
"""Degrees within which two coordinates are the same point: GRIB 1 stores thousandths."""


@dataclasses.dataclass(frozen=True, repr=False)
class Grid:
    """A latitude-longitude grid, in degrees. It hashes, so it can be static under `jit`."""

    latitudes: tuple[float, ...]
    longitudes: tuple[float, ...]

    def __post_init__(self) -> None:
        lat, lon = self.lat, self.lon
        if not (lat.size and np.all(np.diff(lat) < 0) and np.all(np.abs(lat) <= 90)):
            raise UserError(f"Latitudes must fall from north to south within ±90°, but are {lat[:4]}…")
        if not (lon.size and np.all(np.diff(lon) > 0) and lon[0] >= 0 and lon[-1] < 360):
            raise UserError(f"Longitudes must rise within [0°, 360°), but are {lon[:4]}…")

    @classmethod
    def of(cls, lat: ArrayLike, lon: ArrayLike) -> Self:
        return cls(tuple(np.asarray(lat, float).tolist()), tuple(np.asarray(lon, float).tolist()))

    @classmethod
    def regular(cls, rows: int, columns: int) -> Self:
        """The global grid of a bare array: north pole first, from 0°.

        An array twice as wide as it is high, such as 720 × 1440, has lost its south pole.
        """
        spacing = 180 / rows if columns == 2 * rows else 180 / max(rows - 1, 1)
        lat = np.linspace(90, max(90 - spacing * (rows - 1), -90), rows)
        return cls.of(lat, np.linspace(0, 360, columns, endpoint=False))

    @property
    def lat(self) -> np.ndarray:
        return np.array(self.latitudes)

    @property
    def lon(self) -> np.ndarray:
        return np.array(self.longitudes)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.latitudes), len(self.longitudes)

    @property
    def area_weights(self) -> np.ndarray:
        """cos(latitude) for each row, with mean 1."""
        weights = np.cos(np.deg2rad(self.lat))
        return weights / weights.mean()

    def matches(self, other: "Grid") -> bool:
        """Whether both have the same points, up to how files round coordinates."""
        return self.shape == other.shape and bool(
            max(np.abs(self.lat - other.lat).max(), np.abs(self.lon - other.lon).max()) <= TOLERANCE
        )

    def cropped(self, patch_size: int) -> "Grid":
        """The grid that whole patches cover: one southernmost row may go, as 721 rows become 720."""
        rows, columns = self.shape
        if rows < patch_size or rows % patch_size > 1 or columns % patch_size:
            raise UserError(
                f"Patches of {patch_size} × {patch_size} cells do not cover {self}: the columns must be a "
                f"multiple of {patch_size}, and the rows a multiple or one more."
            )
        return Grid(self.latitudes[: rows - rows % patch_size], self.longitudes)

    def stack(self, fields: Mapping[str, ArrayLike], names: Sequence[str]) -> np.ndarray:
        """[field, latitude, longitude] of the static fields named, which may have a last row to spare."""
        rows, columns = self.shape
        fitting = (rows, columns), (rows + 1, columns)
        if unfit := [name for name in names if name not in fields or np.shape(fields[name]) not in fitting]:
            raise UserError(f"The static fields {', '.join(unfit)} are missing or are not on {self}.")
        return np.array([np.asarray(fields[name])[:rows] for name in names], np.float32).reshape(
            -1, rows, columns
        )

    def __repr__(self) -> str:
        lat, lon = self.latitudes, self.longitudes
        return (
            f"a {len(lat)} × {len(lon)} grid "
            f"(latitudes {lat[0]:g} to {lat[-1]:g}, longitudes {lon[0]:g} to {lon[-1]:g})"
        )
