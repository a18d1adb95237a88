"""Swin blocks, and the scan over the blocks of one stage. Tokens are [batch, level, row, column, feature]."""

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
from aurora_jax.model import layers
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

        query_scale = np.repeat(np.float32([(self.width // self.heads) ** -0.5, 1, 1]), self.width)
        qkv = jax.tree.map(lambda leaf: leaf * query_scale, Linear(self.width, 3 * self.width, name="qkv")())
        return BlockWeights(
            qkv.astype(self.dtype),
            layers.centred(Linear(self.width, self.width, name="proj")()).astype(self.dtype),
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
    x: jax.Array,
    context: jax.Array,
    gates: jax.Array | None,
    windows: Windows,
    heads: int,
    compute: Compute,
) -> jax.Array:
    """One block on one device's tokens.

    Args:
        x: the float32 residual stream.
        context: after its SiLU; for each token, or [batch, 1, 1, 1, feature].
        gates: [batch, 2], by which drop path multiplies the two branches.
    """

    def add(x: jax.Array, y: jax.Array, modulation: Affine, branch: int) -> list[jax.Array]:
        totals = add_adaptive_norm(x, y, context, modulation, branch == 0 and gates is None, compute.kernels)
        return totals if gates is None else [x + gates[:, branch, None, None, None, None] * (totals[0] - x)]

    qkv = linear(windows.partition(x.astype(compute.precision)), weights.qkv)
    attended = windows.reverse(window_attention(qkv, windows.groups(), heads, compute.kernels))
    totals = add(x, linear(attended, weights.proj), weights.norm1, 0)
    return add(totals[0], layers.mlp(totals[-1], weights.mlp, compute), weights.norm2, 1)[0]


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

    def run(shifted: bool, x: jax.Array, weights: BlockWeights, gates: jax.Array | None) -> jax.Array:
        shards = mesh.longitude_shards(compute.mesh)
        windows = Windows(grid, config.window_size, shifted, shards, compute.kernels == "xla")
        specs = mesh.REPLICATED, mesh.TOKENS, mesh.TOKENS if config.stochastic else mesh.SAMPLES, mesh.SAMPLES
        function = mesh.per_device(
            lambda *arrays: block(*arrays, windows, heads, compute), compute.mesh, specs, mesh.TOKENS
        )
        return (jax.checkpoint(function) if compute.remat else function)(weights, x, context, gates)

    def run_pair(x: jax.Array, pair: tuple[list, list]) -> tuple[jax.Array, None]:
        for shifted, arguments in enumerate(zip(*pair, strict=True)):
            x = run(bool(shifted), x, *arguments)
        return x, None

    stacked_gates = Stacked.of(gates) if gates else Stacked([None, None], None)
    if weights.pairs:
        x, _ = jax.lax.scan(run_pair, x, (weights.pairs, stacked_gates.pairs))
    return x if weights.last is None else run(False, x, weights.last, stacked_gates.last)
