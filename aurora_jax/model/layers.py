"""Parameters of the small layers, and the algebra that folds them.

The Flax modules of this package declare parameters, float32 and one for each tensor of upstream. Calling
one gives its *weights*: the same parameters folded, stacked and cast for the pure functions beside it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from aurora_jax.channels import Channel
from aurora_jax.kernels.compute import Compute
from aurora_jax.kernels.linear import Affine, linear, linear_gelu
from aurora_jax.kernels.norm import EPSILON, inverse_rms

NORMAL = nn.initializers.normal(0.02)
UNIFORM = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class Norm(NamedTuple):
    scale: jax.Array
    bias: jax.Array


class MLPWeights(NamedTuple):
    fc1: Affine
    fc2: Affine  # centred


class Linear(nn.Module):
    inputs: int
    outputs: int
    use_bias: bool = True
    kernel_init: nn.initializers.Initializer = NORMAL

    @nn.compact
    def __call__(self) -> Affine:
        kernel = self.param("kernel", self.kernel_init, (self.inputs, self.outputs))
        return Affine(
            kernel, self.param("bias", nn.initializers.zeros, (self.outputs,)) if self.use_bias else None
        )


class LayerNorm(nn.Module):
    width: int

    @nn.compact
    def __call__(self) -> Norm:
        shape = (self.width,)
        return Norm(
            self.param("scale", nn.initializers.ones, shape), self.param("bias", nn.initializers.zeros, shape)
        )


class MLP(nn.Module):
    """Two layers with GELU between them. In Aurora a normalisation always follows."""

    width: int
    ratio: float
    dtype: str

    @nn.compact
    def __call__(self) -> MLPWeights:
        hidden = int(self.width * self.ratio)
        fc1, fc2 = Linear(self.width, hidden, name="fc1")(), Linear(hidden, self.width, name="fc2")()
        return MLPWeights(fc1.astype(self.dtype), centred(fc2).astype(self.dtype))


def centred(layer: Affine) -> Affine:
    """The layer whose outputs are those of `layer` less their mean: half of a layer normalisation."""
    return jax.tree.map(lambda leaf: leaf - leaf.mean(-1, keepdims=True), layer)


def composed(first: Affine | None, second: Affine) -> Affine:
    """One layer that does what `first`, if any, and then `second` do."""
    if first is None:
        return second
    bias = second.bias if first.bias is None else linear(first.bias, second)
    return Affine(linear(first.kernel, Affine(second.kernel)), bias)


def by_level(x: jax.Array, layer: Affine, dtype: DTypeLike | None = None) -> jax.Array:
    """`linear` of [batch, level, ...], where the layer's arrays may start with an axis of levels."""
    if layer.kernel.ndim == 2:
        return linear(x, layer, dtype)
    return jax.vmap(lambda x, layer: linear(x, layer, dtype), (1, 0), 1)(x, layer)


def level_suffixes(levels: Sequence[float]) -> list[str]:
    """What ends the names of the modules that each level has to itself."""
    return [Channel("_at", level).key for level in levels]


def mlp(x: jax.Array, weights: MLPWeights, compute: Compute) -> jax.Array:
    return linear(*together((linear_gelu(x, weights.fc1, compute.kernels), weights.fc2), compute))


def together(inputs: Any, compute: Compute) -> Any:
    """Where memory is short, have the gradients of all these finished before the backward pass goes on.

    XLA would put off those of the weights, and hold the activations that they need meanwhile.
    """
    return jax.lax.optimization_barrier(inputs) if compute.remat else inputs


def norm_centred(y: jax.Array, norm: Norm, epsilon: float = EPSILON) -> jax.Array:
    """Layer normalisation, in float32, of values whose mean is already zero."""
    return y.astype(jnp.float32) * inverse_rms(y, epsilon) * norm.scale + norm.bias


def layer_norm(x: jax.Array, norm: Norm) -> jax.Array:
    return norm_centred(x - x.mean(-1, keepdims=True), norm)
