"""Score daily maximum and minimum temperatures on extreme days, and write events.csv and report.html."""

import argparse

from aurora_jax.cli._reports import add_report_arguments, add_truth_arguments, conclude


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "forecasts", nargs="+", metavar="FORECAST", help="forecasts to compare; NAME=FORECAST names one"
    )
    parser.add_argument(
        "--climatology",
        required=True,
        nargs="+",
        action="extend",
        metavar="SOURCE",
        help="a record of past weather, or the climatology.nc of an earlier run",
    )
    add_truth_arguments(parser)
    parser.add_argument(
        "--baseline",
        nargs="+",
        action="extend",
        metavar="FORECAST",
        help="what errors are relative to: a forecast or `persistence` (default: the last FORECAST)",
    )
    parser.add_argument("--variable", default="2t", metavar="NAME", help="default: 2t")
    parser.add_argument(
        "--leads",
        metavar="LEADS",
        help="one day's leads (default: 126h,132h,138h,144h, or the last day before)",
    )
    add_report_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from aurora_jax.verify.extremes.evaluation import ExtremeScores, extremes
    from aurora_jax.verify.extremes.extremes_report import facts

    with ExtremeScores.claim(
        arguments.out, arguments.overwrite, [*arguments.climatology, *arguments.truth]
    ) as scratch:
        result = extremes(
            arguments.forecasts,
            arguments.truth,
            arguments.climatology,
            arguments.baseline,
            climatology_period=arguments.climatology_period,
            variable=arguments.variable,
            leads=arguments.leads,
            init=arguments.init,
            regrid=arguments.regrid,
            scheduler=arguments.scheduler,
            progress=True,
        )
        result.fill(scratch)
    conclude(facts(result), result.notes, arguments.out)
