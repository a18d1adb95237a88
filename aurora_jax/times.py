"""Times and durations as people type them. Everything is UTC, and counted in seconds."""

import datetime
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from aurora_jax.errors import UserError

TimeLike = str | datetime.date | np.datetime64
DurationLike = str | datetime.timedelta | np.timedelta64

HOUR = np.timedelta64(3600, "s")
MAX_TIMES = 2_000_000
"""The most times in one range: more than two centuries of hours."""

_SECOND = np.timedelta64(1, "s")
_DATE = re.compile(r"\d{4}(-\d{1,2}(-\d{1,2})?)?|\d{8}")
_BETWEEN_TIMES = re.compile(r"\s*,\s*|(?<=[^/\s])\s+(?=\d{4}[-./\d])")
"""A comma, or a space before a date. A space before an hour is within a time."""
_UNITS = {
    **dict.fromkeys(("w", "week", "weeks"), 604800),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1),
}


class Period(NamedTuple):
    """A stretch of time that includes both ends."""

    start: np.datetime64
    end: np.datetime64

    def contains(self, times: np.ndarray | np.datetime64) -> np.ndarray:
        return np.asarray((times >= self.start) & (times <= self.end))

    def __str__(self) -> str:
        return f"{format_time(self.start)}/{format_time(self.end)}"


def parse_time(time: TimeLike) -> np.datetime64:
    """One instant, from ISO 8601 (UTC unless it has an offset), `YYYYMMDDHH`, or a date or time object."""
    try:
        if isinstance(time, str):
            time = _from_text(time)
        if isinstance(time, datetime.datetime) and time.tzinfo:
            time = time.astimezone(datetime.UTC).replace(tzinfo=None)
        if isinstance(time, np.ndarray) and time.ndim == 0:
            time = time[()]
        parsed = np.array([time], "datetime64[s]")[0]
        if not isinstance(time, datetime.date | np.datetime64) or np.isnat(parsed):
            raise ValueError
    except (ValueError, TypeError, OverflowError):
        raise UserError(
            f"{time!r} is not a time. Write it year first, as in 2024-09-24T06 (UTC) or 2024-09-24T08+02:00."
        ) from None
    return parsed


def _from_text(text: str) -> datetime.datetime:
    text = re.sub(r"\s*(UTC|GMT|Z)$", "", text.strip().upper())
    text = re.sub(r"^(\d{8})(\d\d|\d{4})$", r"\1T\2", text)
    if match := re.fullmatch(r"(\d{4})[-./](\d\d?)[-./](\d\d?)(?:[T _]+(\d\d?)(.*))?", text):
        year, month, day, hour, rest = match.groups(default="")
        text = f"{year}-{month:0>2}-{day:0>2}T{hour:0>2}{rest}"
    return datetime.datetime.fromisoformat(text)


def parse_duration(duration: DurationLike) -> np.timedelta64:
    """A length of time such as `240h`, `10d`, `1d12h`, `90min` or `PT6H`. A bare number counts hours."""
    if isinstance(duration, datetime.timedelta | np.timedelta64):
        seconds = float(np.timedelta64(duration) / _SECOND)
    else:
        text = str(duration).strip().lower().removeprefix("+")
        if text.startswith("p"):
            days, _, clock = text[1:].partition("t")
            text = days + clock.replace("m", "min")
        term = r"(\d{1,12}(?:\.\d+)?)\s*([a-z]+)\s*"
        text += "h" * text[-1:].isdigit() if re.fullmatch(r"[\d.]+", text) else ""
        terms = re.findall(term, text) if re.fullmatch(f"(?:{term})+", text) else [("nan", "s")]
        seconds = sum(float(count) * _UNITS.get(unit, np.nan) for count, unit in terms)
    if not 0 <= seconds < 1e11:
        raise UserError(f"{duration!r} is not a length of time. Write it as in 6h, 240h, 10d or 90min.")
    return np.timedelta64(round(seconds), "s")


