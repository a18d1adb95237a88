"""Which fields a forecast saves at which leads, and what the model must deliver for them."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.errors import UserError
from aurora_jax.forecast.interface import Model
from aurora_jax.forecast.options import Options, items
from aurora_jax.times import HOUR, DurationLike, format_duration, parse_duration

MAX_LEADS = 100_000


@dataclasses.dataclass(frozen=True)
class Total:
    """A sum of the one-hour accumulations up to a lead."""

    hourly: Channel
    hours: int


def saved_leads(model: Model, lead: DurationLike, every: DurationLike | None) -> np.ndarray:
    last, interval = parse_duration(lead), model.timestep if every is None else parse_duration(every)
    if not (last and interval):
        raise UserError("--lead and --every must be longer than zero, as in --lead 240h --every 1h.")
    if last % interval:
        raise UserError(
            f"--lead {format_duration(last)} is not a multiple of the {format_duration(interval)} between "
            f"outputs. Use --lead {format_duration(last - last % interval + interval)}, or another --every."
        )
    if last // min(interval, model.timestep) > MAX_LEADS:
        raise UserError(f"A forecast has at most {MAX_LEADS:,} leads. Shorten --lead or lengthen --every.")
    return np.arange(1, last // interval + 1) * interval


def total_of(model: Model, channel: Channel) -> Total | None:
    """How to make a channel such as `tp_24h`, if the model does not predict it but has its hours."""
    stem, hours = variables.split_accumulation(channel.name) or (None, None)
    if stem is None or hours is None or channel in model.outputs:
        return None
    hourly = Channel(variables.accumulation(stem, 1).name)
    return Total(hourly, hours) if hourly in model.outputs else None


def select(model: Model, names: Iterable[str]) -> list[Channel]:
    """The channels with these names, among the model's outputs and their totals."""
    names = list(names)
    totals = [channel for channel in map(variables.parse_channel, names) if total_of(model, channel)]
    return variables.select_channels(names, [*model.outputs, *totals])


def saved_channels(model: Model, options: Options) -> tuple[Channel, ...]:
    """Surface fields, then each atmospheric variable on those of its levels that any was asked for."""
    chosen, names = list(model.outputs), items(options.variables)
    if options.variables is not None and "all" not in map(str.lower, names):
        others = [name for name in names if name.lower() != "surface"]
        chosen = [c for c in model.outputs if c.level is None] if others != names else []
        chosen += select(model, others) if others or not chosen else []
    surface = [channel for channel in chosen if channel.level is None]
    for window in map(parse_duration, items(options.totals)):
        surface += _totals(model, surface, window)
    names = list(dict.fromkeys(channel.name for channel in chosen if channel.level is not None))
    levels = {channel.level for channel in chosen if channel.level is not None}
    if options.levels is not None:
        # A level in a variable's name, as in z500, counts too.
        named = map(variables.parse_channel, items(options.variables))
        levels = _levels(model, items(options.levels)) | {c.level for c in named if c.level is not None}
    aloft = (Channel(name, level) for name in names for level in sorted(levels))
    if saved := (*dict.fromkeys(surface), *(channel for channel in aloft if channel in model.outputs)):
        return saved
    raise UserError(
        f"None of --variables is on those --levels. The model has {variables.describe_channels(chosen)}."
    )


def _totals(model: Model, surface: Sequence[Channel], window: np.timedelta64) -> list[Channel]:
    hourly = [c for c in surface if c in model.outputs and variables.lookup(c).window_hours == 1]
    if not hourly:
        raise UserError("--totals needs a one-hour accumulation, such as tp, among the saved variables.")
    if window % HOUR or not window:
        raise UserError(f"--totals takes whole hours, such as 6h,24h, not {format_duration(window)}.")
    return [Channel(variables.accumulation(channel.name, int(window // HOUR)).name) for channel in hourly]


def _levels(model: Model, entries: Sequence[str]) -> set[float]:
    known = {f"{c.level:g}": c.level for c in model.outputs if c.level is not None}
    spelt = [
        entry.lower().removesuffix("hpa").removesuffix("mb").strip().removesuffix(".0") for entry in entries
    ]
    if not spelt or not known.keys() >= set(spelt):
        unknown = ", ".join(entry for entry in spelt if entry not in known)
        raise UserError(f"The model has no level {unknown}. Its levels in hPa: {', '.join(known) or 'none'}.")
    return {known[entry] for entry in spelt}


class Contents:
    """The saved `channels` at the saved `leads`, and `wanted`: what the model must deliver at each lead."""

    def __init__(
        self, model: Model, leads: np.ndarray, channels: Sequence[Channel], also: Sequence[Channel] = ()
    ) -> None:
        self.leads, self.channels = leads, tuple(channels)
        self.totals = {channel: total for channel in channels if (total := total_of(model, channel))}
        self.longest = max((total.hours for total in self.totals.values()), default=0)
        self.hourly = tuple(dict.fromkeys(total.hourly for total in self.totals.values()))
        if self.totals and leads[0] % HOUR:
            raise UserError("Totals are summed from whole hours, so --every must be whole hours too.")
        if self.longest * HOUR > leads[-1]:
            raise UserError(f"A total over {self.longest}h needs a --lead of at least that.")
        predicted = [channel for channel in channels if channel not in self.totals]
        delivered = tuple(dict.fromkeys([*predicted, *self.hourly, *also]))
        hours = np.arange(1, leads[-1] // HOUR + 1) * HOUR if self.totals else leads[:0]
        summed = hours[-hours % leads[0] < self.longest * HOUR]
        self.wanted = dict.fromkeys(summed, self.hourly) | dict.fromkeys(leads, delivered)
        """In no particular order."""


class RecentHours:
    """The last hours of a batch's accumulations: as many as the longest total needs."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._hours: collections.deque[dict[Channel, np.ndarray]] = collections.deque(maxlen=contents.longest)

    def add(self, fields: Mapping[Channel, np.ndarray]) -> None:
        # Copies, since a view would keep its whole frame alive.
        self._hours.append({channel: fields[channel].copy() for channel in self._contents.hourly})

    def terms(self, total: Total) -> list[np.ndarray]:
        """The fields that add up to a total. It is NaN while its window reaches back before the start."""
        terms = [hour[total.hourly] for hour in self._hours][-total.hours :]
        return terms if len(terms) == total.hours else [np.full_like(terms[0], np.nan)]
