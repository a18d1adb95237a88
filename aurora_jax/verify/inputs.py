"""What the commands share in taking their inputs: naming forecasts, and choosing starts and leads."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from aurora_jax.channels import Channel
from aurora_jax.data import ForecastSource
from aurora_jax.errors import UserError
from aurora_jax.times import HOUR, describe_times, format_duration, parse_duration, parse_period, parse_times
from aurora_jax.variables import describe_channels, select_channels

BASELINE = "baseline"


def named(forecasts: Any) -> dict[str, Any]:
    """Forecasts by name: a mapping's keys, the NAME of `NAME=SOURCE`, or else each file's own name."""
    if type(forecasts) is dict:
        return dict(forecasts)
    listed = list(forecasts) if isinstance(forecasts, list | tuple) else [forecasts]
    pairs = [_name(source) for source in listed]
    names = [name for name, _ in pairs]
    result: dict[str, Any] = {}
    for name, source in pairs:
        if names.count(name) > 1 and isinstance(source, str | os.PathLike):
            name = os.fspath(source)
        unique = next(
            n for n in itertools.chain([name], (f"{name} {i}" for i in itertools.count(2))) if n not in result
        )
        result[unique] = source
    return result


def _name(source: Any) -> tuple[str, Any]:
    if not isinstance(source, str | os.PathLike):
        return "forecast", source
    text = os.fspath(source)
    if not Path(text).exists() and (match := re.fullmatch(r"([^=/:]+)=(.+)", text)):
        return match[1], match[2]
    return Path(text).stem or text, source


def only(sources: Any) -> Any:
    """The one source of a list of one; anything else as it is."""
    return sources[0] if isinstance(sources, list | tuple) and len(sources) == 1 else sources


def keyword(baseline: Any) -> str | None:
    """A baseline that is one word, such as `persistence`, in lower case."""
    return word.lower() if isinstance(word := only(baseline), str) else None


def one_channel(variable: str, available: Sequence[Channel]) -> Channel:
    channel, *others = select_channels(variable, available)
    if others:
        raise UserError(
            f"{variable} is {describe_channels([channel, *others])}. Name one, as in {channel.key}."
        )
    return channel


def are_parts(keys: Mapping[str, set]) -> bool:
    """Whether several forecasts share no (start, lead), as a shell's `runs/*.zarr` do, and so are one."""
    return len(keys) > 1 and len(set().union(*keys.values())) == sum(map(len, keys.values()))


def keys_of(forecast: ForecastSource) -> set[tuple[np.datetime64, np.timedelta64]]:
    return set(itertools.product(forecast.starts, forecast.leads))


def chosen_starts(available: np.ndarray, init: str | None) -> np.ndarray:
    """Those of the available starts that `TIME,...`, `START/END/STEP` or `START/END` names."""
    if init is None:
        return available
    period = isinstance(init, str) and init.count("/") == 1
    starts = available[
        parse_period(init).contains(available) if period else np.isin(available, parse_times(init))
    ]
    if not len(starts):
        raise UserError(f"No forecast starts at {init}. Choose among {describe_times(available)}.")
    return starts


def chosen_leads(available: np.ndarray, leads: str | None) -> np.ndarray:
    """Those of the available leads that a list such as `24h,72h` or a range such as `48h/72h` names."""
    if leads is None:
        return available
    chosen = np.zeros(len(available), bool)
    for part in str(leads).split(","):
        ends = [parse_duration(text) for text in part.split("/", 1)]
        within = (available >= ends[0]) & (available <= ends[-1])
        if not within.any():
            raise UserError(f"There is no lead {part.strip()}. Choose among {describe_leads(available)}.")
        chosen |= within
    return available[chosen]


def describe_leads(leads: np.ndarray) -> str:
    """`6h to 240h every 6h`, or a short list."""
    steps = np.unique(np.diff(leads))
    if len(leads) <= 4:
        return ", ".join(map(format_duration, leads)) or "no leads"
    ends = f"{format_duration(leads[0])} to {format_duration(leads[-1])}"
    return f"{ends} every {format_duration(steps[0])}" if len(steps) == 1 else f"{len(leads)} leads, {ends}"


def describe_starts(starts: Sequence[np.datetime64] | np.ndarray) -> str:
    text = describe_times(starts)
    return f"{text} (UTC)" if " times " in text or len(starts) < 4 else f"{len(starts):,} times, {text} (UTC)"


def describe_forecast(forecast: ForecastSource) -> str:
    members = len(forecast.members)
    return f"{forecast.name} ({members} members)" if members > 1 else forecast.name


def in_hours(leads: np.ndarray) -> np.ndarray:
    """Leads as numbers of hours: whole numbers if they all are."""
    hours = np.asarray(leads) / HOUR
    return hours.astype(int) if np.all(hours % 1 == 0) else hours
