"""Single GRIB messages: finding them in a file, telling what they hold, and decoding them with ecCodes."""

import datetime
import functools
import io
import os
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import eccodes
import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.data.naming import CLOUD_LAYERS, NEAR_SURFACE, SOIL_LEVELS
from aurora_jax.data.points import Points
from aurora_jax.data.store import Field
from aurora_jax.errors import UserError

Span = tuple[int, int]
"""An offset and a length, in bytes."""

_PADDING = 1 << 16
"""The most bytes that may lie between two messages."""

_NO_VALUES = b"\0\0\x0c\x08" + bytes(8) + b"7777"
"""The end of a GRIB 1 message without values. ecCodes wants one before it will name the grid."""

_LONGER_THAN_HEADERS = (1 << 30).to_bytes(8)

# ecCodes reads its definition files on first use, which two threads must not do at once.
_PARSING = threading.Lock()

_SOIL = variables.SOIL | {"t": "stl1"}


class Header(NamedTuple):
    """What a message holds. A total over hours 0 to 6 is two channels: a running and a six-hour total."""

    channels: tuple[Channel, ...]
    time: int
    lead: int
    member: int
    points: Points
    ensemble_mean: bool
    units: str
    parameter: str
    """Its own name and level, which tell apart what is read as one channel, such as `z` and `gh`."""


def scan(file: BinaryIO) -> Iterator[tuple[tuple[Span, ...], bytes]]:
    """Each field's place and its headers, without reading its values."""
    size, offset = file.seek(0, os.SEEK_END), 0

    def read(start: int, count: int) -> bytes:
        file.seek(start)
        return file.read(count)

    def number(start: int, count: int) -> int:
        return int.from_bytes(read(start, count))

    while offset < size:
        if read(offset, 4) != b"GRIB":
            ahead = read(offset, _PADDING)
            if (skip := ahead.find(b"GRIB")) < 0:
                if ahead.strip(b"\0") and size - offset > 256:
                    raise UserError(f"it is damaged after byte {offset:,}. Fetch it again.")
                return
            offset += skip
        edition = number(offset + 7, 1)
        length = number(offset + 8, 8) if edition == 2 else number(offset + 4, 3)
        headers = 8
        if edition == 1:
            present = number(offset + 15, 1)
            for _ in range(1 + (present >> 7)):
                headers += number(offset + headers, 3)
            data = number(offset + headers + (number(offset + headers, 3) if present & 64 else 0), 3)
            if length & 0x800000 and data < 120:  # ECMWF's way to state lengths beyond 8 MB
                length = (length & 0x7FFFFF) * 120 - data + 4
        if (
            edition not in (1, 2)
            or (edition == 1 and headers < 36)
            or not headers + 4 < length <= size - offset
            or read(offset + length - 4, 4) != b"7777"
        ):
            raise UserError(f"the message at byte {offset:,} is cut short or damaged. Fetch it again.")
        if edition == 1:
            stub = bytearray(read(offset, headers) + _NO_VALUES)
            stub[4:7], stub[15] = len(stub).to_bytes(3), present & ~64
            yield ((offset, length),), bytes(stub)
        else:
            # A GRIB 2 message may hold several fields, each repeating only the sections that change.
            sections, position = {0: (offset, 16)}, offset + 16
            while position < offset + length - 4:
                count, section = number(position, 4), number(position + 4, 1)
                if (
                    count < (21 if section == 1 else 5)
                    or not 1 <= section <= 7
                    or position + count > offset + length
                ):
                    raise UserError(f"the message at byte {offset:,} is damaged. Fetch it again.")
                if section != 6 or number(position + 5, 1) != 254:  # 254: the bitmap of the field before
                    sections[section] = (position, count)
                position += count
                if section == 7 and sections.keys() >= {1, 3, 4, 5, 6}:
                    spans = [sections[key] for key in sorted(sections)]
                    whole = sum(count for _, count in spans) + 4 == length
                    head = b"".join(read(*sections[key]) for key in sorted(sections) if key <= 4)
                    yield ((offset, length),) if whole else (*spans, (offset + length - 4, 4)), head
        offset += length


