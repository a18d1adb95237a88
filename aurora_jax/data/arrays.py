"""netCDF files, Zarr stores and datasets in memory: whatever xarray holds."""

import copy
import dataclasses
import datetime
import functools
import itertools
import math
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import xarray as xr

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.data import naming
from aurora_jax.data.axes import (
    CALENDAR,
    Axes,
    NotGridded,
    dimension,
    find_axes,
    horizontal,
    member_numbers,
    timeline,
)
from aurora_jax.data.points import Points
from aurora_jax.data.store import NO_TIMES, SMALL, Field, Holding, Job, Request, Store, seconds
from aurora_jax.errors import UserError
from aurora_jax.times import parse_period

FORMAT_ATTRIBUTE, FORMAT = "aurora_jax_format", 1
"""The root attribute with which forecasts and prepared stores state their layout, and the newest known."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Array:
    """One variable of the dataset, with the meaning of its dimensions."""

    name: Hashable
    data: xr.Variable
    units: str
    holding: Holding
    outer: tuple[Hashable, ...]
    """Its dimensions but for latitude, longitude and `expver`, in stored order."""
    chunks: tuple[int, ...]
    """The stored chunks' size along each of those."""


class Address(NamedTuple):
    array: _Array
    position: tuple[int, ...]


Wanted = Sequence[tuple[int, Address]]


