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


class LevelDecoder(NamedTuple):
    perceiver: PerceiverWeights
    heads: dict[str, Affine]  # With `level_condition`, their arrays start with an axis of levels.


class DecoderWeights(NamedTuple):
    surf_heads: dict[str, Affine]
    level_decoders: list[LevelDecoder]  # The second is that of `separate_perceiver`.


class Decoder(nn.Module):
    config: Config
    dtype: str

    @nn.compact
    def __call__(self) -> DecoderWeights:
        c, width = self.config, 2 * self.config.embed_dim

        def head(name: str) -> Affine:
            kernel, bias = Linear(width, c.patch_size**2, name=name)()
            return Affine(kernel.astype(self.dtype), bias)

        def level_head(name: str) -> Affine:
            if not c.level_condition:
                return head(name)
            own = [head(name + suffix) for suffix in layers.level_suffixes(c.level_condition)]
            used = [own[c.level_condition.index(level)] for level in c.levels]
            return jax.tree.map(lambda *leaves: jnp.stack(leaves), *used)

        def head_names(variables: Sequence[str]) -> list[str]:
            return [*variables, *(f"{name}_mod" for name in variables if name in c.modulation_heads)]

        level_decoders = []
        if c.atmos_vars:
            levels = jnp.asarray(features.fourier(c.levels, width, features.LEVEL_HPA))
            latents = linear(levels, Linear(width, width, name="atmos_levels_embed")())
            for separate, name in enumerate(["level_decoder", "level_decoder_alternate"]):
                if c.separate_perceiver or not separate:
                    own = [v for v in c.atmos_vars if (v in c.separate_perceiver) == separate]
                    weights = Perceiver(c.dec_depth, c.num_heads, c.dec_mlp_ratio, self.dtype, name=name)
                    heads = {v: level_head(f"atmos_heads_{v}") for v in head_names(own)}
                    level_decoders.append(LevelDecoder(weights(latents), heads))
        surf_heads = {name: head(f"surf_heads_{name}") for name in head_names(c.network_surf_vars)}
        return DecoderWeights(surf_heads, level_decoders)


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
    aloft = list(dict.fromkeys(channel.name for channel in channels if channel.level is not None))
    levels = [level for level in c.levels if any(channel.level == level for channel in channels)]
    by_decoder = [[name for name in aloft if name in decoder.heads] for decoder in weights.level_decoders]
    computed = surface + [Channel(name, level) for names in by_decoder for name in names for level in levels]

    def apply_heads(heads: list[Affine], x: jax.Array) -> jax.Array:
        joined = jax.tree.map(lambda *leaves: jnp.concatenate(leaves, -1), *heads)
        return layers.by_level(x, joined, jnp.float32)

    def decode_levels(decoder: LevelDecoder, names: list[str], x: jax.Array) -> jax.Array:
        chosen = np.array([c.levels.index(level) for level in levels])
        resampler, heads = decoder.perceiver.for_queries(chosen), [decoder.heads[name] for name in names]
        if c.level_condition:
            heads = jax.tree.map(lambda leaf: leaf[chosen], heads)
        elements = int(len(levels) * x.shape[-1] * max(c.dec_mlp_ratio, 1))
        return perceiver.by_rows(
            lambda rows: apply_heads(heads, perceiver.resample(resampler, rows, c, compute)),
            x[:, 1:],
            elements,
            compute,
        )

    def on_device(weights: DecoderWeights, x: jax.Array) -> jax.Array:
        weights, x = layers.together((weights, x.astype(compute.precision)), compute)
        parts = []
        if surface:
            parts.append(apply_heads([weights.surf_heads[channel.name] for channel in surface], x[:, :1]))
        for decoder, names in zip(weights.level_decoders, by_decoder, strict=True):
            if names:
                parts.append(decode_levels(decoder, names, x))
        fields = jnp.concatenate([unpatchify(part, c.patch_size) for part in parts], 1)
        if list(channels) == computed:
            return fields
        return fields[:, np.array([computed.index(channel) for channel in channels])]

    return mesh.per_device(on_device, compute.mesh, (mesh.REPLICATED, mesh.TOKENS), mesh.FIELDS)(weights, x)
