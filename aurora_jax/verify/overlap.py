"""What a forecast shares with the truth and its baselines, settled before any field is read."""

from collections.abc import Sequence

import numpy as np

from aurora_jax import variables as table
from aurora_jax.channels import Channel
from aurora_jax.data import ForecastSource, Source
from aurora_jax.errors import UserError
from aurora_jax.times import describe_times
from aurora_jax.verify.comparison import Comparison
from aurora_jax.verify.inputs import describe_leads


def scored_channels(
    forecast: ForecastSource, truth: Source, climatology: Source | None, names: str | Sequence[str] | None
) -> tuple[list[Channel], list[str]]:
    """The channels to score, each variable's levels together, and a note on each kind that is left out."""
    # A Zarr store lists its variables in no fixed order.
    every = sorted(forecast.channels, key=lambda c: (c.level is not None, table.lookup(c).long_name))
    wanted = every if names is None else table.select_channels(names, every)
    order = list(dict.fromkeys(channel.name for channel in wanted))
    wanted.sort(key=lambda channel: (order.index(channel.name), channel.level or 0))
    held = {total for c in truth.channels if (total := table.split_accumulation(c.name))}
    channels, absent, notes = [], [], []
    for channel in wanted:
        stem, hours = table.split_accumulation(channel.name) or (None, 1)
        others = [_window(window) for kind, window in held if kind == stem]
        if hours and channel in truth.channels:
            channels.append(channel)
        elif others:
            notes.append(
                f"{table.lookup(channel).long_name} is not scored: the forecast's total is {_window(hours)} "
                f"and the truth's {' or '.join(others)}. Accumulate both over the same fixed window."
            )
        else:
            absent.append(channel)
    if absent:
        notes.append(f"Not scored, because the truth lacks them: {table.describe_channels(absent)}.")
    if not channels or (notes and names is not None and {c.name for c in channels} != set(order)):
        raise UserError(" ".join([*notes, f"The truth has {table.describe_channels(truth.channels)}."]))
    if climatology is not None:
        lacking = [channel for channel in channels if channel not in climatology.channels]
        text = f"The climatology lacks {table.describe_channels(lacking)}."
        if lacking == channels:
            raise UserError(f"{text} Give one with the forecast's variables.")
        notes += [text] * bool(lacking)
    return channels, notes


def _window(hours: int | None) -> str:
    return f"over {hours} h" if hours else "since its own start"


def check_overlap(
    comparison: Comparison, channels: Sequence[Channel], starts: np.ndarray, leads: np.ndarray
) -> list[str]:
    """Refuse at once what would score nothing, and note what the baseline can say nothing about."""
    truth, baselines = comparison.truth, comparison.baselines
    if not comparison.forecast.leads.any():
        raise UserError(
            f"{comparison.forecast.name} has no lead times, so it is no forecast. Give one with a "
            "prediction_timedelta or step dimension, and give analyses to --truth."
        )
    if len(truth.members) > 1 and 0 not in truth.members:
        raise UserError(
            f"The truth, {truth.name}, is an ensemble with no control. Give --truth analyses, and another "
            "forecast to --baseline."
        )
    valid = (starts[:, None] + leads).ravel()
    if len(truth.times) and not np.isin(valid, truth.times).any():
        raise UserError(
            f"The forecast is valid at {describe_times(valid)}, but the truth has "
            f"{describe_times(truth.times)}. Give a truth that covers the forecast."
        )
    if "persistence" in baselines.values() and len(truth.times) and not np.isin(starts, truth.times).any():
        raise UserError(f"Persistence needs the truth at the starts too. Add {describe_times(starts)} to it.")
    notes = []
    if len(truth.times) and (beyond := leads[starts[0] + leads > truth.times[-1]]).size:
        notes.append(f"Not scored, because the truth ends before them: {describe_leads(beyond)}.")
    for name, baseline in baselines.items():
        if isinstance(baseline, ForecastSource):
            label = f"the baseline {name}" if len(baselines) > 1 else "the baseline"
            notes += _check_baseline(baseline, label, channels, starts, leads)
    return notes


def _check_baseline(
    baseline: ForecastSource, name: str, channels: Sequence[Channel], starts: np.ndarray, leads: np.ndarray
) -> list[str]:
    alone = [channel for channel in channels if channel not in baseline.channels]
    shared = np.isin(leads, baseline.leads)
    met = shared.any() and baseline.leads.any() and np.isin(starts, baseline.starts).any()
    if alone == channels or not met:
        raise UserError(
            f"The forecast shares no sample with {name}, which has "
            f"{table.describe_channels(baseline.channels)}, from {describe_times(baseline.starts)}, at "
            f"{describe_leads(baseline.leads)}. Give one with the forecast's variables, starts and leads."
        )
    notes = []
    if alone:
        notes.append(f"Scored without {name}, which lacks them: {table.describe_channels(alone)}.")
    if not shared.all():
        notes.append(f"Scored without {name}, which lacks these leads: {describe_leads(leads[~shared])}.")
    return notes
