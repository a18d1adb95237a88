"""Swift as training sees it. `design.Family` explains each public function."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel, Statistics
from aurora_jax.checkpoints.folder import ModelDescription
from aurora_jax.data import Source
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.model import Params
from aurora_jax.swift import Swift, SwiftConfig, objectives, residual_key, solar
from aurora_jax.swift.config import SOLAR
from aurora_jax.times import HOUR, format_hours
from aurora_jax.training import design as shared
from aurora_jax.training import statistics
from aurora_jax.training.design import Brief, Say
from aurora_jax.training.objective import Objective
from aurora_jax.training.samples import Sample, pairs
from aurora_jax.training.settings import Settings
from aurora_jax.training.swift import scratch, sizes
from aurora_jax.training.swift.growing import grow as grow
from aurora_jax.training.swift.growing import renewed as renewed
from aurora_jax.training.swift.objectives import FineTuning, Pretraining
from aurora_jax.training.swift.sizes import suited_settings as suited_settings

PUBLISHED = SwiftConfig()
HEUN_STEPS = 20


def design(brief: Brief, source: Source, say: Say) -> tuple[SwiftConfig, Grid]:
    settings, pattern = brief.settings, brief.pattern
    if pattern is None:
        grid = sizes.grid_for(settings, source.grid)
        config = sizes.fitted(settings, *_fields(source, settings), grid)
    else:
        if not (settings.regrid or shared.shared_grid(pattern, source)):
            raise UserError(
                f"Swift's weights are tied to {pattern.grid}, and the data is on {source.grid}. "
                "Pass --regrid conservative, or train from scratch with --size."
            )
        grid, config = shared.training_grid(pattern, source, settings), _like(pattern, brief)
        added = [c for c in shared.named_channels(settings.add_variables, source) if c.name != SOLAR]
        static = [c.name for c in added if c.level is None and c.name in source.statics]
        config = config.replace(
            channels=tuple(dict.fromkeys([*config.channels, *(c for c in added if c.key not in static)])),
            forcings=tuple(dict.fromkeys([*config.forcings, *static])),
        )
    if holed := [channel for channel in config.channels if variables.lookup(channel).keeps_nan]:
        raise UserError(
            f"Swift needs a value in every cell, and {variables.describe_channels(holed)} has none where "
            "there is no wave. Choose other fields with --variables, or train Aurora."
        )
    times = source.times_of([channel for channel in config.channels if channel in source.channels])
    steps = [lead for lead in settings.leads if len(pairs(times, lead))] or [shared.timestep_hours(times)]
    return _for_stage(config, brief, steps), grid


def design_without_data(brief: Brief) -> tuple[SwiftConfig, Grid]:
    if pattern := brief.pattern:
        grid, config = pattern.grid, _like(pattern, brief)
    else:
        grid = sizes.grid_for(brief.settings, sizes.centred_grid(*PUBLISHED.grid_shape))
        config = sizes.fitted(brief.settings, PUBLISHED.channels, PUBLISHED.forcings, grid)
    return _for_stage(config, brief, brief.settings.leads or [6]), grid


def _fields(source: Source, settings: Settings) -> tuple[Sequence[Channel], Sequence[str]]:
    """The channels and the forcings. At full size they are the authors', if the data has them all."""
    complete = set(PUBLISHED.channels) <= set(source.channels) and {"z", "lsm"} <= set(source.statics)
    if settings.size == "full" and complete and not settings.variables:
        extra = shared.named_channels(settings.add_variables, source)
        channels = [*PUBLISHED.channels, *(c for c in extra if c in source.channels)]
        static = [*PUBLISHED.static_vars, *(c.name for c in extra if c not in source.channels)]
    else:
        channels, static = shared.chosen_channels(source, settings), [*source.statics]
    return [c for c in dict.fromkeys(channels) if c.name != SOLAR], [*dict.fromkeys([SOLAR, *static])]


def _like(pattern: ModelDescription, brief: Brief) -> SwiftConfig:
    """The starting model's architecture, or a new student's on its teacher's fields."""
    c = pattern.config
    if brief.start:
        return c
    grid = pattern.grid.cropped(c.patch_size)
    return sizes.fitted(brief.settings, c.channels, c.forcings, grid).replace(
        condition_dropout=c.condition_dropout
    )


