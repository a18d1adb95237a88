"""Say what a model needs, what a source offers, and what is missing between them.

With both, the exit status is 1 if a forecast could not start. With neither, the services are listed.
"""

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from aurora_jax.errors import UserError

if TYPE_CHECKING:
    from aurora_jax.data import Source
    from aurora_jax.grid import Grid
    from aurora_jax.model import Config


class _Needs(NamedTuple):
    config: "Config"
    grid: "Grid"
    statics: list[str]
    """Those that the model does not carry."""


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

    needs = _needs(model) if model else None
    if needs:
        _print(f"Model {model}", _describe_model(needs))
    sources = [open_sources(name) for name in names] if len(names) <= 8 else [open_sources(names)]
    for source in sources:
        _print(f"Source {source.name}", _describe_source(source))
    return _compare(needs, open_sources(sources), arguments.init) if needs and sources else 0


def _print(title: str, rows: Iterator[tuple[str, object]]) -> None:
    import textwrap

    print(title)
    for label, text in rows:
        print(textwrap.fill(str(text), 110, initial_indent=f"  {label:15}", subsequent_indent=" " * 17))


def _needs(model: str) -> _Needs:
    from pathlib import Path

    from aurora_jax.checkpoints.folder import open_model
    from aurora_jax.grid import Grid
    from aurora_jax.model.variants import VARIANTS

    if model.lower() in VARIANTS and not Path(model).exists():
        return _Needs(VARIANTS[model.lower()], Grid.regular(721, 1440), [])
    stored = open_model(model)
    return _Needs(
        stored.config, stored.grid, [n for n in stored.config.static_vars if n not in stored.static_fields]
    )


def _describe_model(needs: _Needs) -> Iterator[tuple[str, object]]:
    from aurora_jax.variables import describe_channels

    config = needs.config
    yield "grid", needs.grid
    yield "needs", describe_channels(config.inputs)
    yield "at", f"{config.max_history_size} times, {config.timestep_hours:g}h apart, the last being the start"
    if config.static_vars:
        yield (
            "static fields",
            f"needs {', '.join(needs.statics)}" if needs.statics else "carries all of its own",
        )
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


def _compare(needs: _Needs, source: "Source", init: str | None) -> int:
    import numpy as np

    from aurora_jax.forecast.starts import is_cropped_to
    from aurora_jax.times import describe_times, parse_duration, parse_times

    config, channels = needs.config, needs.config.inputs
    history = np.arange(1 - config.max_history_size, 1) * parse_duration(f"{config.timestep_hours}h")
    starts = None if (init or "latest").lower() == "latest" else parse_times(str(init))
    problems = []
    patch = config.patch_size
    if not is_cropped_to(source.grid, needs.grid.cropped(patch)):
        problems.append(
            f"The model was trained on {needs.grid}, and the source is on {source.grid}. Forecast with "
            "--regrid conservative, --regrid bilinear or --any-grid."
        )
    try:
        if starts is None:
            starts = np.array([source.latest(channels, history, fall_back=True)])
        times = starts[:, None] + history
        grid = source.grid if problems else needs.grid.cropped(patch)
        source.check(channels, times, source.members, statics=needs.statics, grid=grid)
    except UserError as error:
        problems.insert(0, str(error))
    if problems or starts is None:
        print("\n".join(problems))
        return 1
    print(f"Nothing is missing for {describe_times(starts)}.")
    origins = source.origins(channels, times, next(iter(source.members), None), statics=needs.statics)
    _print("Fields by origin", _by_origin(origins, needs))
    return 0


def _by_origin(origins: dict[str, list[str]], needs: _Needs) -> Iterator[tuple[str, object]]:
    from aurora_jax.channels import Channel
    from aurora_jax.variables import describe_channels

    groups: dict[str, list[Channel]] = {}
    for channel in (*needs.config.inputs, *map(Channel, needs.statics)):
        names = origins[channel.key]
        groups.setdefault(", ".join(names[:3]) + ", …" * (len(names) > 3), []).append(channel)
    for names_text, channels in groups.items():
        yield "from", f"{names_text}: {describe_channels(channels)}"
