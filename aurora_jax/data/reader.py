"""Finding each field in the first store that has it, and reading many fields at once."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.console import progress_bar
from aurora_jax.data import values
from aurora_jax.data.points import Regridding, placement
from aurora_jax.data.store import SMALL, Holding, Job, Request, Store, run_all, union
from aurora_jax.data.values import BadField
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.times import format_time

_MOST_THREADS = 16
_WIND_COMPONENTS = ("u", "v", "10u", "10v", "100u", "100v", "10u_wave", "10v_wave")


class Found(NamedTuple):
    store: Store
    address: Any
    request: Request
    """As the store knows it: under the table's name, and with the member that serves."""


class _Holders(NamedTuple):
    """The stores that have a channel, with the first and last time of each, so that most need no asking."""

    stores: list[Store]
    first: np.ndarray
    last: np.ndarray
    members: tuple[int, ...]


class Reader:
    """Several stores read as one."""

    def __init__(self, stores: Sequence[Store], regrid: str | None = None, progress: bool = False):
        self.stores = sorted(stores, key=lambda store: store.last_resort)
        self.regrid, self.progress = regrid, progress
        listed: dict[Channel, list[Store]] = {}
        for store in self.stores:
            for channel in store.holdings:
                listed.setdefault(channel, []).append(store)
        self.holders = {channel: _holders(channel, found) for channel, found in listed.items()}
        ensembles = {holders.members for holders in self.holders.values()} - {(0,)}
        self.members = tuple(sorted({member for members in ensembles for member in members}))
        self._leading = min(self.stores, key=_rank)
        self._remote = [store for store in self.stores if store.remote]
        self._blank: set[tuple[Store, Request]] = set()

    @property
    def grid(self) -> Grid:
        return self._leading.points.grid

    @property
    def name(self) -> str:
        names = list(dict.fromkeys(store.name for store in self.stores if not store.last_resort))
        return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"

    def _known_as(self, channel: Channel) -> Channel:
        """A model may call a variable by any of its names."""
        if channel in self.holders:
            return channel
        parsed = variables.parse_channel(channel.name)
        return parsed if channel.level is None else Channel(parsed.name, channel.level)

    def holdings(self, channel: Channel) -> list[Holding]:
        channel = self._known_as(channel)
        stores = self.holders[channel].stores if channel in self.holders else []
        return [store.holdings[channel] for store in stores]

    def is_ensemble(self, channel: Channel) -> bool:
        holders = self.holders.get(self._known_as(channel))
        return holders is not None and holders.members != (0,)

    def times(self, channels: Iterable[Channel], every: bool) -> Any:
        """The times listed for `every` channel or for any; for every one, None if none of them limits it."""
        groups = {tuple(self.holdings(channel)) for channel in channels}
        if not every:
            groups = {tuple({holding for group in groups for holding in group})}
        listed = [
            union(holding.times for holding in group if not holding.static)
            for group in groups
            if not (every and any(holding.any_time for holding in group))
        ]
        common = functools.partial(np.intersect1d, assume_unique=True)
        return functools.reduce(common, listed).astype("datetime64[s]") if listed else None

    def announce(self, requests: Sequence[Request]) -> None:
        """Let each service fetch together the inventories for the channels that it is the first to offer."""
        for store in self._remote:
            holders = (self.holders.get(request.channel) for request in requests)
            store.prepare([r for r, h in zip(requests, holders, strict=True) if h and h.stores[0] is store])

    def find(self, request: Request) -> Found | None:
        """Where a field is, passing over those that have turned out to be blank."""
        channel = self._known_as(request.channel)
        if not (holders := self.holders.get(channel)):
            return None
        # A field that is no ensemble serves every member, and a lone member serves when none is named.
        lone = len(holders.members) == 1 and 0 in (request.member, holders.members[0])
        request = Request(channel, request.time, request.lead, holders.members[0] if lone else request.member)
        stores = holders.stores
        if len(stores) > 4 and request.time is not None:
            near = (holders.first <= request.time) & (request.time <= holders.last)
            stores = [stores[i] for i in np.flatnonzero(near)]
        for store in _by_lead(stores, request) if stores[1:] else stores:
            if (store, request) not in self._blank and (address := store.locate(request)) is not None:
                return Found(store, address, request)
        return None

    def find_all(self, requests: Sequence[Request]) -> list[Found | None]:
        self.announce(requests)
        return [self.find(request) for request in requests]

    def read(
        self,
        requests: Sequence[Request],
        found: Sequence[Found | None],
        grid: Grid,
        keep_nan: bool,
        check_range: bool = True,
    ) -> np.ndarray:
        """Fields as [request, lat, lon]. With `keep_nan`, holes stay and absent fields are all NaN."""
        out = np.empty((len(requests), *grid.shape), np.float32)
        size = grid.shape[0] * grid.shape[1]
        holes = np.full(len(requests), size)
        out[[slot for slot, place in enumerate(found) if not place]] = np.nan
        places = pending = {slot: place for slot, place in enumerate(found) if place}
        while pending:
            self._load(pending, grid, out, holes, check_range)
            # A blank field is a gap, which a later store may fill.
            blank = [slot for slot in pending if holes[slot] == size]
            pending = {slot: later for slot in blank if (later := self._instead(pending[slot]))}
            places |= pending
        for slot in [] if keep_nan else np.flatnonzero(holes).tolist():
            with _naming(places[slot]):
                self._fill(out[slot], places[slot].request, int(holes[slot]), grid)
        return out

    def _instead(self, blank: Found) -> Found | None:
        stores = list(_by_lead(self.holders[blank.request.channel].stores, blank.request))
        for store in stores[stores.index(blank.store) + 1 :]:
            if (address := store.locate(blank.request)) is not None:
                self._blank.add((blank.store, blank.request))
                return Found(store, address, blank.request)
        return None

    def _regridding(self, channel: Channel) -> Regridding | None:
        if self.regrid is None:
            return None
        method = "nearest" if channel.name in variables.CLASSES else self.regrid
        variable = variables.lookup(channel)
        return Regridding(
            method,
            vector=channel.name in _WIND_COMPONENTS or variable.is_angle,
            holes_expected=variable.fill is not None or variable.keeps_nan,
            least_known=0.5 * variable.keeps_nan,
            angle=variable.is_angle,
        )

    def _load(
        self, found: dict[int, Found], grid: Grid, out: np.ndarray, holes: np.ndarray, check: bool
    ) -> None:
        def finish(job: Job, slots: list[int]) -> None:
            for position, field in job():
                slot = slots[position]
                channel = found[slot].request.channel
                with _naming(found[slot]):
                    placement(field.points, grid, self._regridding(channel))(field.values, out[slot])
                    holes[slot] = values.normalise(out[slot], channel, field.units, check, grid)
                if bar:
                    bar.advance(task)

        by_store: dict[Store, list[int]] = {}
        for slot, place in found.items():
            by_store.setdefault(place.store, []).append(slot)
        work = [
            functools.partial(finish, job, slots)
            for store, slots in by_store.items()
            for job in store.jobs([found[slot].address for slot in slots])
        ]
        remote = [store for store in by_store if store.remote]
        large = not remote and any(
            store.points.lat.size * store.points.lon.size >= SMALL for store in by_store
        )
        threads = remote[0].connections if remote else min(os.cpu_count() or 1, _MOST_THREADS) if large else 1
        bar = progress_bar() if remote and self.progress else None
        if bar:
            bar.live.transient = True
            task = bar.add_task(f"Fetching from {remote[0].name}", total=len(found))
        with bar or contextlib.nullcontext():
            run_all(work, threads)

    def _fill(self, field: np.ndarray, request: Request, holes: int, grid: Grid) -> None:
        """Close the holes that a variable is expected to have, such as sea ice's over land."""
        variable = variables.lookup(request.channel)
        fill = variable.fill
        if values.is_gap(request.channel, field, grid):
            raise BadField("it is blank (all NaN). Choose another time, or add a source that has it.")
        if variable.keeps_nan:
            return
        where = np.isnan(field)
        if isinstance(fill, float):
            field[where] = fill
        elif fill == "mean":
            field[where] = np.nanmean(field)
        elif fill and (other := self.find(request._replace(channel=Channel(fill)))):
            field[where] = self.read([other.request], [other], grid, keep_nan=False)[0][where]
        else:
            row, column = np.argwhere(where)[0]
            raise BadField(
                f"{holes:,} of its {field.size:,} values are NaN, the first at latitude "
                f"{grid.latitudes[row]:g}, longitude {grid.longitudes[column]:g}. "
                "Fill them, or use another source."
            )

    def check_grid(self, stores: Iterable[Store], grid: Grid) -> list[str]:
        """A sentence for each grid whose fields cannot be put on this one."""
        problems = {}
        for store in stores:
            try:
                placement(store.points, grid, Regridding(self.regrid) if self.regrid else None)
            except UserError as error:
                problems[store.points] = f"Cannot use {store.name}: {error}"
        return list(problems.values())


