"""GRIB files: an index of their messages in memory, and no side files."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.data.points import Points
from aurora_jax.data.store import Field, Holding, Job, Request, Store
from aurora_jax.errors import UserError


class Address(NamedTuple):
    path: Path
    name: str
    spans: tuple[tuple[int, int], ...]
    parameter: str


class _Index(dict[Request, Address]):
    """The first message for each field, and a few of the forecast fields that each two files both have."""

    def __init__(self) -> None:
        self.repeats: dict[tuple[str, str], dict[Channel, tuple[Address, Address]]] = {}

    def add(self, request: Request, address: Address) -> None:
        first = self.setdefault(request, address)
        if first is not address and request.lead and first.parameter == address.parameter:
            kept = self.repeats.setdefault((first.name, address.name), {})
            if len(kept) < 4 or request.channel in kept:
                kept[request.channel] = first, address


class GribStore(Store):
    """The messages on one grid, from one file or from several."""

    def __init__(self, name: str, points: Points, index: _Index, notes: Sequence[str], mean: bool):
        self.name, self.points, self.index, self.notes = name, points, index, notes
        self.last_resort = self.ensemble_mean = mean
        listed: dict[Channel, list[Request]] = {}
        for request in index:
            listed.setdefault(request.channel, []).append(request)
        self.holdings = {}
        for channel, requests in listed.items():
            times, leads = np.array(sorted({(request.time, request.lead) for request in requests})).T.copy()
            members = tuple(sorted({request.member for request in requests}))
            static = variables.lookup(channel).kind == "static"
            self.holdings[channel] = Holding(times, leads, (0,) if static else members, static, static)
            if static:
                index[Request(channel)] = index[requests[0]]

    def locate(self, request: Request) -> Address | None:
        holding = self.holdings[request.channel]
        if holding.static:
            return self.index[Request(request.channel)]
        for row in holding.rows(request):
            key = Request(request.channel, int(holding.times[row]), int(holding.leads[row]), request.member)
            if key in self.index:
                return self.index[key]
        return None

    def jobs(self, addresses: Sequence[Address]) -> list[Job]:
        return [functools.partial(_read, slot, address) for slot, address in enumerate(addresses)]

    def origin(self, address: Address) -> str:
        return address.name

    def contradictions(self) -> Iterator[tuple[Channel, str, str]]:
        """Channels for which two messages give different forecasts, with the names of their files."""
        for names, repeats in self.index.repeats.items():
            for channel, pair in repeats.items():
                first, second = (field.values for address in pair for _, field in _read(0, address))
                if not np.array_equal(first, second, equal_nan=True):
                    yield channel, *names


def _read(slot: int, address: Address) -> Iterator[tuple[int, Field]]:
    from aurora_jax.data import messages

    with address.path.open("rb", buffering=0) as file:
        pieces = []
        for offset, length in address.spans:
            file.seek(offset)
            pieces.append(file.read(length))
    try:
        if not (pieces[0].startswith(b"GRIB") and pieces[-1].endswith(b"7777")):
            raise UserError("it has changed since it was opened. Run the command again.")
        yield slot, messages.decode(messages.assemble(pieces))
    except UserError as error:
        raise UserError(f"Cannot read {address.name}: {error}") from None


def grib_stores(path: Path, name: str) -> list[Store]:
    """A store for each grid in a file."""
    from aurora_jax.data import messages  # ecCodes takes a while to load, and only GRIB needs it.

    indexes: dict[tuple[Points, bool], _Index] = collections.defaultdict(_Index)
    reasons: dict[str, None] = {}
    try:
        with path.open("rb") as file:
            fields = list(messages.scan(file))
    except UserError as error:
        raise UserError(f"Cannot read {name}: {error}") from None
    for spans, head in fields:
        try:
            header = messages.describe(head)
        except UserError as reason:
            reasons[str(reason).rstrip(".")] = None
            continue
        for channel in header.channels:
            request = Request(channel, header.time, header.lead, header.member)
            indexes[header.points, header.ensemble_mean].add(
                request, Address(path, name, spans, header.parameter)
            )
    if not indexes:
        why = "; ".join(reasons) or "it has no field at the surface or on pressure levels"
        raise UserError(f"Cannot read {name}: {why}.")
    notes = [f"A message in {name} is left out: {reason}." for reason in reasons]
    return [GribStore(name, points, index, notes, mean) for (points, mean), index in indexes.items()]


def merged(stores: Sequence[Store]) -> list[Store]:
    """Join neighbouring GRIB files on one grid, so that a later run's analysis beats an earlier forecast."""
    joined: list[Store] = []
    # Beside its members, an ensemble's mean would pass for the control.
    if any(len(holding.members) > 1 or holding.members[0] for s in stores for holding in s.holdings.values()):
        stores = [store for store in stores if not (isinstance(store, GribStore) and store.ensemble_mean)]
    for _, run in itertools.groupby(stores, lambda store: isinstance(store, GribStore)):
        by_grid: dict[tuple[Points, bool], list[GribStore]] = {}
        for store in run:
            if isinstance(store, GribStore):
                by_grid.setdefault((store.points, store.ensemble_mean), []).append(store)
            else:
                joined.append(store)
        for (points, mean), files in by_grid.items():
            index = _Index()
            for file in files:
                index.repeats |= file.index.repeats
                for request, address in file.index.items():
                    if request.time is not None:
                        index.add(request, address)
            name = files[0].name + (f" and {len(files) - 1} more" if len(files) > 1 else "")
            joined.append(
                GribStore(name, points, index, [note for file in files for note in file.notes], mean)
            )
            joined[-1].files = [path for file in files for path in file.files]
    return joined
