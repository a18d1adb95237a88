"""Sunlight at the top of the atmosphere, as a share of the solar constant. It is negative at night."""

from typing import NamedTuple

import numpy as np

from aurora_jax.grid import Grid

# The Earth's orbit in 1995.
OBLIQUITY = np.deg2rad(23.4441)
ECCENTRICITY = 0.016715
PERIHELION = np.deg2rad(282.7)


class Sun(NamedTuple):
    """Insolation in factors that are small enough to compute on the host at every step."""

    mean: np.ndarray  # [..., latitude]
    swing: np.ndarray  # [..., latitude]
    hour: np.ndarray  # [..., longitude], the cosine of the angle from local midnight

    def field(self) -> np.ndarray:
        """[..., latitude, longitude]."""
        return self.mean[..., None] - self.swing[..., None] * self.hour[..., None, :]


def sun(times: np.ndarray, grid: Grid) -> Sun:
    """The sun at each of `times`, which are UTC."""
    days = ((times - times.astype("datetime64[Y]")) / np.timedelta64(1, "D")).astype(np.float32)[..., None]
    at_equinox = ECCENTRICITY * (1 + np.sqrt(1 - ECCENTRICITY**2)) * np.sin(PERIHELION)
    mean_longitude = at_equinox + 2 * np.pi * (days.astype(np.float64) - 80.5) / 365
    longitude = mean_longitude + 2 * ECCENTRICITY * np.sin(mean_longitude - PERIHELION)
    declination = np.arcsin(np.sin(OBLIQUITY) * np.sin(longitude))
    strength = ((1 + ECCENTRICITY * np.cos(longitude - PERIHELION)) / (1 - ECCENTRICITY**2)) ** 2
    # Float32 on purpose: late in the year it moves this angle by 1e-4, and the weights were trained so.
    hour_angle = np.float32(2 * np.pi) * (days + grid.lon.astype(np.float32) / np.float32(360))
    latitude = np.deg2rad(grid.lat)
    mean, swing = np.sin(latitude) * np.sin(declination), np.cos(latitude) * np.cos(declination)
    return Sun(*(part.astype(np.float32) for part in (strength * mean, strength * swing, np.cos(hour_angle))))
