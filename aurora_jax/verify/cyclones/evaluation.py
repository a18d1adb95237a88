"""Track errors of several forecasts on matched samples, with their significance and calibration."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from aurora_jax.errors import UserError
from aurora_jax.times import HOUR
from aurora_jax.verify import significance
from aurora_jax.verify.alignment import east_of
from aurora_jax.verify.cyclones import ensembles
from aurora_jax.verify.cyclones.best_tracks import Storm, read_best_tracks
from aurora_jax.verify.cyclones.sphere import centroid, distance_km
from aurora_jax.verify.cyclones.tracking import read_tracks, storms_at, track_forecast
from aurora_jax.verify.hindsight import Hindsight
from aurora_jax.verify.inputs import chosen_starts
from aurora_jax.verify.naming import BASELINE, Forecast, check_comparable, one_forecast, only, rivals
from aurora_jax.verify.report import Report
from aurora_jax.verify.results import Results
from aurora_jax.verify.workers import Workers

PAPER_LEADS = (30, 54, 78, 102, 126)
ALL_BASINS = "All"

_HINDSIGHT_HOURS = 360
"""How far storms are followed through a record of analyses."""

CASE = ["sid", "init", "lead_hours"]
_FIRST_COLUMNS = ["forecast", "sid", "init", "member", "lead_hours", "latitude", "longitude", "error_km"]


def cyclones(
    forecasts: Any,
    best_track: str | Path,
    baseline: Any = None,
    *,
    storms: Sequence[str] = (),
    init: str | None = None,
    subsample: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
) -> "TrackScores":
    """Track and score the storms of an IBTrACS file in one forecast, a list of them or a dict by name.

    A forecast is anything that `verify` takes, a CSV of tracks, or a record of analyses. Errors are relative
    to `baseline`, or else to the last forecast. The other arguments are the options of `aurora-jax cyclones`.
    """
    if subsample is not None and subsample < 2:
        raise UserError(f"--subsample must be 2 members or more, not {subsample}.")
    known = read_best_tracks(best_track)
    observed = _chosen(known, storms)
    given, notes = rivals(forecasts, _open)
    opened = {}
    for name, forecast in given.items():
        # Our tracks.csv holds every forecast of its run.
        several = isinstance(forecast, pd.DataFrame) and "forecast" in forecast
        for label, part in forecast.groupby("forecast", sort=False) if several else [(name, forecast)]:
            if label in opened:
                raise UserError(
                    f"Two forecasts are named {label}. Leave one out, or rename it with NAME=FORECAST."
                )
            opened[label] = part
    if baseline is not None:
        if BASELINE in opened:
            raise UserError(
                "A forecast is named baseline, and so is --baseline. Rename it with NAME=FORECAST."
            )
        opened[BASELINE] = _open(baseline)
        if "forecast" in getattr(opened[BASELINE], "columns", ()):
            raise UserError(
                "The baseline's file holds several forecasts. Give it as the last FORECAST instead."
            )
    opened = {name: _with_leads(forecast, init) for name, forecast in opened.items()}
    check_comparable(opened)
    starts = {
        name: np.unique(f["init"].to_numpy()) if isinstance(f, pd.DataFrame) else f.starts
        for name, f in opened.items()
    }
    active = list(storms_at(observed, chosen_starts(np.unique(np.concatenate(list(starts.values()))), init)))
    tables = []
    for name, forecast in opened.items():
        if isinstance(forecast, pd.DataFrame):
            if not forecast["sid"].isin(list(known)).any():
                raise UserError(
                    f"The best tracks have none of the storms of {name}, such as {forecast['sid'].iloc[0]}. "
                    "Give the IBTrACS file that has them, and name storms by its SIDs, such as 2024268N17278."
                )
            table = forecast[forecast["sid"].isin(list(observed)) & forecast["init"].isin(active)]
        elif (wanted := starts[name][np.isin(starts[name], active)]).size:
            table = track_forecast(forecast, observed, wanted, Workers(scheduler, progress), name)
        else:
            continue
        tables.append(table.assign(forecast=name))
    tracks = pd.concat(tables, ignore_index=True)
    if tracks.empty:
        raise UserError(
            "No storm of the best tracks was found in the forecast. Check that its grid covers them and is "
            "fine enough to hold them."
        )
    empty = [name for name in opened if name not in set(tracks["forecast"])]
    notes += [f"No storm was found in {name}, so it is left out." for name in empty]
    return TrackScores(_against_best_tracks(tracks, observed), observed, str(best_track), subsample, notes)


def _open(source: Any) -> Forecast:
    source = only(source)
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in (".csv", ".tsv", ".txt"):
        return read_tracks(Path(source))
    return one_forecast(source)


def _with_leads(forecast: Forecast, init: str | None) -> Forecast:
    """Analyses as a forecast from their first time or from `init`, and anything else as it is."""
    if isinstance(forecast, pd.DataFrame) or forecast.leads.any():
        return forecast
    if len(forecast.starts) < 2:
        raise UserError(f"{forecast.name} has no leads or times to follow a storm through. Give a forecast.")
    starts = forecast.starts[:1] if init is None else chosen_starts(forecast.starts, init)
    return Hindsight(forecast, starts, _HINDSIGHT_HOURS * HOUR)


def _chosen(storms: dict[str, Storm], names: Sequence[str]) -> dict[str, Storm]:
    wanted = {
        part.strip().upper()
        for name in ([names] if isinstance(names, str) else names)
        for part in name.split(",")
    }
    if unknown := wanted - {label for sid, storm in storms.items() for label in (sid, storm.name.upper())}:
        raise UserError(
            f"The best tracks have no storm {', '.join(sorted(unknown))}. Give its SID or its name."
        )
    return {sid: s for sid, s in storms.items() if not wanted or wanted & {sid, s.name.upper()}}


def _against_best_tracks(tracks: pd.DataFrame, storms: Mapping[str, Storm]) -> pd.DataFrame:
    """Add each row's best-track position and error, and its start's basin and eligibility."""
    tracks = tracks.assign(rank=pd.factorize(tracks["forecast"])[0])
    tracks = tracks.sort_values(["rank", "sid", "init", "member", "lead_hours"], ignore_index=True)
    valid = tracks["init"].to_numpy() + tracks["lead_hours"].to_numpy(float) * HOUR
    best = np.empty((2, len(tracks)))
    for sid, rows in tracks.groupby("sid").indices.items():
        best[:, rows] = storms[str(sid)].position(valid[rows])
    starts = tracks[["sid", "init"]].drop_duplicates()
    facts = [
        (storms[sid].name, storms[sid].basin(init), storms[sid].eligible(init))
        for sid, init in zip(starts["sid"], starts["init"].to_numpy(), strict=True)
    ]
    starts[["name", "basin", "eligible"]] = pd.DataFrame(facts, starts.index)
    tracks = tracks.drop(columns="rank").merge(starts, how="left")
    tracks["error_km"] = distance_km(tracks["latitude"].to_numpy(), tracks["longitude"].to_numpy(), *best)
    tracks["best_latitude"], tracks["best_longitude"] = best[0], east_of(best[1], 0)
    return tracks[[*_FIRST_COLUMNS, *tracks.columns.drop(_FIRST_COLUMNS)]]


class Cloud(NamedTuple):
    """One ensemble's positions as `[case, member]`, and the members that count."""

    cases: pd.DataFrame
    lat: np.ndarray
    lon: np.ndarray
    used: np.ndarray


