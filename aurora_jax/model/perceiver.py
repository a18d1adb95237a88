"""The Perceiver that turns one set of levels into another, at each position by itself.

Arrays are [batch, level, row, column, feature]. The first layer's queries are the same everywhere, so they
are folded into its key projection, which then gives the logits directly. A linear embedding of the context
is folded in too, which may be another for each level.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from aurora_jax.kernels.compute import Compute
from aurora_jax.kernels.linear import Affine, linear
from aurora_jax.kernels.norm import inverse_rms
from aurora_jax.model import layers
from aurora_jax.model.config import Config
from aurora_jax.model.layers import MLP, LayerNorm, Linear, MLPWeights, Norm


class PerceiverLayer(NamedTuple):
    to_logits: Affine | None  # first layer only; its outputs are (query, head)
    to_q: Affine | None  # later layers only
    to_k: Affine | None  # later layers; in the first, only to normalise the keys
    to_v: Affine
    to_out: Affine
    norm1: Norm
    mlp: MLPWeights
    norm2: Norm


class PerceiverWeights(NamedTuple):
    latents: jax.Array  # [query, width]
    layers: list[PerceiverLayer]

    def for_queries(self, chosen: np.ndarray) -> "PerceiverWeights":
        """The weights that give only some of the output levels. Levels do not see each other."""

        def choose(leaf: jax.Array) -> jax.Array:
            lead = leaf.shape[:-1]
            return leaf.reshape(*lead, len(self.latents), -1)[..., chosen, :].reshape(*lead, -1)

        first, *later = self.layers
        first = first._replace(to_logits=jax.tree.map(choose, first.to_logits))
        return PerceiverWeights(self.latents[chosen], [first, *later])


class Perceiver(nn.Module):
    depth: int
    heads: int
    mlp_ratio: float
    dtype: str
    normalise_keys: bool = False

    @nn.compact
    def __call__(self, latents: jax.Array, embedding: Affine | None = None) -> PerceiverWeights:
        return PerceiverWeights(latents, [self._layer(i, latents, embedding) for i in range(self.depth)])

    def _layer(self, i: int, latents: jax.Array, embedding: Affine | None) -> PerceiverLayer:
        width = latents.shape[-1]

        def projection(name: str, outputs: int) -> Affine:
            return Linear(width, outputs, use_bias=False, name=f"{name}_{i}")()

        def cast(layer: Any) -> Any:
            return layer and layer._replace(kernel=layer.kernel.astype(self.dtype))

        to_q, to_kv = projection("to_q", width), layers.composed(embedding, projection("to_kv", 2 * width))
        to_logits, to_k = None, jax.tree.map(lambda leaf: leaf[..., :width], to_kv)
        if i == 0:
            to_logits, to_k = self._fold_queries(linear(latents, to_q), to_k)
        return PerceiverLayer(
            cast(to_logits),
            cast(to_q) if i else None,
            cast(to_k),
            cast(jax.tree.map(lambda leaf: leaf[..., width:], to_kv)),
            cast(layers.centred(projection("to_out", width))),
            LayerNorm(width, name=f"norm1_{i}")(),
            MLP(width, self.mlp_ratio, self.dtype, name=f"mlp_{i}")(),
            LayerNorm(width, name=f"norm2_{i}")(),
        )

    def _fold_queries(self, q: jax.Array, to_k: Affine) -> tuple[Affine, Affine | None]:
        width = q.shape[-1]
        if self.normalise_keys:
            # The keys' bias adds the same to all of a query's logits, which the softmax ignores.
            q = (
                layers.layer_norm(q, LayerNorm(width, name="ln_q_0")())
                * LayerNorm(width, name="ln_k_0")().scale
            )
            to_k = layers.centred(to_k)
        size = width // self.heads
        in_head = np.repeat(np.eye(self.heads, dtype=np.float32), size, 0) * size**-0.5  # [width, head]
        to_logits = Affine((q.T[:, :, None] * in_head[:, None]).reshape(width, -1))
        return layers.composed(to_k, to_logits), to_k if self.normalise_keys else None


def resample(weights: PerceiverWeights, x: jax.Array, config: Config, compute: Compute) -> jax.Array:
    """From the levels of `x` to those of the latents, in float32."""

    def by_head(array: jax.Array) -> jax.Array:
        return array.reshape(*array.shape[:-1], config.num_heads, -1)

    latents = weights.latents[:, None, None]
    for layer in weights.layers:
        if layer.to_logits is not None:
            logits = layers.by_level(x, layer.to_logits, jnp.float32)
            if layer.to_k is not None:
                logits *= inverse_rms(layers.by_level(x, layer.to_k))
            logits = jnp.moveaxis(logits.reshape(*x.shape[:-1], -1, config.num_heads), -2, 2)
        else:
            assert layer.to_q is not None and layer.to_k is not None
            q, k = (
                by_head(linear(latents, layer.to_q, jnp.float32)),
                by_head(layers.by_level(x, layer.to_k, jnp.float32)),
            )
            logits = jnp.einsum("bqrchd,bkrchd->bkqrch", q, k, precision="highest") * q.shape[-1] ** -0.5
        shares = jax.nn.softmax(logits, 1)[..., None]  # [batch, key, query, row, column, head, 1]
        values = by_head(layers.by_level(x, layer.to_v))[:, :, None]
        # There are so few keys that a sum in one pass beats a batch of tiny matrix products.
        mixed = sum((shares[:, key] * values[:, key] for key in range(x.shape[1])), jnp.float32(0))
        attended = linear(mixed.reshape(*mixed.shape[:-2], -1), layer.to_out)
        latents = (latents + layers.norm_centred(attended, layer.norm1, config.perceiver_ln_eps)).astype(
            x.dtype
        )
        branch = layers.mlp(latents, layer.mlp, compute)
        latents = latents + layers.norm_centred(branch, layer.norm2, config.perceiver_ln_eps)
    return latents


def by_rows(function: Callable[[jax.Array], jax.Array], x: jax.Array, elements: int, compute: Compute) -> Any:
    """Apply a function of positions to a few rows at a time; `elements` is its largest activation in each."""
    batch, _, rows, columns, _ = x.shape
    most = max(compute.chunk_elements // (batch * columns * elements), 1)
    sizes = [n for n in range(1, min(most, rows) + 1) if rows % n == 0]
    # The kernels and the tensor cores take positions in eights.
    size = max(sizes, key=lambda n: (n == rows, n * columns % 8 == 0, n))
    if compute.remat:
        function = jax.checkpoint(function, prevent_cse=size == rows)
    if size == rows:
        return function(x)
    chunks = jnp.moveaxis(x.reshape(*x.shape[:2], -1, size, *x.shape[3:]), 2, 0)
    y = jnp.moveaxis(jax.lax.map(function, chunks), 0, 2)
    return y.reshape(*y.shape[:2], rows, *y.shape[4:])
