"""Scoring daily maxima and minima where the truth was extreme, one start at a time."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from aurora_jax.channels import Channel
from aurora_jax.data import ForecastSource, Source, open_sources
from aurora_jax.data.opening import Sources
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.times import HOUR, describe_times
from aurora_jax.variables import describe_channels, lookup
from aurora_jax.verify import significance
from aurora_jax.verify.alignment import grids_of, shared_grid
from aurora_jax.verify.climatology import hour_of_day
from aurora_jax.verify.extremes import thresholds as climate
from aurora_jax.verify.extremes.thresholds import EVENTS, QUANTITIES, daily_extremes
from aurora_jax.verify.inputs import chosen_leads, chosen_starts, describe_leads, one_channel
from aurora_jax.verify.naming import BASELINE, check_comparable, keyword, one_forecast, only, rivals
from aurora_jax.verify.pointwise import pointwise
from aurora_jax.verify.report import Report
from aurora_jax.verify.results import Results
from aurora_jax.verify.workers import Workers

PERSISTENCE = "persistence"
PAPER_DAY = 6
Z_THRESHOLDS = np.arange(-16, 17) / 4
TILE_DEGREES = 30
"""Errors this far apart are close to independent, so the bootstrap resamples tiles of this size."""

_DAY = 24 * HOUR
_TILES = (180 // TILE_DEGREES) * (360 // TILE_DEGREES)


def extremes(
    forecasts: Any,
    truth: Sources,
    climatology: Sources,
    baseline: Sources | None = None,
    *,
    climatology_period: str | None = None,
    variable: str = "2t",
    leads: str | None = None,
    init: str | None = None,
    regrid: str | None = None,
    scheduler: str | None = None,
    progress: bool = False,
) -> "ExtremeScores":
    """Score the daily extremes of one forecast, a list of them or a dict by name, on matched samples.

    `climatology` is a record of past weather, or the thresholds that an earlier call saved. Errors are
    relative to `baseline`, a forecast or `"persistence"`, or else to the last forecast. The other arguments
    are the options of `aurora-jax extremes`.
    """
    opened, notes = rivals(forecasts, functools.partial(one_forecast, regrid=regrid))
    if keyword(baseline) == "climatology":
        raise UserError(
            "A climatology never forecasts an extreme. Give --baseline a forecast, or persistence."
        )
    if baseline is not None:
        name = PERSISTENCE if keyword(baseline) == PERSISTENCE else BASELINE
        if name in opened:
            raise UserError(
                f"A forecast is named {name}, and so is --baseline. Rename it with NAME=FORECAST."
            )
        opened[name] = None if name == PERSISTENCE else one_forecast(baseline, regrid)
    stored = {name: forecast for name, forecast in opened.items() if forecast is not None}
    check_comparable(stored)
    observed, past = open_sources(truth, regrid=regrid), open_sources(climatology, regrid=regrid)
    channel = _channel(variable, {**stored, "the truth": observed})
    sources = {f"forecast {name}": forecast for name, forecast in stored.items()}
    grid = shared_grid(grids_of(sources | {"truth": observed, "climatology": past}, [channel]), regrid)
    window = _window(functools.reduce(np.intersect1d, (f.leads for f in stored.values())), leads)
    starts, left_out = _starts(stored, init)
    notes += left_out
    if not np.isin(starts[:, None] + window, observed.times).all(axis=1).any():
        raise UserError(
            f"The forecast days take in {describe_times((starts[:, None] + window).ravel())}, but the truth "
            f"has {describe_times(observed.times)}. Give a truth that covers a whole one."
        )
    workers, day = Workers(scheduler, progress), starts[0] + window
    if set(climate.FIELDS) & set(past.statics):
        thresholds = climate.given_thresholds(_dataset(climatology), channel, grid, day)
    else:
        thresholds = climate.compute_thresholds(past, channel, grid, day, climatology_period, workers)
    if thresholds.attrs.get("days", 365) < 360:
        notes.append("The climatology is shorter than a year, so its thresholds are those of a season.")
    job = DayComparison(opened, observed, channel, grid, window, thresholds)
    result = ExtremeScores(job, starts, notes)
    task_bytes = 24 * max(job.members.values()) * int(np.prod(grid.shape))
    for start, outcome in workers.map(job, starts, len(starts), "Scoring", task_bytes):
        result.add(start, outcome)
    if not result.scored:
        raise UserError(
            "No start has a whole day in the truth and in every forecast. Check the files for gaps."
        )
    return result


def _dataset(source: Any) -> xr.Dataset:
    source = only(source)
    if isinstance(source, list | tuple):
        raise UserError("Thresholds come in one file. Give --climatology that file alone.")
    return source if isinstance(source, xr.Dataset) else xr.load_dataset(source)


def _channel(variable: str, sources: Mapping[str, ForecastSource | Source]) -> Channel:
    channel = one_channel(variable, next(iter(sources.values())).channels)
    if lookup(channel).is_angle:
        raise UserError(
            f"{channel} is a direction, which has no highest or lowest. Choose another --variable."
        )
    for name, source in sources.items():
        if channel not in source.channels:
            raise UserError(
                f"There is no {channel} in {name}, which has {describe_channels(source.channels)}."
            )
    return channel


def _window(shared: np.ndarray, leads: str | None) -> np.ndarray:
    """The leads of one day: those asked for, else day 6 six-hourly, else the last whole day before it."""
    if leads is not None:
        window = chosen_leads(shared, leads)
        if window[-1] - window[0] > _DAY:
            raise UserError(f"--leads {leads} spans more than a day. Name one day's, as in 126h/144h.")
        return window
    days = -(-shared // _DAY)
    for day in sorted(set(days[days > 0].tolist()), key=lambda day: (day > PAPER_DAY, abs(day - PAPER_DAY))):
        window = shared[days == day]
        if np.isin(synoptic := day * _DAY - np.array([18, 12, 6, 0]) * HOUR, window).all():
            return synoptic
        if len(window) > 1 and np.all(np.diff(window) * len(window) == _DAY):
            return window
    raise UserError(
        "A daily maximum takes several leads across one day, but the forecasts share "
        f"{describe_leads(shared)}. Forecast at least 24h, or name the leads with --leads."
    )


def _starts(forecasts: Mapping[str, ForecastSource], init: str | None) -> tuple[np.ndarray, list[str]]:
    """The shared starts at one hour of the day, 00 UTC if any, so that no day is counted twice."""
    every = [forecast.starts for forecast in forecasts.values()]
    shared = functools.reduce(np.intersect1d, every)
    chosen = chosen_starts(shared, init)
    hour = hour_of_day(chosen).min()
    starts = chosen[hour_of_day(chosen) == hour]
    left_out = {
        "not in every forecast": len(functools.reduce(np.union1d, every)) - len(shared),
        f"not at {hour:02g} UTC": len(chosen) - len(starts),
    }
    return starts, [
        f"Starts left out for being {why}: {count:,}." for why, count in left_out.items() if count
    ]


class Outcome(NamedTuple):
    """Sums over one start. Along the last axis lie the count and the area, then each forecast's errors."""

    events: np.ndarray  # [tile, event, 2 + (absolute error, CRPS) for each forecast]
    bins: np.ndarray  # [quantity, bin of z, 2 + squared error for each forecast]


