"""Following one storm through a sequence of fields.

Like Aurora's own tracker, this extrapolates the track and takes a nearby minimum of smoothed sea-level
pressure, or failing that of geopotential at 700 hPa. It differs in working in kilometres and hours rather
than cells and steps, and in asking that a minimum resemble the storm more than it does any other low of the
frame before. That test replaces the land mask, and is what lets a track end.
"""

import dataclasses
import functools
import math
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
WORST_MISFIT = 5.0
"""A centre with a larger `_misfit` is not the same storm."""
FURTHEST_KM = 1600
"""Nor is one further than this from the guess, however long ago the storm was seen."""
SAME_PLACE_KM = 150
"""A centre this near the guess is given a second chance in the next signal, as over mountains it needs."""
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
        self._seen: dict[str, _Sighting] = {}  # by signal

    def step(self, hours: float, frame: Frame) -> None:
        """Look for the storm in the frame that is `hours` after the start."""
        if self.lost:
            return
        last, guess = self._track()[-1], self._guess(hours)
        # Coarse cells blur the place, and a storm that has just formed has no known motion.
        stray_km = float(_stray_km(hours - last.hours, last.latitude))
        stray_km = math.hypot(stray_km, 0.35 * max(self._cell) * KM_PER_DEGREE)
        stray_km += 0 if self.fixes or any(self.velocity) else 8 * hours
        reach = min(WORST_MISFIT * stray_km, FURTHEST_KM) / KM_PER_DEGREE
        box = _Box(self._lat, self._lon, self._cell, guess, 1.5 * reach + RING_DEGREES)
        has_pressure = PRESSURE in frame and np.isfinite(box.cut(frame[PRESSURE])).any()
        looked, rejected = False, np.empty((3, 0))
        for signal in PRESSURE_SIGNALS if has_pressure else VORTICITY_SIGNALS + PRESSURE_SIGNALS[1:]:
            if not all(channel in frame for channel in signal.channels):
                continue
            if (peaks := box.peaks(signal, frame)) is None:
                continue
            looked = True
            # A low that an earlier signal showed to be another is not the storm in this one either.
            apart = _nearest_km(peaks, rejected) > RING_DEGREES / 2 * KM_PER_DEGREE
            fresh = apart | (distance_km(*guess, *peaks[:2]) < SAME_PLACE_KM)
            peaks, rejected = peaks[:, fresh], np.hstack([rejected, peaks])
            seen = self._seen.get(signal.name)
            # A signal that takes over has no strength to go by, so only a centre close to the guess will do.
            trust = 0.4 if self.fixes and seen is None else 1
            chosen = _storm_among(peaks, guess, trust * stray_km, hours, seen)
            if chosen is not None:
                lat, lon, strength = peaks[:, chosen].tolist()
                apart = distance_km(lat, lon, *peaks[:2]) > RING_DEGREES * KM_PER_DEGREE
                self._seen[signal.name] = _Sighting(hours, strength, peaks[:, apart])
                self._record(last, Fix(hours, lat, lon, signal.name, *box.intensity(frame, lat, lon)))
                return
        if looked:  # A frame without data says nothing about the storm.
            self._missed.append(hours)
            self.lost = hours - last.hours >= LOST_AFTER_HOURS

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


class _Sighting(NamedTuple):
    """The storm as it was last seen in one signal."""

    hours: float
    strength: float
    neighbours: np.ndarray  # the other peaks around it, as `_Box.peaks` gives them


