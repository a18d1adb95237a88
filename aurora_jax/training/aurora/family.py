"""Aurora as training sees it. `design.Family` explains each public function."""

from collections.abc import Callable, Sequence

import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel, Statistics, published_statistics
from aurora_jax.data import Source
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.model import Aurora, Config, Params, lora
from aurora_jax.model.config import INSOLATION
from aurora_jax.model.variants import V1_5
from aurora_jax.training import design as shared
from aurora_jax.training import losses, statistics
from aurora_jax.training.aurora import growing, scratch, sizes
from aurora_jax.training.aurora.growing import grow as grow
from aurora_jax.training.aurora.growing import renewed as renewed
from aurora_jax.training.aurora.sizes import suited_settings as suited_settings
from aurora_jax.training.design import Brief, Say
from aurora_jax.training.objective import Objective
from aurora_jax.training.samples import Sample
from aurora_jax.training.settings import Settings

QUARTER_DEGREE = Grid.regular(721, 1440)


def design(brief: Brief, source: Source, say: Say) -> tuple[Config, Grid]:
    """Aurora's parameters fit any grid that whole patches cover."""
    settings = brief.settings
    unread = _names(shared.named_channels(settings.output_only, source))
    if brief.start is None:
        channels = shared.chosen_channels(source, settings)
        config = sizes.with_fields(sizes.SIZES[str(settings.size)], channels, source.statics, unread)
        config = sizes.fitted(config, source.grid, source.times_of(config.inputs), settings)
        return for_objective(config, settings), source.grid
    config = brief.start.config
    if brief.stage.adds_variables:
        on_grid = settings.regrid or shared.shared_grid(brief.start, source)
        config = _with_version_1_5(config, source, [*brief.start.static_fields] if on_grid else [], say)
    added = shared.named_channels(settings.add_variables, source)
    config = growing.with_variables(
        config,
        [c.name for c in added if c.level is None and c.name not in source.statics],
        _names([c for c in added if c.level is not None]),
        [c.name for c in added if c.level is None and c.name in source.statics],
        unread,
    )
    return for_objective(config, settings), shared.training_grid(brief.start, source, settings)


def _with_version_1_5(config: Config, source: Source, own_static: Sequence[str], say: Say) -> Config:
    """Add as many of its variables as the data has."""
    held = {*source.statics, *own_static}
    # A field of classes that is also embedded on levels cannot give way to its masks.
    classes = held - set(config.static_vars if config.atmos_static_vars else ())
    surface = [name for name in V1_5.surf_vars if name == INSOLATION or Channel(name) in source.channels]
    static = [n for n in V1_5.static_vars if n in held or (variables.split_mask(n) or [None])[0] in classes]
    config = growing.with_variables(config, surface, (), static)
    has = config.surf_vars + config.static_vars
    if lacking := [name for name in V1_5.surf_vars + V1_5.static_vars if name not in has]:
        say(f"The data lacks these variables of version 1.5, so they are not added: {', '.join(lacking)}.")
    return config


def design_without_data(brief: Brief) -> tuple[Config, Grid]:
    start, settings = brief.start, brief.settings
    if start is None:
        of_the_data = {key: value for key, value in vars(V1_5).items() if key.endswith(sizes.OF_THE_DATA)}
        config = sizes.SIZES[str(settings.size)].replace(**of_the_data)
        config = sizes.fitted(config, QUARTER_DEGREE, np.zeros(0, "datetime64[s]"), settings)
        return for_objective(config, settings), QUARTER_DEGREE
    config = start.config
    if brief.stage.adds_variables and not start.statistics:  # A published name, and so the paper's data.
        config = growing.with_variables(config, V1_5.surf_vars, (), V1_5.static_vars)
    return for_objective(config, settings), start.grid


