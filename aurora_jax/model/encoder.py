"""The Perceiver encoder: from normalised fields to tokens [batch, level, row, column, feature]."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from aurora_jax import mesh
from aurora_jax.kernels.compute import Compute
from aurora_jax.kernels.linear import Affine, linear
from aurora_jax.model import features, layers, perceiver
from aurora_jax.model.config import CALENDAR, INSOLATION, Config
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
    calendar_embed: Affine | None


class EncoderMaps(NamedTuple):
    """What never changes during a forecast, each [row, column, feature]."""

    surface: jax.Array
    place: jax.Array
    static: jax.Array | None  # the static fields' patches, if the levels get them too


class PatchEmbed(nn.Module):
    names: tuple[str, ...]
    config: Config

    @nn.compact
    def __call__(self) -> tuple[dict[str, jax.Array], jax.Array]:
        """A kernel [time, patch row, patch column, width] for each variable, and their one bias."""
        c = self.config
        shape = (c.max_history_size, c.patch_size, c.patch_size, c.embed_dim)
        kernels = {name: self.param(f"kernel_{name}", layers.UNIFORM, shape) for name in self.names}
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
        calendar = CALENDAR * c.dynamic_vars
        kernels, bias = PatchEmbed(
            c.network_surf_vars + c.static_vars + calendar, c, name="surf_token_embeds"
        )()
        surface_names = [part.name for part in c.parts(c.inputs) if part.level is None]
        calendar_embed = Affine(_of_uniform(kernels, calendar)) if calendar else None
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
        static_patches = None
        if c.static_vars:
            static_embed = _of_static(kernels, c.static_vars)
            static = jnp.asarray(constants.static)[None, None, :, None]
            # Rows and columns stay apart, or a mesh would gather this map's gradient.
            patches = patchify(static, c.patch_size)[0, 0]
            surface += jnp.einsum("hwf,fd->hwd", patches, static_embed, precision="highest")
            static_patches = patches.astype(self.dtype) if c.atmos_static_vars else None

        level_agg = None
        if c.atmos_vars:
            if c.level_condition:
                own = map(self._level_embedding, layers.level_suffixes(c.level_condition))
                by_level = dict(zip(c.level_condition, own, strict=True))
                kernel, bias = map(jnp.stack, zip(*(by_level[level] for level in c.levels), strict=True))
            else:
                kernel, bias = self._level_embedding("")
            levels = jnp.asarray(features.fourier(c.levels, width, features.LEVEL_HPA))
            bias += linear(levels, embedding("atmos_levels_embed"))
            latents = self.param("atmos_latents", layers.NORMAL, (c.latent_levels - 1, width))
            level_agg = Perceiver(
                c.enc_depth, c.num_heads, c.mlp_ratio, self.dtype, c.stabilise_level_agg, name="level_agg"
            )(latents, Affine(kernel, bias[:, None, None]))

        weights = EncoderWeights(
            surface_embed and surface_embed.astype(self.dtype),
            MLP(width, c.mlp_ratio, self.dtype, name="surf_mlp")(),
            LayerNorm(width, name="surf_norm")(),
            level_agg,
            embedding("absolute_time_embed"),
            embedding("lead_time_embed"),
            calendar_embed,
        )
        return weights, EncoderMaps(surface, place, static_patches)

    def _level_embedding(self, suffix: str) -> tuple[jax.Array, jax.Array]:
        """The kernel and bias for a level's patches, followed by the static patches and the calendar."""
        c = self.config
        static = tuple(f"static_{name}" for name in c.static_vars) * c.atmos_static_vars
        calendar = tuple(f"static_{name}" for name in CALENDAR) * (c.atmos_static_vars and c.dynamic_vars)
        kernels, bias = PatchEmbed(c.atmos_vars + static + calendar, c, name=f"atmos_token_embeds{suffix}")()
        if c.simulate_indexing_bug and "z" in c.atmos_vars:
            kernels |= {"z": kernels["z"] + kernels["static_z"], "static_z": jnp.zeros_like(kernels["z"])}
        embed = _joined(kernels, [name for name in c.atmos_vars if name not in c.output_only_atmos_vars])
        rows = [jnp.zeros((1, c.embed_dim)) if embed is None else embed.kernel]
        rows += [_of_static(kernels, static)] if static else []
        rows += [_of_uniform(kernels, calendar)] if calendar else []
        return jnp.concatenate(rows), bias


