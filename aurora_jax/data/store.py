"""What every kind of file or service offers to a `Source`. Times here are whole seconds since 1970."""

import abc
import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aurora_jax.channels import Channel
from aurora_jax.data.points import Points

NO_TIMES = np.empty(0, np.int64)
SMALL = 50_000
"""Below this many points in a field, calls and threads cost more than the values do."""


class Request(NamedTuple):
    """One field. Without a time it is static, and without a lead it is the shortest that reaches the time."""

    channel: Channel
    time: int | None = None
    lead: int | None = None
    member: int = 0


class Field(NamedTuple):
    """Values as they are stored, as [row, column] of `points`. Nobody may write to them."""

    values: np.ndarray
    units: str
    points: Points


@dataclasses.dataclass(frozen=True, eq=False)
class Holding:
    """When a store has a channel: valid times, rising, and beside each its lead, rising within a time.

    Data that is no ensemble counts as member 0.
    """

    times: np.ndarray
    leads: np.ndarray
    members: tuple[int, ...] = (0,)
    static: bool = False
    any_time: bool = False
    """Whether it answers for times that it does not list, as orography and a climatology do."""
    complete: bool = True
    """Whether the times are known to be there. A service's are only those that may be."""

    @functools.cached_property
    def is_forecast(self) -> bool:
        return bool(self.leads.any())

    def rows(self, request: Request) -> Iterable[int]:
        """The positions in `times` that could serve a request, best first."""
        if request.time is None or self.static:
            return range(len(self.times))
        rows = range(self.times.searchsorted(request.time), self.times.searchsorted(request.time, "right"))
        return rows if request.lead is None else (row for row in rows if self.leads[row] == request.lead)


Job = Callable[[], Iterable[tuple[int, Field]]]
"""Reads some fields, and gives each with its position in the addresses that were asked for."""


class Store(abc.ABC):
    """A lazy collection of fields. It pickles, and any number of threads may read it."""

    name: str
    points: Points
    holdings: Mapping[Channel, Holding]
    attributes: Mapping[str, Any] = {}
    notes: Sequence[str] = ()
    """Why something in it cannot be read."""
    files: Sequence[Path] = ()
    """The local files and Zarr folders that it comes from."""
    remote = False
    connections = 8
    """Requests in flight at once, if it is remote."""
    last_resort = False
    """Whether every other store goes first, whatever the order given."""

    @property
    def is_forecast(self) -> bool:
        return any(holding.is_forecast for holding in self.holdings.values())

    @abc.abstractmethod
    def locate(self, request: Request) -> Any | None:
        """The address of a field of one of its channels, or None if it has no such field."""

    @abc.abstractmethod
    def jobs(self, addresses: Sequence[Any]) -> list[Job]:
        """Independent pieces of work that together read these fields, touching no stored byte twice."""

    def origin(self, address: Any) -> str:
        return self.name

    def prepare(self, requests: Sequence[Request]) -> None:  # noqa: B027
        """Called before many `locate`s, so that a service can fetch its inventories together."""

    def hints(self, missing: Sequence[Request]) -> Sequence[str]:
        """What may explain that these fields were not found."""
        return self.notes

    def latest(self) -> Iterable[int]:
        """Times to try for the newest start, newest first."""
        holdings = {id(holding): holding for holding in self.holdings.values() if not holding.static}
        runs = union(h.times - h.leads for h in holdings.values())
        valid = union(h.times for h in holdings.values())
        # Analyses, where there are any, rather than the far end of the newest forecast.
        analyses = np.intersect1d(runs, valid, assume_unique=True)
        return (analyses if len(analyses) else valid)[::-1]


def union(times: Iterable[np.ndarray]) -> np.ndarray:
    """Distinct times, rising. They are mostly in order already, so sorting beats `np.unique`'s hashing."""
    ordered = np.sort(np.concatenate([NO_TIMES, *times]), kind="stable")
    return ordered[np.diff(ordered, prepend=ordered[:1] - 1) > 0]


def run_all(work: Sequence[Callable[[], Any]], threads: int) -> None:
    """Run independent pieces of work, and stop at the first that fails."""
    if threads == 1 or len(work) < 2:
        for piece in work:
            piece()
        return
    pool = concurrent.futures.ThreadPoolExecutor(threads)
    try:
        for future in [pool.submit(piece) for piece in work]:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def seconds(times: Any) -> np.ndarray:
    """Times or durations as whole seconds, rounded, since files store some as fractions of a day."""
    values = np.asarray(times)
    unit = "datetime64[ms]" if values.dtype.kind != "m" else "timedelta64[ms]"
    return (values.astype(unit).astype(np.int64) + 500) // 1000
