"""Fourier features of places, levels and times.

Their phases reach millions of radians, so they are computed on the host in float64, from values that are
first rounded to float32 as upstream's are.
"""

import functools
import json
from importlib import resources
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from aurora_jax.grid import Grid

# Shortest and longest wavelength.
DEGREES = (0.01, 720.0)
ROOT_AREA_KM = (0.00010814085263058073, 511207893.39581096)  # A polar 0.01° cell and the globe, in km².
LEVEL_HPA = (0.01, 1e5)
ABSOLUTE_HOURS = (1.0, 24 * 365.25)
LEAD_HOURS = (1 / 60, 24 * 21.0)
UPDATED_LEAD_HOURS = (6.0, 24 * 21.0)


class PlaceFeatures(NamedTuple):
    """Where each patch is and how large, stored without repetition."""

    latitude: np.ndarray  # [row, width / 2]
    longitude: np.ndarray  # [column, width / 2]
    area: np.ndarray  # [row, kind, width]; columns differ only in how their extent was rounded
    kind: np.ndarray  # [column, kind], one-hot


def fourier(x: ArrayLike, width: int, wavelengths: tuple[float, float]) -> np.ndarray:
    """[..., width]: sines and then cosines, at wavelengths spaced evenly in their logarithm."""
    frequencies = 2 * np.pi / np.logspace(np.log10(wavelengths[0]), np.log10(wavelengths[1]), width // 2)
    phase = np.asarray(x, np.float32).astype(np.float64)[..., None] * frequencies
    return np.concatenate([np.sin(phase), np.cos(phase)], -1).astype(np.float32)


def lead_features(hours: ArrayLike, width: int, updated: bool) -> np.ndarray:
    if not updated:
        return fourier(hours, width, LEAD_HOURS)
    features = fourier(hours, width, UPDATED_LEAD_HOURS)
    features[..., width // 2 - 1] = np.divide(hours, UPDATED_LEAD_HOURS[1])
    return features


def time_features(times: np.ndarray, width: int) -> np.ndarray:
    return fourier((times - np.datetime64("1970-01-01")) / np.timedelta64(1, "h"), width, ABSOLUTE_HOURS)


def calendar_features(times: np.ndarray) -> np.ndarray:
    """[..., 6]: the fields of `CALENDAR`. The weights were trained with the month's day as the year's."""
    days = times.astype("datetime64[D]")
    hour = (times - days) // np.timedelta64(1, "h")
    weekday = (days.astype(int) + 3) % 7  # 1970 began on a Thursday.
    day = (days - times.astype("datetime64[M]")).astype(int) + 1
    angles = 2 * np.pi * np.stack([hour / 24, weekday / 7, day / 365.25], -1)
    return np.stack([np.cos(angles), np.sin(angles)], -1).reshape(*times.shape, -1).astype(np.float32)


def place_features(grid: Grid, patch_size: int, width: int) -> PlaceFeatures:
    lat, lon = (axis.astype(np.float32).reshape(-1, patch_size) for axis in (grid.lat, grid.lon))
    # The centres are float32 sums over a patch's cells in reading order: at 0.1° and 0.4° that order shows.
    cells = np.repeat(lat, patch_size, 1), np.tile(lon, patch_size)
    centres = (np.cumsum(values, 1)[:, -1] / np.float32(patch_size**2) for values in cells)
    latitude, longitude = (fourier(centre, width // 2, DEGREES) for centre in centres)
    areas, kind = np.unique(patch_root_areas(grid, patch_size), axis=1, return_inverse=True)
    one_hot = np.eye(areas.shape[1], dtype=np.float32)[kind.ravel()]
    return PlaceFeatures(latitude, longitude, fourier(areas, width, ROOT_AREA_KM), one_hot)


def patch_root_areas(grid: Grid, patch_size: int) -> np.ndarray:
    """[row, column]: upstream's measure of each patch, in km, between its outermost cell centres.

    The last bit of this float32 value scrambles the fast features, and sines differ in it between devices.
    The published grids get the sines of the NVIDIA GPUs that the weights were trained on, and other grids
    correctly rounded ones.
    """
    radians = np.float32(np.pi / 180)
    lat, lon = (axis.astype(np.float32).reshape(-1, patch_size) * radians for axis in (grid.lat, grid.lon))
    sines = np.sin(lat.astype(np.float64)).astype(np.float32)
    span = sines[:, 0] - sines[:, -1]
    for published in _published_sine_spans():
        if patch_size == published["patch_size"] and grid.matches(Grid.regular(*published["shape"])):
            span = np.array(published["spans"], np.float32)
    return np.sqrt(np.float32(6371**2 * np.pi) * span[:, None] * (lon[:, -1] - lon[:, 0]))


@functools.cache
def _published_sine_spans() -> list[dict]:
    return json.loads(resources.files("aurora_jax.model").joinpath("sine_spans.json").read_text())
