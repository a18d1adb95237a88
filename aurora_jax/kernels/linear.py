"""Linear layers, plain, with GELU and with a gate."""

import functools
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
    """Multiply in the kernel's precision, summing in float32. The result has `dtype`, or the kernel's."""
    kernel, bias = layer
    rows = x.astype(kernel.dtype).reshape(-1, x.shape[-1])
    if kernel.dtype == jnp.float32:
        y = jnp.dot(rows, kernel, precision="highest")  # A GPU would otherwise round the operands to 10 bits.
    else:
        y = _wide_dot(rows, kernel) if dtype == jnp.float32 else jnp.dot(rows, kernel)
    if bias is not None and bias.ndim == 1:
        # Added before the reshape, it is part of the product.
        y, bias = y + (_for_rows(bias, len(y)) if kernel.dtype == jnp.float32 else bias.astype(y.dtype)), None
    y = y.reshape(*x.shape[:-1], -1)
    return y if bias is None else y + bias.astype(y.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _for_rows(vector: jax.Array, rows: int) -> jax.Array:
    """A broadcast whose gradient is a matrix product. XLA's sum down columns is far slower on a CPU."""
    return jnp.broadcast_to(vector, (rows, len(vector)))


@_for_rows.defjvp
def _(rows: int, primals: tuple[jax.Array], slopes: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    ones = jax.lax.optimization_barrier(jnp.ones((rows, 1), jnp.float32))
    return _for_rows(primals[0], rows), jnp.dot(ones, slopes[0][None], precision="highest")


@jax.custom_jvp
def _wide_dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """A float32 result whose derivatives are still products in half precision."""
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


_wide_dot.defjvp(lambda ab, slopes: (_wide_dot(*ab), jax.jvp(jnp.dot, ab, slopes)[1].astype(jnp.float32)))


def gelu(x: jax.Array) -> jax.Array:
    """The exact GELU. `jax.nn.gelu` goes through erfc, which is much slower on a CPU."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


def fits_tiles(x: jax.Array, layer: Affine, kernels: Kernels, step: int = 64) -> bool:
    """Whether a Hopper kernel is wanted for this product and takes its shape and precision."""
    (inputs, outputs), rows = layer.kernel.shape, x.size // x.shape[-1]
    shape_fits = inputs % step == 0 and outputs % 128 == 0 and rows % 8 == 0 and rows >= 128
    return kernels == "mosaic" and layer.kernel.dtype != jnp.float32 and shape_fits


def linear_gelu(x: jax.Array, layer: Affine, kernels: Kernels = "xla") -> jax.Array:
    if not fits_tiles(x, layer, kernels):
        return gelu(linear(x, layer))
    return _fused(x.astype(layer.kernel.dtype).reshape(-1, x.shape[-1]), layer).reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _fused(x: jax.Array, layer: Affine) -> jax.Array:
    from aurora_jax.kernels import linear_hopper

    return linear_hopper.linear_gelu(x, *layer)[0]


def _fused_saving(x: jax.Array, layer: Affine) -> tuple[jax.Array, tuple[jax.Array, Affine, jax.Array]]:
    from aurora_jax.kernels import linear_hopper

    hidden, result = linear_hopper.linear_gelu(x, *layer, also_linear=True)
    return result, (x, layer, hidden)


def _fused_gradient(saved: tuple[jax.Array, Affine, jax.Array], grad: jax.Array) -> tuple[jax.Array, Affine]:
    x, layer, hidden = saved
    return jax.vjp(linear, x, layer)[1](*jax.vjp(gelu, hidden)[1](grad))


# With `optimize_remat`, a first pass that `jax.checkpoint` will repeat stores nothing for the gradient.
_fused.defvjp(_fused_saving, _fused_gradient, optimize_remat=True)


def linear_gated(x: jax.Array, gate: jax.Array, up: jax.Array, kernels: Kernels = "xla") -> jax.Array:
    """SwiGLU: SiLU(x @ gate) × (x @ up)."""
    if not any(fits_tiles(x, Affine(gate), kernels, step) for step in (64, 96)):
        gated, linear_part = (linear(x, Affine(kernel)).astype(jnp.float32) for kernel in (gate, up))
        return (jax.nn.silu(gated) * linear_part).astype(gate.dtype)
    return _fused_gated(x.astype(gate.dtype).reshape(-1, x.shape[-1]), gate, up).reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _fused_gated(x: jax.Array, gate: jax.Array, up: jax.Array) -> jax.Array:
    from aurora_jax.kernels import linear_hopper

    return linear_hopper.linear_gated(x, gate, up)


# A gradient needs both factors, so the pass that keeps them is the twin's.
_fused_gated.defvjp(
    lambda *arrays: jax.vjp(linear_gated, *arrays),
    lambda pull_back, grad: pull_back(grad),
    optimize_remat=True,
)
