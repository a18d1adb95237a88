"""Linear layers, plain and with GELU."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from aurora_jax.kernels.compute import Kernels


class Affine(NamedTuple):
    kernel: jax.Array  # [in, out]
    bias: jax.Array | None = None

    def astype(self, dtype: DTypeLike) -> "Affine":
        return jax.tree.map(lambda leaf: leaf.astype(dtype), self)


def linear(x: jax.Array, layer: Affine, dtype: DTypeLike | None = None) -> jax.Array:
    """Multiply in the kernel's precision and sum in float32. The result has `dtype`, or else the kernel's."""
    kernel, bias = layer
    # A GPU would otherwise round float32 operands to 10 bits.
    precision = "highest" if kernel.dtype == jnp.float32 else None
    rows = x.astype(kernel.dtype).reshape(-1, x.shape[-1])
    y = jnp.dot(rows, kernel, precision=precision, preferred_element_type=dtype)
    if bias is not None and bias.ndim == 1:
        y, bias = y + bias.astype(y.dtype), None  # Added before the reshape, it is part of the product.
    y = y.reshape(*x.shape[:-1], -1)
    return y if bias is None else y + bias.astype(y.dtype)


def gelu(x: jax.Array) -> jax.Array:
    """The exact GELU. `jax.nn.gelu` goes through erfc, which is much slower on a CPU."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


def fits_tiles(x: jax.Array, layer: Affine, kernels: Kernels) -> bool:
    """Whether a Hopper kernel is wanted for this product and takes its shape and precision."""
    (inputs, outputs), rows = layer.kernel.shape, x.size // x.shape[-1]
    shape_fits = inputs % 64 == 0 and outputs % 128 == 0 and rows % 8 == 0 and rows >= 128
    return kernels == "mosaic" and layer.kernel.dtype != jnp.float32 and shape_fits


def linear_gelu(x: jax.Array, layer: Affine, kernels: Kernels = "xla") -> jax.Array:
    if not fits_tiles(x, layer, kernels):
        return gelu(linear(x, layer))
    return _fused(x.astype(layer.kernel.dtype).reshape(-1, x.shape[-1]), layer).reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _fused(x: jax.Array, layer: Affine) -> jax.Array:
    from aurora_jax.kernels import linear_hopper

    return linear_hopper.linear_gelu(x, *layer)


# The gradient needs what GELU was applied to, so that pass is the twin's. A first pass that `jax.checkpoint`
# will repeat keeps nothing, and `optimize_remat` gives it the kernel.
_fused.defvjp(
    lambda x, layer: jax.vjp(linear_gelu, x, layer), lambda vjp, grad: vjp(grad), optimize_remat=True
)
