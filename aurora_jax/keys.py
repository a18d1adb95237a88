"""The forms in which a model takes its randomness: one key, a key for each sample, or the noise itself."""

import jax
import jax.numpy as jnp
import numpy as np

from aurora_jax.errors import UserError


def is_key(noise: jax.Array | np.ndarray) -> bool:
    return jnp.issubdtype(noise.dtype, jax.dtypes.prng_key)


def by_sample(key: jax.Array, batch: int) -> jax.Array:
    return key if key.ndim else jax.random.split(key, batch)


def as_noise(noise: jax.Array | None, batch: int, shape: tuple[int, ...]) -> jax.Array:
    """Standard normal noise, [batch, *shape]."""
    if noise is None:
        raise UserError("This model is stochastic: pass `noise`, a random key or an array.")
    if not is_key(noise):
        return jnp.reshape(noise, (batch, *shape))
    return jax.vmap(lambda key: jax.random.normal(key, shape))(by_sample(noise, batch))
