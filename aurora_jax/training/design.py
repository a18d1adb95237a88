"""The model that a run trains: its architecture, grid, static fields and normalisation."""

from collections.abc import Callable, Sequence

import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel, published_statistics
from aurora_jax.checkpoints.folder import ModelDescription
from aurora_jax.data import Source
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.model import Config
from aurora_jax.model.config import INSOLATION
from aurora_jax.model.variants import V1_5
from aurora_jax.training import growing, sizes, statistics
from aurora_jax.training.settings import Settings
from aurora_jax.training.stages import Stage

Say = Callable[[str], None]


def new_architecture(source: Source, settings: Settings) -> Config:
    """For `--size`: on all the data's fields, or those of `--variables`. Static fields are all kept."""
    channels, static = list(source.channels), [*map(Channel, source.statics)]
    if settings.variables:
        named = variables.select_channels([*settings.variables, *settings.add_variables], channels + static)
        channels = [channel for channel in channels if channel in named]
    if not channels:
        raise UserError(f"No field to train on varies in time. Check {source.name} and --variables.")
    unread = _names(settings.output_only, channels)
    config = sizes.with_fields(sizes.SIZES[str(settings.size)], channels, source.statics, unread)
    config = sizes.fitted(config, source.grid, source.times_of(config.inputs), settings)
    return for_objective(config, settings)


def grown_architecture(
    start: ModelDescription, source: Source, stage: Stage, settings: Settings, say: Say
) -> Config:
    """For `--from`: the model with what the stage and `--add-variables` bring."""
    config = start.config
    if stage.adds_variables:
        held = (
            *source.statics,
            *(start.static_fields if settings.regrid or _shared_grid(start, source) else ()),
        )
        surface = [name for name in V1_5.surf_vars if name == INSOLATION or Channel(name) in source.channels]
        static = [name for name in V1_5.static_vars if name in held or _classes_of(name) in held]
        config = growing.with_variables(config, surface, (), static)
        lacking = [
            n for n in V1_5.surf_vars + V1_5.static_vars if n not in config.surf_vars + config.static_vars
        ]
        if lacking:
            say(
                f"The data lacks these variables of version 1.5, so they are not added: {', '.join(lacking)}."
            )
    available = [*source.channels, *map(Channel, source.statics)]
    added = variables.select_channels(settings.add_variables, available) if settings.add_variables else []
    config = growing.with_variables(
        config,
        [c.name for c in added if c.level is None and c.name not in source.statics],
        list(dict.fromkeys(c.name for c in added if c.level is not None)),
        [c.name for c in added if c.level is None and c.name in source.statics],
        _names(settings.output_only, available),
    )
    return for_objective(config, settings)


def for_objective(config: Config, settings: Settings) -> Config:
    """Add the noise and the lead times that the loss needs."""
    if config.stochastic and settings.members == 1:
        raise UserError(
            "The model has noise, which training one member would teach it to ignore. "
            "Use stage2, stage2a or stage2b, or pass --members 2."
        )
    if set(settings.leads) - {config.timestep_hours}:
        config = growing.with_variable_leads(config)
    return config.replace(stochastic=settings.members > 1, drop_path=settings.drop_path)


def training_grid(start: ModelDescription | None, source: Source, settings: Settings) -> Grid:
    """The data's, unless it is to be regridded. Parameters fit any grid that whole patches cover."""
    if start is None:
        return source.grid
    return start.grid if settings.regrid else _shared_grid(start, source) or source.grid


def describe(
    config: Config,
    grid: Grid,
    start: ModelDescription | None,
    source: Source,
    times: np.ndarray,
    settings: Settings,
) -> ModelDescription:
    """Gather the static fields and the statistics. What the starting model has, it keeps.

    Version 1.5's variables get their published statistics when a stage adds them. All others are measured at
    the training `times`.
    """
    known = (
        {c.key: start.statistics[c.key] for c in _all(start.config)} if start else {INSOLATION: (0.0, 1.0)}
    )
    if start:
        named = (
            variables.select_channels(settings.add_variables, _all(config)) if settings.add_variables else []
        )
        published = published_statistics()
        added = (name for name in V1_5.surf_vars + V1_5.static_vars if Channel(name) not in named)
        known = {name: published[name] for name in added} | known
    on_grid = start and (settings.regrid or _shared_grid(start, source))
    held = (
        {name: field[: grid.shape[0]] for name, field in start.static_fields.items()}
        if start and on_grid
        else {}
    )
    fields = {}
    for name in config.static_vars:
        if name in held:
            fields[name] = held[name]
        elif (mask := variables.split_mask(name)) and mask[0] in held:
            fields[name] = (np.rint(held[mask[0]]) == mask[1]).astype(np.float32)
        elif not settings.data:  # The simulated planet is the same everywhere.
            fields[name] = np.full(grid.shape, known[name][0], np.float32)
    if wanted := [name for name in config.static_vars if name not in fields]:
        fields |= dict(zip(wanted, source.read_static(wanted, grid=grid), strict=True))

    known |= statistics.of_static_fields({name: field for name, field in fields.items() if name not in known})
    unknown = [channel for channel in config.outputs if channel.key not in known]
    known |= statistics.measure(source, unknown, times, config.log_scaled_vars)
    return ModelDescription(
        config, {channel.key: known[channel.key] for channel in _all(config)}, grid, fields
    )


def _all(config: Config) -> list[Channel]:
    return list(dict.fromkeys([*map(Channel, config.surf_vars + config.static_vars), *config.outputs]))


def _shared_grid(start: ModelDescription, source: Source) -> Grid | None:
    """The model's grid or the data's, whichever lacks the southernmost row, if that is all they differ by."""
    size = start.config.patch_size
    if source.grid.shape[1] != start.grid.shape[1] or not start.grid.cropped(size).matches(
        source.grid.cropped(size)
    ):
        return None
    return min(start.grid, source.grid, key=lambda grid: grid.shape)


def _classes_of(name: str) -> str | None:
    mask = variables.split_mask(name)
    return mask[0] if mask else None


def _names(typed: Sequence[str], available: Sequence[Channel]) -> list[str]:
    return list(dict.fromkeys(c.name for c in variables.select_channels(typed, available))) if typed else []
