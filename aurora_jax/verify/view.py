"""One variable of one forecast beside its truth, read a lead at a time: what every plot is drawn from."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from aurora_jax.channels import Channel
from aurora_jax.data import ForecastSource, Source, open_sources
from aurora_jax.data.opening import Sources
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.times import describe_times, format_duration, format_time
from aurora_jax.verify import regions
from aurora_jax.verify.alignment import covered_part, positions, spacing
from aurora_jax.verify.figures import labels
from aurora_jax.verify.hindsight import Hindsight
from aurora_jax.verify.inputs import chosen_leads, chosen_starts, describe_leads, one_channel
from aurora_jax.verify.naming import one_forecast
from aurora_jax.verify.regions import Region
from aurora_jax.verify.workers import Workers


@dataclasses.dataclass(frozen=True)
class View:
    """One variable from one start, at some leads, with the truth if there is one."""

    forecast: ForecastSource
    channel: Channel
    start: np.datetime64
    leads: np.ndarray
    grid: Grid
    members: Sequence[int] | None = None
    truth: Source | None = None
    region: Region | None = None
    leads_chosen: bool = False
    progress: bool = False

    @classmethod
    def open(
        cls,
        forecast: Sources,
        variable: str,
        *,
        truth: Sources | None = None,
        init: str | None = None,
        leads: str | None = None,
        member: int | None = None,
        region: str | None = None,
        progress: bool = False,
    ) -> Self:
        """The arguments are the options of `aurora-jax plot`. Analyses count as a forecast from `init`."""
        source = one_forecast(forecast)
        channel = one_channel(variable, source.channels)
        start = chosen_starts(source.starts, init)[0]
        if not source.leads.any():
            source = Hindsight(source, np.array([start]), source.starts[-1] - start)
        if member is not None and member not in (source.members or (0,)):
            raise UserError(f"There is no member {member}. Choose among {list(source.members) or [0]}.")
        held = source.leads[[source.has(channel, start, lead, member) for lead in source.leads]]
        if not len(held):
            raise UserError(
                f"{source.name} has no {channel} from {format_time(start)}. Choose another --init."
            )
        chosen, observed, [grid] = chosen_leads(held, leads), None, source.grids_of([channel])
        if truth is not None:
            observed = open_sources(truth)
            [theirs] = observed.grids_of([channel])
            observed = open_sources(observed, regrid=_method(theirs, grid))
            if not any(observed.has(channel, time) for time in start + chosen):
                raise UserError(
                    f"{observed.name} has no {channel} at {describe_times(start + chosen)}. Give a truth "
                    "that covers the forecast, or leave --truth out."
                )
            grid = covered_part(grid, {"forecast": grid, "truth": theirs})
        box = None if region is None else regions.region_on(grid, region)[1]
        members = None if member is None else [member]
        return cls(source, channel, start, chosen, grid, members, observed, box, leads is not None, progress)

    @property
    def title(self) -> str:
        return labels.title(self.channel) + (f", member {self.members[0]}" if self.members else "")

    @property
    def origin(self) -> str:
        return f"from {format_time(self.start)} UTC"

    def when(self, leads: np.ndarray) -> str:
        """The time, or the stretch of time, of a map."""
        member = f"member {self.members[0]}, " if self.members else ""
        valid = " to ".join(dict.fromkeys(format_time(self.start + lead) for lead in leads[[0, -1]]))
        text = f"{member}{'mean of ' * (len(leads) > 1)}{valid} UTC"
        if isinstance(self.forecast, Hindsight):
            return text
        ahead = " to ".join(dict.fromkeys(map(format_duration, leads[[0, -1]])))
        return f"{text}\n{ahead} {self.origin}"

    def each(
        self, reduce: Callable[[np.ndarray], np.ndarray], leads: np.ndarray, grid: Grid | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """At each lead, `reduce` of the members and of the truth, both as `[member, lat, lon]`."""
        grid = grid or self.grid

        def read(lead: np.timedelta64) -> tuple[np.ndarray, np.ndarray | None]:
            members = reduce(
                self.forecast.read([self.channel], self.start, lead, self.members, grid=grid)[:, 0]
            )
            if self.truth is None:
                return members, None
            return members, reduce(
                self.truth.read([self.channel], [self.start + lead], grid=grid, missing="nan")[0]
            )

        task_bytes = 12 * (len(self.forecast.members) or 1) * int(np.prod(grid.shape))
        workers = Workers(progress=self.progress and len(leads) > 1)
        return (result for _, result in workers.map(read, leads, len(leads), "Reading", task_bytes))

    def stacked(
        self, reduce: Callable[[np.ndarray], np.ndarray], leads: np.ndarray, grid: Grid | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """`each`, with leads along a new first axis."""
        members, truth = zip(*self.each(reduce, leads, grid), strict=True)
        self.check_known(members, leads)
        return np.array(members), None if self.truth is None else np.array(truth)

    def check_known(self, values: ArrayLike, leads: np.ndarray) -> None:
        """Refuse to draw an empty figure."""
        if not np.isfinite(values).any():
            raise UserError(
                f"{self.channel} {self.origin} is blank, or has too many gaps, at {describe_leads(leads)}. "
                "Choose another --init, --lead, --member or place."
            )

    def weights(self, region: Region) -> np.ndarray:
        """Area weights `[lat, lon]` that are zero outside a region."""
        return np.outer(region.rows(self.grid) * self.grid.area_weights, region.columns(self.grid))


def _method(truth: Grid, forecast: Grid) -> str:
    """A finer truth is averaged over the forecast's cells, unless the forecast is on some of its points."""
    shared = (positions(forecast.lat, truth.lat) >= 0).any() and (
        positions(forecast.lon, truth.lon) >= 0
    ).mean() > 0.5
    return "conservative" if not shared and 1.5 * spacing(truth.lon) < spacing(forecast.lon) else "bilinear"
