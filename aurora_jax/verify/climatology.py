"""The normal state at any time: read from a climatology, or averaged from a record of past weather."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from aurora_jax.channels import Channel
from aurora_jax.data import Source, angles
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.times import HOUR, describe_times, format_time, parse_period
from aurora_jax.variables import lookup

STANDARD_PERIOD = "1991/2020"
_READ_BYTES = 2**26


def record_times(source: Source, period: str | None) -> np.ndarray:
    """The times that a climatology is made from: those of `period`, else 1991-2020 if all there, else all."""
    times, standard = source.times, parse_period(STANDARD_PERIOD)
    if period is None:
        covered = times[0] <= standard.start + 24 * HOUR and times[-1] >= standard.end - 24 * HOUR
        return times[standard.contains(times)] if covered else times
    if not (within := parse_period(period).contains(times)).any():
        raise UserError(f"{source.name} has nothing in {period}. Choose among {describe_times(times)}.")
    return times[within]


def hour_of_day(times: Any) -> Any:
    return (times - times.astype("datetime64[D]")) / HOUR


def _are_angles(channels: Sequence[Channel]) -> np.ndarray:
    return np.array([lookup(channel).is_angle for channel in channels])[:, None, None]


class Climatology:
    """Normal fields on a grid.

    A source by `dayofyear`, `month` or `hour` is read as it is. A record is averaged by hour of the day and,
    if it has every month, by month, with straight lines between the middles of the months.
    """

    def __init__(self, source: Source, grid: Grid, period: str | None = None) -> None:
        self.source, self.grid, self.period = source, grid, period
        self._times = record_times(source, period) if len(source.times) else source.times
        self._months = self._times.astype("datetime64[M]").astype(int) % 12
        self._seasonal = len(np.unique(self._months)) == 12
        self._means: dict[tuple, np.ndarray] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple:
        return Climatology, (self.source, self.grid, self.period)

    def __str__(self) -> str:
        if not len(self._times):
            return self.source.name
        ends = " to ".join(format_time(time) for time in self._times[[0, -1]])
        return f"means by {'month and ' * self._seasonal}hour of {self.source.name}, {ends}"

    def read(self, channels: Sequence[Channel], time: np.datetime64) -> np.ndarray:
        """Fields as [channel, lat, lon], NaN where nothing is known."""
        if not len(self._times):
            return self.source.read(channels, [time], grid=self.grid, missing="nan")[0]
        means = self._interpolated(channels, time)
        if not np.iscomplexobj(means):
            return means
        return np.where(_are_angles(channels), angles.direction(means), means.real)

    def _interpolated(self, channels: Sequence[Channel], time: np.datetime64) -> np.ndarray:
        if not self._seasonal:
            return self._mean(tuple(channels), None, hour_of_day(time))
        starts = time.astype("datetime64[M]") + np.arange(-1, 3).astype("timedelta64[M]")
        edges = starts.astype("datetime64[s]").astype(float)
        place = np.interp(time.astype("datetime64[s]").astype(float), (edges[:-1] + edges[1:]) / 2, range(3))
        before, after = (
            self._mean(tuple(channels), int(month.astype(int)) % 12, hour_of_day(time))
            for month in starts[int(place) : int(place) + 2]
        )
        return before + np.float32(place % 1) * (after - before)

    def _mean(self, channels: tuple[Channel, ...], month: int | None, hour: float) -> np.ndarray:
        with self._lock:
            if (channels, month, hour) not in self._means:
                # Work goes through one group of channels after another, in order of time.
                self._means = {
                    key: mean
                    for key, mean in self._means.items()
                    if key[0] == channels and (month is None or (key[1] - month + 2) % 12 <= 4)
                }
                times = self._times if month is None else self._times[self._months == month]
                at_hour = times[hour_of_day(times) == hour]
                self._means[channels, month, hour] = self._average(
                    channels, at_hour if len(at_hour) else times
                )
            return self._means[channels, month, hour]

    def _average(self, channels: Sequence[Channel], times: np.ndarray) -> np.ndarray:
        """Directions are averaged as unit vectors, which makes the result complex."""
        circular = _are_angles(channels)
        count = np.zeros((len(channels), *self.grid.shape))
        total = count.astype(complex if circular.any() else float)
        together = max(_READ_BYTES // total.nbytes, 1)
        for first in range(0, len(times), together):
            fields = self.source.read(
                channels, times[first : first + together], grid=self.grid, missing="nan"
            )
            fields = np.where(circular, angles.unit_vectors(fields), fields) if circular.any() else fields
            total += np.nansum(fields, axis=0, dtype=total.dtype)
            count += np.isfinite(fields).sum(axis=0)
        with np.errstate(invalid="ignore"):
            return (total / count).astype(np.complex64 if circular.any() else np.float32)
