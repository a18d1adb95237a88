"""Comparing one forecast, and its baselines, with the truth at one start and lead: the unit of work."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from aurora_jax.channels import Channel
from aurora_jax.data import ForecastSource, Source
from aurora_jax.grid import Grid
from aurora_jax.variables import lookup
from aurora_jax.verify import sums
from aurora_jax.verify.alignment import as_slice
from aurora_jax.verify.climatology import Climatology
from aurora_jax.verify.pointwise import Pointwise, pointwise
from aurora_jax.verify.regions import Region

Baseline = ForecastSource | Literal["persistence", "climatology"]

COUNTS = ("scored", "no_truth", "no_forecast", "no_baseline", "points_missing")
"""What became of each sample, a sample being one field at one start and lead. The last counts grid points
where the truth was known and a forecast or baseline was not."""

_SMALL_TASK_BYTES = 2**26
_LARGEST_READ_BYTES = 2**29 + 2**27
"""Enough for a chunk of WeatherBench's IFS ensemble, 50 members on three levels, to be read only once."""
_WORKING_FIELDS = 10
"""Fields that stay in memory for each channel of a task: the truth, and what the members are reduced to."""


class Task(NamedTuple):
    channels: tuple[Channel, ...]
    start: np.datetime64
    lead: np.timedelta64


class Outcome(NamedTuple):
    sums: list[np.ndarray]  # of the forecast, then of each baseline: [channel, region, sums.size(members)]
    counts: np.ndarray  # [channel, COUNTS]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What is compared with what, and where. Call it with a `Task`."""

    forecast: ForecastSource
    truth: Source
    grid: Grid
    regions: dict[str, Region]
    baselines: Mapping[str, Baseline]
    climatology: Climatology | None = None

    @functools.cached_property
    def members(self) -> list[int]:
        """The size of the forecast's ensemble, then of each baseline's."""
        sides = [self.forecast, *self.baselines.values()]
        return [len(getattr(side, "members", ())) or 1 for side in sides]

    def task_bytes(self, channels: int) -> int:
        """The memory that scoring this many channels together takes."""
        field = 4 * int(np.prod(self.grid.shape))
        members = max(self.members)
        working = _WORKING_FIELDS * max(len(self.baselines), 1)
        return field * (channels * working + min(channels, self._read_together(members)) * members)

    def _read_together(self, members: int) -> int:
        return max(_LARGEST_READ_BYTES // (4 * members * int(np.prod(self.grid.shape))), 1)

    def groups(self, channels: Sequence[Channel]) -> list[tuple[Channel, ...]]:
        """Channels to score together: a variable's levels, which may share a chunk, or many small fields."""
        groups: list[tuple[Channel, ...]] = []
        for _, run in itertools.groupby(channels, lambda channel: channel.name):
            levels = tuple(run)
            if groups and self.task_bytes(len(groups[-1]) + len(levels)) <= _SMALL_TASK_BYTES:
                groups[-1] += levels
            else:
                groups.append(levels)
        return groups

    def _covers(self, baseline: Baseline, channel: Channel, lead: np.timedelta64) -> bool:
        """Whether samples must be matched. A variable or lead that it never has is scored without it."""
        if isinstance(baseline, ForecastSource):
            return channel in baseline.channels and lead in baseline.leads
        if baseline == "climatology":
            return self.climatology is not None and channel in self.climatology.source.channels
        return True

    def __call__(self, task: Task) -> Outcome:
        channels, start, lead = task
        shape = len(channels), len(self.regions)
        outcome = Outcome(
            [np.zeros((*shape, sums.size(members))) for members in self.members],
            np.zeros((len(channels), len(COUNTS)), int),
        )
        truth = self.truth.read(channels, [start + lead], grid=self.grid, missing="nan")[0]
        known = np.isfinite(truth).sum(axis=(1, 2))
        if not known.any():
            outcome.counts[:, COUNTS.index("no_truth")] = 1
            return outcome
        normal = None if self.climatology is None else self.climatology.read(channels, start + lead)
        reduced = [dict(enumerate(self._reduced(self.forecast, task, truth)))]
        for baseline in self.baselines.values():
            covered = [
                index for index, channel in enumerate(channels) if self._covers(baseline, channel, lead)
            ]
            theirs = self._baseline(baseline, task, truth, normal) if covered else []
            reduced.append({index: theirs[index] for index in covered})
        for index in range(len(channels)):
            sides = {side: points[index] for side, points in enumerate(reduced) if index in points}
            usable = np.isfinite([point.error for point in sides.values()])
            used = np.logical_and.reduce(usable)
            if not used.any():
                cause = (
                    "no_truth" if not known[index] else "no_baseline" if usable[0].any() else "no_forecast"
                )
                outcome.counts[index, COUNTS.index(cause)] = 1
                continue
            outcome.counts[index, [0, -1]] = 1, known[index] - used.sum()
            is_angle = lookup(channels[index]).is_angle
            anomaly = None if normal is None or is_angle else truth[index] - normal[index]
            for side, point in sides.items():
                outcome.sums[side][index] = self._by_region(point, self.members[side], used, anomaly)
        return outcome

    def _reduced(self, forecast: ForecastSource, task: Task, truth: np.ndarray) -> list[Pointwise]:
        """Each channel's members against the truth. A large ensemble is held a few channels at a time."""
        together, reduced = self._read_together(len(forecast.members) or 1), []
        for first in range(0, len(truth), together):
            part = slice(first, first + together)
            members = forecast.read(task.channels[part], task.start, task.lead, grid=self.grid)
            reduced += _each_channel(task.channels[part], members, truth[part])
        return reduced

    def _baseline(
        self, baseline: Baseline, task: Task, truth: np.ndarray, normal: np.ndarray | None
    ) -> list[Pointwise]:
        if isinstance(baseline, ForecastSource):
            return self._reduced(baseline, task, truth)
        if baseline == "climatology" and normal is not None:
            return _each_channel(task.channels, normal[None], truth)
        at_start = self.truth.read(task.channels, [task.start], grid=self.grid, missing="nan")
        return _each_channel(task.channels, at_start, truth)

    @functools.cached_property
    def _strips(self) -> list[tuple[np.ndarray | slice, np.ndarray]]:
        """Each distinct set of columns, with the weights `[region, row]` of the regions that have it."""
        strips: dict[tuple[int, ...], np.ndarray] = {}
        for index, region in enumerate(self.regions.values()):
            columns = tuple(np.flatnonzero(region.columns(self.grid)).tolist())
            weights = strips.setdefault(columns, np.zeros((len(self.regions), self.grid.shape[0])))
            weights[index] = region.rows(self.grid) * self.grid.area_weights
        return [(as_slice(np.array(columns)), weights) for columns, weights in strips.items()]

    def _by_region(
        self, point: Pointwise, members: int, used: np.ndarray, anomaly: np.ndarray | None
    ) -> np.ndarray:
        total = np.zeros((len(self.regions), sums.size(members)))
        for columns, weights in self._strips:
            strip = Pointwise(*(values[:, columns] for values in point))
            rows = sums.weighted_sums(
                strip, members, used[:, columns], None if anomaly is None else anomaly[:, columns]
            )
            total += np.einsum("gr,rs->gs", weights, rows)
        return total


def _each_channel(channels: Sequence[Channel], members: np.ndarray, truth: np.ndarray) -> list[Pointwise]:
    return [
        pointwise(members[:, i], truth[i], lookup(channel).is_angle) for i, channel in enumerate(channels)
    ]
