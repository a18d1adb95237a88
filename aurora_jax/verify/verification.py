"""Verifying a whole forecast: every start, lead and variable, streamed through a fixed amount of memory."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from aurora_jax import variables as table
from aurora_jax.channels import Channel
from aurora_jax.data import ForecastSource, open_forecast, open_sources
from aurora_jax.data.opening import Sources
from aurora_jax.errors import UserError
from aurora_jax.verify import significance, sums, totals
from aurora_jax.verify.alignment import grids_of, lies_between, shared_grid
from aurora_jax.verify.climatology import Climatology
from aurora_jax.verify.comparison import COUNTS, Baseline, Comparison, Outcome, Task
from aurora_jax.verify.inputs import chosen_leads, chosen_starts, in_hours
from aurora_jax.verify.naming import BASELINE, keyword, named, one_forecast
from aurora_jax.verify.overlap import check_overlap, scored_channels
from aurora_jax.verify.regions import regions_on
from aurora_jax.verify.report import Report
from aurora_jax.verify.results import Results
from aurora_jax.verify.workers import Workers

_COMPARED = {"crps": ("crps", 1.0), "rmse": ("squared_error", 0.5)}
"""The scorecard's scores, each as a power of a sum."""


def verify(
    forecast: Sources,
    truth: Sources,
    baseline: Sources | dict[str, Sources] | None = None,
    *,
    climatology: Sources | None = None,
    climatology_period: str | None = None,
    variables: str | Sequence[str] | None = None,
    regions: Sequence[str] = (),
    init: str | None = None,
    leads: str | None = None,
    regrid: str | None = None,
    scheduler: str | None = None,
    progress: bool = False,
) -> "Verification":
    """Score a forecast against the truth. Sources are paths, URLs, services or xarray datasets.

    `baseline` is another forecast, `"persistence"`, `"climatology"` or a dict of several by name. All are
    scored on the samples and points that all have, and the scorecard is against the first. The other
    arguments are the options of `aurora-jax verify`.
    """
    [(name, forecast)] = named([forecast]).items()
    ours, observed = one_forecast(forecast, regrid), open_sources(truth, regrid=regrid)
    like_input = (
        not regrid and "input_regridding" in ours.attributes and lies_between(ours.grid, observed.grid)
    )
    if like_input:
        regrid = ours.attributes["input_regridding"]
        ours, observed = open_forecast(ours, regrid=regrid), open_sources(observed, regrid=regrid)
    ours, observed = totals.shared_windows(ours, observed)
    given: dict[str, Any] = (
        baseline if type(baseline) is dict else {} if baseline is None else {BASELINE: baseline}
    )
    if taken := {"forecast", BASELINE} & set(list(given)[1:]):
        raise UserError(f"A further baseline cannot be named {taken.pop()}. Rename it with NAME=FORECAST.")
    rivals = {name: _open_baseline(source, ours.channels, regrid) for name, source in given.items()}
    if climatology is None and ("climatology" in rivals.values() or climatology_period):
        climatology = observed
    past = None if climatology is None else open_sources(climatology, regrid=regrid, timeless=True)
    sources = {"forecast": ours, "truth": observed, "climatology": past} | {
        f"{BASELINE} {name}" if len(rivals) > 1 else BASELINE: rival for name, rival in rivals.items()
    }
    channels, notes = scored_channels(ours, observed, past, variables)
    if like_input:
        notes.append(f"The truth is regridded as the forecast's input was ({regrid}).")
    grid = shared_grid(grids_of(sources, channels), regrid)
    normals = None if past is None else Climatology(past, grid, climatology_period)
    comparison = Comparison(ours, observed, grid, regions_on(grid, regions), rivals, normals)
    if (share := np.prod(grid.shape) / np.prod(ours.grid.shape)) < 0.9:
        notes.append(f"The grid that all the inputs share has {share:.1%} as many points as the forecast's.")
    result = Verification(
        comparison, channels, chosen_starts(ours.starts, init), chosen_leads(ours.leads, leads), notes, name
    )
    notes += check_overlap(comparison, channels, result.starts, result.leads)
    groups = comparison.groups(channels)
    tasks = (Task(group, start, lead) for group in groups for start in result.starts for lead in result.leads)
    count = len(groups) * len(result.starts) * len(result.leads)
    task_bytes = comparison.task_bytes(max(map(len, groups)))
    for task, outcome in Workers(scheduler, progress).map(comparison, tasks, count, "Scoring", task_bytes):
        result.add(task, outcome)
    if not result.counts[..., 0].any():
        raise UserError(f"Nothing could be scored: {result.missing()} Check that the files are complete.")
    return result


