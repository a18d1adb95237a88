"""What the wave model does around the network, for fields [..., channel, latitude, longitude], normalised.

A wave variable is NaN where there is no sea or no such wave, and some are directions. The network sees
neither: it has a `_density` channel that says where a variable is present, and a direction's `_sin` and
`_cos`. These are the variable's *parts*. For other models every function here returns what it is given.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from aurora_jax.channels import Channel, Statistics
from aurora_jax.model.config import Config

SEA_DEPTH = "wmb"
"""The static field that is positive where there can be waves."""

LEAST_HEIGHT = 1e-4
"""In metres. Lower waves in the data count as absent."""

# Each height, and what goes absent with it. As upstream has it, the total swell's period stays.
SYSTEMS = {
    "swh": ("mwd", "mwp", "pp1d"),
    "shww": ("mdww", "mpww"),
    "shts": ("mdts",),
    "swh1": ("mwd1", "mwp1"),
    "swh2": ("mwd2", "mwp2"),
}


def from_data(step: jax.Array, times: int) -> jax.Array:
    """[batch, time, 1, 1]: which times of a state at this step of a rollout were not predicted."""
    return (jnp.arange(times) + step[:, None] < times)[..., None, None]


def without_calm(
    x: jax.Array, channels: Sequence[Channel], config: Config, statistics: Statistics, where: Any = True
) -> jax.Array:
    """Data in which waves of no height are absent."""
    names = [name for name in config.density_channel_surf_vars if Channel(name) in channels]
    if not SYSTEMS.keys() & names:
        return x
    fields = _by_channel(x, channels)
    for height in (name for name in names if name in SYSTEMS):
        location, scale = statistics[height]
        calm = where & (fields[Channel(height)] < (LEAST_HEIGHT - location) / scale)
        for channel in (Channel(name) for name in (height, *SYSTEMS[height]) if name in names):
            fields[channel] = jnp.where(calm, jnp.nan, fields[channel])
    return _replaced(x, channels, [[field] for field in fields.values()])


def split(x: jax.Array, channels: Sequence[Channel], config: Config, absent: float) -> jax.Array:
    """The parts of these channels, with `absent` for the value of what is absent."""
    if config.parts(channels) == tuple(channels):
        return x
    parts: list[list[jax.Array]] = []
    for (name, _), field in _by_channel(x, channels).items():
        has_density, present = name in config.density_channel_surf_vars, ~jnp.isnan(field)
        if not has_density and name not in config.angle_surf_vars:
            parts.append([field])
            continue
        field = jnp.where(present, field, 0)  # Before the sines, or the NaN would reach the gradient.
        angle = jnp.deg2rad(field)
        values = [jnp.sin(angle), jnp.cos(angle)] if name in config.angle_surf_vars else [field]
        values = [jnp.where(present, value, absent) for value in values]
        parts.append(values + [present.astype(field.dtype)] * has_density)
    return _replaced(x, channels, parts)


def with_densities(x: jax.Array, parts: Sequence[Channel], sea: jax.Array | None, config: Config) -> Any:
    """The decoder's output with each density's logit turned into a share from 0 to 1, which is 0 on land."""
    names = {f"{name}_density" for name in config.density_channel_surf_vars}
    is_density = np.array([part.level is None and part.name in names for part in parts])
    if not is_density.any():
        return x
    return jnp.where(is_density[:, None, None], jax.nn.sigmoid(x) * (1 if sea is None else sea), x)


def join(x: jax.Array, channels: Sequence[Channel], config: Config) -> jax.Array:
    """These channels from their parts: directions in degrees, and NaN where the density is under a half."""
    parts = config.parts(channels)
    if parts == tuple(channels):
        return x
    by_name = {part.name: field for part, field in _by_channel(x, parts).items()}
    fields: list[list[jax.Array]] = []
    for name in (channel.name for channel in channels if channel.level is None):
        if name in config.angle_surf_vars:
            sine, cosine = by_name[f"{name}_sin"], by_name[f"{name}_cos"]
            # New heads give two zeros, at which the angle has no derivative.
            field = jnp.rad2deg(jnp.arctan2(sine, jnp.where((sine == 0) & (cosine == 0), 1, cosine))) % 360
        else:
            field = by_name[name]
        if name in config.density_channel_surf_vars:
            field = jnp.where(by_name[f"{name}_density"] < 0.5, jnp.nan, field)
        fields += [[field]] + [[]] * (len(config.parts([Channel(name)])) - 1)
    return _replaced(x, parts, fields)


def _by_channel(x: jax.Array, channels: Sequence[Channel]) -> dict[Channel, jax.Array]:
    """The surface fields."""
    return {channel: x[..., i, :, :] for i, channel in enumerate(channels) if channel.level is None}


def _replaced(x: jax.Array, channels: Sequence[Channel], surface: list[list[jax.Array]]) -> jax.Array:
    """`x` with a list of fields in place of each surface field. Runs of levels are taken whole."""
    pieces, replacements = [], iter(surface)
    for on_surface, run in itertools.groupby(range(len(channels)), lambda i: channels[i].level is None):
        indices = list(run)
        if on_surface:
            pieces += [field[..., None, :, :] for _ in indices for field in next(replacements)]
        else:
            pieces.append(x[..., indices[0] : indices[-1] + 1, :, :])
    return jnp.concatenate(pieces, -3)
