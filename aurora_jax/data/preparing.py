"""Copying a period to a local Zarr store in which one training sample is a few whole chunks."""

import concurrent.futures
import dataclasses
import functools
import json
import math
import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec

from aurora_jax import outputs, replacing, variables
from aurora_jax.channels import Channel
from aurora_jax.console import progress_bar, say
from aurora_jax.data.arrays import FORMAT, FORMAT_ATTRIBUTE
from aurora_jax.data.files import WEATHER_SUFFIXES
from aurora_jax.data.naming import ON_LEVELS
from aurora_jax.data.source import Source
from aurora_jax.data.store import run_all, seconds
from aurora_jax.data.values import BadField, is_gap
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.times import format_time

_JOURNAL = "journal.jsonl"
"""In an unfinished store: the plan, then a line for each time that is done."""
_BLOCK_BYTES, _BLOCK_TIMES = 256e6, 128
"""The most to read at once. Sources often keep many times in one chunk."""
_WRITERS = 4

Record = dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """What to copy."""

    channels: Sequence[Channel]
    statics: Sequence[str]
    times: np.ndarray
    grid: Grid
    member: int | None = None

    @property
    def bytes_per_time(self) -> int:
        return 4 * len(self.channels) * math.prod(self.grid.shape)


def check_path(out: str | os.PathLike, overwrite: bool, source: Source) -> Path:
    replacing.spare_inputs(Path(out).expanduser(), source.files)
    if Path(out).suffix.lower() in WEATHER_SUFFIXES:
        raise UserError(f"The copy is a Zarr store, so {out} would mislead. End its name with .zarr.")
    return replacing.output_path(out, overwrite, [".zarr"])


def prepare(
    source: Source,
    selection: Selection,
    out: str | os.PathLike,
    overwrite: bool = False,
    progress: bool = False,
) -> dict[str, str]:
    """Write the store, or finish one that was interrupted. Gives each skipped time with the reason."""
    members = None if selection.member is None else [selection.member]
    out = check_path(out, overwrite, source)
    source.check(selection.channels, [], members, statics=selection.statics, grid=selection.grid)
    plan = {
        "format": FORMAT,
        "source": source.name,
        "regrid": source.regrid,
        "fields": [*map(str, selection.channels), *selection.statics, selection.member],
        "times": seconds(selection.times).tolist(),
        "grid": [list(selection.grid.latitudes), list(selection.grid.longitudes)],
    }
    with outputs.staged(out, overwrite, resumable=True) as partial:
        done = _resume(partial, plan, overwrite)
        left = [index for index in range(len(selection.times)) if index not in done]
        _check_room(partial, len(left) * selection.bytes_per_time)
        if not done:
            _create(partial, source, selection)
            (partial / _JOURNAL).write_text(json.dumps(plan) + "\n")
        elif progress:
            say(f"Resuming {out}: {len(done):,} of {len(selection.times):,} times are done.")
        with (partial / _JOURNAL).open("a") as journal, progress_bar(disable=not progress) as bar:
            task = bar.add_task("Copying times", total=len(selection.times), completed=len(done))
            for record in _copy(partial, source, selection, left):
                done[record["index"]] = record
                print(f"\n{json.dumps(record)}", file=journal, flush=True)
                bar.advance(task)
        return _finish(partial, source, selection, [done[index] for index in sorted(done)])


def _resume(partial: Path, plan: Record, overwrite: bool) -> dict[int, Record]:
    """The times that an earlier run of the same plan has finished. Its last line may be torn."""
    records = []
    for line in (partial / _JOURNAL).read_text().splitlines() if (partial / _JOURNAL).exists() else ():
        try:
            records.append(json.loads(line))
        except ValueError:
            continue
    if records[1:] and records[0] != plan and not overwrite:
        raise UserError(
            f"{partial} is an unfinished copy with other settings. Repeat that command to finish it, "
            "or pass --overwrite to start again."
        )
    return {record["index"]: record for record in records[1:]} if records[:1] == [plan] else {}


