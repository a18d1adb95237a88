"""Copy a period from any source to a local Zarr store laid out for training.

The store has the statistics of its fields. If the command is interrupted, repeat it to resume.
"""

import argparse
from typing import TYPE_CHECKING

from aurora_jax.errors import UserError

if TYPE_CHECKING:
    from aurora_jax.channels import Channel
    from aurora_jax.data import Source
    from aurora_jax.grid import Grid


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        "--data",
        nargs="+",
        action="extend",
        required=True,
        metavar="SOURCE",
        help="files, folders, URLs or services; later ones fill the gaps of earlier ones",
    )
    parser.add_argument("--out", required=True, metavar="STORE.zarr")
    parser.add_argument("--period", metavar="START/END", help="both included (default, for files: all times)")
    parser.add_argument("--every", metavar="6h", help="keep only the times that are multiples of this")
    parser.add_argument(
        "--variables",
        nargs="+",
        metavar="2t,msl,z500",
        help="default: all in files, or Aurora 1.5's from a service; static fields are always kept",
    )
    parser.add_argument(
        "--resolution", type=float, metavar="DEGREES", help="regrid to this spacing, such as 1.5"
    )
    parser.add_argument(
        "--regrid",
        choices=("conservative", "bilinear"),
        help="the method (default: conservative, with --resolution)",
    )
    parser.add_argument("--member", type=int, metavar="N", help="which member to take from an ensemble")
    parser.add_argument("--overwrite", action="store_true", help="replace STORE.zarr")


def run(arguments: argparse.Namespace) -> None:
    import numpy as np

    from aurora_jax.console import say
    from aurora_jax.data import open_sources
    from aurora_jax.data.preparing import Selection, check_path, prepare
    from aurora_jax.data.store import seconds
    from aurora_jax.times import describe_times, parse_duration, parse_period

    period = parse_period(arguments.period) if arguments.period else None
    step = int(seconds(parse_duration(arguments.every or "1s")))
    regrid = arguments.regrid or ("conservative" if arguments.resolution is not None else None)
    source = open_sources(arguments.input, regrid=regrid)
    out = check_path(arguments.out, arguments.overwrite, source)
    if source.remote and not period:
        raise UserError(f"Say which times to fetch from {source.name}, as in --period 2020-01-01/2020-12-31.")
    if source.members and arguments.member not in source.members:
        raise UserError(f"{source.name} is an ensemble. Choose a member: --member {source.members[0]}.")

    channels, statics = _fields(source, arguments.variables)
    listed = source.times_of(channels)
    times = listed[(seconds(listed) % max(step, 1) == 0) & (period.contains(listed) if period else True)]
    if not len(times):
        raise UserError(
            f"No time fits --period and --every. With all of these variables, {source.name} has "
            f"{describe_times(listed)}. Change those, or choose fewer --variables."
        )
    grids = list(source.grids_of(channels))
    grid = source.grid if source.grid in grids else grids[0]
    grid = grid if arguments.resolution is None else _coarser(grid, arguments.resolution)
    selection = Selection(channels, statics, times, grid, arguments.member)
    say(
        f"Copying {len(channels)} fields and {len(statics)} static ones on {grid}, {describe_times(times)}: "
        f"{len(times) * selection.bytes_per_time / 1e9:,.2f} GB before compression."
    )
    offered = source.times[seconds(source.times) % max(step, 1) == 0]
    if incomplete := int(np.sum(period.contains(offered)) if period else len(offered)) - len(times):
        say(f"Leaving out {incomplete:,} times that lack some of those fields.")
    skipped = prepare(source, selection, out, arguments.overwrite, progress=True)
    if skipped:
        time, reason = next(iter(skipped.items()))
        say(f"Skipped {len(skipped):,} unusable times. The first is {time}: {reason}")
    say(f"Wrote {out} with {len(times) - len(skipped):,} times. Train on it with --data {out}")


def _fields(source: "Source", names: list[str] | None) -> tuple[list["Channel"], list[str]]:
    from aurora_jax import variables
    from aurora_jax.channels import Channel

    channels, statics = list(source.channels), list(source.statics)
    if source.remote:
        from aurora_jax.model.variants import V1_5

        statics = [name for name in statics if name in (*V1_5.static_vars, *variables.CLASSES)]
        channels = [channel for channel in V1_5.outputs if channel in channels] or channels
    if names:
        named = variables.select_channels(names, [*source.channels, *map(Channel, source.statics)])
        channels = [channel for channel in named if channel in source.channels]
        statics = list(
            dict.fromkeys([*statics, *(channel.name for channel in named if channel not in channels)])
        )
    if not channels:
        raise UserError(f"There is no field that varies in time to copy from {source.name}.")
    return channels, statics


def _coarser(grid: "Grid", degrees: float) -> "Grid":
    """The points of the global grid with that spacing, as far as the data reach.

    It has both poles, except that WeatherBench's and Swift's grids of 32, 64, 128… rows lie between them.
    """
    import numpy as np

    from aurora_jax.data.points import between_poles, unwrapped, wraps
    from aurora_jax.grid import TOLERANCE, Grid

    if not 0.01 <= degrees <= 90 or abs(180 / degrees - round(180 / degrees)) > 0.01:
        raise UserError(f"--resolution {degrees:g} must divide 180°, as 0.5, 1, 1.40625 and 2.5 do.")
    cells = round(180 / degrees)
    centred = cells >= 32 and cells.bit_count() == 1
    whole = between_poles(cells, 2 * cells) if centred else Grid.regular(cells + 1, 2 * cells)
    east = unwrapped(grid)[1]
    reach = np.abs(np.diff(grid.lat)).max(initial=0) * wraps(grid) + TOLERANCE
    north, south = (90 * np.sign(end) if abs(end) + reach >= 90 else end for end in grid.lat[[0, -1]])
    rows = (whole.lat <= north + TOLERANCE) & (whole.lat >= south - TOLERANCE)
    columns = ((whole.lon - east[0] + TOLERANCE) % 360 <= east[-1] - east[0] + 2 * TOLERANCE) | wraps(grid)
    if not (rows.any() and columns.any()):
        raise UserError(f"--resolution {degrees:g} leaves no point of {grid}. Choose a finer one.")
    return Grid.of(whole.lat[rows], whole.lon[columns])