def _of_static(kernels: Mapping[str, jax.Array], names: Sequence[str]) -> jax.Array:
    """A static field is the same at each time, so its kernels for all times add up."""
    stacked = jnp.stack([kernels[name].sum(0) for name in names])
    return stacked.reshape(-1, stacked.shape[-1])


def _of_uniform(kernels: Mapping[str, jax.Array], names: Sequence[str]) -> jax.Array:
    """For fields that are also the same everywhere, one row each."""
    return jnp.stack([kernels[name].sum((0, 1, 2)) for name in names])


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


def _followed_by(patches: jax.Array, shared: Sequence[jax.Array]) -> jax.Array:
    """Append features that broadcast against the patches' other axes."""
    spread = [jnp.broadcast_to(each, (*patches.shape[:-1], each.shape[-1])) for each in shared]
    return jnp.concatenate([patches, *spread], -1, patches.dtype)


def encode(
    weights: EncoderWeights,
    maps: EncoderMaps,
    state: jax.Array,
    sun: Sun,
    time: jax.Array,
    calendar: jax.Array | None,
    config: Config,
    compute: Compute,
) -> jax.Array:
    """Everything in the encoder but the lead time, so that sub-steps and members can share it.

    Args:
        state: [batch, time, channel, latitude, longitude], normalised, with wave variables in parts.
        sun: at each of the state's times.
        time: [batch, width], features of the latest time.
        calendar: [batch, 6], more of them, for `dynamic_vars`.
    """
    c = config
    count = sum(part.level is None for part in c.parts(c.inputs))

    def encode_surface(weights: EncoderWeights, fixed: jax.Array, fields: jax.Array) -> jax.Array:
        x = jnp.broadcast_to(fixed, (len(fields), 1, *fixed.shape[-3:]))
        if weights.surf_token_embeds is not None:
            x += linear(patchify(fields[:, :, :, None], c.patch_size), weights.surf_token_embeds, jnp.float32)
        branch = layers.mlp(x.astype(compute.precision), weights.surf_mlp, compute)
        return x + layers.norm_centred(branch, weights.surf_norm)

    def on_device(
        weights: EncoderWeights, maps: EncoderMaps, state: jax.Array, sunlight: jax.Array, dates: tuple
    ) -> jax.Array:
        (time, calendar), fixed, state = dates, maps.surface, state.astype(compute.precision)
        if weights.calendar_embed is not None:
            fixed += linear(calendar, weights.calendar_embed)[:, None, None, None]
        surface = state[:, :, :count]
        if INSOLATION in c.surf_vars:
            surface = jnp.concatenate([surface, sunlight.astype(state.dtype)], 2)
        x = encode_surface(weights, fixed, surface)
        if (level_agg := weights.level_agg) is not None:
            batch, times, channels, lat, lon = state.shape
            if channels > count:
                levels = state[:, :, count:].reshape(batch, times, -1, len(c.levels), lat, lon)
                patches = patchify(levels, c.patch_size)
            else:
                patches = jnp.zeros((batch, len(c.levels), *x.shape[2:4], 1), state.dtype)
            if c.atmos_static_vars:
                shared = maps.static, None if calendar is None else calendar[:, None, None, None]
                patches = _followed_by(patches, [features for features in shared if features is not None])
            elements = c.embed_dim * max(len(c.levels), int(c.mlp_ratio * c.latent_levels))
            atmosphere = perceiver.by_rows(
                lambda rows: perceiver.resample(level_agg, rows, c, compute), patches, elements, compute
            )
            x = jnp.concatenate([x, atmosphere], 1)
        return x + maps.place + linear(time, weights.absolute_time_embed)[:, None, None, None]

    specs = mesh.REPLICATED, mesh.MAPS, mesh.STATES, mesh.STATES, mesh.SAMPLES
    run = mesh.per_device(on_device, compute.mesh, specs, mesh.TOKENS)
    return (jax.checkpoint(run) if compute.remat else run)(
        weights, maps, state, sun.field()[:, :, None], (time, calendar)
    )
