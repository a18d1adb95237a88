"""Layer normalisation of branches whose last linear layer is centred, so that no mean is left to remove."""

import jax
import jax.numpy as jnp

from aurora_jax.kernels.compute import Kernels
from aurora_jax.kernels.linear import Affine, fits_tiles, linear
from aurora_jax.kernels.stream import Stream

EPSILON = 1e-5


def inverse_rms(y: jax.Array, epsilon: float = EPSILON) -> jax.Array:
    return jax.lax.rsqrt(jnp.square(y.astype(jnp.float32)).mean(-1, keepdims=True) + epsilon)


def add_adaptive_norm(
    x: Stream, y: jax.Array, context: jax.Array, modulation: Affine, kernels: Kernels = "xla"
) -> Stream:
    """`x + AdaLN(y)`. The context is for each token or broadcasts; it is modulated to shifts, then scales."""
    if context.shape[:-1] == y.shape[:-1] and fits_tiles(context, modulation, kernels):
        rows = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), (x, y, context))
        return jax.tree.map(lambda array: array.reshape(y.shape), _fused(*rows, modulation))
    shift, scale = jnp.split(linear(context, modulation).astype(jnp.float32), 2, -1)
    return add_scaled_norm(x, y, shift, scale, kernels)


def add_scaled_norm(
    x: Stream, y: jax.Array, shift: jax.Array, scale: jax.Array, kernels: Kernels, epsilon: float = EPSILON
) -> Stream:
    # On a GPU, XLA would make a pass for each part of the stream, and repeat it in the next block's gather.
    apart = (lambda value: value) if kernels == "xla" else jax.lax.optimization_barrier
    normed = y.astype(jnp.float32) * apart(inverse_rms(y, epsilon))
    return apart(x.holding(x.value() + (normed * scale + shift)))


@jax.custom_vjp
def _fused(x: Stream, y: jax.Array, context: jax.Array, modulation: Affine) -> Stream:
    from aurora_jax.kernels import norm_hopper

    return norm_hopper.add_adaptive_norm(x, y, inverse_rms(y)[:, 0], context, *modulation)


def _fused_gradient(
    saved: tuple[jax.Array, jax.Array, Affine], grads: Stream
) -> tuple[Stream, jax.Array, jax.Array, Affine]:
    """Only the scales are computed again, and the shifts' gradient is the stream's own, with no copy."""
    y, context, modulation = saved
    halves = [jax.tree.map(lambda leaf, i=i: jnp.split(leaf, 2, -1)[i], modulation) for i in range(2)]
    (_, shift_vjp), (scale, scale_vjp) = (jax.vjp(linear, context, half) for half in halves)
    grad, factor = grads.rounded.astype(jnp.float32), inverse_rms(y)
    normed, d_normed = y * factor, grad * scale
    d_y = factor * (d_normed - normed * (d_normed * normed).mean(-1, keepdims=True))
    d_contexts, d_halves = zip(
        shift_vjp(grads.rounded), scale_vjp((grad * normed).astype(y.dtype)), strict=True
    )
    d_modulation = jax.tree.map(lambda *leaves: jnp.concatenate(leaves, -1), *d_halves)
    return grads.with_gradient(grads.rounded), d_y.astype(y.dtype), jnp.add(*d_contexts), d_modulation


_fused.defvjp(lambda x, *others: (_fused(x, *others), others), _fused_gradient)
