"""Arithmetic on directions in degrees, among which 359 lies next to 1."""

import numpy as np
from numpy.typing import ArrayLike


def difference(angle: ArrayLike, origin: ArrayLike) -> np.ndarray:
    """The turn from `origin` to `angle`, within [-180, 180). Of longitudes, the degrees east."""
    return (np.subtract(angle, origin) + 180) % 360 - 180


def unit_vectors(degrees: np.ndarray) -> np.ndarray:
    """Directions as complex numbers, which can be added and averaged."""
    radians = np.deg2rad(degrees)
    return np.cos(radians) + 1j * np.sin(radians)


def direction(vectors: np.ndarray) -> np.ndarray:
    return np.angle(vectors, deg=True) % 360


def mean(members: np.ndarray) -> np.ndarray:
    """The mean direction of `[member, ...]`."""
    return direction(unit_vectors(members).sum(axis=0)) if len(members) > 1 else members[0]


def unwrap(members: np.ndarray) -> np.ndarray:
    """Directions `[member, ...]` as plain numbers: each within half a turn of the members' mean direction."""
    middle = mean(members)
    return middle + difference(members, middle)
