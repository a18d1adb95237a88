"""Distances and averages of positions on the Earth."""

import numpy as np
from numpy.typing import ArrayLike

EARTH_RADIUS_KM = 6371.0
KM_PER_DEGREE = EARTH_RADIUS_KM * np.pi / 180


def distance_km(lat: ArrayLike, lon: ArrayLike, other_lat: ArrayLike, other_lon: ArrayLike) -> np.ndarray:
    """Great-circle distance by the haversine formula, between positions in degrees."""
    north, east = np.deg2rad(np.subtract(other_lat, lat)), np.deg2rad(np.subtract(other_lon, lon))
    narrowing = np.cos(np.deg2rad(lat)) * np.cos(np.deg2rad(other_lat))
    haversine = np.sin(north / 2) ** 2 + narrowing * np.sin(east / 2) ** 2
    return 2 * EARTH_RADIUS_KM * np.arcsin(np.sqrt(np.clip(haversine, 0, 1)))


def unit_vectors(lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    """Positions as `[..., 3]`. The nearer two are, the larger their dot product."""
    lat, lon = np.deg2rad(lat), np.deg2rad(lon)
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)


def centroid(lat: np.ndarray, lon: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean latitude and circular mean longitude of the `used` positions along the last axis."""
    radians = np.deg2rad(lon)
    north, sine, cosine = (np.vecdot(used, np.nan_to_num(v)) for v in (lat, np.sin(radians), np.cos(radians)))
    return north / np.maximum(used.sum(axis=-1), 1), np.rad2deg(np.arctan2(sine, cosine))
