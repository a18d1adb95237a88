"""AdaLN and the residual sum as the epilogue of the modulation product, which is then never stored."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from aurora_jax.kernels import hopper
from aurora_jax.kernels.hopper import Tiling

TILING = Tiling(stages=4, cluster=2, band=32)


@functools.partial(jax.jit, static_argnames=("also_rounded", "tiling"))
def add_adaptive_norm(
    x: jax.Array,
    y: jax.Array,
    inverse_rms: jax.Array,
    context: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    also_rounded: bool,
    tiling: Tiling = TILING,
) -> list[jax.Array]:
    half = tiling.columns // 2
    shape = tiling.rows, half

    def interleaved(array: jax.Array) -> jax.Array:
        """Put each run of shifts beside its scales, so that one tile of the product has both."""
        return array.reshape(-1, 2, x.shape[1] // half, half).swapaxes(1, 2).reshape(array.shape)

    def finish(product: Callable, row: jax.Array, column: jax.Array, *refs: Any) -> None:
        x_ref, y_ref, inverse_rms, bias, *outputs, x_tile, y_tile, arrived = refs
        where = pl.ds(row, tiling.rows), pl.ds(column * half, half)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.copy_gmem_to_smem(x_ref.at[where], x_tile, arrived)
        plgpu.copy_gmem_to_smem(y_ref.at[where], y_tile, arrived)
        factor = hopper.along(0, inverse_rms.at[where[0]], shape)
        modulation = product()
        shift, scale = (
            modulation[:, i * half : (i + 1) * half]
            + hopper.along(1, bias.at[pl.ds((2 * column + i) * half, half)], shape)
            for i in range(2)
        )
        plgpu.barrier_wait(arrived)
        total = x_tile[...] + (y_tile[...].astype(jnp.float32) * factor * scale + shift)
        x_tile[...] = total
        if also_rounded:
            y_tile[...] = total.astype(y.dtype)
        plgpu.commit_smem()
        for staged, output in zip((x_tile, y_tile), outputs, strict=False):
            plgpu.copy_smem_to_gmem(staged, output.at[where])

    out_type = [jax.ShapeDtypeStruct(x.shape, dtype) for dtype in (x.dtype, y.dtype)[: 1 + also_rounded]]
    scratch = [
        hopper.tile((2, *shape), x.dtype),
        hopper.tile((2, *shape), y.dtype),
        plgpu.Barrier(num_arrivals=2, num_barriers=2),
    ]
    extras = [x, y, inverse_rms, interleaved(bias).astype(jnp.float32)]
    return hopper.matmul(context, interleaved(kernel), extras, out_type, scratch, finish, tiling)
