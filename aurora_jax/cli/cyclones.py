"""Track tropical cyclones through forecasts, score the tracks, and write tracks.csv and report.html."""

import argparse

from aurora_jax.cli._reports import add_report_arguments, conclude


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "forecasts",
        nargs="+",
        metavar="FORECAST",
        help="forecasts to compare, or CSV files of their tracks; NAME=FORECAST names one",
    )
    parser.add_argument("--best-track", required=True, metavar="FILE", help="IBTrACS, as CSV or netCDF")
    parser.add_argument(
        "--baseline",
        nargs="+",
        action="extend",
        metavar="FORECAST",
        help="what errors are relative to (default: the last FORECAST)",
    )
    parser.add_argument(
        "--storm",
        action="append",
        default=[],
        metavar="NAME",
        help="only this storm, by SID or name; may be repeated",
    )
    parser.add_argument(
        "--subsample",
        type=int,
        metavar="N",
        help="also rank among N members drawn at random (default: the size of the smallest ensemble)",
    )
    add_report_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from aurora_jax.verify.cyclones.evaluation import TrackScores, cyclones
    from aurora_jax.verify.cyclones.track_report import facts
    from aurora_jax.verify.naming import named

    inputs = [*named(arguments.forecasts).values(), *(arguments.baseline or ()), arguments.best_track]
    with TrackScores.claim(arguments.out, arguments.overwrite, inputs) as scratch:
        result = cyclones(
            arguments.forecasts,
            arguments.best_track,
            arguments.baseline,
            storms=arguments.storm,
            init=arguments.init,
            subsample=arguments.subsample,
            scheduler=arguments.scheduler,
            progress=True,
        )
        result.fill(scratch)
    conclude(facts(result), result.notes, arguments.out)
