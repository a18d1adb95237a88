"""Following one storm through a sequence of fields.

Like Aurora's own tracker, this extrapolates the track and takes the nearest minimum of smoothed sea-level
pressure, or failing that of geopotential at 700 hPa. It differs in working in kilometres and hours rather
than cells and steps, and in asking that a minimum be deep enough to be the storm. That test replaces the land
mask, and is what lets a track end.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from aurora_jax.channels import Channel
from aurora_jax.grid import Grid
from aurora_jax.verify.alignment import east_of, spacing
from aurora_jax.verify.cyclones.sphere import KM_PER_DEGREE, distance_km

Frame = Mapping[Channel, np.ndarray]
"""One member's fields at one time, each `[latitude, longitude]` in physical units."""

PRESSURE = Channel("msl")
SURFACE_WIND = (Channel("10u"), Channel("10v"))

LOST_AFTER_HOURS = 12
"""A storm that has not been found for this long is gone. Shorter gaps are bridged."""
MOTION_HOURS = 12
"""The stretch of track whose mean velocity gives the next guess."""
FASTEST_DECAY_HOURS = 4
"""A centre that would have had to weaken by more than a factor e in this time is not the same storm."""
LEAST_SHARE = 0.12
"""Nor is one with less than this share of the last strength, however long ago that was."""
RING_DEGREES = 4.0
"""The radius at which the storm's surroundings are measured."""


class Signal(NamedTuple):
    """A field in which a storm shows as a peak."""

    name: str
    channels: tuple[Channel, ...]
    smoothing: float  # standard deviation of the Gaussian filter, in degrees
    weakest: float  # least excess of the peak over its surroundings, in the field's units


PRESSURE_SIGNALS = (
    Signal("msl", (PRESSURE,), 0.25, 100),
    Signal("z700", (Channel("z", 700),), 0.25, 80),
)
VORTICITY_SIGNALS = (
    Signal("vorticity850", (Channel("vo", 850),), 0.75, 3e-5),
    Signal("vorticity850", (Channel("u", 850), Channel("v", 850)), 0.75, 3e-5),
    Signal("vorticity10m", SURFACE_WIND, 0.75, 2e-5),
)


def useful_channels(available: Collection[Channel]) -> list[Channel]:
    """Those of the available channels that the tracker may look at; none if it cannot work from them."""
    signals = [s for s in PRESSURE_SIGNALS + VORTICITY_SIGNALS if all(c in available for c in s.channels)]
    return list(dict.fromkeys(channel for signal in signals for channel in signal.channels))


class Fix(NamedTuple):
    """A position at `hours` after the start. Longitude is continuous along a track, so may pass ±180."""

    hours: float
    latitude: float
    longitude: float
    found_in: str
    pressure_hpa: float = np.nan
    wind_ms: float = np.nan


@dataclasses.dataclass
class Tracker:
    """One storm in one member. Call `step` with each frame in order of lead; `fixes` is the track so far.

    `velocity` is the storm's motion up to the start, in degrees of latitude and longitude an hour.
    """

    grid: Grid
    latitude: float
    longitude: float
    velocity: tuple[float, float] = (0.0, 0.0)

    def __post_init__(self) -> None:
        self.fixes: list[Fix] = []
        self.lost = False
        self._lat, self._lon, self._cell = _axes(self.grid)
        self._missed: list[float] = []
        self._last_looked = 0.0
        self._strength: dict[str, float] = {}  # by signal, when it was last seen

    def step(self, hours: float, frame: Frame) -> None:
        """Look for the storm in the frame that is `hours` after the start."""
        if self.lost:
            return
        last = self._track()[-1]
        guess = self._guess(hours)
        interval = hours - self._last_looked
        # Fast storms stray further from a straight line, and at first the motion is not well known.
        moved_km = float(distance_km(last.latitude, last.longitude, *guess)) if self.fixes else 65 * interval
        reach_km = min(200 + 25 * interval + moved_km / 2, 1600)
        reach_km = max(reach_km, 1.5 * max(self._cell) * KM_PER_DEGREE)
        least_share = max(np.exp(-interval / FASTEST_DECAY_HOURS), LEAST_SHARE)
        box = _Box(self._lat, self._lon, self._cell, guess, reach_km / KM_PER_DEGREE + 1.5 * RING_DEGREES)
        has_pressure = PRESSURE in frame and np.isfinite(box.cut(frame[PRESSURE])).any()
        looked = False
        for signal in PRESSURE_SIGNALS if has_pressure else VORTICITY_SIGNALS + PRESSURE_SIGNALS[1:]:
            if not all(channel in frame for channel in signal.channels):
                continue
            field = box.peaked(signal, frame)
            if not np.isfinite(field).any():
                continue
            looked = True
            weakest = max(signal.weakest, least_share * self._strength.get(signal.name, 0))
            if peak := box.nearest_peak(field, signal.smoothing, reach_km, weakest):
                self._strength[signal.name] = peak[2]
                self._record(last, Fix(hours, *peak[:2], signal.name, *box.intensity(frame, *peak[:2])))
                break
        else:
            if looked:  # A frame without data says nothing about the storm.
                self._missed.append(hours)
                self.lost = hours - last.hours >= LOST_AFTER_HOURS
        if looked:
            self._last_looked = hours

    def _track(self) -> list[Fix]:
        start = Fix(0.0, self.latitude, self.longitude, "best track")
        return self.fixes if self.fixes and self.fixes[0].hours == 0 else [start, *self.fixes]

    def _guess(self, hours: float) -> tuple[float, float]:
        track = np.array([fix[:3] for fix in self._track()])
        before = track[0] - MOTION_HOURS * np.array([1, *self.velocity])
        times, *path = np.vstack([before, track]).T
        ahead = (hours - times[-1]) / MOTION_HOURS
        lat, lon = (x[-1] + ahead * (x[-1] - np.interp(times[-1] - MOTION_HOURS, times, x)) for x in path)
        return float(np.clip(lat, -90, 90)), float(lon)

    def _record(self, last: Fix, fix: Fix) -> None:
        for hours in self._missed:
            share = (hours - last.hours) / (fix.hours - last.hours)
            lat = last.latitude + share * (fix.latitude - last.latitude)
            lon = last.longitude + share * (fix.longitude - last.longitude)
            self.fixes.append(Fix(hours, lat, lon, "interpolated"))
        self._missed.clear()
        self.fixes.append(fix)


