"""Solar radiation at the top of the atmosphere as ERA5 has it: J/m², over the hour up to each time.

Aurora's insolation is another quantity: it is instantaneous, negative at night, and up to 16 minutes off.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from aurora_jax.grid import Grid

SOLAR_CONSTANT = 1361.0  # W/m²
_HOUR = 2 * np.pi / 24
_J2000 = np.datetime64("2000-01-01T12:00:00")


class Sunlight(NamedTuple):
    """The flux `mean + swing × cos(hour angle)` by day, in factors small enough to compute on the host."""

    mean: np.ndarray  # [..., latitude], in J/m² for each radian that the Earth turns
    swing: np.ndarray  # [..., latitude]
    hour: np.ndarray  # [..., longitude], the angle from local noon at the end of the hour, within ±π

    def field(self) -> jax.Array:
        """[..., latitude, longitude]: the flux's integral in closed form."""
        mean, swing, end = self.mean[..., None], self.swing[..., None], self.hour[..., None, :]
        sunset = jnp.arccos(jnp.clip(-mean / swing, -1, 1))

        def since_noon(angle: jax.Array | np.ndarray) -> jax.Array:
            lit = jnp.clip(angle, -sunset, sunset)
            return mean * lit + swing * jnp.sin(lit)

        # An hour that spans midnight begins in the day before.
        before_midnight = since_noon(sunset) - since_noon(end - _HOUR + 2 * np.pi)
        return jnp.maximum(since_noon(end) - since_noon(end - _HOUR) + before_midnight, 0)


def sunlight(times: np.ndarray, grid: Grid) -> Sunlight:
    """For the hours that end at `times`, in UTC. The Astronomical Almanac's short formulae, good to 0.01°."""
    days = ((times - _J2000) / np.timedelta64(1, "D"))[..., None]
    middle = days - 1 / 48
    mean_longitude, anomaly = (
        np.deg2rad(280.460 + 0.9856474 * middle),
        np.deg2rad(357.528 + 0.9856003 * middle),
    )
    longitude = mean_longitude + np.deg2rad(1.915 * np.sin(anomaly) + 0.020 * np.sin(2 * anomaly))
    obliquity = np.deg2rad(23.439 - 4e-7 * middle)
    distance = 1.00014 - 0.01671 * np.cos(anomaly) - 0.00014 * np.cos(2 * anomaly)
    declination = np.arcsin(np.sin(obliquity) * np.sin(longitude))
    ascension = np.arctan2(np.cos(obliquity) * np.sin(longitude), np.cos(longitude))

    hour = 2 * np.pi * days + np.deg2rad(grid.lon) + mean_longitude - ascension
    energy, latitude = SOLAR_CONSTANT / distance**2 * 3600 / _HOUR, np.deg2rad(grid.lat)
    return Sunlight(
        (energy * np.sin(latitude) * np.sin(declination)).astype(np.float32),
        (energy * np.cos(latitude) * np.cos(declination)).astype(np.float32),
        ((hour + np.pi) % (2 * np.pi) - np.pi).astype(np.float32),
    )
