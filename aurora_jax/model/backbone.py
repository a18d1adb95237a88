"""The Swin-3D U-Net. Tokens are [batch, level, row, column, feature], and float32 between layers."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from aurora_jax import mesh
from aurora_jax.kernels.compute import Compute
from aurora_jax.kernels.linear import Affine, linear
from aurora_jax.model import layers
from aurora_jax.model.blocks import Block, Stacked, run_blocks
from aurora_jax.model.config import Config
from aurora_jax.model.layers import LayerNorm, Linear, Norm

Observer = Callable[[str, jax.Array], None]
"""Is shown the name and the output of each layer, for comparing with upstream."""


class Merge(NamedTuple):
    norm: Norm | None
    reduction: Affine


class Split(NamedTuple):
    lin1: Affine  # centred within each of the four tokens that it makes
    norm: Norm
    lin2: Affine


class BackboneWeights(NamedTuple):
    time_mlp: list[Affine]
    noise_mlp: list[Affine]
    context_down: list[Merge]
    encoder_layers: list[Stacked]
    downsample: list[Merge]
    decoder_layers: list[Stacked]
    upsample: list[Split]


class Stage(nn.Module):
    width: int
    depth: int
    heads: int
    config: Config
    dtype: str

    @nn.compact
    def __call__(self) -> Stacked:
        arguments = self.width, self.heads, self.config, self.dtype
        return Stacked.of([Block(*arguments, name=f"blocks_{i}")() for i in range(self.depth)])


class PatchMerging(nn.Module):
    inputs: int
    outputs: int
    dtype: str
    normalise: bool = True

    @nn.compact
    def __call__(self) -> Merge:
        reduction = Linear(4 * self.inputs, self.outputs, use_bias=False, name="reduction")()
        norm = LayerNorm(4 * self.inputs, name="norm")() if self.normalise else None
        return Merge(norm, reduction.astype(self.dtype))


class PatchSplitting(nn.Module):
    width: int  # of the tokens that it makes
    dtype: str

    @nn.compact
    def __call__(self) -> Split:
        lin1 = Linear(2 * self.width, 4 * self.width, use_bias=False, name="lin1")().kernel
        lin1 = layers.centred(Affine(lin1.reshape(-1, self.width))).kernel.reshape(lin1.shape)
        lin2 = Linear(self.width, self.width, use_bias=False, name="lin2")()
        return Split(
            Affine(lin1).astype(self.dtype), LayerNorm(self.width, name="norm")(), lin2.astype(self.dtype)
        )


class Backbone(nn.Module):
    config: Config
    dtype: str

    @nn.compact
    def __call__(self) -> BackboneWeights:
        c, dtype, width = self.config, self.dtype, self.config.embed_dim
        widths = [width << scale for scale in range(len(c.encoder_depths))]

        def stages(side: str, *columns: list[int] | tuple[int, ...]) -> list[Stacked]:
            rows = enumerate(zip(*columns, strict=True))
            return [
                Stage(w, depth, heads, c, dtype, name=f"{side}_layers_{i}")() for i, (w, depth, heads) in rows
            ]

        noise_layers, context_merges = (2, len(widths) - 1) if c.stochastic else (0, 0)
        return BackboneWeights(
            [Linear(width, width, name=f"time_mlp_{i}")() for i in range(2)],
            [Linear(width, width, name=f"noise_mlp_{i}")().astype(dtype) for i in range(noise_layers)],
            [
                PatchMerging(width, width, dtype, False, name=f"context_down_layers_{i}")()
                for i in range(context_merges)
            ],
            stages("encoder", widths, c.encoder_depths, c.encoder_num_heads),
            [PatchMerging(w, 2 * w, dtype, name=f"downsample_{i}")() for i, w in enumerate(widths[:-1])],
            stages("decoder", widths[::-1], c.decoder_depths, c.decoder_num_heads),
            [PatchSplitting(w, dtype, name=f"upsample_{i}")() for i, w in enumerate(widths[-2::-1])],
        )


def merge(weights: Merge, x: jax.Array, columns: int, compute: Compute) -> jax.Array:
    """Join each 2 × 2 tokens, of which `columns` in a row are real. Odd sizes get zeros at the end."""
    shards = mesh.longitude_shards(compute.mesh)

    def on_device(weights: Merge, x: jax.Array) -> jax.Array:
        if shards > 1:
            source = np.arange(columns + -columns % (2 * shards))
            x = mesh.move_columns(x, np.where(source < columns, source, -1), shards)
        x = jnp.pad(x, [(0, 0), (0, 0), (0, x.shape[2] % 2), (0, x.shape[3] % 2), (0, 0)])
        batch, levels, rows, width, features = x.shape
        x = x.reshape(batch, levels, rows // 2, 2, width // 2, 2 * features).swapaxes(3, 4)
        x = x.reshape(*x.shape[:4], -1)
        if weights.norm is None:
            return linear(x, weights.reduction)
        return linear(layers.layer_norm(x, weights.norm), weights.reduction, jnp.float32)

    return _on_tokens(on_device, compute)(weights, x)


def split(weights: Split, x: jax.Array, rows: int, columns: int, compute: Compute) -> jax.Array:
    """Make 2 × 2 tokens of each one, and drop the padding of `merge`."""
    shards = mesh.longitude_shards(compute.mesh)

    def on_device(weights: Split, x: jax.Array) -> jax.Array:
        batch, levels, height, width, _ = x.shape
        x = linear(x, weights.lin1).reshape(batch, levels, height, width, 2, -1).swapaxes(3, 4)
        x = x.reshape(batch, levels, 2 * height, 2 * width, -1)[:, :, :rows]
        if shards > 1:
            x = mesh.move_columns(x, np.arange(columns + -columns % shards), shards)
        return linear(layers.norm_centred(x[:, :, :, :columns], weights.norm), weights.lin2, jnp.float32)

    return _on_tokens(on_device, compute)(weights, x.astype(compute.precision))


def _on_tokens(function: Callable, compute: Compute) -> Callable:
    function = mesh.per_device(function, compute.mesh, (mesh.REPLICATED, mesh.TOKENS), mesh.TOKENS)
    return jax.checkpoint(function) if compute.remat else function


def _silu_mlp(weights: list[Affine], x: jax.Array) -> jax.Array:
    return linear(jax.nn.silu(linear(x, weights[0]).astype(jnp.float32)), weights[1])


def _contexts(
    weights: BackboneWeights, lead: jax.Array, noise: jax.Array | None, columns: list[int], compute: Compute
) -> list[jax.Array]:
    """What modulates the blocks at each scale: the lead time, plus each token's noise if there is any."""
    contexts = [_silu_mlp(weights.time_mlp, lead)[:, None, None, None]] * len(columns)
    if noise is not None:
        noise = noise.astype(compute.precision)
        contexts = [
            (contexts[0] + _on_tokens(_silu_mlp, compute)(weights.noise_mlp, noise)).astype(compute.precision)
        ]
        for down, width in zip(weights.context_down, columns, strict=False):
            contexts.append(merge(down, contexts[-1], width, compute))
    return [jax.nn.silu(context.astype(jnp.float32)).astype(compute.precision) for context in contexts]


