"""The losses of Swift's pre-training. Each gives one value for each example, [batch].

x0, z    [batch, channel, latitude, longitude]: the standardised residual, and standard normal noise
t        [batch], in radians
weights  broadcast against x0; from `loss_weights`
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from aurora_jax.channels import Channel
from aurora_jax.grid import Grid
from aurora_jax.swift.config import LEVELS
from aurora_jax.swift.samplers import SIGMA_MAX, SIGMA_MIN, Network

_LEAST_ROW_WEIGHT = 0.1
_TANGENT_FLOOR = 0.1


def channel_weights(channels: Sequence[Channel]) -> np.ndarray:
    """[channel], with sum 1: 1 for 2 m temperature, 0.1 for other surface fields, and levels by pressure."""
    raw = np.array([level / sum(LEVELS) if level else 1 if name == "2t" else 0.1 for name, level in channels])
    return (raw / raw.sum()).astype(np.float32)


def row_weights(grid: Grid) -> np.ndarray:
    """[latitude]. As the authors do, a global grid's rows are taken to run from pole to pole."""
    reaches_poles = min(grid.lat[0], -grid.lat[-1]) >= 90 - 1.001 * 180 / grid.shape[0]
    cosines = np.cos(np.deg2rad(np.linspace(90, -90, grid.shape[0]) if reaches_poles else grid.lat))
    return np.maximum(cosines / cosines.mean(), _LEAST_ROW_WEIGHT).astype(np.float32)


def loss_weights(channels: Sequence[Channel], grid: Grid) -> np.ndarray:
    """[channel, latitude, 1]."""
    return np.outer(channel_weights(channels), row_weights(grid))[..., None]


def noise_times(key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
    """Times whose σ = tan t is log-uniform."""
    log_sigma = jax.random.uniform(key, shape, minval=np.log(SIGMA_MIN), maxval=np.log(SIGMA_MAX))
    return jnp.arctan(jnp.exp(log_sigma))


def trigflow_loss(
    network: Network, x0: jax.Array, z: jax.Array, t: jax.Array, weights: ArrayLike
) -> jax.Array:
    x, velocity = _path(x0, z, t)
    return _reduce(jnp.square(network(x, t) - velocity), weights)


def consistency_loss(
    network: Network,
    x0: jax.Array,
    z: jax.Array,
    t: jax.Array,
    weights: ArrayLike,
    warm_up: ArrayLike = 1.0,
    *,
    teacher: Network | None = None,
    twin: Network | None = None,
) -> jax.Array:
    """The continuous-time consistency loss, sCM. Its value says little; its gradient is what matters.

    Args:
        warm_up: r, which rises from 0 to 1 early in training; one number, or [batch].
        teacher: a TrigFlow model to distil, whose velocity replaces that of the path.
        twin: `network` on plain kernels, if its own have no forward-mode derivative. It costs one more pass.
    """
    x, velocity = _path(x0, z, t)
    if teacher is not None:
        velocity = jax.lax.stop_gradient(teacher(x, t))
    cos, sin = _per_example(jnp.cos(t)), _per_example(jnp.sin(t))
    output, change = jax.jvp(twin or network, (x, t), (cos * sin * velocity, jnp.cos(t) * jnp.sin(t)))
    tangent = -(cos**2) * (output - velocity) - _per_example(warm_up) * (cos * sin * x + change)
    tangent = jax.lax.stop_gradient(tangent)
    tangent /= jnp.sqrt(jnp.square(tangent).mean((1, 2, 3), keepdims=True)) + _TANGENT_FLOOR
    if twin is not None:
        output = network(x, t)
    return _reduce(jnp.square(output - jax.lax.stop_gradient(output) - tangent), weights)


def learned_weighting(losses: jax.Array, log_variance: jax.Array, channels: int) -> jax.Array:
    """The authors add the log-variance inside their sum over channels, so it counts once for each."""
    return jnp.exp(-log_variance) * losses + channels * log_variance


def _path(x0: jax.Array, z: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
    """x_t, and its derivative in t."""
    cos, sin = _per_example(jnp.cos(t)), _per_example(jnp.sin(t))
    return cos * x0 + sin * z, cos * z - sin * x0


def _per_example(values: ArrayLike) -> jax.Array:
    return jnp.reshape(values, (-1, 1, 1, 1))


def _reduce(terms: jax.Array, weights: ArrayLike) -> jax.Array:
    return (terms * weights).mean((2, 3)).sum(1)
