"""Swift's parameters, and the weights that are folded from them.

There is one float32 parameter for each of the authors' tensors. A matrix is their transpose, with its rows
and columns in their order; `pos_embed` is [row, column, feature], south first; `logit_scale` is [1, head].
"""

import functools
import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from aurora_jax.kernels.linear import Affine, linear
from aurora_jax.model.layers import NORMAL, LayerNorm, Linear, Norm, centred
from aurora_jax.swift.config import SwiftConfig

Params = dict[str, Any]


class ModulatedNorm(NamedTuple):
    norm: Norm
    modulation: Affine  # to the gains, less 1, and then the shifts


class BlockWeights(NamedTuple):
    queries_and_keys: Affine
    values: Affine
    lengths: jax.Array  # [2 × head, 1]: what the queries and then the keys are scaled to
    proj: Affine  # centred
    norm1: ModulatedNorm
    gate: jax.Array
    up: jax.Array
    down: Affine  # centred
    norm2: ModulatedNorm


class NetworkWeights(NamedTuple):
    patch_embed: Affine
    pos_embed: jax.Array
    step_embed: Affine
    latent_embed: tuple[Affine, Affine]
    blocks: list[BlockWeights]
    head: Affine
    logvar_embed: Affine | None


class Block(nn.Module):
    config: SwiftConfig
    dtype: str

    @nn.compact
    def __call__(self) -> BlockWeights:
        c, width = self.config, self.config.embed_dim

        def adapted(name: str, outputs: int) -> jax.Array:
            kernel = Linear(width, outputs, use_bias=False, name=name)().kernel
            if not c.lora_rank:
                return kernel
            first = Linear(width, c.lora_rank, False, nn.initializers.lecun_normal(), name=f"lora_{name}_A")()
            second = Linear(c.lora_rank, outputs, False, nn.initializers.zeros, name=f"lora_{name}_B")()
            return kernel + linear(first.kernel, second)

        def modulated(number: int) -> ModulatedNorm:
            modulation = Linear(
                width, 2 * width, kernel_init=nn.initializers.zeros, name=f"modulation{number}"
            )
            return ModulatedNorm(LayerNorm(width, name=f"norm{number}")(), modulation())

        def cast(kernel: jax.Array) -> Affine:
            return Affine(kernel.reshape(len(kernel), -1).astype(self.dtype))

        # Stored head by head; used as all queries, all keys and all values.
        qkv = adapted("qkv", 3 * width).reshape(width, c.num_heads, 3, -1).swapaxes(1, 2)
        logit_scale = self.param("logit_scale", nn.initializers.constant(math.log(10)), (1, c.num_heads))[0]
        lengths = jnp.concatenate([jnp.exp(jnp.minimum(logit_scale, math.log(100))), jnp.ones(c.num_heads)])
        gate, up = jnp.split(Linear(width, 2 * c.mlp_dim, use_bias=False, name="up")().kernel, 2, -1)
        return BlockWeights(
            cast(qkv[:, :2]),
            cast(qkv[:, 2]),
            lengths[:, None],
            centred(Affine(adapted("proj", width))).astype(self.dtype),
            modulated(1),
            gate.astype(self.dtype),
            up.astype(self.dtype),
            centred(Linear(c.mlp_dim, width, use_bias=False, name="down")()).astype(self.dtype),
            modulated(2),
        )


class Parameters(nn.Module):
    """The Flax module that owns all of Swift's parameters."""

    config: SwiftConfig
    dtype: str = "float32"

    @nn.compact
    def __call__(self) -> NetworkWeights:
        c, width, cells = self.config, self.config.embed_dim, self.config.patch_size**2
        patch = Linear(cells * (2 * len(c.channels) + len(c.forcings)), width, name="patch_embed")()
        return NetworkWeights(
            Affine(patch.kernel.astype(self.dtype), patch.bias),
            self.param("pos_embed", NORMAL, (*c.token_grid, width)),
            Linear(1, width, name="step_embed")(),
            (Linear(width, width, name="latent_embed_1")(), Linear(width, width, name="latent_embed_2")()),
            [Block(c, self.dtype, name=f"blocks_{number}")() for number in range(c.depth)],
            Linear(width, cells * len(c.channels), False, nn.initializers.zeros, name="head")().astype(
                self.dtype
            ),
            Linear(width, 1, name="logvar_embed")() if c.learned_weighting else None,
        )


def init_parameters(config: SwiftConfig, key: jax.Array) -> Params:
    # Under `jit`, the folding that the module does besides is never run.
    return jax.jit(Parameters(config).init)(key)["params"]


@functools.cache
def _parameter_shapes(config: SwiftConfig) -> Params:
    return jax.eval_shape(lambda: init_parameters(config, jax.random.key(0)))


def parameter_shapes(config: SwiftConfig) -> Params:
    return jax.tree.map(lambda leaf: leaf, _parameter_shapes(config))
