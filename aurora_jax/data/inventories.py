"""Services that publish each run as GRIB files with inventories, from which single messages are fetched."""

import abc
import functools
import io
import threading
import time as clock
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.data import fetching, messages
from aurora_jax.data.points import Points
from aurora_jax.data.store import NO_TIMES, Field, Holding, Job, Request, Store, run_all, seconds
from aurora_jax.data.values import is_blank
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.times import format_time

CYCLE = 6 * 3600
"""Seconds between runs."""

LEVELS = (50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000)

_LOOK_BACK = 16
"""Runs to try for the latest: four days."""
_REMEMBERED = 256
_GRID = Grid.regular(721, 1440)

Inventory = Mapping[tuple[Channel, int], tuple[int, int | None]]
"""For each channel and member, the offset of its message and its length, or None for the last in the file."""


class Address(NamedTuple):
    url: str
    offset: int
    length: int | None
    request: Request
    """With its time and lead as they are in the file."""


def now() -> int:
    return int(clock.time())


class InventoryStore(Store):
    """One product of such a service. Opening it fetches nothing."""

    remote = True
    official: Collection[str]
    """The roots of the service itself."""
    first_run: str
    delay: str
    """How long after its start a run appears, in words."""
    offered: Sequence[Channel]
    members: tuple[int, ...] = (0,)
    longest_lead: int
    """In hours."""

    def __init__(self, name: str, root: str, as_forecast: bool = False):
        self.name, self.root = name, root
        self._points: Points | None = None
        self._first = int(seconds(np.datetime64(self.first_run)))
        leads = np.arange(0, self.longest_lead * 3600 + 1 if as_forecast else 1, CYCLE)
        starts, leads = (axis.ravel() for axis in np.meshgrid(np.arange(self._first, now(), CYCLE), leads))
        order = np.lexsort((leads, starts + leads))
        varying = Holding((starts + leads)[order], leads[order], self.members, complete=False)
        static = Holding(NO_TIMES, NO_TIMES, static=True, any_time=True)
        self.holdings = {c: static if variables.lookup(c).kind == "static" else varying for c in self.offered}
        self._inventories: dict[tuple[int, int], Inventory | None] = {}
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_lock"} | {"_inventories": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    @property
    def points(self) -> Points:  # type: ignore[override]
        """The global 0.25° grid. Someone's own mirror may be coarser, so there a message is asked."""
        if self._points is None and self.root not in self.official:
            run = self._some_run()
            requests = (Request(channel, run, 0, self.members[0]) for channel in self.offered if run)
            if address := next(filter(None, map(self.address, requests)), None):
                [(_, field)] = self._read(0, address)
                self._points = field.points
        return self._points or Points.of(_GRID.lat, _GRID.lon)

    def _some_run(self) -> int | None:
        known = [run for (run, lead), found in list(self._inventories.items()) if found and not lead]
        return next((run for run in (*known, *self.latest()) if self.inventory(run, 0)), None)

    @abc.abstractmethod
    def paths(self, run: np.datetime64, hours: int) -> tuple[str, str]:
        """Where under the root one step of a run is, and its inventory."""

    @abc.abstractmethod
    def parse(self, text: str) -> Inventory: ...

    def inventory(self, run: int, lead: int) -> Inventory | None:
        """What one step of a run holds, or None if it is not published."""
        if run % CYCLE or lead % 3600 or lead < 0 or not self._first <= run <= now():
            return None
        with self._lock:
            if (run, lead) in self._inventories:
                return self._inventories[run, lead]

        def use(content: bytes) -> Inventory:
            try:
                if found := self.parse(content.decode()):
                    return found
            except (ValueError, LookupError, TypeError, AttributeError):
                pass
            raise fetching.BadReply("what it sent is no inventory")

        path = self.paths(np.datetime64(run, "s"), lead // 3600)[1]
        found = fetching.fetch(fetching.join(self.root, path), use=use)
        with self._lock:
            self._inventories[run, lead] = found
            if len(self._inventories) > _REMEMBERED:
                del self._inventories[next(iter(self._inventories))]
        return found

    def prepare(self, requests: Sequence[Request]) -> None:
        steps = {(r.time - (r.lead or 0), r.lead or 0) for r in requests if r.time is not None}
        wanted = sorted(steps - set(self._inventories))[:_REMEMBERED]
        run_all([functools.partial(self.inventory, *step) for step in wanted], self.connections)

    def locate(self, request: Request) -> Address | None:
        if request.time is not None and not self.holdings[request.channel].static:
            return self.address(request._replace(lead=request.lead or 0))
        run = self._some_run()
        return None if run is None else self.address(Request(request.channel, run, 0))

    def address(self, request: Request) -> Address | None:
        assert request.time is not None and request.lead is not None
        run = request.time - request.lead
        span = (self.inventory(run, request.lead) or {}).get((request.channel, request.member))
        if span is None:
            return None
        path = self.paths(np.datetime64(run, "s"), request.lead // 3600)[0]
        return Address(fetching.join(self.root, path), *span, request)

    def latest(self) -> Iterable[int]:
        newest = now() // CYCLE * CYCLE
        return range(newest, newest - _LOOK_BACK * CYCLE, -CYCLE)

    def hints(self, missing: Sequence[Request]) -> list[str]:
        runs = {
            (r.time - (r.lead or 0), r.lead or 0) for r in missing if r.time and r.channel in self.holdings
        }
        absent = sorted(run for run, lead in runs if not self.inventory(run, lead))
        if not absent:
            return []
        if absent[-1] % CYCLE:
            why = "Its runs are at 00, 06, 12 and 18 UTC."
        elif absent[-1] < self._first:
            why = f"It begins at {self.first_run}."
        elif absent[-1] > now() - 2 * CYCLE:
            why = f"It is not published yet: runs appear {self.delay} after their start. Try --init latest."
        else:
            why = f"{fetching.shown(self.root)} does not have it; another mirror may."
        return [f"{self.name} has no run of {format_time(np.datetime64(absent[-1], 's'))}. {why}"]

    def jobs(self, addresses: Sequence[Address]) -> list[Job]:
        return [functools.partial(self._read, slot, address) for slot, address in enumerate(addresses)]

    def _read(self, slot: int, address: Address) -> Iterator[tuple[int, Field]]:
        def use(content: bytes) -> tuple[bytes, Field]:
            return content, self._decode(address.request, content)

        key = f"{fetching.shown(address.url)} {address[1:]}"
        kept = fetching.recall(key)
        reply = use(kept) if kept else fetching.fetch(address.url, address.offset, address.length, use)
        if reply is None:
            raise UserError(
                f"{fetching.shown(address.url)} is listed but is not there (404). Try again later."
            )
        yield slot, reply[1]
        # This is reached only if the field was not refused.
        if not kept and not is_blank(reply[1].values):
            fetching.keep(key, reply[0])

    def _decode(self, request: Request, content: bytes) -> Field:
        """The field, if the bytes are the whole message that the inventory promised."""
        try:
            for spans, head in messages.scan(io.BytesIO(content)):
                header = messages.describe(head)
                # Names that ecCodes gives to a centre's own parameters vary with its release.
                known = [channel for channel in header.channels if variables.find(channel.name)]
                if header[1:4] == request[1:] and (request.channel in header.channels or not known):
                    return messages.decode(messages.assemble([content[a : a + n] for a, n in spans]))
        except UserError:
            pass
        raise fetching.BadReply(f"what it sent is not the GRIB message of {request.channel}")

    def origin(self, address: Address) -> str:
        return f"{self.name}, hour {address.request.lead // 3600}" if address.request.lead else self.name
