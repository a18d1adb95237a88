"""Finding each field in the first store that has it, and reading many fields at once."""

import concurrent.futures
import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.data import values
from aurora_jax.data.points import placement, wraps
from aurora_jax.data.store import NO_TIMES, Holding, Job, Request, Store
from aurora_jax.data.values import BadField
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.times import format_time

CONNECTIONS = 8
"""Requests to a service that are in flight at once."""

_PARALLEL_POINTS = 50_000
"""Below this many points a field, threads cost more than they save."""


class Found(NamedTuple):
    store: Store
    address: Any
    request: Request


class _Holders(NamedTuple):
    """The stores that have a channel, with the first and last time of each, so that most need no asking."""

    stores: list[Store]
    first: np.ndarray
    last: np.ndarray
    members: tuple[int, ...]


class Reader:
    """What `Source` and `ForecastSource` share: several stores read as one."""

    def __init__(self, stores: Sequence[Store], regrid: str | None = None):
        self.stores = sorted(stores, key=lambda store: store.last_resort)
        self.regrid = regrid
        self._blank: set[tuple[str, Request]] = set()
        listed: dict[Channel, list[Store]] = {}
        for store in self.stores:
            for channel in store.holdings:
                listed.setdefault(channel, []).append(store)
        self.holders = {channel: _holders(channel, found) for channel, found in listed.items()}
        varying = (s for s in self.stores if not all(holding.static for holding in s.holdings.values()))
        self.grid = next(varying, self.stores[0]).points.grid

    @property
    def name(self) -> str:
        names = list(dict.fromkeys(store.name for store in self.stores))
        return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"

    def holdings(self, channel: Channel) -> list[Holding]:
        stores = self.holders[channel].stores if channel in self.holders else []
        return [store.holdings[channel] for store in stores]

    def members(self) -> tuple[int, ...]:
        numbers = sorted({member for holders in self.holders.values() for member in holders.members})
        return () if numbers == [0] else tuple(numbers)

    def announce(self, requests: Sequence[Request]) -> None:
        """Let services fetch together the inventories that these requests will need."""
        for position, store in enumerate(self.stores):
            if store.remote:
                earlier = self.stores[:position]
                own = (self._as_held(request) for request in requests if request.channel in store.holdings)
                store.prepare([r for r in own if not any(r.channel in other.holdings for other in earlier)])

    def _as_held(self, request: Request) -> Request:
        """A field that is no ensemble serves every member, and a lone member serves when none is named."""
        members = self.holders[request.channel].members
        if len(members) == 1 and request.member != members[0] and 0 in (request.member, members[0]):
            return request._replace(member=members[0])
        return request

    def find(self, request: Request) -> Found | None:
        """Where a field is, passing over those that have turned out to be blank."""
        if not (holders := self.holders.get(request.channel)):
            return None
        request, stores = self._as_held(request), holders.stores
        if len(stores) > 4 and request.time is not None:
            stores = [
                stores[i]
                for i in np.flatnonzero((holders.first <= request.time) & (request.time <= holders.last))
            ]
        for store in stores:
            if (store.name, request) not in self._blank and (address := store.locate(request)) is not None:
                return Found(store, address, request)
        return None

    def read(
        self, requests: Sequence[Request], grid: Grid, keep_nan: bool, check_range: bool = True
    ) -> np.ndarray:
        """Fields as [request, lat, lon]. With `keep_nan`, holes stay and absent fields are all NaN."""
        out = np.empty((len(requests), *grid.shape), np.float32)
        holes = np.zeros(len(requests), int)
        places: dict[int, Found] = {}
        self.announce(requests)
        pending = {slot: self.find(request) for slot, request in enumerate(requests)}
        while pending:
            found = {slot: place for slot, place in pending.items() if place}
            for slot in pending.keys() - found.keys():
                out[slot], holes[slot] = np.nan, out[slot].size
            self._load(found, grid, out, holes, check_range)
            places |= found
            # A blank field is a gap, which a later store may fill.
            blank = [slot for slot in found if holes[slot] == out[slot].size]
            pending = {slot: later for slot in blank if (later := self._instead(found[slot]))}
        for slot in () if keep_nan else np.flatnonzero(holes):
            with _naming(places.get(slot), requests[slot]):
                self._fill(out[slot], requests[slot], int(holes[slot]), grid)
        return out

    def _instead(self, blank: Found) -> Found | None:
        stores = self.holders[blank.request.channel].stores
        for store in stores[stores.index(blank.store) + 1 :]:
            if (address := store.locate(blank.request)) is not None:
                self._blank.add((blank.store.name, blank.request))
                return Found(store, address, blank.request)
        return None

    def _load(
        self, found: dict[int, Found], grid: Grid, out: np.ndarray, holes: np.ndarray, check: bool
    ) -> None:
        def finish(job: Job, slots: list[int]) -> None:
            for position, field in job():
                slot = slots[position]
                channel = found[slot].request.channel
                with _naming(found[slot], found[slot].request):
                    method = self.regrid and ("nearest" if channel.name in variables.CLASSES else self.regrid)
                    placement(field.points, grid, method)(field.values, out[slot])
                    holes[slot] = values.normalise(out[slot], channel, field.units, check)

        by_store: dict[Store, list[int]] = {}
        for slot, place in found.items():
            by_store.setdefault(place.store, []).append(slot)
        work = [
            functools.partial(finish, job, slots)
            for store, slots in by_store.items()
            for job in store.jobs([found[slot].address for slot in slots])
        ]
        large = any(store.points.lat.size * store.points.lon.size >= _PARALLEL_POINTS for store in by_store)
        remote = any(store.remote for store in by_store)
        run_all(work, CONNECTIONS if remote else min(os.cpu_count() or 1, 16) if large else 1)

    def _fill(self, field: np.ndarray, request: Request, holes: int, grid: Grid) -> None:
        """Close the holes that a variable is expected to have, such as sea ice's over land."""
        fill = variables.lookup(request.channel).fill
        # A region inland has no sea ice at all, but the globe has.
        inland = isinstance(fill, float) and not wraps(grid) and self.find(request)
        if holes == field.size and not inland:
            raise BadField("it is blank (all NaN). Choose another time, or add a source that has it.")
        where = np.isnan(field)
        if isinstance(fill, float):
            field[where] = fill
        elif fill == "mean":
            field[where] = np.nanmean(field)
        elif fill and self.find(other := request._replace(channel=Channel(fill))):
            field[where] = self.read([other], grid, keep_nan=False)[0][where]
        else:
            row, column = np.argwhere(where)[0]
            raise BadField(
                f"{holes:,} of its {field.size:,} values are NaN, the first at latitude {grid.latitudes[row]:g}, "
                f"longitude {grid.longitudes[column]:g}. Fill them, or use another source."
            )

    def check_grid(self, found: Sequence[Found], grid: Grid) -> list[str]:
        """A sentence for each store whose fields cannot be put on the grid."""
        problems = []
        for store in dict.fromkeys(place.store for place in found):
            try:
                placement(store.points, grid, self.regrid)
            except UserError as error:
                problems.append(f"{store.name}: {error}")
        return problems[:3]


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


def valid_times(holdings: Sequence[Holding]) -> np.ndarray:
    return np.unique(np.concatenate([NO_TIMES, *(holding.times for holding in dict.fromkeys(holdings))]))


def _holders(channel: Channel, stores: list[Store]) -> _Holders:
    holdings = [store.holdings[channel] for store in stores]
    spans = [
        (-np.inf, np.inf) if h.any_time or not len(h.times) else (h.times[0], h.times[-1]) for h in holdings
    ]
    first, last = np.array(spans, float).T
    return _Holders(stores, first, last, tuple(sorted({member for h in holdings for member in h.members})))


@contextlib.contextmanager
def _naming(place: Found | None, request: Request) -> Iterator[None]:
    """Put the field, its time and its origin before a complaint."""
    try:
        yield
    except UserError as error:
        when = "" if request.time is None else f" for {format_time(np.datetime64(request.time, 's'))}"
        member = f", member {request.member}," if request.member else ""
        origin = f" in {place.store.origin(place.address)}" if place else ""
        raise type(error)(f"Cannot use {request.channel}{when}{member}{origin}: {error}") from None
