"""The report on extremes: the paper's Figure 6 and Table 1 for any forecasts."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from aurora_jax.times import format_time
from aurora_jax.verify.extremes.evaluation import TILE_DEGREES
from aurora_jax.verify.extremes.thresholds import EVENTS
from aurora_jax.verify.figures import fields, labels
from aurora_jax.verify.figures.style import GREY, INK, colour, panels, shared_legend, styled
from aurora_jax.verify.inputs import describe_leads, describe_starts
from aurora_jax.verify.report import Cell, Report, Table

if TYPE_CHECKING:
    from aurora_jax.verify.extremes.evaluation import ExtremeScores

_FEWEST_SAMPLES = 30
_TITLES = {"tmax": "Daily maximum", "tmin": "Daily minimum"}


def extremes_report(result: "ExtremeScores") -> Report:
    comparison = result.comparison
    channel, units = comparison.channel, labels.units(comparison.channel)
    report = Report(f"Extremes: {labels.title(channel)}", _headlines(result), facts(result), result.notes)
    text = (
        "RMSE, of the median for an ensemble, on the days that were further from their cell's mean than a "
        "number of standard deviations: colder on the left, warmer on the right. Curves end below "
        f"{_FEWEST_SAMPLES} samples."
    )
    figures = [_tail_curves(result, "rmse", f"RMSE ({units})")]
    if result.reference:
        figures.insert(0, _tail_curves(result, "relative", f"Change from {result.reference} (%)"))
    report.add("Error in the tails", text, *figures)
    text = (
        f"Scores on the days beyond each cell's percentile. Lower is better. "
        "For a single forecast the CRPS is the MAE. Intervals come from a bootstrap over blocks of starts "
        f"and {TILE_DEGREES}° tiles."
    )
    report.add("Extreme events", text, _events(result))
    if min(comparison.grid.shape) > 1:
        start, name = result.scored[0], result.names[0]
        members = comparison.predicted(comparison.forecasts[name], start)[0]
        found = fields.summaries(members, comparison.observed(start)[0], channel)
        example = {title: fields.labelled(values, comparison.grid) for title, values in found.items()}
        when = f"daily maximum, {describe_leads(comparison.leads[-1:])} from {format_time(start)} UTC"
        report.add(
            "One forecast", f"The first day of {name}.", fields.FieldMaps(example, channel, when).figure
        )
        limits = {
            title: fields.labelled(labels.look(channel)(comparison.thresholds[key].values), comparison.grid)
            for title, key in (
                ("95th percentile of maxima", "tmax_p95"),
                ("5th percentile of minima", "tmin_p05"),
            )
        }
        figure = fields.FieldMaps(limits, channel, "climatology").figure
        report.add("Thresholds", "What counts as extreme in each cell.", figure, folded=True)
    return report


def facts(result: "ExtremeScores") -> dict[str, str]:
    """What was compared with what, for the report and the terminal."""
    comparison, scored, starts = result.comparison, len(result.scored), len(result.starts)
    return {
        "Forecasts": ", ".join(f"{n} ({m} members)" if m > 1 else n for n, m in comparison.members.items()),
        "Truth": f"{comparison.truth.name}, on {comparison.truth.grid}",
        "Climatology": str(comparison.thresholds.attrs.get("source", "thresholds as given")),
        "Grid": f"scored on {comparison.grid}, weighted by cos(latitude)",
        "The day": f"leads {describe_leads(comparison.leads)}",
        "Starts": describe_starts(result.starts),
        "Samples": f"{scored:,} of {starts:,} days scored, {starts - scored:,} missing",
    }


def _headlines(result: "ExtremeScores") -> list[tuple[str, str]]:
    crps = result.events.set_index(["event", "forecast"])["crps"]
    name, headlines = result.names[0], []
    score = "CRPS" if result.comparison.members[name] > 1 else "MAE"
    for event, days in (
        ("tmax > p95", "the highest 5% of maxima"),
        ("tmin < p05", "the lowest 5% of minima"),
    ):
        if np.isfinite(value := crps[event, name]):
            against = (
                f" ({result.reference}: {crps[event, result.reference]:.3g})" if result.reference else ""
            )
            value_text = f"{value:.3g} {labels.units(result.comparison.channel)}"
            headlines.append((value_text, f"{score} of {name} on {days}{against}"))
    return headlines


def _events(result: "ExtremeScores") -> Table:
    events = result.events.set_index(["event", "forecast"])
    rows = []
    for event, name in ((event, name) for event in EVENTS for name in result.names):
        row, cells = events.loc[event, name], list[Cell | str]()
        for score in ("mae", "crps"):
            text = f"{row[score]:.4g}" if np.isfinite(row[score]) else "–"
            base = events.loc[event, result.reference][score] if result.reference not in (None, name) else 0
            cells.append(
                Cell(f"{text} ({row[score] / base - 1:+.0%})", row[score] / base - 1) if base > 0 else text
            )
        interval = f"{row['low']:.4g} to {row['high']:.4g}" if np.isfinite(row["low"]) else "–"
        rows.append([event, name, f"{row['count']:,.0f}", *cells, interval])
    return Table(
        ["Event", "Forecast", "Count", "MAE of median", "CRPS", "95% interval of CRPS"], rows, labels=2
    )


@styled
def _tail_curves(result: "ExtremeScores", column: str, label: str) -> Figure:
    table = result.thresholded_rmse
    table = table[table["count"] >= _FEWEST_SAMPLES]
    figure, axes = panels(2, 2, (4.95, 3.0))
    for panel, (quantity, title) in zip(axes, _TITLES.items(), strict=True):
        for (name, _), tail in table[table["quantity"] == quantity].groupby(["forecast", "tail"], sort=False):
            values = tail[column] * (100 if column == "relative" else 1)
            shade = GREY if name == result.reference else colour(result.names.index(name))
            panel.plot(tail["z"], values, "--" if name == result.reference else "-", color=shade, label=name)
        panel.axvline(0, color=INK, linewidth=0.7)
        panel.set(title=title, xlabel="z-score threshold", ylabel=label)
        panel.set_ylim(bottom=0 if column == "rmse" else None)
        panel.grid(True)
    shared_legend(figure)
    return figure
