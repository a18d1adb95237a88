"""The Perceiver encoder: from normalised fields to tokens [batch, level, row, column, feature]."""

from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from aurora_jax import mesh
from aurora_jax.kernels.compute import Compute
from aurora_jax.kernels.linear import Affine, linear
from aurora_jax.model import features, layers, perceiver
from aurora_jax.model.config import INSOLATION, Config
from aurora_jax.model.features import PlaceFeatures
from aurora_jax.model.insolation import Sun
from aurora_jax.model.layers import MLP, LayerNorm, Linear, MLPWeights, Norm
from aurora_jax.model.perceiver import Perceiver, PerceiverWeights


class Constants(NamedTuple):
    """What a grid and its static fields give the encoder."""

    static: np.ndarray  # [variable, latitude, longitude], normalised
    place: PlaceFeatures


class EncoderWeights(NamedTuple):
    surf_token_embeds: Affine | None
    surf_mlp: MLPWeights
    surf_norm: Norm
    level_agg: PerceiverWeights | None
    absolute_time_embed: Affine
    lead_time_embed: Affine


class EncoderMaps(NamedTuple):
    """The embeddings that never change during a forecast, each [row, column, width]."""

    surface: jax.Array
    place: jax.Array


class PatchEmbed(nn.Module):
    names: tuple[str, ...]
    config: Config

    @nn.compact
    def __call__(self) -> tuple[dict[str, jax.Array], jax.Array]:
        """A kernel [time, patch row, patch column, width] for each variable, and their one bias."""
        c = self.config
        shape = (c.max_history_size, c.patch_size, c.patch_size, c.embed_dim)
        uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        kernels = {name: self.param(f"kernel_{name}", uniform, shape) for name in self.names}
        return kernels, self.param("bias", nn.initializers.zeros, (c.embed_dim,))


