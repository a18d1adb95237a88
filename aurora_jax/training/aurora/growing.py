"""Giving a trained model more variables, lead times, noise or adapters, without changing its forecasts."""

from collections.abc import Collection, Sequence

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from aurora_jax import variables
from aurora_jax.channels import Statistics
from aurora_jax.errors import UserError
from aurora_jax.model import Config, Params, features, lora
from aurora_jax.model.variants import V1_5
from aurora_jax.training.drawing import random_kernel

_SURFACE_EMBED = "encoder/surf_token_embeds"
_READ_THE_LEAD = ("encoder/lead_time_embed", "backbone/time_mlp_0")


def with_variables(
    config: Config,
    surface: Sequence[str] = (),
    atmosphere: Sequence[str] = (),
    static: Sequence[str] = (),
    output_only: Collection[str] = (),
) -> Config:
    """Add variables. Those of version 1.5 are treated as they are there: scaled, clipped, or never read.

    A static field of classes, such as `slt`, gives way to its masks.
    """
    surface = [name for name in surface if name not in config.surf_vars]
    atmosphere = [name for name in atmosphere if name not in config.atmos_vars]
    static = [name for name in static if name not in config.static_vars]
    if atmosphere and not config.atmos_vars:
        raise UserError(
            f"The model has no pressure levels, so it cannot gain {', '.join(atmosphere)}. Use --size."
        )
    if old := [name for name in output_only if name not in (*surface, *atmosphere)]:
        raise UserError(
            f"--output-only names {', '.join(old)}, which is not among the variables being added."
        )
    replaced = {mask[0] for name in static if (mask := variables.split_mask(name))}
    kept = [name for name in config.static_vars if name not in replaced]
    unread = [name for name in surface if name in (*output_only, *V1_5.output_only_surf_vars)]
    waves = [name for name in surface if variables.lookup(name).keeps_nan]
    return config.replace(
        density_channel_surf_vars=(*config.density_channel_surf_vars, *waves),
        angle_surf_vars=(*config.angle_surf_vars, *(n for n in waves if variables.lookup(n).is_angle)),
        surf_vars=_ordered([*config.surf_vars, *surface], V1_5.surf_vars) if surface else config.surf_vars,
        static_vars=_ordered([*kept, *static], V1_5.static_vars) if static else config.static_vars,
        atmos_vars=(*config.atmos_vars, *atmosphere),
        output_only_surf_vars=(*config.output_only_surf_vars, *unread),
        output_only_atmos_vars=(*config.output_only_atmos_vars, *(n for n in atmosphere if n in output_only)),
        log_scaled_vars=_ordered(
            [*config.log_scaled_vars, *(name for name in surface if name in V1_5.log_scaled_vars)],
            V1_5.log_scaled_vars,
        ),
        rollout_input_clipping=(
            *config.rollout_input_clipping,
            *(limits for limits in V1_5.rollout_input_clipping if limits[0] in surface),
        ),
    )


def _ordered(names: Sequence[str], like: Sequence[str]) -> tuple[str, ...]:
    """Version 1.5's names in its order, so that a complete growth gives its very configuration."""
    return (*(name for name in like if name in names), *(name for name in names if name not in like))


def with_variable_leads(config: Config) -> Config:
    if config.variable_lead_time:
        return config
    return config.replace(variable_lead_time=True, use_updated_lead_time_embedding=True)


def grow(params: Params, old: Config, new: Config, statistics: Statistics, seed: int = 0) -> Params:
    """Parameters for `new` whose forecasts of the old variables, at the old lead time, are those of `params`.

    New inputs and the noise start with no influence, and new outputs at their mean. The one exception is a
    grid whose patches do not halve evenly, where a stochastic model pads its context at the edge.
    """
    params = lora.resized(params, old, new, seed)
    before, shapes = flatten_dict(params, sep="/"), flatten_dict(new.parameter_shapes(), sep="/")
    after = {
        path: before[path] if path in before else _new(path, leaf.shape, seed)
        for path, leaf in shapes.items()
    }
    for name in set(old.static_vars) - set(new.static_vars):
        # A field of classes is the sum of its masks, each times its class.
        kernel, (location, scale) = before[f"{_SURFACE_EMBED}/kernel_{name}"], statistics[name]
        offset = -location / scale
        for mask in new.static_vars:
            if (parts := variables.split_mask(mask)) and parts[0] == name:
                path = f"{_SURFACE_EMBED}/kernel_{mask}"
                after[path] = after[path] + kernel * (parts[1] * statistics[mask][1] / scale)
                offset += parts[1] * statistics[mask][0] / scale
        after[f"{_SURFACE_EMBED}/bias"] = after[f"{_SURFACE_EMBED}/bias"] + offset * kernel.sum((0, 1, 2))
    if renewed(old, new):
        # The old features were only ever those of one lead, so what they gave becomes a bias.
        lead = features.lead_features(old.timestep_hours, old.embed_dim, old.use_updated_lead_time_embedding)
        for layer in _READ_THE_LEAD:
            after[f"{layer}/bias"] = before[f"{layer}/bias"] + lead @ before[f"{layer}/kernel"]
            after[f"{layer}/kernel"] = np.zeros_like(before[f"{layer}/kernel"])
    return unflatten_dict(after, sep="/")


def renewed(old: Config, new: Config) -> list[str]:
    changed = new.use_updated_lead_time_embedding != old.use_updated_lead_time_embedding
    return [f"{layer}/kernel" for layer in _READ_THE_LEAD if changed]


def _new(path: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    if "context_down_layers" in path:
        return average_of_four(shape[1])
    if path == "backbone/noise_mlp_0/kernel":  # The layer after it is zero, and would otherwise never learn.
        return random_kernel(path, shape, seed)
    return np.zeros(shape, np.float32)


def average_of_four(width: int) -> np.ndarray:
    """The kernel with which a merge of 2 × 2 tokens takes their mean."""
    return np.tile(np.eye(width, dtype=np.float32), (4, 1)) / 4
