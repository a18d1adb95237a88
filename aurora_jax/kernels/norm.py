"""Layer normalisation of branches whose last linear layer is centred, so that no mean is left to remove."""

import functools

import jax
import jax.numpy as jnp

from aurora_jax.kernels.compute import Kernels
from aurora_jax.kernels.linear import Affine, fits_tiles, linear

EPSILON = 1e-5


def inverse_rms(y: jax.Array, epsilon: float = EPSILON) -> jax.Array:
    return jax.lax.rsqrt(jnp.square(y.astype(jnp.float32)).mean(-1, keepdims=True) + epsilon)


def add_adaptive_norm(
    x: jax.Array,
    y: jax.Array,
    context: jax.Array,
    modulation: Affine,
    also_rounded: bool,
    kernels: Kernels = "xla",
) -> list[jax.Array]:
    """`x + AdaLN(y)` in float32 and, if `also_rounded`, in the precision of `y` for the next product.

    `context` is for each token, or broadcasts to them; `modulation` makes shifts and then scales of it.
    """
    if context.shape[:-1] == x.shape[:-1] and fits_tiles(context, modulation, kernels):
        rows = (array.reshape(-1, array.shape[-1]) for array in (x, y, context))
        return [result.reshape(x.shape) for result in _fused(*rows, modulation, also_rounded)]
    shift, scale = jnp.split(linear(context, modulation).astype(jnp.float32), 2, -1)
    x = x + (y.astype(jnp.float32) * inverse_rms(y) * scale + shift)
    return [x, x.astype(y.dtype)] if also_rounded else [x]


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _fused(
    x: jax.Array, y: jax.Array, context: jax.Array, modulation: Affine, also_rounded: bool
) -> list[jax.Array]:
    from aurora_jax.kernels import norm_hopper

    return norm_hopper.add_adaptive_norm(x, y, inverse_rms(y)[:, 0], context, *modulation, also_rounded)


def _fused_gradient(
    also_rounded: bool, saved: tuple[jax.Array, jax.Array, Affine], grads: list[jax.Array]
) -> tuple[jax.Array, jax.Array, jax.Array, Affine]:
    """Only the scales are computed again: the shifts do not enter the gradient."""
    y, context, modulation = saved
    grad = grads[0] + grads[1] if also_rounded else grads[0]
    scale = linear(context, jax.tree.map(lambda leaf: leaf[..., y.shape[-1] :], modulation))
    factor = inverse_rms(y)
    normed, d_normed = y * factor, grad * scale
    d_y = factor * (d_normed - normed * (d_normed * normed).mean(-1, keepdims=True))
    d_modulation = jnp.concatenate([grad, grad * normed], -1).astype(y.dtype)
    return grad, d_y.astype(y.dtype), *jax.vjp(linear, context, modulation)[1](d_modulation)


_fused.defvjp(lambda x, *rest: (_fused(x, *rest), rest[:-1]), _fused_gradient)