@dataclasses.dataclass
class TrackScores(Results):
    """Every member's track, and the tables that the paper makes of them."""

    FILES = ("tracks.csv", "ensemble_tracks.csv", "errors.csv", "track_ranks.csv")

    tracks: pd.DataFrame
    storms: Mapping[str, Storm]
    best_track: str
    subsample: int | None = None
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.members: dict[str, int] = {}
        self._clouds: dict[str, Cloud] = {}
        outlier = np.zeros(len(self.tracks), bool)
        for name, rows in self.tracks.groupby("forecast", sort=False):
            numbers, member = np.unique(rows["member"], return_inverse=True)
            size = self.members[str(name)] = max(len(numbers), int(rows["members"].max()))
            if size > 1:
                case = rows.groupby(CASE, sort=False).ngroup().to_numpy()
                lat, lon = np.full((2, case.max() + 1, size), np.nan)
                lat[case, member], lon[case, member] = rows["latitude"], rows["longitude"]
                far = ensembles.outliers(lat, lon)
                outlier[rows.index] = far[case, member]
                self._clouds[str(name)] = Cloud(rows.drop_duplicates(CASE), lat, lon, np.isfinite(lat) & ~far)
        self.tracks = self.tracks.assign(outlier=outlier)

    @functools.cached_property
    def central_tracks(self) -> pd.DataFrame:
        """The tracks that are scored: a `single` forecast's own, or an ensemble's `mean` and `median`.

        An ensemble has a position for as long as half of its members do, outliers aside.
        """
        tables = []
        for name, size in self.members.items():
            if size == 1:
                tables.append(self.tracks[self.tracks["forecast"] == name].assign(track="single"))
                continue
            cases, lat, lon, used = self._clouds[name]
            for track, average in (("mean", centroid), ("median", ensembles.median_position)):
                north, east = average(lat, lon, used)
                error = distance_km(north, east, *_best(cases))
                table = cases.assign(track=track, latitude=north, longitude=east, error_km=error)
                tables.append(table.assign(members=used.sum(axis=1))[2 * used.sum(axis=1) >= size])
        columns = ["forecast", "track", *CASE, *_FIRST_COLUMNS[-3:], "members", "name", "basin", "eligible"]
        return pd.concat([table[columns].sort_values(CASE) for table in tables], ignore_index=True)

    @functools.cached_property
    def candidates(self) -> pd.DataFrame:
        """Errors of eligible starts by (sid, init, lead_hours, basin); a column is a (forecast, track)."""
        scored = self.central_tracks.query("eligible").dropna(subset="error_km")
        columns = [
            (n, t)
            for n, size in self.members.items()
            for t in (["mean", "median"] if size > 1 else ["single"])
        ]
        errors = scored.pivot(index=[*CASE, "basin"], columns=["forecast", "track"], values="error_km")
        return errors.reindex(columns=pd.MultiIndex.from_tuples(columns, names=["forecast", "track"]))

    @functools.cached_property
    def matched(self) -> pd.DataFrame:
        """The candidates that every forecast has."""
        return self.candidates.dropna()

    @property
    def reference(self) -> tuple[str, str] | None:
        """The track that errors are relative to: the last forecast's, or its mean."""
        name, size = list(self.members.items())[-1]
        return (name, "mean" if size > 1 else "single") if len(self.members) > 1 else None

    @functools.cached_property
    def leads(self) -> list[float]:
        """The paper's five leads, or what stands in for them where the forecasts have other ones."""
        held = np.unique(self.matched.index.get_level_values("lead_hours"))
        held = held[held > 0]
        choices = (held[np.isin(held, PAPER_LEADS)], held[held % 24 == 0], held[-1:])
        return next((choice[:5].tolist() for choice in choices if choice.size), [])

    @functools.cached_property
    def errors(self) -> pd.DataFrame:
        """Mean error by forecast, track, basin and lead, and the change from the reference's."""
        if self.matched.empty:
            return pd.DataFrame()
        matched = self.matched
        # A storm is resampled whole, within the basin of its first start.
        homes = matched.index.to_frame(index=False).drop_duplicates("sid").set_index("sid")["basin"]
        counts = significance.resample_counts(homes.to_numpy(str))
        basins = [(ALL_BASINS, matched), *matched.groupby(level="basin")]
        tables = []
        for basin, errors in basins:
            by_storm = errors.groupby(level=["sid", "lead_hours"]).sum().unstack("lead_hours")
            by_storm = by_storm.reindex(homes.index).fillna(0).sort_index(axis=1)
            by_lead = errors.groupby(level="lead_hours")
            means, storms = (
                by_lead.mean(),
                errors.index.to_frame(index=False).groupby("lead_hours")["sid"].nunique(),
            )
            for column in errors:
                table = pd.DataFrame({"cases": by_lead.size(), "storms": storms, "error_km": means[column]})
                if self.reference not in (None, column):
                    ours, theirs = (by_storm[key][means.index].to_numpy() for key in (column, self.reference))
                    low, high = significance.ratio_interval(ours, theirs, counts)
                    table = table.assign(relative=means[column] / means[self.reference] - 1)
                    table = table.assign(low=low - 1, high=high - 1, significant=(low > 1) | (high < 1))
                labels = {"forecast": column[0], "track": column[1], "basin": basin}
                tables.append(table.reset_index().assign(**labels))
        keys = ["forecast", "track", "basin", "lead_hours"]
        columns = [*keys, "cases", "storms", "error_km", "relative", "low", "high", "significant"]
        return pd.concat(tables, ignore_index=True).reindex(columns=columns)

    @functools.cached_property
    def ranks(self) -> pd.DataFrame:
        """Radial rank histograms at `leads`: of all members, and of as many as the smallest ensemble has."""
        smallest = self.subsample or min((self.members[name] for name in self._clouds), default=0)
        keys = self.matched.index.droplevel("basin")
        middles = (np.arange(ensembles.RANK_BINS) + 0.5) / ensembles.RANK_BINS
        tables = []
        for name, (cases, lat, lon, used) in self._clouds.items():
            matched = pd.MultiIndex.from_frame(cases[CASE]).isin(keys)
            for lead in self.leads:
                chosen = matched & (cases["lead_hours"] == lead).to_numpy()
                cloud = lat[chosen], lon[chosen], _best(cases[chosen]), used[chosen]
                counts = {self.members[name]: ensembles.radial_ranks(*cloud)}
                if smallest < self.members[name]:
                    counts[smallest] = ensembles.subsampled_ranks(*cloud, smallest)
                for size, values in counts.items():
                    labels = {"forecast": name, "members": size, "lead_hours": lead, "cases": chosen.sum()}
                    frequency = values / (values.sum() or np.nan)
                    tables.append(pd.DataFrame(labels | {"rank": middles, "frequency": frequency}))
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()

    def contents(self) -> Sequence[pd.DataFrame]:
        averages = self.central_tracks[self.central_tracks["track"] != "single"]
        return self.tracks, averages, self.errors, self.ranks

    def report(self) -> Report:
        from aurora_jax.verify.cyclones.track_report import track_report

        return track_report(self)


def _best(cases: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    return cases["best_latitude"].to_numpy(), cases["best_longitude"].to_numpy()
