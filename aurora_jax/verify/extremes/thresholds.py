"""Each cell's climate of daily maxima and minima: mean, standard deviation and percentiles of the tails."""

import dataclasses
from collections.abc import Iterable

import numpy as np
import psutil
import xarray as xr

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.data import Source
from aurora_jax.data.values import conversion
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.times import format_time
from aurora_jax.verify.climatology import hour_of_day, record_times
from aurora_jax.verify.scores import on_grid
from aurora_jax.verify.workers import Workers

QUANTITIES = ("tmax", "tmin")
EVENTS = {
    "tmax > p90": "tmax_p90",
    "tmax > p95": "tmax_p95",
    "tmin < p10": "tmin_p10",
    "tmin < p05": "tmin_p05",
}
FIELDS = ("tmax_mean", "tmax_std", "tmin_mean", "tmin_std", *EVENTS.values())
"""The variables of a file of thresholds."""

FORMAT_ATTRIBUTE, FORMAT = "aurora_jax_thresholds", 1
FEWEST_DAYS = 10
"""With fewer, a tenth of the days is not even one."""

_TAILS = (0.10, 0.05)
_READ_BYTES = 2**26


def daily_extremes(fields: Iterable[np.ndarray]) -> np.ndarray:
    """The maximum and minimum of a day's fields, stacked. NaN wherever any field is."""
    remaining = iter(fields)
    extremes = np.stack([next(remaining)] * 2)
    for field in remaining:
        np.maximum(extremes[0], field, out=extremes[0])
        np.minimum(extremes[1], field, out=extremes[1])
    return extremes


