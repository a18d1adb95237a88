"""Score a forecast against the truth, and write scores.csv and report.html."""

import argparse

from aurora_jax.cli._reports import (
    accept_negative_values,
    add_report_arguments,
    add_truth_arguments,
    conclude,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "forecast", nargs="+", metavar="FORECAST", help="one forecast's files: WeatherBench layout or GRIB"
    )
    add_truth_arguments(parser)
    parser.add_argument(
        "--baseline",
        nargs="+",
        action="append",
        metavar="FORECAST",
        help="another forecast, `persistence` or `climatology`; may be repeated",
    )
    parser.add_argument(
        "--climatology",
        nargs="+",
        action="extend",
        metavar="SOURCE",
        help="a climatology, or a record to average; adds the anomaly correlation",
    )
    parser.add_argument(
        "--variables", metavar="NAMES", help="such as 2t,msl,z500 (default: all that both have)"
    )
    parser.add_argument("--leads", metavar="LEADS", help="such as 24h,72h or 12h/240h (default: all)")
    parser.add_argument(
        "--region",
        action="append",
        default=[],
        help="one more region: a name such as europe, or NAME=SOUTH,NORTH,WEST,EAST; may be repeated",
    )
    add_report_arguments(parser)
    accept_negative_values(parser)


def run(arguments: argparse.Namespace) -> None:
    from aurora_jax.verify.naming import named
    from aurora_jax.verify.verification import Verification, verify
    from aurora_jax.verify.verification_report import facts, summary

    with Verification.claim(arguments.out, arguments.overwrite) as scratch:
        result = verify(
            arguments.forecast,
            arguments.truth,
            named(arguments.baseline or {}),
            climatology=arguments.climatology,
            climatology_period=arguments.climatology_period,
            variables=arguments.variables,
            regions=arguments.region,
            init=arguments.init,
            leads=arguments.leads,
            regrid=arguments.regrid,
            scheduler=arguments.scheduler,
            progress=True,
        )
        result.fill(scratch)
    conclude(facts(result), [*result.notes, *summary(result)], arguments.out)