def _drop_path_gates(keys: jax.Array, config: Config) -> list[list[list[jax.Array]]]:
    """For each side of the U-Net, stage and block, [batch, 2]. The rate rises from zero along each side."""
    sides = []
    for side, depths in enumerate((config.encoder_depths, config.decoder_depths)):
        keep = 1 - np.linspace(0, config.drop_path, sum(depths), dtype=np.float32)[:, None]
        draws = jax.vmap(jax.random.uniform, (0, None), 1)(
            jax.vmap(jax.random.fold_in, (0, None))(keys, side), (len(keep), 2)
        )
        gates = (draws < keep[:, None]) / keep[:, None]
        sides.append([list(stage) for stage in jnp.split(gates, np.cumsum(depths)[:-1])])
    return sides


def process(
    weights: BackboneWeights,
    x: jax.Array,
    lead: jax.Array,
    noise: jax.Array | None,
    drop_keys: jax.Array | None,
    config: Config,
    compute: Compute,
    observe: Observer,
) -> jax.Array:
    """Advance tokens by the lead time. The result has twice the features, in the products' precision.

    Args:
        lead: [batch, width], features of the lead time.
        noise: like `x`, for a stochastic model.
        drop_keys: one for each sample; they turn drop path on.
    """
    c, scales = config, len(config.encoder_depths)
    _, levels, rows, columns, _ = x.shape
    grids = [(levels, -(-rows >> scale), -(-columns >> scale)) for scale in range(scales)]
    contexts = _contexts(weights, lead, noise, [grid[2] for grid in grids], compute)
    gates: list = (
        _drop_path_gates(drop_keys, c) if c.drop_path and drop_keys is not None else [[None] * scales] * 2
    )

    skips = []
    for i, (stage, heads) in enumerate(zip(weights.encoder_layers, c.encoder_num_heads, strict=True)):
        x = run_blocks(stage, x, contexts[i], gates[0][i], grids[i], heads, c, compute)
        skips.append(x)
        if i < scales - 1:
            x = merge(weights.downsample[i], x, grids[i][2], compute)
        observe(f"backbone.encoder_layers.{i}", x)
    for i, (stage, heads) in enumerate(zip(weights.decoder_layers, c.decoder_num_heads, strict=True)):
        scale = scales - 1 - i
        x = run_blocks(stage, x, contexts[scale], gates[1][i], grids[scale], heads, c, compute)
        if scale > 0:
            x = split(weights.upsample[i], x, *grids[scale - 1][1:], compute)
        observe(f"backbone.decoder_layers.{i}", x)
        if i > 0 and scale > 0:  # As upstream, the first upsampling gets no skip.
            x += skips[scale - 1]
    return jnp.concatenate([x.astype(compute.precision), skips[0].astype(compute.precision)], -1)