def compute_thresholds(
    record: Source, channel: Channel, grid: Grid, day: np.ndarray, period: str | None, workers: Workers
) -> xr.Dataset:
    """Thresholds over all seasons, from every day of the record that is sampled as the times `day` are.

    Percentiles are exact, yet only each cell's tails are held. If even those would fill a third of the free
    memory, the grid is done in bands of latitude, each with its own pass through the record.
    """
    if not len(record.times) or channel not in record.channels:
        raise UserError(
            f"{record.name} has no record of {channel} day by day, and a mean climatology has no "
            f"percentiles. Give --climatology past analyses, or a file with the fields {', '.join(FIELDS)}."
        )
    times = np.intersect1d(record_times(record, period), record.times_of([channel]))
    days = times[hour_of_day(times) == hour_of_day(day[0])][:, None] + (day - day[0])
    days = days[np.isin(days, times).all(axis=1)]
    if len(days) < FEWEST_DAYS:
        raise UserError(
            f"{record.name} has {len(days)} days with all of the hours {_hours(day)} UTC, and percentiles "
            f"take {FEWEST_DAYS} or more. Give --climatology a longer record."
        )
    keep = int((len(days) - 1) * max(_TAILS)) + 2
    height = max(psutil.virtual_memory().available // 3 // (16 * keep * grid.shape[1]), 1)
    bands = []
    for first in range(0, grid.shape[0], height):
        band = Grid(grid.latitudes[first : first + height], grid.longitudes)
        together = int(np.clip(_READ_BYTES // (4 * len(day) * np.prod(band.shape)), 1, keep))
        batches = [days[index : index + together] for index in range(0, len(days), together)]
        tails = _Tail(band.shape, keep), _Tail(band.shape, keep)
        job = _ReadDays(record, channel, band)
        for _, (highs, lows) in workers.map(job, batches, len(batches), "Climatology", _READ_BYTES):
            tails[0].add(highs)
            tails[1].add(-lows)
        high, low = (tail.finish() for tail in tails)
        bands.append([high[0], high[1], -low[0], low[1], *high[2:], *-low[2:]])
    units = {"units": variables.lookup(channel).units}
    fields = np.concatenate(bands, axis=1).astype(np.float32)
    ends = " to ".join(format_time(time) for time in (days[0, 0], days[-1, -1]))
    return xr.Dataset(
        {name: (("latitude", "longitude"), field, units) for name, field in zip(FIELDS, fields, strict=True)},
        {"latitude": grid.lat, "longitude": grid.lon},
        {
            FORMAT_ATTRIBUTE: FORMAT,
            "variable": channel.key,
            "hours_utc": _hours(day),
            "days": len(days),
            "source": f"{len(days):,} days of {record.name}, {ends}",
        },
    )


def given_thresholds(stored: xr.Dataset, channel: Channel, grid: Grid, day: np.ndarray) -> xr.Dataset:
    """Stored thresholds on the grid and in the variable's units, if they are for such days."""
    if int(stored.attrs.get(FORMAT_ATTRIBUTE, FORMAT)) > FORMAT:
        raise UserError("The file of thresholds is from a newer release. Upgrade aurora-jax.")
    if missing := [name for name in FIELDS if name not in stored]:
        raise UserError(f"The file of thresholds lacks {', '.join(missing)}. It needs {', '.join(FIELDS)}.")
    for key, wanted in (("variable", channel.key), ("hours_utc", _hours(day))):
        if stored.attrs.get(key, wanted) != wanted:
            raise UserError(
                f"The thresholds were made for {key} {stored.attrs[key]}, not {wanted}. Give --climatology "
                "the record instead, to make new ones."
            )
    fields = {}
    for name in FIELDS:
        factor, offset = conversion(channel, str(stored[name].attrs.get("units", ""))) or (1, 0)
        field = on_grid(stored[name], grid).squeeze(drop=True) * factor + offset * (not name.endswith("std"))
        field = field.transpose("latitude", "longitude").reset_coords(drop=True).load()
        fields[name] = field.drop_attrs().assign_attrs(units=variables.lookup(channel).units)
    low, high = variables.plausible_range(channel)
    if not low <= fields["tmax_mean"].median() <= high:
        raise UserError(f"The thresholds are not plausible values of {channel}. State their `units`.")
    return xr.Dataset(fields, attrs=stored.attrs)


def _hours(day: np.ndarray) -> str:
    return ", ".join(f"{hour:02g}" for hour in np.unique(hour_of_day(day)))


@dataclasses.dataclass(frozen=True)
class _ReadDays:
    record: Source
    channel: Channel
    grid: Grid

    def __call__(self, days: np.ndarray) -> np.ndarray:
        fields = self.record.read([self.channel], days.T.ravel(), grid=self.grid, missing="nan")
        return daily_extremes(fields.reshape(*days.T.shape, *self.grid.shape))


class _Tail:
    """The moments of each cell's values, and at least the `keep` largest of them."""

    def __init__(self, shape: tuple[int, int], keep: int) -> None:
        self.keep, self.filled = keep, 0
        self.negated = np.full((*shape, 2 * keep), np.nan, np.float32)  # So that NaN sorts last.
        self.count, self.total, self.squares = np.zeros((3, *shape))

    def add(self, days: np.ndarray) -> None:
        """Take in at most `keep` days, `[day, lat, lon]`."""
        self.count += np.isfinite(days).sum(axis=0)
        self.total += np.nansum(days, axis=0, dtype=float)
        self.squares += np.nansum(np.square(days, dtype=float), axis=0)
        if self.filled + len(days) > 2 * self.keep:
            self.negated[..., : self.filled].sort()
            self.filled = self.keep
        self.negated[..., self.filled : self.filled + len(days)] = -np.moveaxis(days, 0, -1)
        self.filled += len(days)

    def finish(self) -> np.ndarray:
        """The mean, the standard deviation, and the values that each of `_TAILS` of the days exceed."""
        self.negated[..., : self.filled].sort()
        count = np.where(self.count >= FEWEST_DAYS, self.count, np.nan)
        mean = self.total / count
        fields = [mean, np.sqrt(np.maximum(self.squares - count * mean**2, 0) / (count - 1))]
        for share in _TAILS:
            place = np.maximum(self.count - 1, 0) * share
            pair = -np.take_along_axis(self.negated, place.astype(int)[..., None] + np.arange(2), axis=-1)
            percentile = pair[..., 0] + place % 1 * (pair[..., 1] - pair[..., 0])
            fields.append(np.where(np.isnan(count), np.nan, percentile))
        return np.array(fields)
