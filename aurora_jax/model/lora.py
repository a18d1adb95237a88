"""LoRA: low-rank changes to the two linear layers of each block's attention.

An adapter is always added to its layer's weights, never run beside them, so the blocks know nothing of it.
If one adapter serves a whole rollout, that is done once, in `Aurora.prepare`. Otherwise the weights keep the
adapters' small factors, and each step adds the product that it needs.
"""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from aurora_jax.errors import UserError
from aurora_jax.kernels.linear import Affine
from aurora_jax.model.config import Config
from aurora_jax.model.layers import UNIFORM, Linear


class Adapted(NamedTuple):
    """A layer whose adapter depends on the step. In a stage, each array starts with an axis of blocks."""

    layer: Affine
    down: jax.Array  # [adapter, in, rank]
    up: jax.Array  # [adapter, rank, out]


def attention_layer(
    name: str, inputs: int, outputs: int, fold: Callable[[Affine], Affine], config: Config, dtype: str
) -> Any:
    """Declare a layer of the calling module, and its adapters if any. `fold` acts linearly on outputs."""
    c, layer = config, Linear(inputs, outputs, name=name)()
    if not c.use_lora:
        return fold(layer).astype(dtype)

    def factors(letter: str, *shape: int, init: nn.initializers.Initializer) -> jax.Array:
        count = c.lora_steps if c.lora_mode == "all" else 1
        names = [f"lora_{name}_{i}_{letter}" for i in range(count)]
        return jnp.stack([Linear(shape[0], shape[1], False, init, name=each)().kernel for each in names])

    down = factors("A", inputs, c.lora_r, init=UNIFORM)
    up = factors("B", c.lora_r, outputs, init=nn.initializers.zeros) * (c.lora_alpha / c.lora_r)
    return Adapted(fold(layer).astype(dtype), down.astype(dtype), fold(Affine(up)).kernel.astype(dtype))


def at_step(weights: Any, step: jax.Array, config: Config) -> Any:
    """The tree with a plain layer for each `Adapted` one, as it is at this step of a rollout, from 0."""
    active = (step < config.lora_steps) & (step >= (config.lora_mode == "from_second"))

    def choose(factors: jax.Array) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(factors, step, factors.ndim - 3, False)  # It clamps the index.

    def is_adapted(node: Any) -> bool:
        return isinstance(node, Adapted)

    def merge(node: Any) -> Any:
        if not is_adapted(node):
            return node
        change = _product(choose(node.down) * active, choose(node.up))
        return node.layer._replace(kernel=node.layer.kernel + change)

    return jax.tree.map(merge, weights, is_leaf=is_adapted)


def _product(down: jax.Array, up: jax.Array) -> jax.Array:
    return jnp.matmul(down, up, precision="highest")


def is_adapter(path: str) -> bool:
    """Whether a parameter, by its path joined with slashes, belongs to an adapter."""
    return "/lora_" in path


def with_rank(config: Config, rank: int) -> Config:
    """The architecture with adapters of this rank. One that has adapters keeps their mode."""
    if config.use_lora and rank < config.lora_r:
        raise UserError(
            f"The model has LoRA adapters of rank {config.lora_r}, which rank {rank} cannot hold. "
            f"Choose a rank of at least {config.lora_r}."
        )
    return config.replace(use_lora=True, lora_r=rank)


def resized(params: dict[str, Any], old: Config, new: Config, seed: int = 0) -> dict[str, Any]:
    """Parameters with the adapters of `new`, which `with_rank` made of `old`, and the same forecasts."""
    flat = flatten_dict(params, sep="/")
    gain = (old.lora_alpha / old.lora_r) / (new.lora_alpha / new.lora_r)
    for path, leaf in flatten_dict(new.parameter_shapes(), sep="/").items():
        if not is_adapter(path):
            continue
        if path.endswith("_A/kernel"):
            random = np.random.default_rng([seed, zlib.crc32(path.encode())])
            values = (random.uniform(-1, 1, leaf.shape) * leaf.shape[0] ** -0.5).astype(np.float32)
            if path in flat:
                values[:, : old.lora_r] = flat[path]
        else:
            values = np.zeros(leaf.shape, np.float32)
            if path in flat:
                values[: old.lora_r] = gain * np.asarray(flat[path])
        flat[path] = values
    return unflatten_dict(flat, sep="/")


def merged(params: dict[str, Any], config: Config) -> dict[str, Any]:
    """Parameters with no adapters, whose layers have the first adapter added for good."""
    flat = flatten_dict(params, sep="/")
    for path in [path for path in flat if is_adapter(path) and path.endswith("_0_A/kernel")]:
        layer = path.replace("lora_", "").replace("_0_A", "")
        up = flat[path.replace("_0_A", "_0_B")] * (config.lora_alpha / config.lora_r)
        flat[layer] = flat[layer] + _product(flat[path], up)
    return unflatten_dict({path: leaf for path, leaf in flat.items() if not is_adapter(path)}, sep="/")
