"""Swin blocks, and the scan over the blocks of one stage. Tokens are [batch, level, row, column, feature]."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from aurora_jax import mesh
from aurora_jax.kernels.attention import window_attention
from aurora_jax.kernels.compute import Compute
from aurora_jax.kernels.linear import Affine, linear
from aurora_jax.kernels.norm import add_adaptive_norm
from aurora_jax.kernels.stream import Stream
from aurora_jax.model import layers, lora
from aurora_jax.model.config import Config
from aurora_jax.model.layers import MLP, Linear, MLPWeights
from aurora_jax.model.windows import Windows


class BlockWeights(NamedTuple):
    qkv: Affine
    proj: Affine
    norm1: Affine
    mlp: MLPWeights
    norm2: Affine


class Block(nn.Module):
    width: int
    heads: int
    config: Config
    dtype: str

    @nn.compact
    def __call__(self) -> BlockWeights:
        def modulation(name: str) -> Affine:
            """Zero at first, which makes a new block the identity."""
            return Linear(
                self.config.embed_dim, 2 * self.width, kernel_init=nn.initializers.zeros, name=name
            )()

        query_scale = np.repeat(np.array([(self.width // self.heads) ** -0.5, 1, 1], np.float32), self.width)

        def scaled(qkv: Affine) -> Affine:
            return jax.tree.map(lambda leaf: leaf * query_scale, qkv)

        return BlockWeights(
            lora.attention_layer("qkv", self.width, 3 * self.width, scaled, self.config, self.dtype),
            lora.attention_layer("proj", self.width, self.width, layers.centred, self.config, self.dtype),
            modulation("norm1").astype(self.dtype),
            MLP(self.width, self.config.mlp_ratio, self.dtype, name="mlp")(),
            modulation("norm2").astype(self.dtype),
        )


class Stacked(NamedTuple):
    """One value for each block of a stage, arranged for scanning."""

    pairs: Any  # the unshifted and the shifted blocks, each stacked
    last: Any  # the unshifted block that an odd depth leaves over

    @classmethod
    def of(cls, blocks: list[Any]) -> "Stacked":
        paired = len(blocks) // 2 * 2
        halves = [blocks[first:paired:2] for first in (0, 1)] if paired else []
        pairs = [jax.tree.map(lambda *leaves: jnp.stack(leaves), *half) for half in halves]
        return cls(pairs, blocks[-1] if len(blocks) % 2 else None)


def block(
    weights: BlockWeights,
    x: Stream,
    context: jax.Array,
    gates: jax.Array | None,
    windows: Windows,
    heads: int,
    compute: Compute,
) -> Stream:
    """One block on one device's tokens, which are arranged for the windows.

    Args:
        context: after its SiLU; for each token, or [batch, 1, 1, 1, feature].
        gates: [batch, 2], by which drop path multiplies the two branches.
    """

    def add(x: Stream, y: jax.Array, modulation: Affine, branch: int) -> Stream:
        total = add_adaptive_norm(x, y, context, modulation, compute.kernels)
        if gates is None:
            return total
        return x.holding(x.value() + gates[:, branch, None, None, None, None] * (total.value() - x.value()))

    if compute.kernels != "xla":
        # Left to slice a bias out of its stack, XLA adds it in a pass of its own instead of in the product.
        weights = jax.lax.optimization_barrier(weights)
    attend = functools.partial(
        window_attention, groups=windows.groups(), heads=heads, kernels=compute.kernels
    )
    if compute.kernels == "xla" and windows.much_padded:
        qkv = windows.partition(linear(x.rounded, Affine(weights.qkv.kernel)))
        assert weights.qkv.bias is not None  # Padding gets it too.
        branch = linear(windows.reverse(attend(qkv + weights.qkv.bias)), weights.proj)
    else:
        branch = windows.reverse(
            linear(attend(linear(windows.partition(x.rounded), weights.qkv)), weights.proj)
        )
    x = add(x, branch, weights.norm1, 0)
    rounded, mlp, norm2 = layers.together((x.rounded, weights.mlp, weights.norm2), compute)
    return add(x, layers.mlp(rounded, mlp, compute), norm2, 1)


def _recomputed(function: Callable[..., Stream]) -> Callable[..., Stream]:
    """Like `jax.checkpoint`, but keep only the rounded stream, which is all that the products ever see.

    That halves what training holds. The second pass differs from the first by the stream's rounding.
    """

    def gradient(saved: tuple, grads: Stream) -> tuple:
        (rounded, others), grad = jax.lax.optimization_barrier((saved, grads.rounded))
        slopes = jax.vjp(function, Stream(rounded), *others)[1](Stream(grad))
        d_x, *d_others = jax.lax.optimization_barrier(slopes)  # One block's activations at a time.
        return grads.with_gradient(d_x.rounded), *d_others

    recomputed = jax.custom_vjp(function)
    recomputed.defvjp(lambda x, *others: (function(x, *others), (x.rounded, others)), gradient)
    return recomputed


def run_blocks(
    weights: Stacked,
    x: jax.Array,
    context: jax.Array,
    gates: list[jax.Array] | None,
    grid: tuple[int, int, int],
    heads: int,
    config: Config,
    compute: Compute,
) -> jax.Array:
    """All the blocks of a stage. Only one pair is traced and compiled, whatever the depth."""
    shards = mesh.longitude_shards(compute.mesh)
    unshifted = Windows(grid, config.window_size, False, shards, compute.kernels == "xla")
    x, context = unshifted.arrange(x), unshifted.arrange(context) if config.stochastic else context

    def run(shifted: bool, x: Stream, weights: BlockWeights, gates: jax.Array | None) -> Stream:
        windows = dataclasses.replace(unshifted, shifted=shifted)
        function = mesh.per_device(
            lambda x, weights, context, gates: block(weights, x, context, gates, windows, heads, compute),
            compute.mesh,
            (mesh.TOKENS, mesh.REPLICATED, mesh.TOKENS if config.stochastic else mesh.SAMPLES, mesh.SAMPLES),
            mesh.TOKENS,
        )
        return (_recomputed(function) if compute.remat else function)(x, weights, context, gates)

    def run_pair(x: Stream, pair: tuple[list, list]) -> tuple[Stream, None]:
        for shifted, arguments in enumerate(zip(*pair, strict=True)):
            x = run(bool(shifted), x, *arguments)
        return x, None

    stream = Stream.of(
        x, compute.precision, compact=compute.precision == "float16" and compute.kernels == "mosaic"
    )
    stacked_gates = Stacked.of(gates) if gates else Stacked([None, None], None)
    if weights.pairs:
        stream, _ = jax.lax.scan(run_pair, stream, (weights.pairs, stacked_gates.pairs))
    if weights.last is not None:
        stream = run(False, stream, weights.last, stacked_gates.last)
    return unshifted.restore(stream.value())