def _check_room(partial: Path, size: int) -> None:
    free = shutil.disk_usage(partial.parent).free
    if size / 2 > free:  # Weather seldom compresses to less than half.
        raise UserError(
            f"The copy is {size / 1e9:,.1f} GB before compression, and {partial.parent} has "
            f"{free / 1e9:,.1f} GB free. Shorten --period, or use --every, --variables or --resolution."
        )


def _arrays(channels: Sequence[Channel]) -> tuple[dict[str, list[int]], list[float]]:
    """Each array's name with the positions of its channels, and the levels that the arrays share."""
    arrays: dict[str, list[int]] = {}
    for position, channel in enumerate(channels):
        variable = variables.lookup(channel.name if channel.name == "z" else channel)
        name = variable.long_name if variable.name == channel.name else channel.name
        if channel.level and Channel(channel.name) in channels and channel.name != "z":
            name = channel.name + ON_LEVELS
        arrays.setdefault(name, []).append(position)
    return arrays, sorted({channel.level for channel in channels if channel.level})


def _create(partial: Path, source: Source, selection: Selection) -> None:
    static_fields = source.read_static(selection.statics, grid=selection.grid)
    outputs.remove(partial)
    group = zarr.open_group(partial, mode="w")
    arrays, levels = _arrays(selection.channels)
    axes = {
        "time": (seconds(selection.times), "seconds since 1970-01-01"),
        "level": (np.array(levels), "hPa"),
        "latitude": (selection.grid.lat, "degrees_north"),
        "longitude": (selection.grid.lon, "degrees_east"),
    }
    for name, (values, units) in axes.items():
        if len(values):
            group.create_array(name, data=values, dimension_names=[name], attributes={"units": units})

    def create(name: str, dims: list[str], attributes: Record) -> zarr.Array:
        shape = [len(axes[dim][0]) for dim in dims]
        return group.create_array(
            name,
            shape=tuple(shape),
            chunks=tuple(1 if dim == "time" else size for dim, size in zip(dims, shape, strict=True)),
            dtype="float32",
            fill_value=np.nan,
            compressors=BloscCodec(cname="lz4", shuffle="shuffle"),
            dimension_names=dims,
            attributes=attributes,
        )

    for name, positions in arrays.items():
        channel = selection.channels[positions[0]]
        attributes: Record = dict(variables.lookup(channel).attributes)
        if channel.level and len(positions) < len(levels):
            attributes["levels_present"] = [selection.channels[position].level for position in positions]
        create(name, ["time", *["level"] * bool(channel.level), "latitude", "longitude"], attributes)
    for name, field in zip(selection.statics, static_fields, strict=True):
        variable = variables.lookup(Channel(name))
        create(variable.long_name, ["latitude", "longitude"], dict(variable.attributes))[...] = field


