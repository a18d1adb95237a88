"""Comparing one forecast, and its baseline, with the truth at one start and lead: the unit of work."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from aurora_jax.channels import Channel
from aurora_jax.data import ForecastSource, Source
from aurora_jax.grid import Grid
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
_LARGEST_TASK_BYTES = 3 * 2**30


class Task(NamedTuple):
    channels: tuple[Channel, ...]
    start: np.datetime64
    lead: np.timedelta64


class Outcome(NamedTuple):
    sums: list[np.ndarray]  # of the forecast, then of any baseline: [channel, region, sums.size(members)]
    counts: np.ndarray  # [channel, COUNTS]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What is compared with what, and where. Call it with a `Task`."""

    forecast: ForecastSource
    truth: Source
    grid: Grid
    regions: dict[str, Region]
    baseline: Baseline | None = None
    climatology: Climatology | None = None

    @functools.cached_property
    def members(self) -> list[int]:
        """The size of the forecast's ensemble, then of any baseline's."""
        sides = [self.forecast] if self.baseline is None else [self.forecast, self.baseline]
        return [len(getattr(side, "members", ())) or 1 for side in sides]

    @property
    def field_bytes(self) -> int:
        """The memory that one channel takes while it is scored."""
        return 4 * (max(self.members) + 10) * int(np.prod(self.grid.shape))

    def groups(self, channels: Sequence[Channel]) -> list[tuple[Channel, ...]]:
        """Channels to read together: a variable's levels, which files keep in one chunk, or many small fields."""
        groups: list[tuple[Channel, ...]] = []
        most = max(_LARGEST_TASK_BYTES // self.field_bytes, 1)
        for _, run in itertools.groupby(channels, lambda channel: channel.name):
            levels = tuple(run)
            if groups and (len(groups[-1]) + len(levels)) * self.field_bytes <= _SMALL_TASK_BYTES:
                groups[-1] += levels
            else:
                groups += [levels[first : first + most] for first in range(0, len(levels), most)]
        return groups

    def has_baseline(self, channel: Channel, lead: np.timedelta64) -> bool:
        """Whether samples must be matched. A variable or lead that the baseline never has is scored alone."""
        if isinstance(self.baseline, ForecastSource):
            return channel in self.baseline.channels and lead in self.baseline.leads
        if self.baseline == "climatology":
            return self.climatology is not None and channel in self.climatology.source.channels
        return self.baseline is not None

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
        # One ensemble is reduced to a few fields before the other is read.
        ours = _each_channel(self.forecast.read(channels, start, lead, grid=self.grid), truth)
        matched = [self.has_baseline(channel, lead) for channel in channels]
        theirs = _each_channel(self._baseline(task, normal), truth) if any(matched) else []
        for index in range(len(channels)):
            sides = [ours[index], theirs[index]] if matched[index] else [ours[index]]
            usable = np.isfinite([side.error for side in sides])
            used = usable.all(axis=0)
            if not used.any():
                cause = (
                    "no_truth" if not known[index] else "no_baseline" if usable[0].any() else "no_forecast"
                )
                outcome.counts[index, COUNTS.index(cause)] = 1
                continue
            outcome.counts[index, [0, -1]] = 1, known[index] - used.sum()
            anomaly = None if normal is None else truth[index] - normal[index]
            for total, side, members in zip(outcome.sums, sides, self.members, strict=False):
                total[index] = self._by_region(side, members, used, anomaly)
        return outcome

    def _baseline(self, task: Task, normal: np.ndarray | None) -> np.ndarray:
        if isinstance(self.baseline, ForecastSource):
            return self.baseline.read(*task, grid=self.grid)
        if self.baseline == "climatology" and normal is not None:
            return normal[None]
        return self.truth.read(task.channels, [task.start], grid=self.grid, missing="nan")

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


def _each_channel(members: np.ndarray, truth: np.ndarray) -> list[Pointwise]:
    return [pointwise(members[:, index], field) for index, field in enumerate(truth)]
