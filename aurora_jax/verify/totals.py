"""Accumulations over one window, made exactly by adding shorter totals or differencing running ones."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from aurora_jax.channels import Channel
from aurora_jax.data import ForecastSource, Source
from aurora_jax.errors import UserError
from aurora_jax.times import HOUR, DurationLike, TimeLike, parse_duration, parse_times
from aurora_jax.variables import accumulation, lookup, split_accumulation

Recipe = list[tuple[Channel, int, int]]
"""A total as a sum of stored fields: each one's channel, how many hours earlier it is, and its sign."""


def _recipe(stored: Channel, hours: int) -> Recipe:
    """How a total over `hours` is made of a stored accumulation; empty if it cannot be."""
    _, window = split_accumulation(stored.name) or ("", None)
    if window is None:
        return [(stored, 0, 1), (stored, hours, -1)]
    return [] if hours % window else [(stored, earlier, 1) for earlier in range(0, hours, window)]


def _leads_made(recipe: Recipe, leads: np.ndarray) -> int:
    """At how many of a forecast's leads the recipe finds all that it needs. A running total starts at 0."""
    if not recipe:
        return 0
    positive = leads[leads > 0 * HOUR]
    needed = [
        np.isin(positive - earlier * HOUR, positive) | ((sign < 0) & (positive == earlier * HOUR))
        for _, earlier, sign in recipe
    ]
    return int(np.all(needed, axis=0).sum())


def _of_kind(channels: Sequence[Channel], stem: str) -> dict[Channel, int | None]:
    totals = {channel: split_accumulation(channel.name) for channel in channels}
    return {channel: total[1] for channel, total in totals.items() if total and total[0] == stem}


def shared_windows(forecast: ForecastSource, truth: Source) -> tuple[ForecastSource, Source]:
    """Both, with each accumulation that they hold over different windows turned into one they can both make.

    The window is the one that serves the most leads. What has no such window stays as it is, and unmatched.
    """
    ours, theirs = {}, {}
    steps = np.diff(forecast.leads, prepend=0 * HOUR) / HOUR
    for channel in forecast.channels:
        stem, window = split_accumulation(channel.name) or ("", None)
        held = {c: hours for c, hours in _of_kind(truth.channels, stem).items() if hours}
        if not held or channel in held:
            continue
        options = []
        for hours in sorted(
            {*held.values(), *([window] if window else steps[steps % 1 == 0].astype(int))} - {0}
        ):
            total, made = (
                Channel(accumulation(stem, hours).name),
                _leads_made(_recipe(channel, hours), forecast.leads),
            )
            for stored, piece in sorted(held.items(), key=lambda item: -item[1]):
                unbroken = piece == hours or piece * HOUR in np.diff(truth.times_of([stored]))
                if (
                    made
                    and hours % piece == 0
                    and unbroken
                    and (total == channel or total not in forecast.channels)
                ):
                    options.append((made, total, _recipe(channel, hours), _recipe(stored, hours)))
        if options:
            _, total, *recipes = max(options, key=lambda option: option[0])
            ours[total], theirs[total] = recipes
    return (ForecastTotals(forecast, ours), TruthTotals(truth, theirs)) if ours else (forecast, truth)


def with_windows(baseline: ForecastSource, wanted: Sequence[Channel]) -> ForecastSource:
    """A baseline with those of the wanted totals that it can make."""
    recipes = {}
    for total in wanted:
        stem, hours = split_accumulation(total.name) or ("", None)
        for stored in _of_kind(baseline.channels, stem) if total not in baseline.channels else ():
            if hours and _leads_made(_recipe(stored, hours), baseline.leads):
                recipes[total] = _recipe(stored, hours)
    return ForecastTotals(baseline, recipes) if recipes else baseline


def _replaced(channels: Sequence[Channel], recipes: Mapping[Channel, Recipe]) -> tuple[Channel, ...]:
    made = {recipe[0][0]: total for total, recipe in recipes.items()}
    return tuple(dict.fromkeys(made.get(channel, channel) for channel in channels))


def _assembled(
    channels: Sequence[Channel],
    recipes: Mapping[Channel, Recipe],
    read: Callable[[Sequence[Channel], int, int], Any],
) -> np.ndarray:
    """`read(channels, 0, 1)`, with each total that has a recipe summed from its pieces."""
    fields = read(channels, 0, 1)
    for index, channel in enumerate(channels):
        if channel in recipes:
            pieces = (sign * read([stored], earlier, sign) for stored, earlier, sign in recipes[channel])
            fields[:, index : index + 1] = sum(pieces)
    return fields


def _check_running(forecast: ForecastSource, channel: Channel) -> None:
    """Refuse a total that was taken for a running one, but shrinks by more than packing explains."""
    start = next(
        (s for s in forecast.starts if forecast.has(channel, s, forecast.leads[-1])), forecast.starts[0]
    )
    leads = [lead for lead in forecast.leads if lead and forecast.has(channel, start, lead)]
    # Some centres empty the bucket every six or twelve hours, or daily.
    leads = leads[:2] + [lead for before, lead in itertools.pairwise(leads[1:]) if before <= 24 * HOUR]
    fields = (np.abs(forecast.read([channel], start, lead, forecast.members[:1] or None)) for lead in leads)
    if any(np.nansum(np.maximum(a - b, 0)) > 0.005 * np.nansum(a) for a, b in itertools.pairwise(fields)):
        name = lookup(channel).long_name.removesuffix("_since_start")
        raise UserError(
            f"The {name} of {forecast.name} names no window, yet it falls between leads, so it is no running "
            f"total. Put the window in its name, as in {name}_6hr."
        )


class ForecastTotals(ForecastSource):
    """A forecast in which totals made by recipe take the place of those they are made of."""

    def __init__(self, source: ForecastSource, recipes: Mapping[Channel, Recipe]) -> None:
        super().__init__(source._reader)
        self.starts, self.leads = source.starts, source.leads
        self.channels, self._recipes = _replaced(source.channels, recipes), recipes
        for stored, _, sign in (recipe[-1] for recipe in recipes.values()):
            if sign < 0:
                _check_running(source, stored)

    def read(
        self,
        channels: Sequence[Channel],
        start: TimeLike,
        lead: DurationLike,
        members: Sequence[int] | None = None,
        **options: Any,
    ) -> np.ndarray:
        def read(wanted: Sequence[Channel], earlier: int, sign: int) -> np.ndarray | float:
            ahead = parse_duration(lead) - earlier * HOUR
            if earlier and ahead <= 0 * HOUR:
                return 0.0 if sign < 0 and ahead == 0 * HOUR else np.nan
            return ForecastSource.read(self, wanted, start, ahead, members, **options)

        return _assembled(channels, self._recipes, read)


class TruthTotals(Source):
    """The truth with totals made by recipe beside its own."""

    def __init__(self, source: Source, recipes: Mapping[Channel, Recipe]) -> None:
        super().__init__(source._reader)
        self.times = source.times
        self.channels, self._recipes = tuple(dict.fromkeys([*source.channels, *recipes])), recipes

    def read(self, channels: Sequence[Channel], times: Any, *arguments: Any, **options: Any) -> np.ndarray:
        def read(wanted: Sequence[Channel], earlier: int, sign: int) -> np.ndarray:
            return Source.read(self, wanted, parse_times(times) - earlier * HOUR, *arguments, **options)

        return _assembled(channels, self._recipes, read)