def _copy(partial: Path, source: Source, selection: Selection, indices: list[int]) -> Iterator[Record]:
    """Write each block of times while the next is read, and give each time's record once it is on disk."""
    group = zarr.open_group(partial, mode="r+")
    arrays, levels = _arrays(selection.channels)
    channels = selection.channels

    stored: dict[str, Any] = {name: group[name] for name in arrays}

    def put(name: str, index: int, fields: np.ndarray) -> None:
        """One chunk. Given many, Zarr goes on writing the others after one has failed."""
        chunk = np.full((len(levels) if stored[name].ndim == 4 else 1, *fields.shape[1:]), np.nan, np.float32)
        for position in arrays[name]:
            level = channels[position].level
            chunk[levels.index(level) if level else 0] = fields[position]
        stored[name][index] = chunk.reshape(stored[name].shape[1:])

    def write(block: list[int], fields: np.ndarray, reasons: list[str]) -> list[Record]:
        good = (row for row, reason in enumerate(reasons) if not reason)
        run_all(
            [functools.partial(put, name, block[row], fields[row]) for row in good for name in arrays],
            _WRITERS,
        )
        return [
            {"index": index, "skipped": reason}
            if reason
            else {
                "index": index,
                "moments": [_moments(channel, field) for channel, field in zip(channels, row, strict=True)],
                "origins": source.origins(channels, selection.times[[index]], selection.member),
            }
            for index, row, reason in zip(block, fields, reasons, strict=True)
        ]

    size = int(np.clip(_BLOCK_BYTES // selection.bytes_per_time, 1, _BLOCK_TIMES))
    with concurrent.futures.ThreadPoolExecutor(1) as writer:
        writing = None
        for block in (indices[start : start + size] for start in range(0, len(indices), size)):
            try:
                fields, reasons = _read(source, selection, selection.times[block])
            finally:  # Whatever happens to this block, the one before it counts.
                yield from writing.result() if writing else ()
            writing = writer.submit(write, block, fields, reasons)
        yield from writing.result() if writing else ()


def _read(source: Source, selection: Selection, times: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Fields with their holes, and for each time the reason to skip it, if there is one."""
    try:
        fields = source.read(selection.channels, times, selection.member, grid=selection.grid, missing="nan")
    except BadField as error:
        if len(times) == 1:
            return np.empty((1, len(selection.channels), *selection.grid.shape), np.float32), [str(error)]
        singles = [_read(source, selection, time) for time in times[:, None]]
        return np.concatenate([fields for fields, _ in singles]), [reasons[0] for _, reasons in singles]
    reasons = []
    for row in fields:
        blank = [
            c for c, field in zip(selection.channels, row, strict=True) if is_gap(c, field, selection.grid)
        ]
        reasons.append(f"{variables.describe_channels(blank)} absent or blank" if blank else "")
    return fields, reasons


def _moments(channel: Channel, field: np.ndarray) -> list[float]:
    """The count, mean and variance of the values that a model would see."""
    fill = variables.lookup(channel).fill
    if (holes := np.isnan(field)).any():
        field = np.where(holes, fill, field) if isinstance(fill, float) else field[~holes]
    if not field.size:
        return [0, 0.0, 0.0]
    values = field.astype(float)
    if channel.name.startswith("scaled_"):
        values = np.log1p(values.clip(0) / 1e-3)
    return [values.size, values.mean(), values.var()]


def _finish(partial: Path, source: Source, selection: Selection, records: list[Record]) -> dict[str, str]:
    skipped = {format_time(selection.times[r["index"]]): r["skipped"] for r in records if "skipped" in r}
    good = [record for record in records if "skipped" not in record]
    if not good:
        outputs.remove(partial)
        time, reason = next(iter(skipped.items()))
        raise UserError(f"No time in the period can be used. At {time}: {reason}")
    counts, means, variances = np.array([record["moments"] for record in good]).T
    counts[~counts.any(axis=1)] = 1  # Waves in a region that has no sea.
    locations = np.average(means, axis=1, weights=counts)
    scales = np.sqrt(np.average(variances + (means - locations[:, None]) ** 2, axis=1, weights=counts))
    pairs = dict(zip(selection.channels, zip(locations, scales, strict=True), strict=True))
    for name, field in zip(
        selection.statics, source.read_static(selection.statics, grid=selection.grid), strict=True
    ):
        pairs[Channel(name)] = field.mean(dtype=float), field.std(dtype=float)
    origins: dict[str, dict[str, None]] = {}
    for listed in (
        *(record["origins"] for record in good),
        source.origins([], [], statics=selection.statics),
    ):
        for key, names in listed.items():
            origins.setdefault(key, {}).update(dict.fromkeys(names))
    zarr.open_group(partial, mode="r+").attrs.update(
        {
            FORMAT_ATTRIBUTE: FORMAT,
            "aurora_jax_statistics": json.dumps(
                {c.key: [mean, std or 1.0] for c, (mean, std) in pairs.items()}
            ),
            "input_origins": json.dumps({key: list(names) for key, names in origins.items()}),
            "skipped_times": list(skipped),
        }
    )
    with warnings.catch_warnings(action="ignore"):  # Consolidation is not in the Zarr 3 specification yet.
        zarr.consolidate_metadata(partial)
    (partial / _JOURNAL).unlink()
    return skipped