def assemble(pieces: list[bytes]) -> bytes:
    """One message from the spans of a field."""
    if len(pieces) == 1:
        return pieces[0]
    return b"".join([pieces[0][:8], sum(map(len, pieces)).to_bytes(8), *pieces[1:]])


class _Handle:
    """An ecCodes handle that is released, and whose failures are the user's to put right."""

    def __init__(self, message: bytes, partial: bool = False):
        self._message, self._partial = message, partial

    def __enter__(self) -> "_Handle":
        try:
            with _PARSING:
                self.id = eccodes.codes_new_from_message(self._message, partial=self._partial)
        except eccodes.CodesInternalError as error:
            raise UserError(f"ecCodes cannot read a message ({error}). Fetch it again.") from None
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        eccodes.codes_release(self.id)
        if isinstance(error, eccodes.CodesInternalError):
            raise UserError(f"ecCodes cannot read a message ({error}). Fetch it again.") from None

    def get(self, key: str, kind: type = int, default: Any = None) -> Any:
        if default is not None and not eccodes.codes_is_defined(self.id, key):
            return default
        return eccodes.codes_get(self.id, key, kind)


def describe(head: bytes) -> Header:
    """What the message that begins with these headers holds. A `UserError` says why it is of no use."""
    # A file repeats a few headers with other days, hours and lengths, and ecCodes takes 1 ms for each.
    plain, at = bytearray(head), 22
    if head[7] == 2:
        product, at = 16, 31
        while head[product + 4] != 4:
            product += int.from_bytes(head[product : product + 4])
        if int.from_bytes(head[product + 7 : product + 9]) > 1:  # A period's end is a date of its own.
            return _describe(head)
        plain[8:16] = _LONGER_THAN_HEADERS
    plain[at : at + 2] = 1, 0
    header = _describe(bytes(plain))
    day, hour = head[at : at + 2]
    return header._replace(time=header.time + 86400 * (day - 1) + 3600 * hour)


@functools.lru_cache(maxsize=8192)
def _describe(head: bytes) -> Header:
    with _Handle(head, partial=head[7] == 2) as handle, _PARSING:
        points = _points(handle)
        start = _instant(handle.get("dataDate"), handle.get("dataTime"))
        time = _instant(handle.get("validityDate"), handle.get("validityTime"))
        if (kind := handle.get("dataType", str, "")) in ("es", "ep"):
            raise UserError("it is an ensemble's spread or a probability")
        member = 0 if kind == "em" else handle.get("number", int, 0)
        return Header(
            _channels(handle, time - start),
            time,
            time - start,
            member,
            points,
            kind == "em",
            handle.get("units", str),
            " ".join(handle.get(key, str, "") for key in ("shortName", "typeOfLevel", "level", "stepType")),
        )


