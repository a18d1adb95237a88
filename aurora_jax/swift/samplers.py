"""From standard normal noise to a standardised residual. Fields are [batch, channel, latitude, longitude].

Each sampler is one scan over evaluations, so the network is compiled once however many there are.
"""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

Network = Callable[[jax.Array, jax.Array], jax.Array]
"""F(x_t, t) for a fixed condition and step, with t as [batch]."""

SIGMA_MIN, SIGMA_MAX = 0.02, 200.0
_SECOND_OF_TWO = 1.1


def falling_times(count: int) -> np.ndarray:
    """Noise times whose σ = tan t falls by equal factors through the range that is trained."""
    return np.arctan(np.geomspace(SIGMA_MAX, SIGMA_MIN, count))


def consistency(network: Network, noise: jax.Array) -> jax.Array:
    """Denoise, and add fresh noise, once for each draw in `noise`, which is [batch, draw, ...]."""
    batch, draws = noise.shape[:2]
    if draws == 1:
        return -network(noise[:, 0], jnp.full(batch, np.pi / 2, jnp.float32))
    times = falling_times(draws)
    if draws == 2:
        times[1] = _SECOND_OF_TWO
    spreads = np.where(np.arange(draws), np.sin(times), 1)  # The first input is the noise itself.
    table = jnp.asarray(np.array([times, np.cos(times), np.sin(times), spreads]), jnp.float32)

    def step(estimate: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        (t, cos, sin, spread), z = inputs
        x = cos * estimate + spread * z
        return cos * x - sin * network(x, jnp.full(batch, t)), None

    return jax.lax.scan(step, jnp.zeros_like(noise[:, 0]), (table.T, noise.swapaxes(0, 1)))[0]


def heun(network: Network, noise: jax.Array, steps: int) -> jax.Array:
    """Integrate dx/dt = F down to t = 0, in 2 × steps − 1 evaluations: the last step is Euler's."""
    times = falling_times(steps)
    # For each evaluation: its time, how far it looks ahead along the last slope, and the move that follows
    # along that slope and along its own.
    table = []
    for t, following in itertools.pairwise(times):
        span = following - t
        table += [(t, 0, 0, 0), (following, span, span / 2, span / 2)]
    table.append((times[-1], 0, 0, -times[-1]))

    def step(carry: tuple[jax.Array, jax.Array], row: jax.Array) -> tuple[tuple[jax.Array, jax.Array], None]:
        (x, last), (t, ahead, along_last, along_own) = carry, row
        slope = network(x + ahead * last, jnp.full(len(x), t))
        return (x + along_last * last + along_own * slope, slope), None

    return jax.lax.scan(step, (noise, jnp.zeros_like(noise)), jnp.array(table, jnp.float32))[0][0]


def guided(conditional: Network, unconditional: Network, weight: float) -> Network:
    """Classifier-free guidance. The consistency function is affine in F, so this guides it too."""
    return lambda x, t: weight * conditional(x, t) + (1 - weight) * unconditional(x, t)