def _for_stage(config: SwiftConfig, brief: Brief, steps: Sequence[float]) -> SwiftConfig:
    """Record how the result is to be sampled, and add any adapters."""
    settings, diffusion = brief.settings, brief.stage.objective == "trigflow"
    if brief.stage.objective == "crps" and config.objective == "trigflow":
        raise UserError(
            f"{settings.from_} is a diffusion model, and fine-tuning needs one that samples in one step. "
            f"Distil it first: python -m experiments.swift_consistency --teacher {settings.from_}"
        )
    if 0 < settings.lora < config.lora_rank:
        raise UserError(f"The model has adapters of rank {config.lora_rank}. Give --lora at least that.")
    dropout = settings.condition_dropout
    config = config.replace(
        objective="trigflow" if diffusion else "consistency",
        sampler_steps=HEUN_STEPS if diffusion else 1,
        guidance=1.0,
        step_hours=tuple(sorted({*steps, *(config.step_hours if brief.start else ())})),
        timestep_hours=config.timestep_hours if config.timestep_hours in steps else min(steps),
        condition_dropout=config.condition_dropout if dropout is None else dropout,
        lora_rank=settings.lora or config.lora_rank,
    )
    if brief.teacher:
        _check_teacher(brief.teacher.config, config, steps, f"The teacher {settings.teacher}")
    return config


def _check_teacher(teacher: SwiftConfig, student: SwiftConfig, steps: Sequence[float], name: str) -> None:
    if teacher.objective != "trigflow":
        raise UserError(f"{name} is not a diffusion model. Train one with swift_diffusion.")
    for field in "channels", "forcings", "grid_shape":
        if getattr(teacher, field) != getattr(student, field):
            raise UserError(
                f"{name} has other {field} than its student. Distil with --size, or with neither."
            )
    if unknown := [step for step in steps if step not in teacher.step_hours]:
        raise UserError(f"{name} makes no steps of {format_hours(unknown)}. Leave them out of --leads.")
    if student.condition_dropout and not teacher.condition_dropout:
        raise UserError(
            f"{name} had no condition dropout, so it cannot teach it. Pass --condition-dropout 0."
        )


def fixed_statistics(brief: Brief, config: SwiftConfig) -> Statistics:
    return {}


def statistics_of(
    brief: Brief, config: SwiftConfig, known: Statistics, grid: Grid, source: Source, times: np.ndarray
) -> Statistics:
    found = dict(known)
    found |= statistics.measure(source, [c for c in config.channels if c.key not in found], times)
    for hours in leads(brief.settings, config):
        unknown = [channel for channel in config.channels if residual_key(channel, hours) not in found]
        if unknown and len(starts := pairs(times, hours)):
            changes = statistics.changes(source, unknown, starts, hours, grid)
            # A field that barely changes still needs a unit for its residual.
            least = {channel: 1e-4 * found[channel.key][1] for channel in unknown}
            found |= {residual_key(c, hours): (0.0, max(changes[c], least[c])) for c in unknown}
    if SOLAR not in found:
        year = np.datetime64("2001-01-01", "s") + np.arange(48) * 181 * HOUR  # Every season and hour.
        found |= statistics.of_static_fields({SOLAR: np.asarray(solar.sunlight(year, grid).field())})
    found = {key: found[key] for key in neutral_statistics(config) if key in found}
    if brief.teacher and any(found.get(key, pair) != pair for key, pair in brief.teacher.statistics.items()):
        raise UserError(
            f"The teacher {brief.settings.teacher} has another normalisation than its student. "
            "Distil with --size, or with neither."
        )
    return found


def neutral_statistics(config: SwiftConfig) -> Statistics:
    residuals = (residual_key(channel, hours) for hours in config.step_hours for channel in config.channels)
    return dict.fromkeys([*(c.key for c in config.channels), *config.forcings, *residuals], (0.0, 1.0))


def leads(settings: Settings, config: SwiftConfig) -> list[float]:
    return [lead for lead in settings.leads if lead in config.step_hours] or [config.timestep_hours]


def first_parameters(model: Swift, examples: Callable[[], list[Sample]], settings: Settings) -> Params:
    if settings.size == "full":
        return jax.device_get(model.init(jax.random.key(settings.seed)))
    return scratch.first_parameters(model.config, examples(), settings.seed)


def loss_weights(model: Swift, examples: Callable[[], list[Sample]], settings: Settings) -> tuple[float, ...]:
    """`--variable-weights` are factors on the authors' weights."""
    factors = statistics.variable_weights(settings, model.outputs)
    weights = objectives.channel_weights(model.outputs) * [factors.get(c.name, 1) for c in model.outputs]
    return tuple(weights.tolist())


def objective(model: Swift, brief: Brief, weights: tuple[float, ...] | None) -> Objective:
    s, teacher = brief.settings, brief.teacher
    if brief.stage.objective == "crps":
        options = s.area_weighted, s.spread_weight, s.detached_steps, s.scored, s.state_noise
        return FineTuning(model, s.members, s.stop_gradient, weights, *options)
    return Pretraining(
        model,
        channel_weights=weights,
        area_weighted=s.area_weighted,
        state_noise=s.state_noise,
        tangent_warmup=s.tangent_warmup or 0,
        teacher=teacher.config.model(model.grid, model.statistics) if teacher else None,
    )
