"""Forecast from weather files or a public service.

An interrupted forecast goes on from its last finished member when the same command is run again.
"""

import argparse
import dataclasses

from aurora_jax.cli._reports import accept_negative_values

TO_SAVE_MEMORY = (
    "Finished members are kept. Try --batch 1 or --precision bfloat16, or split each member over two devices "
    "with --mesh 1x1x2."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a converted folder, a training run, or a name: v1.5-ens, swift...")
    add(
        "--input",
        required=True,
        nargs="+",
        action="extend",
        metavar="SOURCE",
        help="netCDF, GRIB or Zarr files, folders, globs or URLs, or a service such as ecmwf-open-data",
    )
    add(
        "--init",
        required=True,
        nargs="+",
        metavar="TIME",
        help="2024-09-24T00 (UTC), several such, START/END/STEP, or latest",
    )
    add("--lead", required=True, metavar="DURATION", help="how far to forecast, such as 240h or 10d")
    add("--out", required=True, metavar="FORECAST", help="NAME.zarr, NAME.nc, or NAME.csv with --points")
    add("--overwrite", action="store_true", help="replace FORECAST once the new one is whole")

    add = parser.add_argument_group("ensembles").add_argument
    add("--members", type=int, metavar="N", help="the number of members (default: 1)")
    add("--member-ids", nargs="+", metavar="LIST", help="particular members, such as 5,7 or 0-9")
    add("--seed", type=int, default=0, metavar="N", help="of the noise (default: 0)")
    add("--noise", metavar="FILE.npy", help="your own draws, (draw, member, token, feature), as upstream's")
    add("--batch", type=int, metavar="N", help="members on a device at once (default: 1; Swift, up to 12)")

    add = parser.add_argument_group("Swift's sampler (default: as the model's folder says)").add_argument
    add("--step", metavar="DURATION", help="the length of a step: 6h, 12h or 24h")
    add("--sampler-steps", type=int, metavar="N", help="N consistency steps, or 2N − 1 diffusion evaluations")
    add("--guidance", type=float, metavar="WEIGHT", help="classifier-free guidance; 1 is none")

    def listing(name: str, metavar: str, help: str) -> None:
        add(name, nargs="+", action="extend", metavar=metavar, help=help)

    add = parser.add_argument_group("what to save").add_argument
    add(
        "--every", metavar="DURATION", help="the time between outputs, such as 1h (default: the model's step)"
    )
    listing("--variables", "NAMES", "such as 2t,msl,z500,tp_24h, or surface (default: all)")
    listing("--levels", "HPA", "such as 500,850 (default: all)")
    listing("--totals", "WINDOWS", "such as 6h,24h: also sum each one-hour accumulation over these")
    add("--region", help="a name such as europe, or SOUTH,NORTH,WEST,EAST")
    listing("--points", "POINT", "NAME=LATITUDE,LONGITUDE, or a CSV file with those three columns")
    listing("--statistics", "NAMES", "in place of members: mean, spread, min, median, max, q10, q90...")
    listing("--above", "NAME=VALUE", "in place of members: the share above 2t=30C or tp_24h=20mm")
    listing("--below", "NAME=VALUE", "likewise, the share below")
    add("--raw", action="store_true", help="do not hold fractions to 0..1 and amounts to at least 0")
    add("--best-track", metavar="FILE", help="follow this IBTrACS file's storms while the forecast runs")
    add("--tracks", metavar="FILE.csv", help="where those tracks go (default: NAME.tracks.csv)")

    add = parser.add_argument_group("grids and devices").add_argument
    add("--regrid", choices=("conservative", "bilinear"), help="bring the input to the model's grid")
    add("--any-grid", action="store_true", help="run on the input's grid and levels, not the trained ones")
    add(
        "--precision",
        choices=("float32", "float16", "bfloat16"),
        help="of matrix products (default: float32 on a CPU; on a GPU float16, or for Swift bfloat16)",
    )
    add("--mesh", metavar="DxFxS", help="run D × F members at once, each with its longitudes over S devices")
    accept_negative_values(parser)


def run(arguments: argparse.Namespace) -> None:
    from aurora_jax.forecast.forecaster import load
    from aurora_jax.forecast.options import Options

    load(arguments.model, precision=arguments.precision, mesh=arguments.mesh).save(
        arguments.out,
        arguments.input,
        " ".join(arguments.init),
        arguments.lead,
        overwrite=arguments.overwrite,
        progress=True,
        **{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Options)},
    )
