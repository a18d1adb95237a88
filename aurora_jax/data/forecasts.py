"""Forecasts by start, lead and member: ours, WeatherBench's, or ECMWF's in GRIB."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from aurora_jax.channels import Channel
from aurora_jax.data.reader import View
from aurora_jax.data.store import Holding, Request, seconds, union
from aurora_jax.grid import Grid
from aurora_jax.times import DurationLike, TimeLike, parse_duration, parse_time


class ForecastSource(View):
    """A lazy view of forecasts, made by `open_forecast`. It pickles, and threads may share it.

    Names, units and orientation are those of `Source`. Analyses open as forecasts with the one lead 0.
    """

    @property
    def attributes(self) -> Mapping[str, Any]:
        """The root attributes of the first file."""
        return self._reader.stores[0].attributes

    @functools.cached_property
    def channels(self) -> tuple[Channel, ...]:
        """An accumulation has its window in its name, so totals over different windows never match."""
        return tuple(c for c in self._reader.holders if any(len(h.times) for h in self._reader.holdings(c)))

    @functools.cached_property
    def starts(self) -> np.ndarray:
        return union(holding.times - holding.leads for holding in self._holdings()).astype("datetime64[s]")

    @functools.cached_property
    def leads(self) -> np.ndarray:
        return union(holding.leads for holding in self._holdings()).astype("timedelta64[s]")

    def _holdings(self) -> set[Holding]:
        return {h for channel in self.channels for h in self._reader.holdings(channel) if not h.static}

    def has(self, channel: Channel, start: TimeLike, lead: DurationLike, member: int | None = None) -> bool:
        """Whether a field is there, for the member named or else for any."""
        members = None if member is None else [member]
        return any(map(self._reader.find, self._requests([channel], start, lead, members)))

    def read(
        self,
        channels: Sequence[Channel],
        start: TimeLike,
        lead: DurationLike,
        members: Sequence[int] | None = None,
        *,
        grid: Grid | None = None,
    ) -> np.ndarray:
        """Fields as [member, channel, lat, lon]: all members by default, or one row if it is no ensemble.

        What is absent is NaN. No value is refused, since a poor forecast is there to be scored.
        """
        grid = grid or self.grid
        requests = self._requests(channels, start, lead, members)
        fields = self._reader.read(
            requests, self._reader.find_all(requests), grid, keep_nan=True, check_range=False
        )
        return fields.reshape(-1, len(channels), *grid.shape)

    def _requests(
        self, channels: Sequence[Channel], start: TimeLike, lead: DurationLike, members: Sequence[int] | None
    ) -> list[Request]:
        begin, ahead = int(seconds(parse_time(start))), int(seconds(parse_duration(lead)))
        numbers = (self.members or (0,)) if members is None else members
        return [
            Request(channel, begin + ahead, ahead, int(member)) for member in numbers for channel in channels
        ]

    def __repr__(self) -> str:
        counts = f"{len(self.starts)} starts, {len(self.leads)} leads, {len(self.members) or 1} members"
        return f"ForecastSource({self.name}: {counts}, {len(self.channels)} channels on {self.grid})"