class ArrayStore(Store):
    """The fields of one dataset."""

    @classmethod
    def of(cls, dataset: xr.Dataset, name: str) -> list[Self]:
        """A store for what is known by name, and one for what only a CF standard name identifies.

        That attribute survives arithmetic on a variable, so the second is the last resort.
        """
        try:
            version = dataset.attrs.get(FORMAT_ATTRIBUTE, FORMAT)
            if not str(version).isdecimal() or int(version) > FORMAT:
                raise UserError(
                    f"it has format {version}, and this release reads up to {FORMAT}. Upgrade aurora-jax."
                )
            axes = find_axes(dataset)
            plane = {axis.dims[0] for axis in horizontal(axes)}
            fields = {key: dataset.variables[key] for key in dataset.data_vars}
            fields = {key: data for key, data in fields.items() if plane <= set(data.dims)}
            stores = [cls(name, dataset.attrs, axes, fields, naming.labels(fields))]
            if not stores[0].holdings:
                raise NotGridded("; ".join(["it has no field on its grid", *stores[0].notes[:3]]) + ".")
            if guesses := naming.standard_labels(fields):
                stores.append(cls(name, dataset.attrs, axes, fields, guesses))
                stores[1].last_resort, stores[1].notes = True, []
        except UserError as error:
            raise type(error)(f"Cannot read {name}: {error}") from None
        return stores

    def __init__(
        self,
        name: str,
        attributes: Mapping,
        axes: Axes,
        fields: Mapping[Hashable, xr.Variable],
        labels: Mapping[Hashable, str],
    ):
        self.name, self.attributes, self._axes = name, dict(attributes), axes
        lat, lon = horizontal(axes)
        self._plane, self.points = (lat.dims[0], lon.dims[0]), Points.of(lat.values, lon.values)
        self._small = lat.size * lon.size < SMALL
        self._clock = self._read_clock()
        self._channels: dict[Channel, tuple[_Array, dict[Hashable, int]]] = {}
        self._kinds: dict[tuple, Holding] = {}
        self.notes: list[str] = []
        clock = self._clock
        runs = (clock.times - clock.leads, clock.leads) if clock and clock.leads.any() else None
        for key, label in labels.items():
            data = fields[key]
            if "GRIB_centre" in attributes:
                data = data.copy(deep=False)
                data.attrs["GRIB_centre"] = attributes["GRIB_centre"]
            try:
                if data.dtype.kind not in "biuf" or not data.size:
                    raise UserError("it holds no numbers")
                found = naming.layers(label, data, axes, runs)
                array = self._array(key, label, data, found)
            except UserError as reason:
                self.notes.append(f"{key} in {name} is left out: {reason}")
                continue
            for channel, index in found.items():
                self._channels.setdefault(channel, (array, index))
        self.holdings = {channel: array.holding for channel, (array, _) in self._channels.items()}

    def _read_clock(self) -> "_Clock | None":
        if not (found := timeline(self._axes)):
            return None
        times, leads = (axis.values.ravel() for axis in found)
        order = np.lexsort((leads, times))
        # ARCO-ERA5's time axis runs decades past its data, at both ends.
        first, last = (self.attributes.get(f"valid_time_{end}") for end in ("start", "stop"))
        if first and last:
            start, end = seconds(
                parse_period((first, max(last, self.attributes.get("valid_time_stop_era5t", last))))
            )
            order = order[(times[order] >= start) & (times[order] <= end)]
        if skipped := self.attributes.get("skipped_times"):
            order = order[~np.isin(times[order], seconds(skipped))]
        return _Clock(times[order], leads[order], order, dict(found[0].sizes))

    def _array(self, key: Hashable, label: str, data: xr.Variable, found: naming.Layers) -> _Array:
        if not found:
            raise UserError("it has no levels")
        channel, vertical = next(iter(found.items()))
        along = functools.partial(dimension, self._axes, data=data)
        time_dims = self._clock.sizes if self._clock else {}
        calendar = [dim for dim in map(along, CALENDAR) if dim and dim not in time_dims]
        outer = tuple(d for d in data.dims if d in time_dims or d not in (*self._plane, along("expver")))
        for dim in outer:
            if data.sizes[dim] > 1 and dim not in (*time_dims, *calendar, along("member"), *vertical):
                raise UserError(f"its dimension {dim} is not time, lead, member or pressure")

        members = member_numbers(self._axes.get("member"))
        members = members if len(members) == 1 or along("member") else (0,)
        known = variables.find(channel.name) and variables.lookup(channel)
        varies = any(dim in data.dims for dim in time_dims)
        if known and known.kind == "static":
            holding = Holding(NO_TIMES, NO_TIMES, static=True, any_time=True)
        elif calendar and not varies:
            holding = Holding(NO_TIMES, NO_TIMES, members, any_time=True)
        elif self._clock and (varies or not time_dims or (known and len(self._clock.times) == 1)):
            holding = Holding(self._clock.times, self._clock.leads, members)
        else:  # Weather without a time is valid at none. The user's own field is taken to be static.
            holding = Holding(NO_TIMES, NO_TIMES, static=True, any_time=not known)
        holding = self._kinds.setdefault((holding.static, holding.any_time, holding.members), holding)

        chunks = dict(data.encoding.get("preferred_chunks", {})) | {
            d: max(c) for d, c in data.chunksizes.items()
        }
        if not chunks and self._small:
            chunks = {
                dim: data.sizes[dim] for dim in vertical
            }  # One call for all levels costs less than many.
        units = naming.stated_units(label, data)
        return _Array(key, data, units, holding, outer, tuple(chunks.get(dim, 1) for dim in outer))

    def timeless(self) -> Self:
        """A copy in which weather that has no time, such as a long mean, is valid at every time."""
        store, always = copy.copy(self), Holding(NO_TIMES, NO_TIMES, any_time=True)
        store._channels = {
            channel: (dataclasses.replace(array, holding=always), index)
            if array.holding.static and variables.lookup(channel).kind != "static"
            else (array, index)
            for channel, (array, index) in self._channels.items()
        }
        store.holdings = {channel: array.holding for channel, (array, _) in store._channels.items()}
        return store

    def locate(self, request: Request) -> Address | None:
        array, vertical = self._channels[request.channel]
        holding, index = array.holding, dict(vertical)
        if request.member not in holding.members:
            return None
        if dim := dimension(self._axes, "member", array.data):
            index[dim] = holding.members.index(request.member)
        if holding.static:
            if request.time is not None and not holding.any_time:
                return None
            index |= self._clock.index(0) if self._clock and len(self._clock.times) else {}
        elif holding.any_time:
            if request.time is None or (date := self._in_calendar(request.time, array)) is None:
                return None
            index |= date
        elif self._clock and (row := next(iter(holding.rows(request)), None)) is not None:
            index |= self._clock.index(row)
        else:
            return None
        return Address(array, tuple(index.get(dim, 0) for dim in array.outer))

    def _in_calendar(self, time: int, array: _Array) -> dict[Hashable, int] | None:
        date = (datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=time)).timetuple()
        index = {}
        for role, value in zip(CALENDAR, (date.tm_yday, date.tm_mon, date.tm_hour), strict=True):
            if dim := dimension(self._axes, role, array.data):
                labels = self._axes[role].values.tolist()
                value = 365 if value == 366 and value not in labels else value
                if value not in labels:
                    return None
                index[dim] = labels.index(value)
        return index

    def jobs(self, addresses: Sequence[Address]) -> list[Job]:
        arrays: dict[_Array, dict[tuple[int, ...], list[tuple[int, Address]]]] = {}
        for slot, address in enumerate(addresses):
            chunk = tuple(map(operator.floordiv, address.position, address.array.chunks))
            arrays.setdefault(address.array, {}).setdefault(chunk, []).append((slot, address))
        groups: list[Wanted] = []
        for chunks in arrays.values():
            spanned = math.prod(max(along) - min(along) + 1 for along in zip(*chunks, strict=True))
            together = self._small and not self.remote and spanned == len(chunks)
            groups += [list(itertools.chain(*chunks.values()))] if together else chunks.values()
        return [functools.partial(self.read_chunk, wanted) for wanted in groups]

    def read_chunk(self, wanted: Wanted) -> Iterator[tuple[int, Field]]:
        """Fields of one variable that share their chunks or are small and adjacent, read as one block."""
        array = wanted[0][1].array
        positions = np.array([address.position for _, address in wanted], int)
        first, last = positions.min(0).tolist(), positions.max(0).tolist()
        box = {dim: slice(a, b + 1) for dim, a, b in zip(array.outer, first, last, strict=True)}
        dims = array.data.dims
        try:
            block = array.data[tuple(box.get(dim, slice(None)) for dim in dims)].values
        except (UserError, MemoryError):
            raise
        except Exception as error:  # Each codec has its own exceptions.
            raise UserError(
                f"Cannot read {array.name} in {self.name} ({error}). Copy or fetch it again."
            ) from error
        versions = [dim for dim in dims if dim not in (*array.outer, *self._plane)]
        block = block.transpose([dims.index(dim) for dim in (*array.outer, *versions, *self._plane)])
        for (slot, _), position in zip(wanted, positions - np.array(first, int), strict=True):
            values = block[tuple(position)]
            if versions:
                # Final and preliminary ERA5 lie side by side, each blank where the other is filled.
                values = functools.reduce(
                    lambda final, early: np.where(np.isnan(final), early, final), values
                )
            yield slot, Field(values, array.units, self.points)


class _Clock(NamedTuple):
    """A dataset's valid times and leads, sorted, with the place of each among its dimensions of time."""

    times: np.ndarray
    leads: np.ndarray
    places: np.ndarray
    sizes: dict[Hashable, int]

    def index(self, row: int) -> dict[Hashable, int]:  # type: ignore[override]
        place = np.unravel_index(self.places[row], tuple(self.sizes.values())) if self.sizes else ()
        return dict(zip(self.sizes, map(int, place), strict=True))
