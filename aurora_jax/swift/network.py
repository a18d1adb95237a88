"""Swift's network F(x_t, t, c, Δ): a Swin transformer at one resolution.

fields  [batch, channel, latitude, longitude], south first, as the authors have them
tokens  [batch, 1, row, column, feature], which is how `mesh` knows to split them
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from aurora_jax import mesh
from aurora_jax.kernels.attention import window_attention
from aurora_jax.kernels.compute import Compute
from aurora_jax.kernels.linear import linear, linear_gated
from aurora_jax.kernels.norm import add_scaled_norm
from aurora_jax.kernels.stream import Stream
from aurora_jax.swift.config import SwiftConfig
from aurora_jax.swift.parameters import BlockWeights, ModulatedNorm, NetworkWeights

EPSILON = 1e-6


def evaluate(
    weights: NetworkWeights,
    x: jax.Array,
    t: jax.Array,
    condition: jax.Array,
    hours: jax.Array,
    config: SwiftConfig,
    compute: Compute,
) -> jax.Array:
    """F, in float32. The noise time `t`, in radians, and the step in `hours` are [batch]."""
    (rows, columns), size = config.token_grid, config.patch_size
    fields = jnp.concatenate([x, condition], 1).reshape(len(x), -1, rows, size, columns, size)
    # A patch goes in with the channel fastest, and comes out with it slowest.
    patches = fields.transpose(0, 2, 4, 3, 5, 1).reshape(len(x), 1, rows, columns, -1)
    tokens = linear(patches, weights.patch_embed, jnp.float32) + weights.pos_embed
    # The twins also serve for tangents, which a rounded stream would round.
    stream = Stream.of(tokens, "float32" if compute.kernels == "xla" else compute.precision)
    context = embed(weights, t, hours, config)
    for number, block in enumerate(weights.blocks):
        stream = _sharded_block(block, stream, context, number % 2 == 1, config, compute)
    patches = linear(stream.rounded, weights.head, jnp.float32).reshape(len(x), rows, columns, -1, size, size)
    return patches.transpose(0, 3, 1, 4, 2, 5).reshape(x.shape)


def embed(weights: NetworkWeights, t: jax.Array, hours: jax.Array, config: SwiftConfig) -> jax.Array:
    """The conditioning vector [batch, feature], in float32 throughout."""
    half = config.embed_dim // 2
    angles = t[:, None] * (config.time_scale * 1e4 ** (-np.arange(half) / half)).astype(np.float32)
    context = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
    context += linear(hours[:, None] / 10, weights.step_embed)
    for layer in weights.latent_embed:
        context = jax.nn.silu(linear(context, layer))
    return context


@functools.partial(jax.jit, static_argnums=(3, 4, 5))  # Only two blocks are traced, whatever the depth.
def _sharded_block(
    weights: BlockWeights, x: Stream, context: jax.Array, shifted: bool, config: SwiftConfig, compute: Compute
) -> Stream:
    function = mesh.per_device(
        functools.partial(_block, shifted=shifted, config=config, compute=compute),
        compute.mesh,
        (mesh.REPLICATED, mesh.TOKENS, mesh.SAMPLES),
        mesh.TOKENS,
    )
    return (jax.checkpoint(function) if compute.remat else function)(weights, x, context)


def _block(
    weights: BlockWeights, x: Stream, context: jax.Array, shifted: bool, config: SwiftConfig, compute: Compute
) -> Stream:
    def add(x: Stream, y: jax.Array, layer: ModulatedNorm) -> Stream:
        gain, shift = jnp.split(linear(context, layer.modulation)[:, None, None, None], 2, -1)
        scale, shift = layer.norm.scale * (1 + gain), layer.norm.bias * (1 + gain) + shift
        return add_scaled_norm(x, y, shift, scale, compute.kernels, EPSILON)

    (batch, _, rows, columns, width), (tall, wide) = x.rounded.shape, config.window_size
    shift, shards = np.multiply(config.shift_size, shifted), mesh.longitude_shards(compute.mesh)
    tiles = _rolled(x.rounded, -shift, shards).reshape(
        batch, rows // tall, tall, columns // wide, wide, width
    )
    windows = tiles.swapaxes(2, 3).reshape(batch, -1, tall * wide, width)
    attended = _attend(weights, windows, config.num_heads, compute)
    tiles = attended.reshape(batch, rows // tall, columns // wide, tall, wide, width).swapaxes(2, 3)
    x = add(x, _rolled(tiles.reshape(x.rounded.shape), shift, shards), weights.norm1)

    hidden = linear_gated(x.rounded, weights.gate, weights.up, compute.kernels)
    return add(x, linear(hidden, weights.down), weights.norm2)


def _attend(weights: BlockWeights, windows: jax.Array, heads: int, compute: Compute) -> jax.Array:
    """Attention by the cosine of query and key, on [batch, window, token, feature]."""
    values = linear(windows, weights.values)
    both = linear(windows, weights.queries_and_keys).reshape(*windows.shape[:3], 2 * heads, -1)
    both = both.astype(jnp.float32)
    both *= weights.lengths * jax.lax.rsqrt(jnp.maximum(jnp.square(both).sum(-1, keepdims=True), 1e-24))
    qkv = jnp.concatenate([both.astype(values.dtype).reshape(*windows.shape[:3], -1), values], -1)
    return linear(window_attention(qkv, None, heads, compute.kernels), weights.proj)


def _rolled(x: jax.Array, shift: np.ndarray, shards: int) -> jax.Array:
    """Cyclic on both axes and unmasked, so the poles share windows. The published weights depend on that."""
    if shards == 1 or not shift[1]:
        return jnp.roll(x, tuple(shift), (2, 3))
    source = np.roll(np.arange(x.shape[3] * shards), shift[1])
    return mesh.move_columns(jnp.roll(x, shift[0], 2), source, shards)
