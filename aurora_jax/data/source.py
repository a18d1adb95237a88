"""Weather by valid time, from any number of files and services read as one."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.data.reader import Reader, valid_times
from aurora_jax.data.store import Request, seconds
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.times import TimeLike, describe_times, parse_time

Times = Sequence[TimeLike] | np.ndarray


class Source:
    """A lazy view of weather data, made by `open_sources`. It pickles, and threads may share it.

    Fields come as float32 in the units of `aurora_jax.variables`, north first, with longitudes rising in
    [0, 360). Where a forecast reaches a time at several leads, the shortest is read, unless `run` names the
    forecast's start.
    """

    def __init__(self, reader: Reader):
        self._reader = reader

    @property
    def name(self) -> str:
        return self._reader.name

    @property
    def grid(self) -> Grid:
        """The grid of the first source that varies in time."""
        return self._reader.grid

    @functools.cached_property
    def channels(self) -> tuple[Channel, ...]:
        """The fields that vary in time."""
        return tuple(c for c in self._reader.holders if not all(h.static for h in self._reader.holdings(c)))

    @functools.cached_property
    def statics(self) -> tuple[str, ...]:
        """The names of the fields that do not. Masks such as `slt_3` can be read wherever `slt` is listed."""
        return tuple(c.name for c in self._reader.holders if c.level is None and c not in self.channels)

    @functools.cached_property
    def times(self) -> np.ndarray:
        """Every valid time of any channel, rising. A climatology lists none, and answers for all."""
        holdings = [h for channel in self.channels for h in self._reader.holdings(channel)]
        return valid_times(holdings).astype("datetime64[s]")

    @property
    def members(self) -> tuple[int, ...]:
        """The numbers of the ensemble's members; empty if it is no ensemble."""
        return self._reader.members()

    @property
    def remote(self) -> bool:
        """Whether reading may go over a network."""
        return any(store.remote for store in self._reader.stores)

    @property
    def notes(self) -> list[str]:
        """What could not be read, and why."""
        return list(dict.fromkeys(note for store in self._reader.stores for note in store.notes))

    def times_of(self, channels: Iterable[Channel]) -> np.ndarray:
        """The valid times at which all these channels are listed, rising."""
        times = seconds(self.times)
        for holdings in {tuple(self._reader.holdings(channel)) for channel in channels}:
            if not any(holding.any_time for holding in holdings):
                times = np.intersect1d(times, valid_times(holdings), assume_unique=True)
        return times.astype("datetime64[s]")

    def has(self, channel: Channel, time: TimeLike, member: int | None = None) -> bool:
        return self._reader.find(_requests([channel], [time], member, None)[0]) is not None

    def check(
        self,
        channels: Sequence[Channel],
        times: Times,
        members: Sequence[int] | None = None,
        *,
        statics: Sequence[str] = (),
        grid: Grid | None = None,
        run: TimeLike | None = None,
    ) -> None:
        """Raise one `UserError` that names every missing variable, level, time, member and static field."""
        strangers = [member for member in members or () if self.members and member not in self.members]
        requests = [
            request
            for member in [m for m in members or () if m not in strangers]
            or self.members[:1] * bool(members)
            or [None]
            for request in _requests(channels, times, member, run)
        ]
        requests += [self._static_request(name) for name in statics]
        self._reader.announce(requests)
        found = [self._reader.find(request) for request in requests]
        problems = self._describe([r for r, place in zip(requests, found, strict=True) if not place])
        if strangers:
            problems.append(
                f"members {describe_members(strangers)} (it has {describe_members(self.members)})"
            )
        lines = [f"  {problem}" for problem in problems]
        if lines:
            lines = [f"Missing from {self.name}:", *lines, *self.notes[:5]]
            lines.append(
                "Add a source that has them, or choose other times; `aurora-jax inspect` lists what is there."
            )
        lines += self._reader.check_grid([place for place in found if place], grid or self.grid)
        if lines:
            raise UserError("\n".join(lines))

    def _describe(self, missing: Sequence[Request]) -> list[str]:
        absent = [request for request in missing if request.channel not in self._reader.holders]
        problems = []
        if varying := [request.channel for request in absent if request.time is not None]:
            problems.append(variables.describe_channels(varying))
        if statics := dict.fromkeys(request.channel.name for request in missing if request.time is None):
            problems.append(f"the static fields {', '.join(statics)}")
        gaps: dict[Channel, set[tuple[int, int]]] = {}
        for channel, time, _, member in missing:
            if channel in self._reader.holders and time is not None:
                gaps.setdefault(channel, set()).add((time, member))
        groups: dict[frozenset, list[Channel]] = {}
        for channel, pairs in gaps.items():
            groups.setdefault(frozenset(pairs), []).append(channel)
        for group, channels in groups.items():
            times, members = (sorted(set(column)) for column in zip(*group, strict=True))
            text = f"{variables.describe_channels(channels)} for {describe_times(np.array(times, 'datetime64[s]'))}"
            if self.members and members == [0] and 0 not in self._reader.holders[channels[0]].members:
                problems.append(
                    f"{text} outside the ensemble (choose among members {describe_members(self.members)})"
                )
                continue
            of = f" of members {describe_members(members)}" if self.members else ""
            held = (
                ""
                if self.remote and len(self.times) > 1000 and all(np.isin(times, seconds(self.times)))
                else (f" (it has {describe_times(self.times_of(channels))})")
            )
            problems.append(text + of + held)
        return problems

    def read(
        self,
        channels: Sequence[Channel],
        times: Times,
        member: int | None = None,
        *,
        grid: Grid | None = None,
        missing: Literal["refuse", "nan"] = "refuse",
        run: TimeLike | None = None,
    ) -> np.ndarray:
        """Fields as [time, channel, lat, lon], on `grid` (matched by coordinates) or on the source's own.

        Absurd values raise `BadField`. So does NaN, except where it is expected, such as in sea ice over
        land, and is filled. With `missing="nan"`, for targets and truth, NaN stays and absent fields are NaN.
        """
        grid = grid or self.grid
        requests = _requests(channels, times, member, run)
        if missing == "refuse":
            self._reader.announce(requests)
            if not all(map(self._reader.find, requests)):
                self.check(channels, times, None if member is None else [member], run=run)
        fields = self._reader.read(requests, grid, keep_nan=missing == "nan")
        return fields.reshape(len(times), len(channels), *grid.shape)

    def read_static(self, names: Sequence[str], *, grid: Grid | None = None) -> np.ndarray:
        """Static fields as [name, lat, lon]. Masks such as `slt_3` are made from their field of classes."""
        grid = grid or self.grid
        self.check([], [], statics=names, grid=grid)
        requests = [self._static_request(name) for name in names]
        distinct = list(dict.fromkeys(requests))
        fields = self._reader.read(distinct, grid, keep_nan=False)[[distinct.index(r) for r in requests]]
        for field, name, request in zip(fields, names, requests, strict=True):
            if name != request.channel.name and (mask := variables.split_mask(name)):
                field[...] = np.rint(field) == mask[1]
            elif name in variables.CLASSES:
                np.rint(field, out=field)
        return fields

    def _static_request(self, name: str) -> Request:
        mask = variables.split_mask(name)
        return Request(Channel(mask[0] if mask and Channel(name) not in self._reader.holders else name))

    def origins(
        self,
        channels: Sequence[Channel],
        times: Times,
        member: int | None = None,
        *,
        statics: Sequence[str] = (),
        run: TimeLike | None = None,
    ) -> dict[str, list[str]]:
        """For each `Channel.key`, the files or services that supply it. Ready to be stored as JSON.

        A blank field that a later source replaces is known only once it has been read, so ask afterwards.
        """
        named = [(request.channel.key, request) for request in _requests(channels, times, member, run)]
        origins: dict[str, dict[str, None]] = {}
        for key, request in named + [(name, self._static_request(name)) for name in statics]:
            if found := self._reader.find(request):
                origins.setdefault(key, {})[found.store.origin(found.address)] = None
        return {key: list(names) for key, names in origins.items()}

    def __repr__(self) -> str:
        return (
            f"Source({self.name}: {len(self.channels)} channels on {self.grid}, {describe_times(self.times)})"
        )


def _requests(
    channels: Sequence[Channel], times: Times, member: int | None, run: TimeLike | None
) -> list[Request]:
    dated = isinstance(times, np.ndarray) and times.dtype.kind == "M"
    instants = seconds(
        times if dated else np.array([parse_time(time) for time in times], "datetime64[s]")
    ).tolist()
    start = None if run is None else int(seconds(parse_time(run)))
    return [
        Request(channel, time, None if start is None else time - start, int(member or 0))
        for time, channel in itertools.product(instants, channels)
    ]


def describe_members(members: Sequence[int]) -> str:
    """`0-50`, or `1, 5, 7`."""
    if len(members) > 2 and list(members) == list(range(members[0], members[-1] + 1)):
        return f"{members[0]}-{members[-1]}"
    return ", ".join(map(str, members))
