"""The options and the closing words that `verify`, `cyclones`, `extremes` and `plot` share."""

import argparse
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from aurora_jax.console import say


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", required=True, type=Path, metavar="FOLDER", help="where the report goes")
    parser.add_argument(
        "--init", metavar="TIMES", help="only these starts: TIME,..., START/END or START/END/STEP"
    )
    parser.add_argument("--scheduler", metavar="ADDRESS", help="work on this Dask cluster: tcp://HOST:8786")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier report in FOLDER")


def add_truth_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--truth", required=True, nargs="+", action="extend", metavar="SOURCE", help="analyses or reanalysis"
    )
    parser.add_argument(
        "--climatology-period",
        metavar="START/END",
        help="the part of a record to use (default: 1991/2020 if it has those years, else all of it)",
    )
    parser.add_argument(
        "--regrid",
        choices=["conservative", "bilinear"],
        help="bring grids whose points do not line up onto the coarsest of them",
    )


def accept_negative_values(parser: argparse.ArgumentParser) -> None:
    """Let `--region -45,-10,110,180` through, which argparse before Python 3.14 takes for an option."""
    parser._negative_number_matcher = re.compile(r"-\.?\d")


def conclude(facts: Mapping[str, str], remarks: Iterable[str], folder: Path) -> None:
    for line in (
        *(f"{name}: {fact}" for name, fact in facts.items()),
        *remarks,
        f"Wrote {folder / 'report.html'}",
    ):
        say(line)