class View:
    """What `Source` and `ForecastSource` have in common."""

    def __init__(self, reader: Reader):
        self._reader = reader

    @property
    def name(self) -> str:
        return self._reader.name

    @property
    def grid(self) -> Grid:
        """The grid of the first source that varies in time. Waves, which are often coarser, come last."""
        return self._reader.grid

    def grids_of(self, channels: Iterable[Channel]) -> dict[Grid, list[Channel]]:
        """The channels that it has, by the grid of the first source of each; failing any, its own grid."""
        grids: dict[Grid, list[Channel]] = {}
        for channel in channels:
            if holders := self._reader.holders.get(channel):
                grids.setdefault(holders.stores[0].points.grid, []).append(channel)
        return grids or {self.grid: []}

    @property
    def members(self) -> tuple[int, ...]:
        """The numbers of the members, the control's being 0; empty if it is no ensemble."""
        return self._reader.members

    @property
    def files(self) -> list[Path]:
        """The local files and Zarr folders behind it."""
        return [path for store in self._reader.stores for path in store.files]

    @property
    def remote(self) -> bool:
        """Whether reading may go over a network."""
        return any(store.remote for store in self._reader.stores)


def _rank(store: Store) -> tuple[bool, bool]:
    """Weather before waves, and those before static fields."""
    varying = [channel for channel, holding in store.holdings.items() if not holding.static]
    return not varying, all(variables.lookup(channel).keeps_nan for channel in varying)


