"""What the air-pollution model does around the network, for normalised fields [..., channel, lat, lon].

Concentrations are positive and spiky, so they are clamped and compressed on the way in, and predicted as a
change from an earlier time. For other models every function here returns what it is given.
"""

from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from aurora_jax.channels import Channel
from aurora_jax.model.config import Config
from aurora_jax.model.layers import Linear

LINEAR_UP_TO = 2.5
LOG_FROM = 1e-4
CAPPED_FROM_HPA = 850


class Combiners(NamedTuple):
    """How much of each input channel's linear and logarithmic forms the network sees. Each is [channel]."""

    linear: jax.Array
    logarithmic: jax.Array
    bias: jax.Array


def combiners(config: Config) -> Combiners | None:
    """Declare the calling module's combiner for each positive variable."""
    if not config.feature_combiners:
        return None
    rows = {}
    for kind, names in (("surf", config.positive_surf_vars), ("atmos", config.positive_atmos_vars)):
        for name in names:
            half = nn.initializers.constant(0.5)
            layer = Linear(2, 1, kernel_init=half, name=f"{kind}_feature_combiner_{name}")()
            rows[name, kind == "surf"] = jnp.concatenate(jax.tree.leaves(layer), axis=None)
    unused = jnp.zeros(3)
    return Combiners(
        *jnp.stack([rows.get((name, level is None), unused) for name, level in config.inputs], 1)
    )


def compressed(state: jax.Array, weights: Combiners | None, config: Config) -> jax.Array:
    """The state as the encoder sees it."""
    positive = _are_positive(config.inputs, config)
    if not positive.any():
        return state
    if weights is None:
        return jnp.where(positive, jnp.maximum(state, 0), state)
    linear, logarithmic, bias = (column[:, None, None] for column in weights)
    logarithm = jnp.log(jnp.maximum(state, LOG_FROM) / LOG_FROM) / -np.float32(np.log(LOG_FROM))
    mixed = linear * jnp.clip(state, 0, LINEAR_UP_TO) + logarithmic * logarithm + bias
    return jnp.where(positive, mixed, state)


def earlier_fields(state: jax.Array, config: Config) -> jax.Array:
    """[batch, channel, ...]: for each output that is predicted as a change, the field that it changes."""
    times = dict(config.predict_difference)
    chosen = _changing(config.outputs, config)
    return state[:, [times[c.name] for c in chosen], [config.inputs.index(c) for c in chosen]]


def modulations(channels: Sequence[Channel], config: Config) -> tuple[Channel, ...]:
    """What the decoder must give besides these channels."""
    return tuple(Channel(f"{name}_mod", level) for name, level in _changing(channels, config))


def with_earlier(
    x: jax.Array, channels: Sequence[Channel], earlier: jax.Array | None, config: Config
) -> jax.Array:
    """From the decoder's channels and then their `modulations`: change + (1 + modulation) × earlier field."""
    chosen, held = _changing(channels, config), _changing(config.outputs, config)
    if earlier is None or not chosen:
        return x
    x, modulation = x[:, : len(channels)], x[:, len(channels) :]
    kept = (1 + modulation) * earlier[:, np.array([held.index(channel) for channel in chosen])]
    source = np.array([chosen.index(channel) if channel in chosen else -1 for channel in channels])
    return jnp.where((source >= 0)[:, None, None], x + kept[:, source], x)


def clamped(x: jax.Array, channels: Sequence[Channel], step: jax.Array | None, config: Config) -> jax.Array:
    """A prediction with low sulphur dioxide capped and, after the first step, nothing positive below 0."""
    low_so2 = np.array([name == "so2" and (level or 0) >= CAPPED_FROM_HPA for name, level in channels])
    if config.cap_so2 and low_so2.any():
        x = jnp.where(low_so2[:, None, None], jnp.minimum(x, 1), x)
    positive = _are_positive(channels, config)
    if step is None or not positive.any():
        return x
    late = (step >= (not config.clamp_at_first_step))[:, None, None, None]
    return jnp.where(positive & late, jnp.maximum(x, 0), x)


def _changing(channels: Sequence[Channel], config: Config) -> list[Channel]:
    return [channel for channel in channels if channel.name in dict(config.predict_difference)]


def _are_positive(channels: Sequence[Channel], config: Config) -> np.ndarray:
    names = {True: config.positive_surf_vars, False: config.positive_atmos_vars}
    return np.array([name in names[level is None] for name, level in channels])[:, None, None]
