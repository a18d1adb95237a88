"""Say what a model needs, what a source offers, and what is missing between them.

With both, the exit status is 1 if a forecast could not start. With neither, the services are listed.
"""

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING

from aurora_jax.errors import UserError

if TYPE_CHECKING:
    from aurora_jax.checkpoints.folder import ModelDescription
    from aurora_jax.data import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="*", metavar="SOURCE", help="files, folders, URLs or services")
    parser.add_argument("--input", nargs="+", action="extend", default=[], metavar="SOURCE", help="the same")
    parser.add_argument(
        "--model", metavar="MODEL", help="a model's folder, or a published name (not downloaded)"
    )
    parser.add_argument("--init", metavar="TIME", help="the starts to check (default: latest)")


def run(arguments: argparse.Namespace) -> int:
    from pathlib import Path

    from aurora_jax.data.services import SERVICES

    names, model = [*arguments.sources, *arguments.input], arguments.model
    if folders := [name for name in arguments.sources if not model and (Path(name) / "model.json").is_file()]:
        names.remove(model := folders[0])
    if arguments.init and not (names and model):
        raise UserError("--init checks a source against a model. Give --model and --input too.")
    if not names and not model:
        print("Services that can be named as a SOURCE:")
        for name, service in SERVICES.items():
            print(f"  {name:35}{service.summary}")
        return 0

    from aurora_jax.data import open_sources

    stored = _description(model) if model else None
    if stored:
        _print(f"Model {model}", _describe_model(stored))
    sources = [open_sources(name) for name in names] if len(names) <= 8 else [open_sources(names)]
    for source in sources:
        _print(f"Source {source.name}", _describe_source(source))
    return _compare(stored, sources, arguments.init) if stored and sources else 0


def _print(title: str, rows: Iterator[tuple[str, object]]) -> None:
    import textwrap

    print(title)
    for label, text in rows:
        print(textwrap.fill(str(text), 110, initial_indent=f"  {label:15}", subsequent_indent=" " * 17))


def _description(model: str) -> "ModelDescription":
    """A folder's, or a published model's as far as it is known without a download."""
    from pathlib import Path

    import numpy as np

    from aurora_jax.checkpoints.folder import ModelDescription, open_model
    from aurora_jax.checkpoints.published import SWIFT_CHECKPOINTS
    from aurora_jax.data.points import between_poles
    from aurora_jax.grid import Grid
    from aurora_jax.model.variants import GRID_SHAPES, VARIANTS
    from aurora_jax.swift import SwiftConfig, residual_key

    name = "" if Path(model).exists() else model.lower()
    if name in VARIANTS:
        grid = Grid.regular(*GRID_SHAPES[name])
        carried = dict.fromkeys(VARIANTS[name].static_vars, np.broadcast_to(0.0, grid.shape))
        return ModelDescription(VARIANTS[name], {}, grid, carried)
    if name in SWIFT_CHECKPOINTS:
        config = SwiftConfig()
        keys = (*config.forcings, *(residual_key(c, config.timestep_hours) for c in config.channels))
        grid = between_poles(*config.grid_shape)
        carried = dict.fromkeys(config.static_vars, np.broadcast_to(0.0, grid.shape))
        return ModelDescription(
            config, dict.fromkeys(keys, (0.0, 1.0)), grid, carried, {"regrid": "conservative"}
        )
    return open_model(model)


def _describe_model(stored: "ModelDescription") -> Iterator[tuple[str, object]]:
    from aurora_jax.swift import SwiftConfig
    from aurora_jax.variables import describe_channels

    config = stored.config
    yield "grid", stored.grid
    yield "needs", describe_channels(config.inputs)
    if isinstance(config, SwiftConfig):
        yield "at", f"the start alone, for steps of {', '.join(f'{hours:g}h' for hours in config.step_hours)}"
    else:
        yield (
            "at",
            f"{config.max_history_size} times, {config.timestep_hours:g}h apart, the last being the start",
        )
    if config.static_vars:
        lacking = [name for name in config.static_vars if name not in stored.static_fields]
        yield "static fields", f"needs {', '.join(lacking)}" if lacking else "carries all of its own"
    if extra := [channel for channel in config.outputs if channel not in config.inputs]:
        yield "also predicts", describe_channels(extra)


def _describe_source(source: "Source") -> Iterator[tuple[str, object]]:
    from aurora_jax.data.gaps import describe_members
    from aurora_jax.times import describe_times
    from aurora_jax.variables import describe_channels

    for grid, channels in source.grids_of(source.channels).items():
        yield "grid", grid
        if channels:
            yield "fields", describe_channels(channels)
    if source.channels:
        yield "valid times", describe_times(source.times) if len(source.times) else "any: it is a climatology"
    if source.members:
        yield "members", describe_members(source.members)
    if source.statics:
        yield "static fields", ", ".join(source.statics)
    for note in source.notes[:20]:
        yield "note", note


def _compare(stored: "ModelDescription", sources: list["Source"], init: str | None) -> int:
    """Make the checks with which a forecast begins."""
    from aurora_jax.channels import Channel
    from aurora_jax.forecast.options import Options
    from aurora_jax.forecast.starts import find_starts, open_input
    from aurora_jax.kernels.compute import Compute
    from aurora_jax.times import describe_times
    from aurora_jax.variables import describe_channels

    source = open_input(stored, sources)
    try:
        starts = find_starts(
            stored, Compute(), source, init or "latest", Options(members=len(source.members) or 1)
        )
    except UserError as error:
        print(error)
        return 1
    print(f"Nothing is missing for {describe_times(starts.times)}.")
    origins = starts.origins()
    groups: dict[str, list[Channel]] = {}
    for channel in (*starts.model.inputs, *map(Channel, starts.lacking_static)):
        names = origins[channel.key]
        groups.setdefault(", ".join(names[:3]) + ", …" * (len(names) > 3), []).append(channel)
    _print("Fields by origin", (("from", f"{names}: {describe_channels(c)}") for names, c in groups.items()))
    return 0
