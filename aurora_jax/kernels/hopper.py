"""What our Pallas Mosaic GPU kernels share: shared-memory tiles, and a matrix product with any epilogue."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import backend
from jax.typing import DTypeLike

COMPILER = plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane)
LOG2_E = 1.4426950408889634


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int = 128
    columns: int = 128
    step: int = 64
    """Elements of the contracted axis in one stage of the pipeline: a multiple of 32 that divides it."""
    stages: int = 4
    cluster: int = 1
    """Blocks that work on neighbouring rows and share one load of the weights."""
    band: int = 16
    """Tiles across that are worked through before going down, so that their weights stay in the cache."""


def tile(shape: tuple[int, ...], dtype: DTypeLike, swizzle: int = 128) -> Any:
    """Shared memory laid out for the tensor cores."""
    tiling = plgpu.TilingTransform((8, swizzle // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))


def along(axis: int, vector: Any, shape: tuple[int, ...]) -> jax.Array:
    """Load a vector and repeat it into a tile, so that it runs along `axis`."""
    layout = plgpu.Layout.WGMMA.reduce(1 - axis)
    loaded = plgpu.load(vector, layout=layout, optimized=False)  # type: ignore[call-arg]
    return jax.lax.broadcast_in_dim(loaded, shape, [axis])


def store(value: jax.Array, staged: Any, destination: Any, in_flight: int = 0) -> None:
    """Send a tile out through `staged`, once no more than `in_flight` earlier ones are still being read."""
    value = value.astype(staged.dtype)
    plgpu.wait_smem_to_gmem(in_flight, wait_read_only=True)
    staged[...] = value
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staged, destination)


def paired(first: jax.Array, second: jax.Array, run: int) -> jax.Array:
    """The columns of both, in alternate runs, so that one tile of a product has a run of each."""
    runs = [array.reshape(*array.shape[:-1], -1, run) for array in (first, second)]
    return jnp.stack(runs, -2).reshape(*first.shape[:-1], -1)


def multiprocessors() -> int:
    """Of the abstract device, if one is set for lowering or interpreting without a GPU."""
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    return abstract.num_cores if abstract and abstract.num_cores else backend.get_default_device().core_count


def matmul(
    a: jax.Array,
    b: jax.Array,
    extras: Sequence[Any],
    out_type: Sequence[jax.ShapeDtypeStruct],
    scratch: Sequence[Any],
    finish: Callable[..., None],
    tiling: Tiling,
) -> Any:
    """`a @ b`, a tile at a time, with `finish` in charge of what is stored.

    One warpgroup loads, and two take alternate tiles, so one's epilogue runs during the other's product.
    The last tile overlaps the one before it when the tiles do not divide the rows. Either may be stored last,
    so repeatable bits need a row's sum to be the same wherever it lies in a tile. The interpreter's is not.

    Args:
        scratch: each has a leading axis of 2, one entry for each computing warpgroup.
        finish: called as `finish(product, row, column, *extras, outputs, scratch)` with the tile's first
            row and its number across. `product()` computes the tile, in float32.
    """
    (m, k), n, t = a.shape, b.shape[1], tiling
    down, across, steps = pl.cdiv(m, t.rows * t.cluster), n // t.columns, k // t.step
    band = max(size for size in range(1, t.band + 1) if across % size == 0)
    clusters = min(multiprocessors() // t.cluster, down * across)
    shared, swizzle = ("cluster",) if t.cluster > 1 else None, 64 if t.step % 64 else 128

    def kernel(a_ref: Any, b_ref: Any, *refs: Any) -> None:
        *refs, own, a_stages, b_stages, full, empty = refs  # type: ignore[assignment]
        group, first = jax.lax.axis_index("group"), jax.lax.axis_index("clusters")
        tiles = jax.lax.div(down * across - first + clusters - 1, clusters)

        def place(turn: jax.Array) -> tuple[jax.Array, jax.Array]:
            index = first + turn * clusters
            row = jax.lax.rem(jax.lax.div(index, band), down) * t.cluster
            row += jax.lax.axis_index("cluster") if shared else 0
            column = jax.lax.div(index, band * down) * band + jax.lax.rem(index, band)
            return jnp.minimum(row * (t.rows // 8), (m - t.rows) // 8) * 8, column

        def slot(turn: jax.Array, step: Any) -> jax.Array:
            return jax.lax.rem(turn * steps + step, t.stages)

        @pl.when(group == 2)
        def load() -> None:
            plgpu.set_max_registers(40, action="decrease")

            @pl.loop(0, tiles)
            def _(turn: jax.Array) -> None:
                row, column = place(turn)

                @pl.loop(0, steps)
                def _(step: jax.Array) -> None:
                    stage, depth = slot(turn, step), pl.ds(step * t.step, t.step)
                    pl.when(turn * steps + step >= t.stages)(lambda: plgpu.barrier_wait(empty.at[stage]))
                    # Each warpgroup has barriers of its own, since a waiter must see every phase of one.
                    arrived = full.at[jax.lax.rem(turn, 2) * t.stages + stage]
                    plgpu.copy_gmem_to_smem(a_ref.at[pl.ds(row, t.rows), depth], a_stages.at[stage], arrived)
                    weights = b_ref.at[depth, pl.ds(column * t.columns, t.columns)]
                    plgpu.copy_gmem_to_smem(weights, b_stages.at[stage], arrived, collective_axes=shared)

            # A block must outlive the last signals that its neighbour sends it.
            pl.loop(0, jnp.minimum(tiles * steps, t.stages))(
                lambda stage: plgpu.barrier_wait(empty.at[stage])
            )

        @pl.when(group < 2)
        def compute() -> None:
            plgpu.set_max_registers(232, action="increase")

            @pl.loop(0, jax.lax.div(tiles - group + 1, 2))
            def _(own_turn: jax.Array) -> None:
                turn = 2 * own_turn + group

                def accumulate(total: Any) -> jax.Array:
                    @pl.loop(0, steps)
                    def _(step: jax.Array) -> None:
                        stage = slot(turn, step)
                        plgpu.barrier_wait(full.at[group * t.stages + stage])
                        plgpu.wgmma(total, a_stages.at[stage], b_stages.at[stage])
                        plgpu.wgmma_wait(1)
                        pl.when(step > 0)(lambda: plgpu.barrier_arrive(empty.at[slot(turn, step - 1)]))

                    result = total[...]
                    plgpu.barrier_arrive(empty.at[slot(turn, steps - 1)])
                    return result

                def product() -> jax.Array:
                    return pl.run_scoped(accumulate, plgpu.ACC((t.rows, t.columns), jnp.float32))

                finish(
                    product,
                    *place(turn),
                    *refs[: len(extras)],
                    refs[len(extras) :],
                    [ref.at[group] for ref in own],
                )

            plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(
        kernel,
        out_type=list(out_type),
        scratch_types=[
            list(scratch),
            tile((t.stages, t.rows, t.step), a.dtype, swizzle),
            tile((t.stages, t.step, t.columns), b.dtype, swizzle),
            plgpu.Barrier(num_arrivals=2, num_barriers=2 * t.stages),
            plgpu.ClusterBarrier(collective_axes=shared, num_barriers=t.stages)
            if shared
            else plgpu.Barrier(num_barriers=t.stages),
        ],
        grid=(clusters,),
        grid_names=("clusters",),
        cluster=(t.cluster,) if shared else (),
        cluster_names=shared or (),
        num_threads=3,
        thread_name="group",
        compiler_params=COMPILER,
    )(a, b, *extras)
