"""What one forecast may change in a model's configuration: Aurora's levels, and Swift's step and sampler."""

import numbers

from aurora_jax import variables
from aurora_jax.channels import Channel, published_statistics
from aurora_jax.checkpoints.folder import ModelDescription
from aurora_jax.data import Source
from aurora_jax.errors import UserError
from aurora_jax.forecast.options import Options
from aurora_jax.model import VARIANTS, Config
from aurora_jax.swift import SwiftConfig, residual_key
from aurora_jax.swift.config import MOST_SAMPLER_STEPS
from aurora_jax.times import HOUR, parse_duration

_POLLUTANTS = {c.name for c in {*VARIANTS["air-pollution"].inputs} - {*VARIANTS["pretrained"].inputs}}


def configure(
    stored: ModelDescription, source: Source, options: Options
) -> tuple[Config | SwiftConfig, list[str]]:
    """The configuration to run, and what stands in its way that belongs in one message with the input's."""
    config = stored.config
    hours = config.timestep_hours if options.step is None else float(parse_duration(options.step) / HOUR)
    if isinstance(config, SwiftConfig):
        return _sampled(stored, hours, options), []
    if hours != config.timestep_hours:
        raise UserError(
            f"This model makes steps of {config.timestep_hours:g} h, and only Swift has a choice. Leave out "
            "--step; --every sets the time between outputs."
        )
    for name, value in ("--sampler-steps", options.sampler_steps), ("--guidance", options.guidance):
        if value is not None:
            raise UserError(
                f"{name} is for Swift. This model is an Aurora, which has no sampler: leave it out."
            )
    _check_units(stored)
    levels = _levels_in(source, stored)
    if not levels or set(config.levels) <= set(levels):
        return config, []
    if options.any_grid:
        return config.replace(levels=levels), []
    return config, ["To run on the input's levels, which the weights never saw, pass --any-grid."]


def _sampled(stored: ModelDescription[SwiftConfig], hours: float, options: Options) -> SwiftConfig:
    config = stored.config
    steps = config.sampler_steps if options.sampler_steps is None else options.sampler_steps
    guidance = config.guidance if options.guidance is None else options.guidance
    if options.any_grid:
        raise UserError(
            f"Swift's weights are tied to their levels and to {stored.grid}, so --any-grid cannot work. "
            "Pass --regrid conservative instead."
        )
    if not isinstance(steps, numbers.Integral) or not 1 <= int(steps) <= MOST_SAMPLER_STEPS:
        raise UserError(
            f"--sampler-steps must be a whole number from 1 to {MOST_SAMPLER_STEPS}, not {steps!r}."
        )
    if not isinstance(guidance, numbers.Real) or not 0 <= float(guidance) < float("inf"):
        raise UserError(f"--guidance must be a number from 0 up, such as 1.5, not {guidance!r}.")
    config = config.replace(timestep_hours=hours, sampler_steps=int(steps), guidance=float(guidance))
    if residual_key(config.channels[0], hours) not in stored.statistics:
        raise UserError(
            f"This model was converted without normalize_diff_std_{hours:g}.npz, which steps of {hours:g} h "
            "need. Choose another --step, or convert it again with that file in the --statistics folder."
        )
    return config


def _check_units(stored: ModelDescription[Config]) -> None:
    """Pollutants are often trained on in µg m-3 or ppb, and the readers bring them to SI."""
    for channel in stored.config.inputs:
        location, scale = stored.statistics.get(channel.key, (0, 0))
        variable = variables.lookup(channel)
        if variable.name in _POLLUTANTS and abs(location) + scale > variable.plausible[1]:
            raise UserError(
                f"This model's statistics of {channel} (location {location:g}, scale {scale:g}) are not in "
                f"{variable.units}, in which input is read. Convert them to that in its model.json, under "
                f'"statistics": "{channel.key}".'
            )


def _levels_in(source: Source, stored: ModelDescription[Config]) -> tuple[float, ...]:
    """The levels on which the input has every atmospheric variable, and the model statistics for them."""
    config, known = stored.config, {**published_statistics(), **stored.statistics}
    names, held = {c.name for c in config.inputs if c.level is not None}, set(source.channels)
    return tuple(
        level
        for level in sorted({c.level for c in held if c.name in names and c.level is not None})
        if level in (config.level_condition or [level])
        and all(Channel(name, level) in held for name in names)
        and all(Channel(name, level).key in known for name in config.atmos_vars)
    )