def _by_lead(stores: list[Store], request: Request) -> Iterator[Store]:
    """Stores in their order, except that among neighbouring files of forecasts the shortest lead is first."""

    def is_forecast(store: Store) -> bool:
        return not store.remote and store.holdings[request.channel].is_forecast

    def lead(store: Store) -> float:
        holding = store.holdings[request.channel]
        return next((holding.leads[row] for row in holding.rows(request)), np.inf)

    for forecasts, neighbours in itertools.groupby(stores, is_forecast):
        yield from sorted(neighbours, key=lead if forecasts else lambda _: 0)


def _holders(channel: Channel, stores: list[Store]) -> _Holders:
    holdings = [store.holdings[channel] for store in stores]
    spans = [
        (h.times[0], h.times[-1]) if len(h.times) and h.complete and not h.any_time else (-np.inf, np.inf)
        for h in holdings
    ]
    first, last = np.array(spans, float).T
    return _Holders(stores, first, last, tuple(sorted({member for h in holdings for member in h.members})))


@contextlib.contextmanager
def _naming(place: Found) -> Iterator[None]:
    """Put the field, its time and its origin before a complaint."""
    try:
        yield
    except UserError as error:
        channel, time, _, member = place.request
        when = "" if time is None else f" for {format_time(np.datetime64(time, 's'))}"
        whose = f", member {member}," if member else ""
        raise type(error)(
            f"Cannot use {channel}{when}{whose} in {place.store.origin(place.address)}: {error}"
        ) from None
