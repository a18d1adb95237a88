"""The report of a verification: the paper's Figures 1, 2, 3 and 7 for any forecast."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.data import ForecastSource
from aurora_jax.times import HOUR, format_duration, format_time
from aurora_jax.verify import significance, sums
from aurora_jax.verify.figures import curves, fields, labels
from aurora_jax.verify.inputs import describe_forecast, describe_leads, describe_starts, in_hours
from aurora_jax.verify.report import Cell, Report, Table

if TYPE_CHECKING:
    from aurora_jax.verify.verification import Verification

_MOST_PANELS = 9
_MOST_COLUMNS = 30
_CURVES = {
    "rmse": ("RMSE", None, "Root mean squared error, of the mean for an ensemble. Lower is better."),
    "crps": ("CRPS", None, "Fair continuous ranked probability score; for a single forecast, its MAE."),
    "spread_skill": ("Spread and skill", 1, "Spread over RMSE. Below 1 the ensemble is too sure of itself."),
    "acc": ("Anomaly correlation", 0.6, "Correlation of departures from climatology. Above 0.6 is useful."),
    "mae": ("MAE", None, "Mean absolute error, of the mean for an ensemble. Lower is better."),
    "bias": ("Bias", 0, "Mean of forecast minus truth."),
}


def verification_report(result: "Verification") -> Report:
    comparison = result.comparison
    scores, shown = _global_scores(result), _shown(result)
    names = list(scores)
    report = Report("Forecast verification", _headlines(result, scores, shown), facts(result), result.notes)
    if not result.scorecard.empty:
        _add_scorecards(report, result, names[1])
    if len(result.costs.drop(columns="forecast").drop_duplicates()) > 1:
        _add_costs(report, result, scores, dict(list(shown.items())[:3]))
    for metric, (title, ideal, text) in _CURVES.items():
        lines = {
            (labels.title(channel), "" if metric in ("acc", "spread_skill") else labels.units(channel)): {
                name: values[metric][index] for name, values in scores.items() if metric in values
            }
            for channel, index in shown.items()
        }
        drawn = any(np.isfinite(line).any() for panel in lines.values() for line in panel.values())
        if drawn and (metric != "crps" or max(comparison.members) > 1):
            figure = curves.lead_curves(result.leads / HOUR, lines, ideal, "".join(names[1:2]))
            report.add(title, text, figure, folded=metric in ("mae", "bias"))
    if max(comparison.members) > 1:
        _add_ranks(report, result, names, shown)
    _add_example(report, result, list(shown)[:2])
    text = "RMSE of every variable over the whole grid. scores.csv has every score, lead and region."
    report.add("In numbers", text, _numbers(result, scores), folded=len(result.channels) > 12)
    return report


def summary(result: "Verification") -> list[str]:
    """The report's headlines, as sentences for the terminal."""
    headlines = _headlines(result, _global_scores(result), _shown(result))
    return [f"{value.strip()} {meaning}." for value, meaning in headlines]


def _global_scores(result: "Verification") -> dict[str, dict[str, np.ndarray]]:
    return {
        name: sums.finish(total[:, :, 0]) for name, total in zip(_labels(result), result.sums, strict=True)
    }


def _shown(result: "Verification") -> dict[Channel, int]:
    """The channels that get panels, each with its index."""
    scored = [c for c, counts in zip(result.channels, result.counts, strict=True) if counts[:, 0].any()]
    return {c: result.channels.index(c) for c in labels.headline_channels(scored, _MOST_PANELS)}


def facts(result: "Verification") -> dict[str, str]:
    """What was compared with what, for the report and the terminal."""
    comparison = result.comparison
    baselines = (
        describe_forecast(b) if isinstance(b, ForecastSource) else b for b in comparison.baselines.values()
    )
    stated = {
        "Forecast": describe_forecast(comparison.forecast),
        "Truth": f"{comparison.truth.name}, on {comparison.truth.grid}",
        "Baseline": "; ".join(baselines) or None,
        "Climatology": comparison.climatology,
        "Grid": f"scored on {comparison.grid}, weighted by cos(latitude)",
        "Starts": describe_starts(result.starts),
        "Leads": describe_leads(result.leads),
        "Samples": result.missing(),
    }
    return {name: str(fact) for name, fact in stated.items() if fact is not None}


