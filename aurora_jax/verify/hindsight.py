"""A record of analyses read as a perfect forecast, so that what tracks and draws forecasts serves it too."""

from collections.abc import Sequence

import numpy as np

from aurora_jax.channels import Channel
from aurora_jax.data import ForecastSource
from aurora_jax.grid import Grid
from aurora_jax.times import DurationLike, TimeLike, parse_duration, parse_time

_NOW = np.timedelta64(0, "s")


class Hindsight(ForecastSource):
    """Analyses as forecasts from `starts`, whose leads are the times that follow, up to `longest`."""

    def __init__(self, analyses: ForecastSource, starts: np.ndarray, longest: np.timedelta64) -> None:
        super().__init__(analyses._reader)
        times = analyses.starts
        following = [times[(times >= start) & (times <= start + longest)] - start for start in starts]
        self.starts, self.leads = starts, np.unique(np.concatenate(following))

    def has(self, channel: Channel, start: TimeLike, lead: DurationLike, member: int | None = None) -> bool:
        return super().has(channel, parse_time(start) + parse_duration(lead), _NOW, member)

    def read(
        self,
        channels: Sequence[Channel],
        start: TimeLike,
        lead: DurationLike,
        members: Sequence[int] | None = None,
        *,
        grid: Grid | None = None,
    ) -> np.ndarray:
        return super().read(channels, parse_time(start) + parse_duration(lead), _NOW, members, grid=grid)