def _storm_among(
    peaks: np.ndarray, guess: tuple[float, float], stray_km: float, hours: float, seen: _Sighting | None
) -> int | None:
    """The peak that is most like the storm, unless it is too unlike, or more like one of its neighbours."""
    distance = distance_km(*guess, *peaks[:2])
    if seen is None:  # No strength is known yet. The vaguer the guess, the more a strong peak is favoured.
        misfit = distance / stray_km
        order = misfit - min(hours / 24, 1) * np.log(peaks[2])
    else:
        interval = hours - seen.hours
        order = misfit = _misfit(distance / stray_km, peaks[2] / seen.strength, interval)
        lat, lon, strength = seen.neighbours[..., None]
        # A neighbour's motion is not known, so it may be half as far again from where it is expected.
        strays = distance_km(lat, lon, *peaks[:2]) / (1.5 * _stray_km(interval, lat))
        claim = _misfit(strays, peaks[2] / strength, interval).min(axis=0, initial=np.inf)
        misfit = np.where(claim < misfit, np.inf, misfit)
    possible = np.flatnonzero((misfit <= WORST_MISFIT) & (distance <= FURTHEST_KM))
    return int(possible[order[possible].argmin()]) if possible.size else None


def _nearest_km(peaks: np.ndarray, others: np.ndarray) -> np.ndarray:
    return distance_km(*others[:2, :, None], *peaks[:2]).min(axis=0, initial=np.inf)


def _stray_km(hours: float, latitude: float | np.ndarray) -> np.ndarray:
    """How far from a straight line a storm usually ends: about IBTrACS's median, which grows polewards."""
    return 50 + (hours / 24) ** 1.25 * (150 + 11 * np.maximum(np.abs(latitude) - 18, 0))


def _misfit(strays: np.ndarray, ratio: np.ndarray, hours: float) -> np.ndarray:
    """Distance in units of `_stray_km`, plus about 1 for each halving or doubling of strength in a day."""
    return strays + 1.5 * np.abs(np.log(ratio)) * np.sqrt(24 / max(hours, 6))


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

    def _peaked(self, signal: Signal, frame: Frame) -> np.ndarray:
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

    def peaks(self, signal: Signal, frame: Frame) -> np.ndarray | None:
        """`[(latitude, longitude, strength), peak]` of those strong enough, or None without data."""
        field = self._peaked(signal, frame)
        if not (known := np.isfinite(field)).any():
            return None
        field = np.where(known, field - np.median(field[known]), 0)
        smooth = ndimage.gaussian_filter(field, signal.smoothing / self.cell, mode="nearest")
        window = 2 * np.maximum(np.round(1 / self.cell), 1).astype(int) + 1
        highest = (ndimage.maximum_filter(smooth, tuple(window)) == smooth) & known
        highest &= smooth >= smooth.min() + signal.weakest  # Every point of a flat stretch is a highest one.
        places = np.array(np.nonzero(highest[1:-1, 1:-1])) + 1
        angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
        ring = np.stack([np.sin(angles), np.cos(angles)]) * RING_DEGREES / self.cell[:, None]
        around = ndimage.map_coordinates(smooth, ring[..., None] + places[:, None], order=1, mode="nearest")
        strength = smooth[*places] - around.mean(axis=0)
        strong = strength >= signal.weakest
        (rows, columns), beside = places[:, strong], np.arange(-1, 2)[:, None]
        lat = _summit(self.lat[rows + beside], smooth[rows + beside, columns])
        lon = _summit(self.lon[columns + beside], smooth[rows, columns + beside])
        return np.stack([lat, lon, strength[strong]])

    def intensity(self, frame: Frame, lat: float, lon: float) -> tuple[float, float]:
        """The lowest pressure in hPa and the strongest 10 m wind within 1.5° of a position."""
        degrees = max(1.5, np.abs(self.lat - lat).min(), np.abs(self.lon - lon).min())
        near = np.ix_(np.abs(self.lat - lat) <= degrees, np.abs(self.lon - lon) <= degrees)
        pressure = self.cut(frame[PRESSURE])[near].min() / 100 if PRESSURE in frame else np.nan
        if not all(channel in frame for channel in SURFACE_WIND):
            return pressure, np.nan
        return pressure, np.hypot(*(self.cut(frame[channel])[near] for channel in SURFACE_WIND)).max()


def _summit(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Where the parabola through three evenly spaced points peaks, which places a centre between cells."""
    curvature = y[0] - 2 * y[1] + y[2]
    return x[1] + (y[0] - y[2]) / np.where(curvature < 0, curvature, np.inf) * (x[2] - x[0]) / 4
