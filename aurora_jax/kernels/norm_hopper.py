"""AdaLN and the residual sum as the epilogue of the modulation product, which is then never stored."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from aurora_jax.kernels import hopper
from aurora_jax.kernels.hopper import Tiling
from aurora_jax.kernels.stream import REMAINDER_SCALE, Stream

TILING = Tiling(stages=4, band=32)


@jax.jit
def add_adaptive_norm(
    x: Stream, y: jax.Array, inverse_rms: jax.Array, context: jax.Array, kernel: jax.Array, bias: jax.Array
) -> Stream:
    half = TILING.columns // 2
    shape = TILING.rows, half

    width = y.shape[1]  # of the shifts, and then of the scales
    kernel, bias = (hopper.paired(array[..., :width], array[..., width:], half) for array in (kernel, bias))

    def finish(product: Callable, row: jax.Array, column: jax.Array, *refs: Any) -> None:
        sources, inverse_rms, bias, outputs, (arrived, *tiles) = refs
        where = pl.ds(row, TILING.rows), pl.ds(column * half, half)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for source, tile in zip(sources, tiles, strict=True):
            plgpu.copy_gmem_to_smem(source.at[where], tile, arrived)
        factor = hopper.along(0, inverse_rms.at[where[0]], shape)
        biases = [hopper.along(1, bias.at[pl.ds((2 * column + i) * half, half)], shape) for i in range(2)]
        modulation = product()
        shift, scale = modulation[:, :half] + biases[0], modulation[:, half:] + biases[1]
        plgpu.barrier_wait(arrived)
        branch, *before = (tile[...].astype(jnp.float32) for tile in tiles)
        total = before[0] * (1 / REMAINDER_SCALE) + before[1] if x.compact else before[0]
        total += branch * factor * scale + shift
        # The results take the place of the first two inputs.
        tiles[0][...] = rounded = total.astype(y.dtype)
        if x.rest is not None:
            rest = (total - rounded.astype(jnp.float32)) * REMAINDER_SCALE if x.compact else total
            tiles[1][...] = rest.astype(x.rest.dtype)
        plgpu.commit_smem()
        for tile, output in zip(tiles, outputs, strict=False):
            plgpu.copy_smem_to_gmem(tile, output.at[where])

    sources = [y, *jax.tree.leaves(x)[::-1]][: 3 if x.compact else 2]
    scratch = [
        plgpu.Barrier(num_arrivals=len(sources), num_barriers=2),
        *(hopper.tile((2, *shape), s.dtype, min(128, half * s.dtype.itemsize)) for s in sources),
    ]
    out_type = [jax.ShapeDtypeStruct(part.shape, part.dtype) for part in jax.tree.leaves(x)]
    extras = [sources, inverse_rms, bias.astype(jnp.float32)]
    return Stream(*hopper.matmul(context, kernel, extras, out_type, scratch, finish, TILING))
