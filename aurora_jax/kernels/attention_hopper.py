"""Window attention and its gradient, one window and head to a block.

The tensor cores take 64 rows at a time, so the last tile of a window overlaps the one before: 144 tokens are
rows 0, 64 and 80 onwards. Operands that are summed over tokens need the 32-byte swizzle, since 144 is no
multiple of 64.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from aurora_jax.kernels import hopper
from aurora_jax.kernels.attention import HEAD, MASKED

ROWS = 64


def _product(a: Any, b: Any) -> jax.Array:
    def run(total: Any) -> jax.Array:
        plgpu.wgmma(total, a, b)
        return total[...]

    return pl.run_scoped(run, plgpu.ACC((ROWS, b.shape[1]), jnp.float32))


def _by_row(vector: jax.Array, like: jax.Array) -> jax.Array:
    return jax.lax.broadcast_in_dim(vector, like.shape, [0])


def _for_tiles(tokens: int) -> Callable:
    return lambda body: pl.loop(0, pl.cdiv(tokens, ROWS))(
        lambda i: body(jnp.minimum(i * (ROWS // 8), (tokens - ROWS) // 8) * 8)
    )


def _logits(a: Any, b: Any, start: jax.Array, groups: Sequence[Any]) -> jax.Array:
    """Of 64 rows of `a` against all of `b`, in base 2. The mask is symmetric, so either may be queries."""
    logits = _product(a.at[pl.ds(start, ROWS)], b.transpose((1, 0))) * hopper.LOG2_E
    for labels in groups:
        same = hopper.along(0, labels.at[pl.ds(start, ROWS)], logits.shape) == hopper.along(
            1, labels, logits.shape
        )
        logits = jnp.where(same, logits, logits + MASKED * hopper.LOG2_E)
    return logits


def _per_window_and_head(
    body: Callable, inputs: Sequence[jax.Array], groups: jax.Array | None, parts: int, scratch: Sequence[Any]
) -> jax.Array:
    """Run `body(output, groups, *tiles, *scratch)` once each head-wide part of the inputs is in its tile."""
    windows, tokens, width = inputs[0].shape[0], inputs[0].shape[1], inputs[0].shape[2] // 3
    labels = (
        [] if groups is None else [jnp.pad(groups, [(0, 0), (0, -tokens % 32)])]
    )  # Copies are of 128 bytes.

    def kernel(
        input_refs: list, label_refs: list, out: Any, tiles: list, label_tiles: list, arrived: Any
    ) -> None:
        index = jax.lax.axis_index("block")
        window, head = jax.lax.div(index, width // HEAD), jax.lax.rem(index, width // HEAD)

        def parts_of(ref: Any) -> list[Any]:
            return [
                ref.at[window, :, pl.ds(first + head * HEAD, HEAD)] for first in range(0, ref.shape[2], width)
            ]

        sources = [ref.at[jax.lax.rem(window, ref.shape[0])] for ref in label_refs]
        sources += [part for ref in input_refs for part in parts_of(ref)]
        for source, destination in zip(sources, label_tiles + tiles, strict=False):
            plgpu.copy_gmem_to_smem(source, destination, arrived)
        plgpu.barrier_wait(arrived)
        body(parts_of(out), [ref.at[pl.ds(0, tokens)] for ref in label_tiles], *tiles)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((windows, tokens, parts * width), inputs[0].dtype),
        scratch_types=[
            list(scratch),
            [plgpu.SMEM(table.shape[1:], jnp.int32) for table in labels],
            plgpu.Barrier(num_arrivals=sum(x.shape[2] for x in inputs) // width + len(labels)),
        ],
        grid=(windows * width // HEAD,),
        grid_names=("block",),
        compiler_params=hopper.COMPILER,
    )(list(inputs), labels)


@jax.jit
def forward(qkv: jax.Array, groups: jax.Array | None) -> jax.Array:
    """[window, token, 3 × width] to [window, token, width]. `groups` repeats along the windows."""
    tokens, dtype = qkv.shape[1], qkv.dtype

    def body(out: list, groups: list, q: Any, k: Any, v: Any, staged: Any) -> None:
        @_for_tiles(tokens)
        def _(start: jax.Array) -> None:
            logits = _logits(q, k, start, groups)
            weights = jnp.exp2(logits - _by_row(logits.max(1), logits))
            attended = _product(weights.astype(dtype), v)
            hopper.store(
                attended * _by_row(1 / weights.sum(1), attended), staged, out[0].at[pl.ds(start, ROWS)]
            )

    scratch = [hopper.tile((tokens, HEAD), dtype, swizzle) for swizzle in (128, 128, 32)]
    return _per_window_and_head(body, [qkv], groups, 1, [*scratch, hopper.tile((ROWS, HEAD), dtype)])


@jax.jit
def backward(qkv: jax.Array, groups: jax.Array | None, grad: jax.Array) -> jax.Array:
    """The gradient of `qkv`: a pass over tiles of queries, then one over tiles of keys, so no atomic sums."""
    tokens, dtype = qkv.shape[1], qkv.dtype

    def body(out: list, groups: list, q: Any, k: Any, v: Any, grad: Any, *scratch: Any) -> None:
        first, second, log_totals, means = scratch

        @_for_tiles(tokens)
        def _(start: jax.Array) -> None:
            rows = pl.ds(start, ROWS)
            logits = _logits(q, k, start, groups)
            largest = logits.max(1)
            weights = jnp.exp2(logits - _by_row(largest, logits))
            total = weights.sum(1)
            weights *= _by_row(1 / total, weights)
            d_weights = _product(grad.at[rows], v.transpose((1, 0)))
            mean = (weights * d_weights).sum(1)
            log_totals[rows], means[rows] = largest + jnp.log2(total), mean
            d_logits = weights * (d_weights - _by_row(mean, weights))
            hopper.store(_product(d_logits.astype(dtype), k), first, out[0].at[pl.ds(start, ROWS)])

        @_for_tiles(tokens)
        def _(start: jax.Array) -> None:
            logits = _logits(k, q, start, groups)
            weights = jnp.exp2(logits - hopper.along(1, log_totals, logits.shape))
            hopper.store(
                _product(weights.astype(dtype), grad), second, out[2].at[pl.ds(start, ROWS)], in_flight=1
            )
            d_weights = _product(v.at[pl.ds(start, ROWS)], grad.transpose((1, 0)))
            d_logits = weights * (d_weights - hopper.along(1, means, logits.shape))
            hopper.store(
                _product(d_logits.astype(dtype), q), first, out[1].at[pl.ds(start, ROWS)], in_flight=1
            )

    scratch = [
        *[hopper.tile((tokens, HEAD), dtype, 32)] * 4,
        *[hopper.tile((ROWS, HEAD), dtype)] * 2,
        *[plgpu.SMEM((tokens,), jnp.float32)] * 2,
    ]
    return _per_window_and_head(body, [qkv, grad], groups, 3, scratch)