def _instant(date: int, clock: int) -> int:
    try:
        moment = datetime.datetime(date // 10000, date // 100 % 100, date % 100, *divmod(clock, 100))
    except ValueError:
        raise UserError(f"its date, {date}, is not valid") from None
    return round(moment.replace(tzinfo=datetime.UTC).timestamp())


def _channels(handle: _Handle, lead: int) -> tuple[Channel, ...]:
    name, kind, step = (handle.get(key, str) for key in ("shortName", "typeOfLevel", "stepType"))
    if name in ("unknown", "~"):
        return ()
    level = handle.get("level", float, 0.0)
    known = variables.find(name)
    if known and known.window_hours:
        eccodes.codes_set(handle.id, "stepUnits", "h")
        begin = handle.get("startStep") * 3600 if step == "accum" else 0
        if step.startswith("avg") or (lead - begin) % 3600:
            return ()
        hours = (lead - begin) // 3600
        windows = [hours] if begin else [None, *([hours] if hours in (1, 3, 6, 12, 24) else [])]
        return tuple(Channel(variables.accumulation(known.name, window).name) for window in windows)
    suffix = f"_{step}" if known and step != "instant" and known.kind != "static" else ""
    if kind in ("isobaricInhPa", "isobaricInPa"):
        level /= 100 if kind == "isobaricInPa" else 1
        return (
            Channel((known.name if known else name) + suffix, int(level) if level.is_integer() else level),
        )
    if kind in SOIL_LEVELS:
        top = handle.get("bottomLevel") == 1 if kind == "soilLayer" else _depth(handle) == 0
        if name in _SOIL:
            return (Channel(_SOIL[name] + suffix),) if top else ()
        return (Channel(known.name if known else name),)
    if kind not in NEAR_SURFACE:
        return ()
    if name == "tcc" and kind in CLOUD_LAYERS:
        return (Channel(CLOUD_LAYERS[kind] + suffix),)
    if known and known.kind == "level":
        known = variables.find(f"{level:g}{known.name}") if kind == "heightAboveGround" else None
        at_surface = {"t": "skt", "z": "z", "gh": "z"}.get(name) if kind == "surface" else None
        return (Channel(found + suffix),) if (found := known.name if known else at_surface) else ()
    if not known and kind == "heightAboveGround" and f"{level:g}" not in name:
        name = f"{name}_{level:g}m"
    return (Channel((known.name if known else name) + suffix),)


def _depth(handle: _Handle) -> float:
    key = "topLevel" if handle.get("edition") == 1 else "scaledValueOfFirstFixedSurface"
    return handle.get(key, float)


def _points(handle: _Handle) -> Points:
    kind = handle.get("gridType", str)
    if kind not in ("regular_ll", "regular_gg"):
        raise UserError(
            f"its points are not a latitude-longitude grid, but {kind.replace('_gg', ' Gaussian')}. "
            "Interpolate it to a regular grid first"
        )
    corners = (
        handle.get(f"{axis}Of{end}GridPointInDegrees", float)
        for axis in ("latitude", "longitude")
        for end in ("First", "Last")
    )
    gaussian = handle.get("N") if kind == "regular_gg" else 0
    return _lattice(handle.get("Nj"), handle.get("Ni"), gaussian, handle.get("iScansNegatively"), *corners)


@functools.lru_cache(maxsize=64)
def _lattice(rows: int, columns: int, gaussian: int, westward: int, *corners: float) -> Points:
    first, last, west, east = corners
    if not 0 < rows * columns <= 1 << 30 or max(rows, columns) > 1 << 18 or max(abs(first), abs(last)) > 90:
        raise UserError(f"its grid of {rows} × {columns} points from latitude {first:g} cannot be right")
    lat = np.linspace(first, last, rows)
    if gaussian:
        exact = np.array(list(eccodes.codes_get_gaussian_latitudes(gaussian)))
        lat = exact[np.abs(exact - lat[:, None]).argmin(1)]
    sign = -1 if westward else 1
    extent = (sign * (east - west)) % 360 or 360 * (columns > 1)
    # The last longitude is stored rounded; a global grid's follows from the count.
    extent = 360 - 360 / columns if abs(extent + 360 / columns - 360) < 0.002 else extent
    return Points.of(lat, west + sign * np.linspace(0, extent, columns))


def decode(message: bytes) -> Field:
    """A message's values, with NaN where its bitmap has none."""
    header = describe(next(scan(io.BytesIO(message)))[1])
    points, units, absent = header.points, header.units, float(np.finfo(np.float32).max)
    with _Handle(message) as handle:
        masked = handle.get("bitmapPresent", int, 0) or handle.get("missingValueManagementUsed", int, 0)
        by_column, zigzag = handle.get("jPointsAreConsecutive"), handle.get("alternativeRowScanning", int, 0)
        if masked:
            eccodes.codes_set(handle.id, "missingValue", absent)
        values = eccodes.codes_get_double_array(handle.id, "values")
    shape = points.lat.size, points.lon.size
    if values.size != shape[0] * shape[1]:
        raise UserError(f"it has {values.size:,} values for {shape[0]} × {shape[1]} points. Fetch it again.")
    if masked:
        values[values == absent] = np.nan
    lines = values.reshape(shape[::-1] if by_column else shape)
    if zigzag:
        lines[1::2] = lines[1::2, ::-1]
    return Field(lines.T if by_column else lines, units, points)
