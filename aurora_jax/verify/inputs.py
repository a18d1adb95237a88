"""What the commands share in taking their inputs: choosing and describing starts and leads."""

from collections.abc import Sequence

import numpy as np

from aurora_jax.channels import Channel
from aurora_jax.data import ForecastSource
from aurora_jax.errors import UserError
from aurora_jax.times import HOUR, describe_times, format_duration, parse_duration, parse_period, parse_times
from aurora_jax.variables import describe_channels, select_channels


def one_channel(variable: str, available: Sequence[Channel]) -> Channel:
    channel, *others = select_channels(variable, available)
    if others:
        raise UserError(
            f"{variable} is {describe_channels([channel, *others])}. Name one, as in {channel.key}."
        )
    return channel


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
    """Those of the available leads that `24h,72h`, `48h/72h` or `24h/240h/24h` names."""
    if leads is None:
        return available
    chosen = np.zeros(len(available), bool)
    for part in str(leads).split(","):
        first, *rest = (parse_duration(text) for text in part.split("/", 2))
        within = (available >= first) & (available <= (rest or [first])[0])
        if rest[1:] and rest[1]:
            within &= (available - first) % rest[1] == 0 * HOUR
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
