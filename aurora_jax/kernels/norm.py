"""Layer normalisation of branches whose last linear layer is centred, so that no mean is left to remove."""

import jax
import jax.numpy as jnp

from aurora_jax.kernels.compute import Kernels
from aurora_jax.kernels.linear import Affine, linear

EPSILON = 1e-5


def inverse_rms(y: jax.Array, epsilon: float = EPSILON) -> jax.Array:
    return jax.lax.rsqrt(jnp.square(y.astype(jnp.float32)).mean(-1, keepdims=True) + epsilon)


def add_adaptive_norm(
    x: jax.Array, y: jax.Array, context: jax.Array, modulation: Affine, kernels: Kernels = "xla"
) -> tuple[jax.Array, jax.Array]:
    """`x + AdaLN(y)` in float32, and the same rounded to the precision of `y` for the next product."""
    shift, scale = jnp.split(linear(context, modulation).astype(jnp.float32), 2, -1)
    x = x + y * inverse_rms(y) * scale + shift
    return x, x.astype(y.dtype)
