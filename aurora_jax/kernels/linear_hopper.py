"""Linear layers with GELU or a SiLU gate as their epilogue."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from aurora_jax.kernels import hopper
from aurora_jax.kernels.hopper import Tiling

# The logit of the normal distribution function, as x times a polynomial in x², fitted for |x| up to 7.
LOGIT = (1.5950158, 0.074011298, -0.00070303423)


def gelu(x: jax.Array) -> jax.Array:
    """Within 3e-5 of the exact GELU, which is inside half precision's rounding, at a third of erf's cost."""
    square = jnp.minimum(x * x, 49.0)
    constant, linear, quadratic = (-hopper.LOG2_E * term for term in LOGIT)
    root = jax.lax.rsqrt(1 + jnp.exp2(x * (constant + square * (linear + square * quadratic))))
    return x * root * root


@functools.partial(jax.jit, static_argnames="also_linear")
def linear_gelu(
    x: jax.Array, kernel: jax.Array, bias: jax.Array, also_linear: bool = False
) -> list[jax.Array]:
    """The result and before it, if `also_linear`, what GELU was applied to."""
    # Sharing the weights' load pays once a tile's product is long enough to hide the wait for the neighbour.
    t = Tiling(stages=5, cluster=2 if len(kernel) > 512 else 1)

    def finish(
        product: Callable, row: jax.Array, column: jax.Array, bias: Any, outputs: list, own: list
    ) -> None:
        (staged,), columns = own, pl.ds(column * t.columns, t.columns)
        total = hopper.along(1, bias.at[columns], staged.shape) + product()
        for output in outputs:
            result = gelu(total) if output is outputs[-1] else total
            hopper.store(result, staged, output.at[pl.ds(row, t.rows), columns])

    out_type = [jax.ShapeDtypeStruct((len(x), kernel.shape[1]), x.dtype)] * (1 + also_linear)
    scratch = [hopper.tile((2, t.rows, t.columns), x.dtype)]
    return hopper.matmul(x, kernel, [bias.astype(jnp.float32)], out_type, scratch, finish, t)


@jax.jit
def linear_gated(x: jax.Array, gate: jax.Array, up: jax.Array) -> jax.Array:
    """SiLU(x @ gate) × (x @ up), of which neither factor is stored."""
    t = Tiling(stages=5, cluster=2) if len(gate) % 64 == 0 else Tiling(step=96, cluster=2)
    half = t.columns // 2

    def finish(product: Callable, row: jax.Array, column: jax.Array, outputs: list, own: list) -> None:
        both = product()
        root = jax.lax.rsqrt(1 + jnp.exp2(both[:, :half] * -hopper.LOG2_E))
        where = pl.ds(row, t.rows), pl.ds(column * half, half)
        hopper.store(both[:, :half] * root * root * both[:, half:], own[0], outputs[0].at[where])

    out_type = [jax.ShapeDtypeStruct((len(x), gate.shape[1]), x.dtype)]
    scratch = [hopper.tile((2, t.rows, half), x.dtype)]
    return hopper.matmul(x, hopper.paired(gate, up, half), [], out_type, scratch, finish, t)[0]