def parse_times(times: TimeLike | Iterable[TimeLike]) -> np.ndarray:
    """Times in the order given, each once: a TIME, `START/END/STEP` with END included, or a list of those."""
    if isinstance(times, str):
        parts: list = [_range(part) for part in _BETWEEN_TIMES.split(times.strip()) if part]
    elif not isinstance(times, Iterable) or getattr(times, "ndim", 1) == 0:
        parts = [[parse_time(np.asarray(times).flat[0])]]
    else:
        parts = [parse_times(time) for time in (np.asarray(times) if hasattr(times, "ndim") else times)]
    if not parts:
        raise UserError("No time was given. Name at least one, as in 2024-09-24T06.")
    joined = np.concatenate(parts)
    return joined[np.sort(np.unique(joined, return_index=True)[1])]


def _range(text: str) -> np.ndarray:
    parts = _split(text)
    if len(parts) == 1 or len(parts[0]) < 4:  # 14/02/2026 is a date, though not one that is taken.
        return np.array([parse_time(text)])
    if len(parts) != 3:
        raise UserError(f"{text!r} is not START/END/STEP. Write it as in 2024-09-01T00/2024-09-30T12/12h.")
    start, end, step = parse_time(parts[0]), parse_time(parts[1]), parse_duration(parts[2])
    _check_order(text, start, end)
    if step < _SECOND or (end - start) // step >= MAX_TIMES:
        raise UserError(f"The step of {text!r} is too short: a range holds at most {MAX_TIMES:,} times.")
    return np.arange(start, end + _SECOND, step)


def parse_period(period: str | tuple[TimeLike, TimeLike]) -> Period:
    """`START/END`, both included. A bare date, month or year means the whole of it, also when alone."""
    parts = _split(period) if isinstance(period, str) else list(period)
    if len(parts) > 2:
        raise UserError(f"{period!r} is not START/END. Write it as in 2018-01-01/2021-12-31.")
    start, end = _whole(parts[0]).start, _whole(parts[-1]).end
    _check_order(period, start, end)
    return Period(start, end)


def _whole(time: TimeLike) -> Period:
    if isinstance(time, str) and _DATE.fullmatch(text := re.sub(r"[./]", "-", time.strip())):
        missing = 0 if len(text) == 8 else 2 - text.count("-")
        start = parse_time(text + "-01" * missing)
        whole = start.astype(f"datetime64[{'DMY'[missing]}]")
        return Period(start, (whole + np.timedelta64(1, "DMY"[missing])).astype(start.dtype) - _SECOND)  # type: ignore[call-overload]
    return Period(parse_time(time), parse_time(time))


def _split(text: str) -> list[str]:
    """The parts between slashes, where a date may be written with slashes too."""
    return re.sub(r"\b(\d{4})/(\d\d?)/(\d\d?)(?!\d)", r"\1-\2-\3", text).split("/")


def _check_order(typed: object, start: np.datetime64, end: np.datetime64) -> None:
    if end < start:
        raise UserError(f"{typed!r} ends before it starts. Put the earlier time first.")


def format_time(time: np.datetime64) -> str:
    """`2024-09-24T06`, with minutes and seconds only where there are any."""
    return str(time.astype("datetime64[s]")).removesuffix(":00").removesuffix(":00")


def format_duration(duration: np.timedelta64) -> str:
    """`240h`, or `90min` for what is not whole hours."""
    seconds = round(float(duration / _SECOND))
    unit = next(unit for unit in ("h", "min", "s") if seconds % _UNITS[unit] == 0)
    return f"{seconds // _UNITS[unit]}{unit}"


def format_hours(hours: Iterable[float]) -> str:
    return f"{', '.join(f'{each:g}' for each in hours)} h"


def describe_times(times: Iterable[np.datetime64], most: int = 6) -> str:
    """Times in a few words: a short list, a range with its step, or the ends and the count."""
    ordered = np.unique(np.asarray(times if isinstance(times, np.ndarray) else list(times), "datetime64[s]"))
    steps = np.unique(np.diff(ordered))
    if len(ordered) <= (3 if len(steps) == 1 else most):
        return ", ".join(map(format_time, ordered)) or "no times"
    ends = f"{format_time(ordered[0])} to {format_time(ordered[-1])}"
    if len(steps) == 1:
        return f"{ends} every {format_duration(steps[0])}"
    return f"{len(ordered):,} times from {ends}, with gaps"