@functools.lru_cache(maxsize=8)
def _axes(grid: Grid) -> tuple[np.ndarray, np.ndarray, tuple[float, float]]:
    """Latitudes, longitudes and their spacings, which thousands of trackers share."""
    return grid.lat, grid.lon, (spacing(grid.lat), spacing(grid.lon))


class _Box:
    """The part of the grid within `degrees` of arc of a centre, west to east across any meridian."""

    def __init__(
        self,
        lat: np.ndarray,
        lon: np.ndarray,
        cell: tuple[float, float],
        centre: tuple[float, float],
        degrees: float,
    ) -> None:
        self.centre = centre
        narrowing = max(np.cos(np.deg2rad(centre[0])), 0.1)
        self.cell = np.maximum([cell[0], cell[1] * narrowing], 1e-3)  # degrees of arc
        degrees += 2 * self.cell.max()
        east = east_of(lon, centre[1])
        columns = np.flatnonzero(np.abs(east) <= degrees / narrowing)
        rows, columns = np.flatnonzero(np.abs(lat - centre[0]) <= degrees), columns[np.argsort(east[columns])]
        self.index = np.ix_(rows, columns)
        self.lat, self.lon = lat[rows], centre[1] + east[columns]

    def cut(self, field: np.ndarray) -> np.ndarray:
        return np.asarray(field)[self.index].astype(float)

    def peaked(self, signal: Signal, frame: Frame) -> np.ndarray:
        """The signal's field, signed so that a cyclone of this hemisphere is a maximum."""
        fields = [self.cut(frame[channel]) for channel in signal.channels]
        if min(fields[0].shape) < 3:
            return np.full(fields[0].shape, np.nan)
        if signal in PRESSURE_SIGNALS:
            return -fields[0]
        return np.copysign(1, self.centre[0]) * (fields[0] if len(fields) == 1 else self._curl(*fields))

    def _curl(self, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        cosine = np.maximum(np.cos(np.deg2rad(self.lat))[:, None], 1e-3)
        curl = np.gradient(v, self.lon, axis=1) - np.gradient(u * cosine, self.lat, axis=0)
        return curl / (cosine * KM_PER_DEGREE * 1000)

    def nearest_peak(
        self, field: np.ndarray, smoothing: float, reach_km: float, weakest: float
    ) -> tuple[float, float, float] | None:
        """Latitude, longitude and strength of the peak nearest the centre that is strong enough."""
        known = np.isfinite(field)
        field = np.where(known, field - np.median(field[known]), 0)
        smooth = ndimage.gaussian_filter(field, smoothing / self.cell, mode="nearest")
        window = 2 * np.maximum(np.round(1 / self.cell), 1).astype(int) + 1
        peaks = (ndimage.maximum_filter(smooth, tuple(window)) == smooth) & known
        rows, columns = (index + 1 for index in np.nonzero(peaks[1:-1, 1:-1]))
        distances = distance_km(*self.centre, self.lat[rows], self.lon[columns])
        angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
        ring = np.stack([np.sin(angles), np.cos(angles)]) * RING_DEGREES / self.cell[:, None]
        for nearest in np.argsort(distances)[: np.count_nonzero(distances <= reach_km)]:
            row, column = rows[nearest], columns[nearest]
            around = ndimage.map_coordinates(
                smooth, ring + np.array([[row], [column]]), order=1, mode="nearest"
            )
            if (strength := smooth[row, column] - around.mean()) >= weakest:
                lat = _summit(self.lat[row - 1 : row + 2], smooth[row - 1 : row + 2, column])
                lon = _summit(self.lon[column - 1 : column + 2], smooth[row, column - 1 : column + 2])
                return lat, lon, float(strength)
        return None

    def intensity(self, frame: Frame, lat: float, lon: float) -> tuple[float, float]:
        """The lowest pressure in hPa and the strongest 10 m wind within 1.5° of a position."""
        degrees = max(1.5, np.abs(self.lat - lat).min(), np.abs(self.lon - lon).min())
        near = np.ix_(np.abs(self.lat - lat) <= degrees, np.abs(self.lon - lon) <= degrees)
        pressure = self.cut(frame[PRESSURE])[near].min() / 100 if PRESSURE in frame else np.nan
        if not all(channel in frame for channel in SURFACE_WIND):
            return pressure, np.nan
        return pressure, np.hypot(*(self.cut(frame[channel])[near] for channel in SURFACE_WIND)).max()


def _summit(x: np.ndarray, y: np.ndarray) -> float:
    """Where the parabola through three evenly spaced points peaks, which places a centre between cells."""
    curvature = y[0] - 2 * y[1] + y[2]
    return float(x[1] + ((y[0] - y[2]) / curvature * (x[2] - x[0]) / 4 if curvature < 0 else 0))
