"""Weather by valid time, from any number of files and services read as one."""

import functools
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel, Statistics
from aurora_jax.data.gaps import describe_gaps
from aurora_jax.data.points import wraps
from aurora_jax.data.reader import View
from aurora_jax.data.store import Request, Store, seconds
from aurora_jax.data.values import BadField
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.times import TimeLike, describe_times, parse_time

Times = Sequence[TimeLike] | np.ndarray
"""The times of one start, or where many starts are allowed, an array of [start, time]."""

_LATEST_TRIES = 200
_PACKING_ERROR = 0.02


class Source(View):
    """A lazy view of weather data, made by `open_sources`. It pickles, and threads may share it.

    Fields come as float32 in the units of `aurora_jax.variables`, north first, with longitudes rising in
    [0, 360). Where forecasts reach a time at several leads, the shortest is read. An ensemble's member is the
    exception: the times of one read come from the run that starts at the first, if that run reaches them all,
    because member 5 of one run has nothing to do with member 5 of the next.
    """

    @functools.cached_property
    def channels(self) -> tuple[Channel, ...]:
        """The fields that vary in time."""
        return tuple(c for c in self._reader.holders if not all(h.static for h in self._reader.holdings(c)))

    @functools.cached_property
    def statics(self) -> tuple[str, ...]:
        """The names of the fields that do not. Masks such as `slt_3` can be read wherever `slt` is listed."""
        varying = set(self.channels)
        return tuple(c.name for c in self._reader.holders if c.level is None and c not in varying)

    @functools.cached_property
    def times(self) -> np.ndarray:
        """Every valid time of any channel, rising. A climatology lists none, and answers for all."""
        return self._reader.times(self.channels, every=False)

    @property
    def regrid(self) -> str | None:
        return self._reader.regrid

    @property
    def notes(self) -> list[str]:
        """What could not be read, and why."""
        return list(dict.fromkeys(note for store in self._reader.stores for note in store.notes))

    @property
    def statistics(self) -> Statistics:
        """The location and scale of each field that `aurora-jax prepare` has stored."""
        stated = (
            store.attributes.get("aurora_jax_statistics", "{}") for store in reversed(self._reader.stores)
        )
        return {key: (pair[0], pair[1]) for text in stated for key, pair in json.loads(text).items()}

    def times_of(self, channels: Iterable[Channel]) -> np.ndarray:
        """The valid times at which all these channels are listed, rising."""
        found = self._reader.times(channels, every=True)
        return self.times if found is None else found

    def has(self, channel: Channel, time: TimeLike, member: int | None = None) -> bool:
        return self._reader.find(self._requests([channel], [time], member)[0]) is not None

    def latest(
        self,
        channels: Sequence[Channel],
        history: Sequence[np.timedelta64] | np.ndarray,
        fall_back: bool = False,
    ) -> np.datetime64:
        """The newest start for which every channel is there at `start + history`.

        Where it can be, the start is a multiple of the history's span after midnight. If there is none,
        the error says what the newest start lacks; with `fall_back`, that start is given instead.
        """
        offsets = np.asarray(history).astype("timedelta64[s]")
        span = int(np.ptp(seconds(offsets)))
        useful = [
            s for s in self._reader.stores if any(c in s.holdings for c in channels)
        ] or self._reader.stores
        # Files count as one archive. A service is asked alone: whatever follows it only fills gaps.
        leading = useful[:1] if useful[0].remote else [store for store in useful if not store.remote]
        listed = {int(run) for store in leading for run in itertools.islice(store.latest(), _LATEST_TRIES)}
        runs = sorted(listed, key=lambda run: (bool(span and run % span), -run))
        probe = [next((c for c in channels if c in useful[0].holdings), channels[0])]
        member = self.members[0] if self.members else None
        nearest = None
        for start in (run + ahead for run in runs for ahead in ((span, 0) if self.members else (0,))):
            times = np.datetime64(start, "s") + offsets
            # The newest time goes first: it is the likeliest to be missing, and costs one request to find so.
            if any(map(self._reader.find, self._requests(probe, times, member)[-1:])):
                if all(map(self._reader.find, self._requests(channels, times, member))):
                    return np.datetime64(start, "s")
                nearest = times if nearest is None else nearest
        if nearest is None and runs and not self.remote:
            nearest = np.datetime64(runs[0], "s") + offsets
        if nearest is not None:
            if fall_back:
                return nearest[0] - offsets[0]
            self.check(channels, nearest, self.members[:1])
        raise UserError(
            f"{self.name} has no recent start. Name a time with --init, or another source or mirror."
        )

    def check(
        self,
        channels: Sequence[Channel],
        times: Times,
        members: Sequence[int] | None = None,
        *,
        statics: Sequence[str] = (),
        grid: Grid | None = None,
    ) -> None:
        """Raise one `UserError` that names every missing variable, level, time, member and static field."""
        wanted = list(members) if members is not None and self.members else []
        strangers = sorted(set(wanted) - set(self.members))
        numbers = [number for number in wanted if number in self.members] or (
            self.members[:1] if wanted else [0]
        )
        missing: list[Request] = []
        stores: dict[Store, None] = {}
        # Each start's inventories are fetched together, and used before the next start's.
        batches = ([r for n in numbers for r in self._requests(channels, row, n)] for row in _rows(times))
        for requests in itertools.chain(batches, [[self._static_request(name) for name in statics]]):
            self._reader.announce(requests)
            for request in requests:
                if found := self._reader.find(request):
                    stores[found.store] = None
                else:
                    missing.append(request)
        lines = describe_gaps(self._reader, missing, strangers) + self._reader.check_grid(
            stores, grid or self.grid
        )
        if lines:
            raise UserError("\n".join(lines))

    def read(
        self,
        channels: Sequence[Channel],
        times: Times,
        member: int | None = None,
        *,
        grid: Grid | None = None,
        missing: Literal["refuse", "nan"] = "refuse",
    ) -> np.ndarray:
        """Fields as [time, channel, lat, lon], on `grid` (matched by coordinates) or on the source's own.

        Absurd values raise `BadField`. So does NaN, except where it is expected, such as in sea ice over
        land, and is filled, and in waves, where it stays. With `missing="nan"`, for targets and truth, all
        NaN stays and absent fields are NaN.
        """
        grid = grid or self.grid
        requests = self._requests(channels, times, member)
        found = self._reader.find_all(requests)
        if missing == "refuse" and not all(found):
            try:
                self.check(channels, times, None if member is None else [member], grid=grid)
            except UserError as error:
                # A run that a service has lost is like a blank day: nobody could have known before asking.
                absent = (request for request, place in zip(requests, found, strict=True) if not place)
                lost = all(any(not h.complete for h in self._reader.holdings(r.channel)) for r in absent)
                raise (BadField(str(error)) if lost else error) from None
        fields = self._reader.read(requests, found, grid, keep_nan=missing == "nan")
        return fields.reshape(len(times), len(channels), *grid.shape)

    def read_static(
        self, names: Sequence[str], *, grid: Grid | None = None, blends: bool = False
    ) -> np.ndarray:
        """Static fields as [name, lat, lon]. Masks such as `slt_3` are made from their field of classes.

        Classes are rounded. With `blends`, a value that interpolation has left between two of them stays.
        """
        grid = grid or self.grid
        self.check([], [], statics=names, grid=grid)
        requests = [self._static_request(name) for name in names]
        distinct = list(dict.fromkeys(requests))
        fields = self._reader.read(distinct, self._reader.find_all(distinct), grid, keep_nan=False)
        fields = fields[[distinct.index(request) for request in requests]]
        for field, name, request in zip(fields, names, requests, strict=True):
            if name != request.channel.name and (mask := variables.split_mask(name)):
                field[...] = np.rint(field) == mask[1]
            elif name in variables.CLASSES:
                np.rint(field, out=field, where=not blends or np.abs(field - np.rint(field)) < _PACKING_ERROR)
            elif name == "z" and wraps(grid) and field.min() > 5000:
                raise BadField(
                    f"z in {self.origins([], [], statics=['z'])['z'][0]} is nowhere near sea level, "
                    "so it is not the surface's geopotential. Give it its pressure level as a coordinate."
                )
        return fields

    def origins(
        self,
        channels: Sequence[Channel],
        times: Times,
        member: int | None = None,
        *,
        statics: Sequence[str] = (),
    ) -> dict[str, list[str]]:
        """For each `Channel.key`, the files or services that supply it. Ready to be stored as JSON.

        A blank field that a later source replaces is known only once it has been read, so ask afterwards.
        """
        requests = (request for row in _rows(times) for request in self._requests(channels, row, member))
        named = ((request.channel.key, request) for request in requests)
        origins: dict[str, dict[str, None]] = {}
        for key, request in itertools.chain(named, ((name, self._static_request(name)) for name in statics)):
            if found := self._reader.find(request):
                origins.setdefault(key, {})[found.store.origin(found.address)] = None
        return {key: list(names) for key, names in origins.items()}

    def _static_request(self, name: str) -> Request:
        mask = variables.split_mask(name)
        return Request(Channel(mask[0] if mask and Channel(name) not in self._reader.holders else name))

    def _requests(self, channels: Sequence[Channel], times: Times, member: int | None) -> list[Request]:
        if not (isinstance(times, np.ndarray) and times.dtype.kind == "M"):
            times = np.array([parse_time(time) for time in times], "datetime64[s]")
        instants, number = seconds(times).tolist(), int(member or 0)
        requests = [Request(channel, time, None, number) for time in instants for channel in channels]
        perturbed = [channel for channel in channels if self.members and self._reader.is_ensemble(channel)]
        if perturbed and len(instants) > 1:
            run, among = min(instants), set(perturbed)
            if all(self._reader.find(Request(perturbed[0], time, time - run, number)) for time in instants):
                return [r._replace(lead=(r.time or 0) - run) if r.channel in among else r for r in requests]
        return requests

    def __repr__(self) -> str:
        return (
            f"Source({self.name}: {len(self.channels)} channels on {self.grid}, {describe_times(self.times)})"
        )


def _rows(times: Times) -> Iterable[Times]:
    return times if isinstance(times, np.ndarray) and times.ndim == 2 else [times]
