"""The Perceiver decoder: from tokens to normalised fields [batch, channel, latitude, longitude]."""

from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from aurora_jax import mesh
from aurora_jax.channels import Channel
from aurora_jax.kernels.compute import Compute
from aurora_jax.kernels.linear import Affine, linear
from aurora_jax.model import features, layers, perceiver
from aurora_jax.model.config import Config
from aurora_jax.model.layers import Linear
from aurora_jax.model.perceiver import Perceiver, PerceiverWeights


class DecoderWeights(NamedTuple):
    surf_heads: dict[str, Affine]
    level_decoder: PerceiverWeights | None
    atmos_heads: dict[str, Affine]


class Decoder(nn.Module):
    config: Config
    dtype: str

    @nn.compact
    def __call__(self) -> DecoderWeights:
        c, width = self.config, 2 * self.config.embed_dim

        def heads(kind: str, names: Sequence[str]) -> dict[str, Affine]:
            found = {name: Linear(width, c.patch_size**2, name=f"{kind}_{name}")() for name in names}
            return {name: Affine(kernel.astype(self.dtype), bias) for name, (kernel, bias) in found.items()}

        level_decoder = None
        if c.atmos_vars:
            levels = jnp.asarray(features.fourier(c.levels, width, features.LEVEL_HPA))
            latents = linear(levels, Linear(width, width, name="atmos_levels_embed")())
            level_decoder = Perceiver(
                c.dec_depth, c.num_heads, c.dec_mlp_ratio, self.dtype, name="level_decoder"
            )(latents)
        return DecoderWeights(
            heads("surf_heads", c.surf_vars), level_decoder, heads("atmos_heads", c.atmos_vars)
        )


def unpatchify(x: jax.Array, size: int) -> jax.Array:
    """[batch, level, row, column, (variable, patch)] to [batch, (variable, level), latitude, longitude]."""
    batch, levels, rows, columns, _ = x.shape
    x = x.reshape(batch, levels, rows, columns, -1, size, size)
    return x.transpose(0, 4, 1, 2, 5, 3, 6).reshape(batch, -1, rows * size, columns * size)


def decode(
    weights: DecoderWeights, x: jax.Array, channels: Sequence[Channel], config: Config, compute: Compute
) -> jax.Array:
    """Decode `channels`, in float32. Levels and heads that none of them needs are not computed."""
    c = config
    surface = [channel for channel in channels if channel.level is None]
    names = list(dict.fromkeys(channel.name for channel in channels if channel.level is not None))
    levels = [level for level in c.levels if any(channel.level == level for channel in channels)]
    computed = surface + [Channel(name, level) for name in names for level in levels]

    def apply_heads(heads: list[Affine], x: jax.Array) -> jax.Array:
        return linear(x, jax.tree.map(lambda *leaves: jnp.concatenate(leaves, -1), *heads), jnp.float32)

    def on_device(weights: DecoderWeights, x: jax.Array) -> jax.Array:
        weights, x = layers.together((weights, x.astype(compute.precision)), compute)
        parts = []
        if surface:
            parts.append(apply_heads([weights.surf_heads[channel.name] for channel in surface], x[:, :1]))
        if levels and weights.level_decoder is not None:
            level_decoder = weights.level_decoder.for_queries(np.array([c.levels.index(p) for p in levels]))
            heads = [weights.atmos_heads[name] for name in names]
            elements = int(len(levels) * x.shape[-1] * max(c.dec_mlp_ratio, 1))
            parts.append(
                perceiver.by_rows(
                    lambda rows: apply_heads(heads, perceiver.resample(level_decoder, rows, c, compute)),
                    x[:, 1:],
                    elements,
                    compute,
                )
            )
        fields = jnp.concatenate([unpatchify(part, c.patch_size) for part in parts], 1)
        if list(channels) == computed:
            return fields
        return fields[:, np.array([computed.index(channel) for channel in channels])]

    return mesh.per_device(on_device, compute.mesh, (mesh.REPLICATED, mesh.TOKENS), mesh.FIELDS)(weights, x)