class Encoder(nn.Module):
    config: Config
    dtype: str

    @nn.compact
    def __call__(self, constants: Constants) -> tuple[EncoderWeights, EncoderMaps]:
        c, width = self.config, self.config.embed_dim

        def embedding(name: str) -> Affine:
            return Linear(width, width, name=name)()

        # Output-only variables enter as zeros, so their kernels are kept but never multiplied.
        kernels, bias = PatchEmbed(c.surf_vars + c.static_vars, c, name="surf_token_embeds")()
        surface_names = [channel.name for channel in c.inputs if channel.level is None]
        surface_embed = _joined(kernels, surface_names + [INSOLATION] * (INSOLATION in c.surf_vars))

        position, scale = embedding("pos_embed"), embedding("scale_embed")
        latitude, longitude, area, kind = map(jnp.asarray, constants.place)
        place = (
            linear(latitude, Affine(position.kernel[: width // 2]))[:, None]
            + linear(longitude, Affine(position.kernel[width // 2 :], position.bias))
            + jnp.einsum("hkd,wk->hwd", linear(area, scale), kind, precision="highest")
        )
        surface = jnp.broadcast_to(
            bias + self.param("surf_level_encoding", layers.NORMAL, (width,)), place.shape
        )
        if c.static_vars:
            # A static field is the same at each time, so its kernels for all times add up.
            static_embed = jnp.stack([kernels[name].sum(0) for name in c.static_vars]).reshape(-1, width)
            static = jnp.asarray(constants.static)[None, None, :, None]
            # Rows and columns stay apart, or a mesh would gather this map's gradient.
            patches = patchify(static, c.patch_size)[0, 0]
            surface += jnp.einsum("hwf,fd->hwd", patches, static_embed, precision="highest")

        level_agg = None
        if c.atmos_vars:
            kernels, bias = PatchEmbed(c.atmos_vars, c, name="atmos_token_embeds")()
            atmos_embed = _joined(
                kernels, [name for name in c.atmos_vars if name not in c.output_only_atmos_vars]
            )
            if atmos_embed is None:
                atmos_embed = Affine(jnp.zeros((1, width)))
            levels = jnp.asarray(features.fourier(c.levels, width, features.LEVEL_HPA))
            bias += linear(levels, embedding("atmos_levels_embed"))
            latents = self.param("atmos_latents", layers.NORMAL, (c.latent_levels - 1, width))
            level_agg = Perceiver(
                c.enc_depth, c.num_heads, c.mlp_ratio, self.dtype, c.stabilise_level_agg, name="level_agg"
            )(latents, atmos_embed._replace(bias=bias[:, None, None]))

        weights = EncoderWeights(
            surface_embed and surface_embed.astype(self.dtype),
            MLP(width, c.mlp_ratio, self.dtype, name="surf_mlp")(),
            LayerNorm(width, name="surf_norm")(),
            level_agg,
            embedding("absolute_time_embed"),
            embedding("lead_time_embed"),
        )
        return weights, EncoderMaps(surface, place)


def _joined(kernels: dict[str, jax.Array], names: Sequence[str]) -> Affine | None:
    """One layer over the features that `patchify` makes of these variables."""
    if not names:
        return None
    stacked = jnp.stack([kernels[name] for name in names], 1)
    return Affine(stacked.reshape(-1, stacked.shape[-1]))


def patchify(x: jax.Array, size: int) -> jax.Array:
    """[batch, time, variable, level, lat, lon] to [batch, level, row, column, (time, variable, patch)]."""
    batch, times, variables, levels, lat, lon = x.shape
    x = x.reshape(batch, times * variables, levels, lat // size, size, lon // size, size)
    return x.transpose(0, 2, 3, 5, 1, 4, 6).reshape(batch, levels, lat // size, lon // size, -1)


def encode(
    weights: EncoderWeights,
    maps: EncoderMaps,
    state: jax.Array,
    sun: Sun,
    time: jax.Array,
    config: Config,
    compute: Compute,
) -> jax.Array:
    """Everything in the encoder but the lead time, so that sub-steps and members can share it.

    Args:
        state: [batch, time, channel, latitude, longitude], normalised.
        sun: at each of the state's times.
        time: [batch, width], features of the latest time.
    """
    c = config
    count = sum(channel.level is None for channel in c.inputs)

    def encode_surface(weights: EncoderWeights, fixed: jax.Array, fields: jax.Array) -> jax.Array:
        x = jnp.broadcast_to(fixed, (len(fields), 1, *fixed.shape))
        if weights.surf_token_embeds is not None:
            x += linear(patchify(fields[:, :, :, None], c.patch_size), weights.surf_token_embeds, jnp.float32)
        branch = layers.mlp(x.astype(compute.precision), weights.surf_mlp, compute)
        return x + layers.norm_centred(branch, weights.surf_norm)

    def on_device(
        weights: EncoderWeights, maps: EncoderMaps, state: jax.Array, sunlight: jax.Array, time: jax.Array
    ) -> jax.Array:
        state = state.astype(compute.precision)
        surface = state[:, :, :count]
        if INSOLATION in c.surf_vars:
            surface = jnp.concatenate([surface, sunlight.astype(state.dtype)], 2)
        x = encode_surface(weights, maps.surface, surface)
        if (level_agg := weights.level_agg) is not None:
            batch, times, channels, lat, lon = state.shape
            if channels > count:
                levels = state[:, :, count:].reshape(batch, times, -1, len(c.levels), lat, lon)
                patches = patchify(levels, c.patch_size)
            else:
                patches = jnp.zeros((batch, len(c.levels), *x.shape[2:4], 1), state.dtype)
            elements = c.embed_dim * max(len(c.levels), int(c.mlp_ratio * c.latent_levels))
            atmosphere = perceiver.by_rows(
                lambda rows: perceiver.resample(level_agg, rows, c, compute), patches, elements, compute
            )
            x = jnp.concatenate([x, atmosphere], 1)
        return x + maps.place + linear(time, weights.absolute_time_embed)[:, None, None, None]

    specs = mesh.REPLICATED, mesh.MAPS, mesh.STATES, mesh.STATES, mesh.SAMPLES
    run = mesh.per_device(on_device, compute.mesh, specs, mesh.TOKENS)
    return (jax.checkpoint(run) if compute.remat else run)(
        weights, maps, state, sun.field()[:, :, None], time
    )
