"""netCDF files, Zarr stores and datasets in memory: whatever xarray holds."""

import dataclasses
import datetime
import functools
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.data import axes as coordinates
from aurora_jax.data.points import Points
from aurora_jax.data.store import NO_TIMES, Field, Holding, Job, Request, Store, seconds
from aurora_jax.errors import UserError
from aurora_jax.times import HOUR, parse_duration, parse_period

FORMAT_ATTRIBUTE, FORMAT = "aurora_jax_format", 1
"""The root attribute with which forecasts and prepared stores state their layout, and the newest known."""

_HEIGHTS = {("t", 2): "2t", ("u", 10): "10u", ("v", 10): "10v", ("u", 100): "100u", ("v", 100): "100v"}
_SOIL = {"sot": "stl1", "st": "stl1", "vsw": "swvl1", "soilw": "swvl1"}


class _Timeline(NamedTuple):
    holding: Holding
    positions: dict[Hashable, np.ndarray]
    """For each dimension of time, the index of each row of the holding."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Array:
    """One variable of the dataset, with the meaning of its dimensions."""

    name: Hashable
    data: xr.Variable
    units: str
    timeline: _Timeline
    outer: tuple[Hashable, ...]
    """Its dimensions but for latitude, longitude and `expver`, in stored order."""
    chunks: tuple[int, ...]


class Address(NamedTuple):
    array: _Array
    position: tuple[int, ...]


class ArrayStore(Store):
    """The fields of one dataset.

    With `by_standard_name`, only those that nothing but their CF attribute identifies. That attribute
    survives arithmetic, so such a store is the last resort.
    """

    def __init__(self, dataset: xr.Dataset, name: str, remote: bool = False, by_standard_name: bool = False):
        self.name, self.remote, self.last_resort = name, remote, by_standard_name
        self.attributes = dict(dataset.attrs)
        version = self.attributes.get(FORMAT_ATTRIBUTE, FORMAT)
        if not str(version).isdecimal() or int(version) > FORMAT:
            raise UserError(
                f"it has format {version}, and this release reads up to {FORMAT}. Upgrade aurora-jax."
            )
        self._axes = coordinates.find_axes(dataset)
        lat, lon = coordinates.horizontal(self._axes)
        self._plane = (lat.dims[0], lon.dims[0])
        self.points = Points.of(lat.values, lon.values)
        self._channels: dict[Channel, tuple[_Array, dict[Hashable, int]]] = {}
        self.notes: list[str] = []
        self._index(dataset)
        self.own_names = {
            array.name for c, (array, _) in self._channels.items() if not variables.find(c.name)
        }
        self.holdings = {channel: array.timeline.holding for channel, (array, _) in self._channels.items()}

    def _index(self, dataset: xr.Dataset) -> None:
        clock = coordinates.timeline(self._axes)
        timelines = functools.cache(functools.partial(self._timeline, clock))
        fields = {
            k: dataset.variables[k]
            for k in dataset.data_vars
            if {*self._plane} <= {*dataset.variables[k].dims}
        }
        # Beside `u500`, `u100` is a level too.
        flat = {c.name for c in map(variables.parse_channel, map(str, fields)) if c.level}
        for key, data in fields.items():
            label = str(key)
            if self.last_resort:
                label = str(data.attrs.get("standard_name"))
                if variables.find(variables.parse_channel(str(key)).name) or not variables.find(label):
                    continue
            elif label.lower() in ("u100", "v100", "u10", "v10") and label[0].lower() in flat:
                label += "hPa" if f"{label}m" in fields else ""
            try:
                if data.dtype.kind not in "biuf" or not data.size:
                    raise UserError("it holds no numbers")
                channels = self._name(label, data, forecast=clock is not None and bool(clock[1].values.any()))
                array = self._array(key, label, data, channels, timelines, clock)
            except UserError as reason:
                self.notes.append(f"{key} in {self.name} is left out: {reason}")
                continue
            for channel, index in channels.items():
                self._channels.setdefault(channel, (array, index))

    def _dim(self, role: str, data: xr.Variable) -> Hashable | None:
        """The dimension of a variable that plays a role."""
        dims = self._axes[role].dims if role in self._axes else ()
        return dims[0] if len(dims) == 1 and dims[0] in data.dims else None

    def _name(self, label: str, data: xr.Variable, forecast: bool) -> dict[Channel, dict[Hashable, int]]:
        """The channels in a variable, each with its index along the vertical."""
        channel = variables.parse_channel(label)
        known = variables.find(label)
        if known and known.window_hours and not variables.split_accumulation(label.lower()):
            channel = Channel(variables.accumulation(known.name, _window(data, forecast)).name)
        if (soil := _SOIL.get(label)) and "soil" in self._axes:
            layers, dim = np.atleast_1d(self._axes["soil"].values), self._dim("soil", data)
            if layers.min() == (1 if label in ("sot", "vsw") else 0):
                return {Channel(soil): {dim: int(layers.argmin())} if dim else {}}
        levels = coordinates.pressures(self._axes["level"]) if "level" in self._axes else None
        if dim := self._dim("level", data):
            if known and known.kind != "level" and data.sizes[dim] == 1:
                return {channel: {dim: 0}}
            if levels is None:
                raise UserError("its levels are not pressures")
            if known and known.kind != "level":
                channel = Channel({"10u": "u", "10v": "v"}.get(label, label))
            return {Channel(channel.name, level): {dim: i} for i, level in enumerate(levels)}
        if known and known.kind == "level":
            kind = data.attrs.get("GRIB_typeOfLevel", "")
            if levels and not self._axes["level"].dims and (not kind or kind.startswith("isobaric")):
                return {Channel(channel.name, levels[0]): {}}
            if "height" in self._axes:
                dim, heights = self._dim("height", data), np.atleast_1d(self._axes["height"].values).tolist()
                named = {
                    _HEIGHTS.get((known.name, h)): i for i, h in enumerate(heights if dim else heights[:1])
                }
                if found := {Channel(name): {dim: i} if dim else {} for name, i in named.items() if name}:
                    return found
            if known.name == "t" and kind == "surface":
                return {Channel("skt"): {}}
            if known.name == "z" and kind not in ("", "surface"):
                raise UserError("its pressure level is not stated")
        return {channel: {}}

    def _array(self, key, label, data, channels, timelines, clock) -> _Array:  # type: ignore[no-untyped-def]
        channel, vertical = next(iter(channels.items()))
        known = variables.find(channel.name) and variables.lookup(channel)
        time_dims = clock[0].dims if clock else ()
        calendar = [
            dim for role in coordinates.CALENDAR if (dim := self._dim(role, data)) and dim not in time_dims
        ]
        member = self._dim("member", data)
        outer = tuple(
            dim
            for dim in data.dims
            if dim not in (*self._plane, self._dim("expver", data)) or dim in time_dims
        )
        unexplained = [
            d for d in outer if d not in (*time_dims, *calendar, member, *vertical) and data.sizes[d] > 1
        ]
        if unexplained:
            raise UserError(f"its dimension {unexplained[0]} is not time, lead, member or pressure")
        varies = any(dim in data.dims for dim in time_dims)
        dated = clock is not None and (varies or clock[0].size == 1 if known else varies or not time_dims)
        if known and known.kind == "static":
            kind = "static"
        elif calendar and not varies:
            kind = "calendar"
        else:
            kind = "dated" if dated else "undated" if known else "static"
        members = coordinates.member_numbers(self._axes.get("member"))
        if kind == "static" or (len(members) > 1 and not member):
            members = (0,)
        in_metres = re.match(r"(gh|hgt|zg|geopotential_height|orog)", label.lower()) and channel.name == "z"
        units = str(data.attrs.get("units") or ("m" if in_metres else ""))
        stored = data.encoding.get("preferred_chunks", {}) | {d: max(c) for d, c in data.chunksizes.items()}
        return _Array(
            key, data, units, timelines(kind, members), outer, tuple(stored.get(d, 1) for d in outer)
        )

    def _timeline(
        self, clock: tuple[xr.Variable, xr.Variable] | None, kind: str, members: tuple[int, ...]
    ) -> _Timeline:
        if clock is None or kind != "dated":
            holding = Holding(
                NO_TIMES, NO_TIMES, members, static=kind != "calendar", any_time=kind != "undated"
            )
            return _Timeline(holding, {})
        times, leads = (axis.values.ravel() for axis in clock)
        order = np.lexsort((leads, times))
        # ARCO-ERA5's time axis runs decades past its data.
        first, last = (self.attributes.get(f"valid_time_{end}") for end in ("start", "stop"))
        if first and last:
            period = parse_period((first, max(last, self.attributes.get("valid_time_stop_era5t", last))))
            order = order[(times[order] >= seconds(period.start)) & (times[order] <= seconds(period.end))]
        positions = np.unravel_index(order, clock[0].shape) if clock[0].dims else ()
        return _Timeline(
            Holding(times[order], leads[order], members), dict(zip(clock[0].dims, positions, strict=True))
        )

    def locate(self, request: Request) -> Address | None:
        array, vertical = self._channels[request.channel]
        holding, positions = array.timeline
        index = dict(vertical)
        if request.member not in holding.members:
            return None
        if dim := self._dim("member", array.data):
            index[dim] = holding.members.index(request.member)
        if holding.static:
            if request.time is not None and not holding.any_time:
                return None
        elif holding.any_time:
            if request.time is None or not self._in_calendar(request.time, array, index):
                return None
        elif (row := next(iter(holding.rows(request)), None)) is None:
            return None
        else:
            index |= {dim: int(along[row]) for dim, along in positions.items()}
        return Address(array, tuple(index.get(dim, 0) for dim in array.outer))

    def _in_calendar(self, time: int, array: _Array, index: dict[Hashable, int]) -> bool:
        date = (datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=time)).timetuple()
        for role, value in zip(coordinates.CALENDAR, (date.tm_yday, date.tm_mon, date.tm_hour), strict=True):
            if dim := self._dim(role, array.data):
                labels = self._axes[role].values.tolist()
                value = 365 if value == 366 and value not in labels else value
                if value not in labels:
                    return False
                index[dim] = labels.index(value)
        return True

    def jobs(self, addresses: Sequence[Address]) -> list[Job]:
        groups: dict[tuple, list[tuple[int, tuple[int, ...]]]] = {}
        for slot, (array, position) in enumerate(addresses):
            chunk = tuple(index // size for index, size in zip(position, array.chunks, strict=True))
            groups.setdefault((array, chunk), []).append((slot, position))
        return [functools.partial(self._read, array, wanted) for (array, _), wanted in groups.items()]

    def _read(self, array: _Array, wanted: list[tuple[int, tuple[int, ...]]]) -> Iterator[tuple[int, Field]]:
        """The fields of one chunk's worth of the outer dimensions, read as one block."""
        positions = np.array([position for _, position in wanted], int)
        first, last = positions.min(0), positions.max(0)
        box = {
            dim: slice(a, b + 1) for dim, a, b in zip(array.outer, first.tolist(), last.tolist(), strict=True)
        }
        dims = array.data.dims
        block = self._block(array, tuple(box.get(dim, slice(None)) for dim in dims))
        versions = [dim for dim in dims if dim not in (*array.outer, *self._plane)]
        block = block.transpose([dims.index(dim) for dim in (*array.outer, *versions, *self._plane)])
        for (slot, _), position in zip(wanted, positions - first, strict=True):
            values = block[tuple(position)]
            if versions:
                # Final and preliminary ERA5 lie side by side, each blank where the other is filled.
                values = functools.reduce(
                    lambda final, early: np.where(np.isnan(final), early, final), values
                )
            yield slot, Field(values, array.units, self.points)

    def _block(self, array: _Array, box: tuple[slice, ...]) -> np.ndarray:
        try:
            return array.data[box].values
        except UserError:
            raise
        except Exception as error:  # Each codec has its own exceptions.
            raise UserError(
                f"{array.name} in {self.name} cannot be read ({error}). Copy or fetch it again."
            ) from error


def _window(data: xr.Variable, forecast: bool) -> int | None:
    """The hours that an accumulation covers: as stated, else ERA5's one, or in a forecast all since its start."""
    if stated := data.attrs.get("accumulation_window"):
        return int(parse_duration(stated) // HOUR)
    if str(data.attrs.get("GRIB_stepType", "accum")).startswith("avg"):
        raise UserError("it is a mean of totals, not one total")
    return None if forecast else 1
