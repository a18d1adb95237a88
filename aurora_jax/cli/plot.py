"""Draw one variable of a forecast: a map, animation, plume, Hovmöller diagram, spectrum, seasons or drift."""

import argparse
from pathlib import Path

from aurora_jax import outputs
from aurora_jax.cli._reports import accept_negative_values
from aurora_jax.console import say
from aurora_jax.errors import UserError

KINDS = ("map", "animation", "plume", "hovmoller", "spectrum", "seasonal", "drift")
_STILL_FORMATS = ("png", "pdf", "svg", "jpg", "jpeg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("forecast", nargs="+", metavar="FORECAST", help="a forecast's files, or analyses")
    parser.add_argument("--variable", required=True, metavar="NAME", help="such as 2t, msl or z500")
    parser.add_argument(
        "--out", required=True, type=Path, metavar="FILE", help=".png, .pdf, .svg, .jpg or .gif"
    )
    parser.add_argument(
        "--kind",
        choices=KINDS,
        type=lambda text: text.lower().replace("ö", "o"),
        help="default: an animation for a .gif, a plume with --at, else a map",
    )
    parser.add_argument("--init", metavar="TIME", help="the start (default: the first)")
    parser.add_argument(
        "--lead",
        metavar="LEADS",
        help="such as 72h, 24h,120h or 48h/72h; a map shows their mean (default: the last for a map, else "
        "all)",
    )
    parser.add_argument("--member", type=int, metavar="N", help="one member instead of the ensemble")
    parser.add_argument("--region", help="a name such as europe, or SOUTH,NORTH,WEST,EAST")
    parser.add_argument("--at", metavar="LAT,LON", help="the place of a plume, such as 51.5N,0.1W")
    parser.add_argument(
        "--truth", nargs="+", action="extend", metavar="SOURCE", help="analyses to draw beside the forecast"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace FILE")
    accept_negative_values(parser)


def run(arguments: argparse.Namespace) -> None:
    suffix = arguments.out.suffix.lower().lstrip(".")
    kind = arguments.kind or ("animation" if suffix == "gif" else "plume" if arguments.at else "map")
    formats = ("gif",) if kind == "animation" else _STILL_FORMATS
    if suffix not in formats:
        raise UserError(
            f"The {kind} cannot be saved as {arguments.out.name}. End the name in .{', .'.join(formats)}."
        )
    if (kind == "plume") != bool(arguments.at):
        raise UserError(
            "A plume, and only a plume, is drawn --at a place, such as 51.5N,0.1W. Others take --region."
        )
    if arguments.out.is_dir():
        raise UserError(f"{arguments.out} is a folder. Give --out the name of a file.")
    outputs.check_free(arguments.out, arguments.overwrite)

    from aurora_jax.verify import plots

    view = plots.View.open(
        arguments.forecast,
        arguments.variable,
        truth=arguments.truth,
        init=arguments.init,
        leads=arguments.lead,
        member=arguments.member,
        region=arguments.region,
        progress=True,
    )
    stills = {
        "map": plots.field_map,
        "plume": lambda view: plots.plume(view, arguments.at),
        "hovmoller": plots.hovmoller,
        "spectrum": plots.spectrum,
        "seasonal": plots.seasonal_cycle,
        "drift": plots.drift,
    }
    with outputs.staged(arguments.out, arguments.overwrite) as partial:
        if kind == "animation":
            plots.animate(view, partial)
        else:
            stills[kind](view).savefig(partial, format=suffix)
    say(f"Wrote {arguments.out}")
