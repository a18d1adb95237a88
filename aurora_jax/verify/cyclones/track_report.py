"""The report on cyclone tracks: the paper's Figures 4, 5 and 8 for any forecasts."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from aurora_jax.verify import significance
from aurora_jax.verify.cyclones.best_tracks import Storm
from aurora_jax.verify.cyclones.evaluation import ALL_BASINS
from aurora_jax.verify.cyclones.sphere import distance_km
from aurora_jax.verify.figures import curves, tracks
from aurora_jax.verify.inputs import describe_starts
from aurora_jax.verify.report import Cell, Report, Table

if TYPE_CHECKING:
    from aurora_jax.verify.cyclones.evaluation import TrackScores

_ALL = "All basins"
_MOST_MAPS = 6
_MAPPED_HOURS = 168


def track_report(result: "TrackScores") -> Report:
    report = Report("Tropical cyclone tracks", _headlines(result), facts(result), result.notes)
    order = [_label(name, "mean" if size > 1 else "single") for name, size in result.members.items()]
    text = (
        "Thin lines are members, and dots are a day apart. Up to six storms are shown, each from one start."
    )
    report.add("Tracks", text, tracks.track_maps(_cases(result), order))
    if not result.errors.empty:
        _add_errors(report, result)
    if not result.ranks.empty:
        histograms = {
            f"{lead:g} h, {rows['cases'].iloc[0]:,} cases": {
                f"{name}, {size} members": bins["frequency"].to_numpy()
                for (name, size), bins in rows.groupby(["forecast", "members"], sort=False)
            }
            for lead, rows in result.ranks.groupby("lead_hours")
        }
        text = (
            "The best track's rank among the members, by distance from their centroid. Flat is calibrated; a "
            "peak at 1 means that the storm often lay outside the ensemble."
        )
        report.add("Rank histograms", text, curves.rank_histograms(histograms))
    by_basin: dict[str, list[Storm]] = {}
    for sid, basin in result.tracks[["sid", "basin"]].drop_duplicates("sid").to_numpy():
        by_basin.setdefault(basin, []).append(result.storms[sid])
    if sum(map(len, by_basin.values())) > 1:
        report.add("The storms", "Best tracks of all the storms followed.", tracks.season_map(by_basin))
    return report


def facts(result: "TrackScores") -> dict[str, str]:
    """What was compared with what, for the report and the terminal."""
    starts = result.tracks[["sid", "init", "eligible"]].drop_duplicates()
    inits = np.unique(starts["init"].to_numpy())
    matched, candidates = len(result.matched), len(result.candidates)
    return {
        "Forecasts": ", ".join(
            f"{n} ({size} members)" if size > 1 else n for n, size in result.members.items()
        ),
        "Best tracks": result.best_track,
        "Starts": describe_starts(inits),
        "Storms": f"{starts['sid'].nunique():,}",
        "Eligible": f"{starts['eligible'].sum():,} of {len(starts):,} pairs of storm and start, being at 00, "
        "06, 12 or 18 UTC with 24 h of best track to come",
        "Samples": f"{matched:,} positions that every forecast has; {candidates - matched:,} left out "
        f"because one lacks them; {result.tracks['outlier'].sum():,} members' positions are outliers",
    }


def _label(forecast: str, track: str) -> str:
    return forecast.lstrip("_") + ("" if track == "single" else f" {track}")


def _headlines(result: "TrackScores") -> list[tuple[str, str]]:
    storms = result.tracks["sid"].nunique()
    headlines = [(f"{storms:,}", "storm tracked" if storms == 1 else "storms tracked")]
    if not result.leads:
        return headlines
    lead = min(result.leads, key=lambda hours: abs(hours - 78))
    errors = result.errors
    first = errors[(errors["basin"] == ALL_BASINS) & (errors["lead_hours"] == lead)].iloc[0]
    label = _label(first["forecast"], first["track"])
    headlines.append((f"{first['error_km']:.0f} km", f"mean track error of {label} at {lead:g} h"))
    if result.reference and np.isfinite(first["relative"]):
        headlines.append(
            (f"{first['relative']:+.0%}", f"change from {_label(*result.reference)} at {lead:g} h")
        )
    return headlines


def _add_errors(report: Report, result: "TrackScores") -> None:
    errors = result.errors
    if errors["basin"].nunique() == 2:  # The one basin is all of them.
        errors = errors[errors["basin"] == ALL_BASINS]
    hours = np.unique(errors["lead_hours"])
    lines: dict[tuple[str, str], dict[str, np.ndarray]] = {}
    rows = []
    for basin, within in errors.groupby("basin", sort=False):
        title = _ALL if basin == ALL_BASINS else str(basin)
        lines[title, "km"] = {}
        for (name, track), table in within.groupby(["forecast", "track"], sort=False):
            table = table.set_index("lead_hours")
            lines[title, "km"][_label(name, track)] = table["error_km"].reindex(hours).to_numpy()
            cells = [_cell(table.loc[lead]) if lead in table.index else "" for lead in result.leads]
            rows.append([title, _label(name, track), *cells])
        rows.append([title, "cases", *(f"{n:,.0f}" for n in table["cases"].reindex(result.leads).fillna(0))])
    text = "Mean great-circle distance from the best track, in km, on the positions that every forecast has."
    reference = _label(*result.reference) if result.reference else ""
    if reference:
        text += (
            f" Percentages are changes from {reference}. Those in bold are significant at 95%, by a "
            f"bootstrap of storms within basins, which takes {significance.FEWEST_GROUPS} storms or more."
        )
    header = ["Basin", "", *(f"{lead:g} h" for lead in result.leads)]
    overall = curves.lead_curves(hours, {(_ALL, "km"): lines.pop((_ALL, "km"))}, baseline=reference)
    report.add("Track error", text, Table(header[1:], [row[1:] for row in rows if row[0] == _ALL]), overall)
    if lines:
        table = Table(header, [row for row in rows if row[0] != _ALL], labels=2)
        text = "A start counts for the basin that its storm was in. The Indian basin ends at 90°E."
        report.add("By basin", text, table, curves.lead_curves(hours, lines, baseline=reference), folded=True)


def _cell(row: pd.Series) -> Cell | str:
    if not np.isfinite(row["relative"]):
        return f"{row['error_km']:.0f}"
    hint = f"95% interval {row['low']:+.1%} to {row['high']:+.1%}" if np.isfinite(row["low"]) else ""
    return Cell(
        f"{row['error_km']:.0f} ({row['relative']:+.0%})", row["relative"], bool(row["significant"]), hint
    )


def _cases(result: "TrackScores") -> list[tracks.Case]:
    """For the storms with most to show, the start with most positions to check, then the longest way."""
    rows = result.tracks[result.tracks["lead_hours"] <= max(_MAPPED_HOURS, result.tracks["lead_hours"].min())]
    checked = rows.drop_duplicates(["forecast", "sid", "init", "lead_hours"]).groupby(["sid", "init"])
    ends = (
        end[["best_latitude", "best_longitude"]].to_numpy().T for end in (checked.first(), checked.last())
    )
    counts = checked[["error_km"]].count().assign(travelled=distance_km(*next(ends), *next(ends)))
    counts = counts.sort_values(["error_km", "travelled"], ascending=False)
    central = result.central_tracks.query(f"track != 'median' and lead_hours <= {rows['lead_hours'].max()}")
    cases = []
    for sid, init in counts.index.to_frame().drop_duplicates("sid").head(_MOST_MAPS).itertuples(index=False):
        members, averages = (
            table[(table["sid"] == sid) & (table["init"] == init)] for table in (rows, central)
        )
        names = {
            _label(name, "mean" if size > 1 else "single"): name
            for name, size in result.members.items()
            if (members["forecast"] == name).any()
        }
        parts = (
            {label: t[t["forecast"] == name] for label, name in names.items()} for t in (members, averages)
        )
        cases.append(tracks.Case(result.storms[sid], init.to_datetime64(), *parts))
    return cases