def _labels(result: "Verification") -> list[str]:
    """What the report calls the forecast and each baseline: their own names, if forecasts are compared."""
    baselines = result.comparison.baselines
    rivalled = any(isinstance(baseline, ForecastSource) for baseline in baselines.values())
    names = [result.name if rivalled else "forecast"]
    for name, baseline in baselines.items():
        label = baseline if isinstance(baseline, str) else name
        names.append(f"{label} (baseline)" if label in names else label)
    plain = ("forecast", "baseline", "persistence", "climatology")
    return [name.capitalize() if name in plain else name.lstrip("_") for name in names]


def _prose(label: str) -> str:
    return {"Baseline": "the baseline", "Persistence": "persistence", "Climatology": "climatology"}.get(
        label, label
    )


def _usual_lead(result: "Verification", channel: int) -> int:
    """The index of the scored lead nearest three days."""
    return _nearest(result.leads, 72, result.counts[channel, :, 0] > 0)


def _nearest(leads: np.ndarray, hours: float, allowed: ArrayLike) -> int:
    return int(np.where(allowed, np.abs(leads / HOUR - hours), np.inf).argmin())


def _headlines(
    result: "Verification", scores: dict[str, dict[str, np.ndarray]], shown: dict[Channel, int]
) -> list[tuple[str, str]]:
    channel, index = next(iter(shown.items()))
    lead = _usual_lead(result, index)
    where = (
        f"{labels.title(channel).lower().replace('hpa', 'hPa')}, lead {format_duration(result.leads[lead])}"
    )
    errors = [(name, values["rmse"][index, lead]) for name, values in scores.items()]
    others = "; ".join(f"{_prose(name)}: {error:.4g}" for name, error in errors[1:] if np.isfinite(error))
    against = f" ({others})" * bool(others)
    headlines = [(f"{errors[0][1]:.4g} {labels.units(channel)}", f"RMSE of {where}{against}")]
    if not result.scorecard.empty:
        rival = _prose(errors[1][0])
        headlines.insert(0, (f"{result.share_won():.1%}", f"of targets beat {rival} on {_crps_name(result)}"))
    if "spread_skill" in (ours := next(iter(scores.values()))):
        ratio = ours["spread_skill"][index, lead]
        headlines.append((f"{ratio:.2f}", f"spread over skill for {where}; 1 is calibrated"))
    return headlines


def _crps_name(result: "Verification") -> str:
    return "CRPS" if max(result.comparison.members[:2]) > 1 else "MAE"