@dataclasses.dataclass
class Verification(Results):
    """The sums of a verification, and the tables that they give."""

    FILES = ("scores.csv", "samples.csv", "ranks.csv", "scorecard.csv", "costs.csv")

    comparison: Comparison
    channels: list[Channel]
    starts: np.ndarray
    leads: np.ndarray
    notes: list[str]
    """What was left out, and why."""
    name: str = "forecast"
    """What the report calls the forecast where it has rivals."""

    def __post_init__(self) -> None:
        shape = len(self.channels), len(self.leads), len(self.comparison.regions)
        self.sums = [np.zeros((*shape, sums.size(members))) for members in self.comparison.members]
        self.sides = ["forecast", BASELINE, *list(self.comparison.baselines)[1:]][: len(self.sums)]
        """What each of `sums` is called in the tables."""
        self.counts = np.zeros((*shape[:2], len(COUNTS)), int)
        self._block_of = significance.blocks_of(self.starts)
        blocks = self._block_of[-1] + 1 if self.comparison.baselines else 0
        self._blocks = np.zeros((2, blocks, *shape, len(_COMPARED)))

    def add(self, task: Task, outcome: Outcome) -> None:
        first = self.channels.index(task.channels[0])
        where = slice(first, first + len(task.channels)), self.leads.searchsorted(task.lead)
        self.counts[where] += outcome.counts
        for total, part in zip(self.sums, outcome.sums, strict=True):
            total[where] += part
        if self._blocks.size:
            terms = [sums.TERMS.index(term) for term, _ in _COMPARED.values()]
            block = self._block_of[self.starts.searchsorted(task.start)]
            self._blocks[:, block][:, *where] += [part[..., terms] for part in outcome.sums[:2]]

    @functools.cached_property
    def scores(self) -> pd.DataFrame:
        """`forecast, metric, variable, level, region, lead_hours, value`, with one row for each key."""
        return _joined(
            self._table({"forecast": side, "metric": metric}, {"value": values})
            for side, total in zip(self.sides, self.sums, strict=True)
            for metric, values in sums.finish(total).items()
        ).dropna(subset="value", ignore_index=True)

    @property
    def ranks(self) -> pd.DataFrame:
        """How often the truth took each rank, from 1 (below every member). Empty without an ensemble."""
        tables = [
            self._table({"forecast": side}, {"frequency": sums.rank_frequencies(total)})
            for side, total, members in zip(self.sides, self.sums, self.comparison.members, strict=True)
            if members > 1
        ]
        return _joined(tables).dropna(subset="frequency", ignore_index=True) if tables else pd.DataFrame()

    @property
    def samples(self) -> pd.DataFrame:
        """For each variable and lead, how many starts were scored and why the others were not."""
        return self._table({}, dict(zip(COUNTS, np.moveaxis(self.counts, -1, 0), strict=True)))

    @functools.cached_property
    def scorecard(self) -> pd.DataFrame:
        """Score / first baseline's - 1, with its 95% bootstrap interval. Empty without a baseline."""
        if not self._blocks.size:
            return pd.DataFrame()
        counts = significance.resample_counts(np.zeros(self._blocks.shape[1]))
        tables = []
        for index, (metric, (_, power)) in enumerate(_COMPARED.items()):
            with np.errstate(invalid="ignore", divide="ignore"):
                relative = np.divide(*(sums.finish(total)[metric] for total in self.sums[:2])) - 1
            relative[:, self.leads == np.timedelta64(0, "s")] = np.nan
            low, high = np.empty((2, *relative.shape))
            for channel in range(len(self.channels)):
                ours, theirs = self._blocks[:, :, channel, ..., index].reshape(2, len(counts.T), -1)
                for bound, ratio in zip(
                    (low, high), significance.ratio_interval(ours, theirs, counts), strict=True
                ):
                    bound[channel] = ratio.reshape(relative.shape[1:]) ** power - 1
            columns = {"relative": relative, "low": low, "high": high, "significant": (low > 0) | (high < 0)}
            tables.append(self._table({"metric": metric}, columns))
        card = _joined(tables)
        return card[np.isfinite(card["relative"])].reset_index(drop=True)

    @property
    def costs(self) -> pd.DataFrame:
        """A member's network evaluations for a step and for a day, of each forecast that states them."""
        rows = []
        forecasts = self.comparison.forecast, *self.comparison.baselines.values()
        for side, forecast in zip(self.sides, forecasts, strict=True):
            if isinstance(forecast, ForecastSource) and "network_evaluations" in forecast.attributes:
                stated = (forecast.attributes.get(key) for key in ("network_evaluations", "step_hours"))
                rows.append([side, *pd.to_numeric([str(value) for value in stated], errors="coerce")])
        costs = pd.DataFrame(rows, columns=["forecast", "network_evaluations", "step_hours"])
        costs = costs[costs["network_evaluations"] > 0]
        return costs.assign(evaluations_per_day=24 * costs["network_evaluations"] / costs["step_hours"])

    def share_won(self, metric: str = "crps", region: str = "global") -> float:
        """The share of targets, each a variable at a level and lead, on which the baseline is beaten."""
        card = self.scorecard
        if card.empty:
            return np.nan
        return float((card["relative"][(card["metric"] == metric) & (card["region"] == region)] < 0).mean())

    def missing(self) -> str:
        """How many samples were scored, and what the others lacked."""
        scored, truth, forecast, baseline, points = self.counts.sum(axis=(0, 1)).tolist()
        total = scored + truth + forecast + baseline
        causes = {
            "the truth": truth,
            "the forecast or one of its members": forecast,
            "the baseline": baseline,
        }
        lacking = ", ".join(f"{count:,} lacked {cause}" for cause, count in causes.items() if count)
        text = f"{scored:,} of {total:,} samples scored, {total - scored:,} missing"
        text += f": {lacking}." if lacking else "."
        return text + (
            f" {points:,} points had no value in the forecast or a baseline, and were left out."
            * bool(points)
        )

    def contents(self) -> Sequence[pd.DataFrame]:
        return self.scores, self.samples, self.ranks, self.scorecard, self.costs

    def report(self) -> Report:
        from aurora_jax.verify.verification_report import verification_report

        return verification_report(self)

    def _table(self, labels: Mapping[str, str], columns: Mapping[str, np.ndarray]) -> pd.DataFrame:
        """Arrays of `[channel, lead]`, perhaps with `region` and then `rank`, as rows."""
        shape = next(iter(columns.values())).shape
        channel, lead, *rest = np.indices(shape).reshape(len(shape), -1)
        keys: dict[str, object] = {
            "variable": np.array([table.lookup(c).long_name for c in self.channels], object)[channel],
            "level": np.array([c.level for c in self.channels], float)[channel],
        }
        keys |= {"region": np.array(list(self.comparison.regions), object)[rest[0]]} if rest else {}
        keys |= {"lead_hours": in_hours(self.leads)[lead]} | ({"rank": rest[1] + 1} if rest[1:] else {})
        return pd.DataFrame({**labels, **keys, **{name: values.ravel() for name, values in columns.items()}})


def _joined(tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, ignore_index=True)


def _open_baseline(baseline: Sources, channels: Sequence[Channel], regrid: str | None) -> Baseline:
    if (word := keyword(baseline)) in ("persistence", "climatology"):
        return "persistence" if word == "persistence" else "climatology"
    return totals.with_windows(one_forecast(baseline, regrid), channels)