@dataclasses.dataclass(frozen=True)
class DayComparison:
    """What is compared with what. Called with a start, it gives None if the day is missing."""

    forecasts: Mapping[str, ForecastSource | None]
    truth: Source
    channel: Channel
    grid: Grid
    leads: np.ndarray
    thresholds: xr.Dataset

    @property
    def members(self) -> dict[str, int]:
        return {name: len(f.members if f else ()) or 1 for name, f in self.forecasts.items()}

    def observed(self, start: np.datetime64) -> np.ndarray:
        """The truth's `[quantity, lat, lon]`, from the same times as the forecasts' are."""
        return daily_extremes(
            self.truth.read([self.channel], start + self.leads, grid=self.grid, missing="nan")[:, 0]
        )

    def predicted(self, forecast: ForecastSource | None, start: np.datetime64) -> np.ndarray:
        """`[quantity, member, lat, lon]`. Persistence repeats the last such day before the start."""
        if forecast is None:
            return self.observed(start + (-self.leads[-1] // _DAY) * _DAY)[:, None]
        return daily_extremes(
            forecast.read([self.channel], start, lead, grid=self.grid)[:, 0] for lead in self.leads
        )

    def __call__(self, start: np.datetime64) -> Outcome | None:
        truth = self.observed(start)
        if not np.isfinite(truth).any():
            return None
        errors, crps = np.empty((2, len(QUANTITIES), len(self.forecasts), *self.grid.shape), np.float32)
        for index, forecast in enumerate(self.forecasts.values()):
            for quantity, members in enumerate(self.predicted(forecast, start)):
                crps[quantity, index] = pointwise(members, truth[quantity]).crps
                errors[quantity, index] = _median(members) - truth[quantity]
        used = np.isfinite(crps).all(axis=(0, 1)) & np.isfinite(self.thresholds["tmax_mean"].values)
        if not used.any():
            return None
        area = np.broadcast_to(self.grid.area_weights[:, None], used.shape)
        row = np.minimum((90 - self.grid.lat) // TILE_DEGREES, 180 // TILE_DEGREES - 1)
        tile = (row[:, None] * (360 // TILE_DEGREES) + self.grid.lon // TILE_DEGREES).astype(int)

        def summed(
            groups: np.ndarray, count: int, where: np.ndarray, terms: Sequence[np.ndarray]
        ) -> np.ndarray:
            groups, weights = groups[where], area[where]
            columns = (None, weights, *(weights * term[where] for term in terms))
            return np.stack([np.bincount(groups, column, count) for column in columns], axis=-1)

        events, bins = [], []
        for field in EVENTS.values():
            kind, limit = QUANTITIES.index(field[:4]), self.thresholds[field].values
            beyond = truth[kind] < limit if kind else truth[kind] > limit
            terms = [term for pair in zip(np.abs(errors[kind]), crps[kind], strict=True) for term in pair]
            events.append(summed(tile, _TILES, used & beyond, terms))
        for kind, quantity_name in enumerate(QUANTITIES):
            with np.errstate(invalid="ignore", divide="ignore"):
                mean, deviation = (
                    self.thresholds[f"{quantity_name}_{part}"].values for part in ("mean", "std")
                )
                z = (truth[kind] - mean) / deviation
            place = np.searchsorted(Z_THRESHOLDS, z)
            bins.append(summed(place, len(Z_THRESHOLDS) + 1, used & np.isfinite(z), list(errors[kind] ** 2)))
        return Outcome(np.stack(events, axis=1), np.stack(bins))


def _median(members: np.ndarray) -> np.ndarray:
    """As `np.median(members, axis=0)`, but sorting a contiguous axis, which is several times as fast."""
    ordered = np.moveaxis(members, 0, -1).copy()
    ordered.sort()
    return (ordered[..., (len(members) - 1) // 2] + ordered[..., len(members) // 2]) / 2


@dataclasses.dataclass
class ExtremeScores(Results):
    """The sums over all starts, and the tables that they give."""

    FILES = ("events.csv", "thresholded_rmse.csv", "climatology.nc")

    comparison: DayComparison
    starts: np.ndarray
    notes: list[str]

    def __post_init__(self) -> None:
        self.names = list(self.comparison.forecasts)
        self.reference = self.names[-1] if len(self.names) > 1 else None
        self.scored: list[np.datetime64] = []
        self._block_of = significance.blocks_of(self.starts)
        self._events = np.zeros((self._block_of[-1] + 1, _TILES, len(EVENTS), 2 + 2 * len(self.names)))
        self._bins = np.zeros((len(QUANTITIES), len(Z_THRESHOLDS) + 1, 2 + len(self.names)))

    def add(self, start: np.datetime64, outcome: Outcome | None) -> None:
        if outcome is not None:
            self.scored.append(start)
            self._events[self._block_of[self.starts.searchsorted(start)]] += outcome.events
            self._bins += outcome.bins

    @functools.cached_property
    def events(self) -> pd.DataFrame:
        """The paper's Table 1: the MAE of the median, and the CRPS with its 95% interval, for each event."""
        groups = self._events.reshape(-1, *self._events.shape[2:])
        groups = groups[groups[..., 0].any(axis=1)]
        counts, total = significance.resample_counts(np.zeros(len(groups))), groups.sum(axis=0)
        tables = []
        for index, name in enumerate(self.names):
            low, high = significance.ratio_interval(groups[..., 3 + 2 * index], groups[..., 1], counts)
            with np.errstate(invalid="ignore"):
                mae, crps = total[:, 2 + 2 * index : 4 + 2 * index].T / total[:, 1]
            columns = {"count": total[:, 0].astype(int), "mae": mae, "crps": crps, "low": low, "high": high}
            tables.append(pd.DataFrame({"forecast": name, "event": list(EVENTS), **columns}))
        return pd.concat(tables, ignore_index=True)

    @functools.cached_property
    def thresholded_rmse(self) -> pd.DataFrame:
        """RMSE of the median where the truth's z-score is above (`warm`) or below (`cold`) a threshold."""
        tails = {
            "cold": (Z_THRESHOLDS <= 0, self._bins.cumsum(axis=1)[:, :-1]),
            "warm": (Z_THRESHOLDS >= 0, self._bins[:, ::-1].cumsum(axis=1)[:, ::-1][:, 1:]),
        }
        tables = []
        for index, name in enumerate(self.names):
            for kind, quantity in enumerate(QUANTITIES):
                for tail, (side, totals) in tails.items():
                    reached = side & (totals[kind, :, 0] > 0)
                    total = totals[kind, reached]
                    with np.errstate(invalid="ignore", divide="ignore"):
                        rmse = np.sqrt(total[:, 2:] / total[:, 1:2])
                        relative = rmse[:, index] / rmse[:, -1] - 1 if self.reference else np.nan
                    labels = {
                        "forecast": name,
                        "quantity": quantity,
                        "tail": tail,
                        "z": Z_THRESHOLDS[reached],
                    }
                    columns = {"count": total[:, 0].astype(int), "rmse": rmse[:, index], "relative": relative}
                    tables.append(pd.DataFrame(labels | columns))
        return pd.concat(tables, ignore_index=True)

    def contents(self) -> Sequence[pd.DataFrame | xr.Dataset]:
        return self.events, self.thresholded_rmse, self.comparison.thresholds

    def report(self) -> Report:
        from aurora_jax.verify.extremes.extremes_report import extremes_report

        return extremes_report(self)