def _add_scorecards(report: Report, result: "Verification", rival: str) -> None:
    card, name = result.scorecard, _crps_name(result)
    card = card[card["metric"] == "crps"]
    titles = {(variables.lookup(c).long_name, c.level or 0): labels.title(c) for c in result.channels}
    hours = np.unique(card["lead_hours"])
    step = next((s for s in (6, 12, 24) if 0 < np.count_nonzero(hours % s == 0) <= _MOST_COLUMNS), None)
    if len(hours) > _MOST_COLUMNS:
        hours = hours[hours % step == 0] if step else hours[:: -(-len(hours) // _MOST_COLUMNS)]
    tables, summary = [], []
    for region, targets in card.groupby("region", sort=False):
        won, sure = targets["relative"] < 0, targets["significant"]
        shares = (won.mean(), (won & sure).mean(), (~won & sure).mean())
        tested = targets["low"].notna().any()
        texts = [f"{share:.1%}" if tested or not index else "–" for index, share in enumerate(shares)]
        summary.append([str(region).replace("_", " ").capitalize(), f"{len(targets):,}", *texts])
    rows: dict[str, dict[float, Cell]] = {}
    for target in card[card["region"] == "global"].fillna({"level": 0}).to_dict("records"):
        change, low, high = target["relative"], target["low"], target["high"]
        hint = f"{change:+.1%}" + (f" (95% interval {low:+.1%} to {high:+.1%})" if np.isfinite(low) else "")
        cell = Cell(f"{100 * change:+.0f}".replace("-", "−"), change, target["significant"], hint)
        rows.setdefault(titles[target["variable"], target["level"]], {})[target["lead_hours"]] = cell
    cells = [[title, *(row.get(hour, "") for hour in hours)] for title, row in rows.items()]
    tables.append(Table(["Lead (hours)", *(f"{hour:g}" for hour in hours)], cells, dense=True))
    tables.append(Table(["Region", "Targets", "Won", "Significantly better", "Significantly worse"], summary))
    days = significance.FEWEST_GROUPS * significance.BLOCK_HOURS // 24
    confidence = (
        "Underlined changes are significant at 95%, by a bootstrap over blocks of starts."
        if card["low"].notna().any()
        else f"Significance is not tested: that takes starts spread over about {days} days or more."
    )
    text = f"Change in {name} against {_prose(rival)}, in percent: blue is better, red is worse. {confidence}"
    report.add(
        "Scorecard", f"{text} A target is one variable at one level and lead; scorecard.csv has all.", *tables
    )


def _add_costs(
    report: Report,
    result: "Verification",
    scores: dict[str, dict[str, np.ndarray]],
    shown: dict[Channel, int],
) -> None:
    costs = result.costs.set_index("forecast")
    daily = costs["step_hours"].nunique() > 1 and costs["step_hours"].notna().all()
    column, per = ("evaluations_per_day", "day") if daily else ("network_evaluations", "step")
    names = dict(zip(result.sides, scores, strict=True))
    evaluations = {names[str(side)]: float(count) for side, count in costs[column].items()}
    panels, rows = {}, []
    for metric, title in ("rmse", "RMSE"), ("crps", "CRPS"):
        for channel, index in shown.items():
            lead = _nearest(
                result.leads, 24, np.isfinite([scores[n][metric][index] for n in evaluations]).all(0)
            )
            errors = {name: values[metric][index, lead] for name, values in scores.items()}
            where = f"{labels.title(channel)}, {format_duration(result.leads[lead])}"
            panels[where, f"{title}, {labels.units(channel)}".strip(", ")] = errors
            rows.append([where, title, *(f"{errors[name]:.4g}" for name in evaluations)])
    rows.insert(0, [f"Evaluations a {per}", "", *(f"{count:g}" for count in evaluations.values())])
    figure = curves.cost_points(evaluations, panels, f"Network evaluations a {per}", list(scores)[1])
    text = "What one member costs, and the error that it buys. Lower and further left is better."
    report.add("Error against cost", text, figure, Table(["", "", *evaluations], rows, labels=2))


def _add_ranks(report: Report, result: "Verification", names: list[str], shown: dict[Channel, int]) -> None:
    hours, scored = result.leads / HOUR, result.counts[..., 0].any(axis=0)
    choices = (scored & (hours >= 72) & (hours <= 168), scored & (hours > 0), scored)
    pooled = next(choice for choice in choices if choice.any())
    histograms = {
        labels.title(channel): {
            name: total[index, pooled, 0, len(sums.TERMS) :].sum(axis=0)
            for name, total in zip(names, result.sums, strict=True)
        }
        for channel, index in shown.items()
    }
    text = (
        f"Where the truth fell among the sorted members, at {describe_leads(result.leads[pooled])}. Flat is "
        "calibrated; a U is too little spread, a dome too much, and a slope is bias."
    )
    report.add("Rank histograms", text, curves.rank_histograms(histograms))


def _add_example(report: Report, result: "Verification", channels: list[Channel]) -> None:
    forecast, truth, grid = result.comparison.forecast, result.comparison.truth, result.comparison.grid
    figures = []
    for channel in channels if min(grid.shape) > 1 else ():
        lead = result.leads[_usual_lead(result, result.channels.index(channel))]
        for start in result.starts:
            observed = truth.read([channel], [start + lead], grid=grid, missing="nan")[0, 0]
            if not np.isfinite(observed).any():
                continue
            found = fields.summaries(
                forecast.read([channel], start, lead, grid=grid)[:, 0], observed, channel
            )
            if np.isfinite(found[fields.ERROR]).any():
                when = f"{format_duration(lead)} from {format_time(start)} UTC"
                maps = {name: fields.labelled(values, grid) for name, values in found.items()}
                figures.append(fields.FieldMaps(maps, channel, when).figure)
                break
    if figures:
        report.add("One forecast", "The first start that could be scored, beside what happened.", *figures)


def _numbers(result: "Verification", scores: dict[str, dict[str, np.ndarray]]) -> Table:
    hours = in_hours(result.leads)
    leads = np.flatnonzero(np.isin(hours, (hours[0], 24, 72, 120, 168, 240, hours[-1])))
    rows = [
        [labels.title(channel), labels.units(channel), name]
        + [f"{value:.4g}" if np.isfinite(value) else "" for value in values["rmse"][index, leads]]
        for index, channel in enumerate(result.channels)
        for name, values in scores.items()
        if np.isfinite(values["rmse"][index]).any()
    ]
    return Table(["Variable", "Units", "", *(f"{hour:g} h" for hour in hours[leads])], rows, labels=3)
