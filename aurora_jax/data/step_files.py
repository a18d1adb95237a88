"""The layout of Swift's authors: an HDF5 file for each time, whose group `input` has an array for each field.

Forty years are 58,000 files, so times come from their names, as in `2020_0937.h5`, wherever the first and
last file of a year bear that out. Each file's own time is checked again when it is read.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.data.points import Points, between_poles
from aurora_jax.data.store import NO_TIMES, Field, Holding, Job, Request, Store, seconds
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.times import format_time, parse_time

if TYPE_CHECKING:  # Every source is asked whether it is one of these, and Zarr must not need HDF5.
    import h5py

STEP_NAME = re.compile(r"(\d{4})_(\d{1,5})\.(?:h5|hdf5)", re.IGNORECASE)
"""The year, and the count of six-hour steps into it."""
_STEP = 6 * 3600
_LAND = Channel("lsm")


class Address(NamedTuple):
    row: int
    key: str


class StepFiles(Store):
    """Files of one folder, which all have the fields of the first."""

    def __init__(self, paths: Sequence[Path], name: str):
        times, order = np.unique(_times(paths), return_index=True)
        self.name, self.files, self._times = name, [paths[index] for index in order], times
        with _group(self.files[0]) as group:
            shapes = {key: item.shape for key, item in group.items() if getattr(item, "ndim", 0) == 2}
            if len(set(shapes.values())) != 1:
                raise UserError(
                    "its group `input` must hold arrays of [latitude, longitude], all of one shape."
                )
            self._keys = {variables.parse_channel(key): key for key in sorted(shapes, reverse=True)}
            land = group[self._keys[_LAND]] if _LAND in self._keys else None
            self.points = _points(self.files[0], next(iter(shapes.values())), land)
        varying = Holding(times, np.zeros_like(times))
        static = Holding(NO_TIMES, NO_TIMES, static=True, any_time=True)
        self.holdings = {
            channel: static if variables.lookup(channel).kind == "static" else varying
            for channel in sorted(self._keys, key=lambda channel: (channel.name, channel.level or 0))
        }

    def locate(self, request: Request) -> Address | None:
        holding = self.holdings[request.channel]
        rows = [0] if holding.static else holding.rows(request) if request.time is not None else []
        return next((Address(row, self._keys[request.channel]) for row in rows), None)

    def jobs(self, addresses: Sequence[Address]) -> list[Job]:
        by_file: dict[int, dict[int, str]] = {}
        for slot, (row, key) in enumerate(addresses):
            by_file.setdefault(row, {})[slot] = key
        return [functools.partial(self._read, row, keys) for row, keys in by_file.items()]

    def _read(self, row: int, keys: dict[int, str]) -> list[tuple[int, Field]]:
        import h5py

        shape = self.points.lat.size, self.points.lon.size
        fields = np.full((len(keys), *shape), np.nan, np.float32)
        with _group(self.files[row]) as group:
            if (stated := _stated_time(group)) not in (None, self._times[row]):
                when, named = (
                    format_time(np.datetime64(int(t or 0), "s")) for t in (stated, self._times[row])
                )
                raise UserError(f"it holds {when}, but its name stands for {named}. Rename it.")
            for field, key in zip(fields, keys.values(), strict=True):
                # HDF5's own calls take half the time of `group[key][...]` on fields this small.
                with contextlib.suppress(KeyError):
                    stored = h5py.h5d.open(group.id, key.encode())
                    if stored.shape != shape:
                        raise UserError(
                            f"its {key} has the shape {stored.shape}, and the first file's {shape}."
                        )
                    stored.read(h5py.h5s.ALL, h5py.h5s.ALL, field)
        return [(slot, Field(field, "", self.points)) for slot, field in zip(keys, fields, strict=True)]


def is_step_file(path: Path) -> bool:
    """Whether an HDF5 file is of this layout. One that cannot be opened is, if it has such a name."""
    import h5py

    try:
        with h5py.File(path, locking=False) as file:
            return isinstance(file.get("input"), h5py.Group)
    except OSError:
        return bool(STEP_NAME.fullmatch(path.name))


@contextlib.contextmanager
def _group(path: Path) -> Iterator["h5py.Group"]:
    import h5py

    try:
        with h5py.File(path, locking=False) as file:
            yield file["input"]
    except UserError as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    except (OSError, KeyError, RuntimeError) as error:
        raise UserError(f"Cannot read {path}: it is absent, damaged or incomplete ({error}).") from None


def _stated_time(group: "h5py.Group") -> int | None:
    if "time" not in group:
        return None
    text = np.ravel(group["time"][()])[0]
    return int(seconds(parse_time(text.decode() if isinstance(text, bytes) else str(text))))


def _named_time(name: str) -> int | None:
    match = STEP_NAME.fullmatch(name)
    return _new_year(match[1]) + int(match[2]) * _STEP if match else None


@functools.cache
def _new_year(year: str) -> int:
    return int(seconds(np.datetime64(year)))


def _time(path: Path) -> int:
    with _group(path) as group:
        times = [time for time in (_stated_time(group), _named_time(path.name)) if time is not None]
        if not times:
            raise UserError(
                "it has no `input/time`. Add one, or name it by year and step, as in 2020_0937.h5."
            )
    return times[0]


def _times(paths: Sequence[Path]) -> list[int]:
    times: list = []
    for _, run in itertools.groupby(paths, lambda path: path.name[:4]):
        year = list(run)
        named = [_named_time(path.name) for path in year]
        trusted = None not in named and all(_time(year[end]) == named[end] for end in (0, -1))
        times += named if trusted else map(_time, year)
    return times


def _points(path: Path, shape: tuple[int, int], land: "h5py.Dataset | None") -> Points:
    """Those of `lat.npy` and `lon.npy`, in the file's folder or the one above; else a global grid's."""
    rows, columns = shape
    whole = Grid.regular(rows, columns) if rows % 2 else between_poles(rows, columns)
    axes = {"lat": whole.lat[::-1], "lon": whole.lon}
    for name, usual in axes.items():
        stored = next((f / f"{name}.npy" for f in path.parents[:2] if (f / f"{name}.npy").is_file()), None)
        try:
            axes[name] = usual if stored is None else np.load(stored)
        except (ValueError, EOFError) as error:
            raise UserError(f"{stored} is damaged ({error}).") from None
        if axes[name].shape != usual.shape:
            raise UserError(
                f"its fields are {rows} × {columns}, but {stored} has the shape {axes[name].shape}."
            )
    lat = axes["lat"]
    # The authors sort their latitudes but not their rows. Only the south pole is on land.
    if land and np.ptp(lat) > 160 and land[lat.argmax()].mean() > 0.9 > 0.1 > land[lat.argmin()].mean():
        lat = lat[::-1]
    return Points.of(lat, axes["lon"])
