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


def linear_gelu(x: jax.Array, layer: Affine, kernels: Kernels = "xla") -> jax.Array:
    return gelu(linear(x, layer))