def for_objective(config: Config, settings: Settings) -> Config:
    """Add the noise and the lead times that the loss needs, and any adapters."""
    if config.stochastic and settings.members == 1:
        raise UserError(
            "The model has noise, which training one member would teach it to ignore. "
            "Use stage2, stage2a or stage2b, or pass --members 2."
        )
    if settings.rollout > 1 and settings.leads:
        raise UserError("A rollout takes steps of the model's own length. Leave out --leads or --rollout.")
    if set(settings.leads) - {config.timestep_hours}:
        config = growing.with_variable_leads(config)
    if settings.lora and config.use_lora and config.lora_mode == "from_second" and settings.rollout == 1:
        raise UserError(
            "This model's adapters act from a rollout's second step on, so single steps cannot train them. "
            "Use stage1a or stage2a, or pass --rollout 2."
        )
    if settings.lora:
        # Upstream's adapters stop after 40 steps, which would undo a user's fine-tuning in mid-forecast.
        config = config if config.use_lora else config.replace(lora_mode="single", lora_steps=shared.ENDLESS)
        config = lora.with_rank(config, settings.lora)
    return config.replace(stochastic=settings.members > 1, drop_path=settings.drop_path)


def fixed_statistics(brief: Brief, config: Config) -> Statistics:
    """Directions stay in degrees. The variables of version 1.5 that a stage adds get their published ones."""
    fixed = dict.fromkeys([INSOLATION, *config.angle_surf_vars], (0.0, 1.0))
    if brief.start is None:
        return fixed
    typed = brief.settings.add_variables
    named = variables.select_channels(typed, _all(config)) if typed else []
    added = (name for name in V1_5.surf_vars + V1_5.static_vars if Channel(name) not in named)
    return fixed | {name: published_statistics()[name] for name in added}


def statistics_of(
    brief: Brief, config: Config, known: Statistics, grid: Grid, source: Source, times: np.ndarray
) -> Statistics:
    unknown = [channel for channel in config.outputs if channel.key not in known]
    known = {**known, **statistics.measure(source, unknown, times, config.log_scaled_vars)}
    return {channel.key: known[channel.key] for channel in _all(config)}


def neutral_statistics(config: Config) -> Statistics:
    return {channel.key: (0.0, 1.0) for channel in _all(config)}


def leads(settings: Settings, config: Config) -> list[float]:
    """A stage's range of leads always reaches the model's own step, which may be longer than the paper's."""
    reaches = not settings.leads or config.timestep_hours > max(settings.leads) >= 12
    return [*settings.leads, *[config.timestep_hours] * reaches]


def first_parameters(model: Aurora, examples: Callable[[], list[Sample]], settings: Settings) -> Params:
    plain = model.config.replace(use_lora=False)
    params = scratch.first_parameters(plain.model(model.grid, model.statistics), examples(), settings.seed)
    return grow(params, plain, model.config, model.statistics, settings.seed)


def loss_weights(
    model: Aurora, examples: Callable[[], list[Sample]], settings: Settings
) -> tuple[float, ...]:
    """A wave variable's parts share its weight."""
    changes = statistics.variable_weights(settings, model.outputs)
    parts = [len(model.config.parts([channel])) for channel in model.outputs]
    table, surface = (
        (changes, 1) if settings.balance else (losses.VARIABLE_WEIGHTS | changes, settings.surface_weight)
    )
    weights = np.repeat(
        losses.channel_weights(model.outputs, table, surface) / np.array(parts, np.float32), parts
    )
    if settings.balance:
        # The floor keeps a field that barely changes, such as soil moisture, from taking the whole loss.
        weights = weights / np.maximum(_persistence_errors(Objective(model), examples()), 0.03)
    return tuple(weights.tolist())


def _persistence_errors(objective: Objective, some: Sequence[Sample]) -> np.ndarray:
    """[scored channel]: the mean absolute error of no change."""
    errors = np.zeros((2, len(objective.channels)))
    for sample in some:
        error = np.abs(objective.persistence(sample.state[None]) - objective.targets(sample.targets[:1]))[0]
        errors += np.nansum(error, (1, 2)), np.isfinite(error).sum((1, 2))
    return np.where(errors[1] > 0, errors[0] / np.maximum(errors[1], 1), 1)


def objective(model: Aurora, brief: Brief, weights: tuple[float, ...] | None) -> Objective:
    s = brief.settings
    return Objective(model, s.members, s.stop_gradient, weights, s.area_weighted, s.spread_weight)


def _all(config: Config) -> list[Channel]:
    return list(dict.fromkeys([*map(Channel, config.surf_vars + config.static_vars), *config.outputs]))


def _names(channels: Sequence[Channel]) -> list[str]:
    return list(dict.fromkeys(channel.name for channel in channels))
