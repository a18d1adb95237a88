"""Comparing each Hopper kernel with its twin, as is done once on every new card and version."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from aurora_jax.kernels.attention import window_attention
from aurora_jax.kernels.compute import Kernels, Precision
from aurora_jax.kernels.linear import Affine, linear_gated, linear_gelu
from aurora_jax.kernels.norm import add_adaptive_norm
from aurora_jax.kernels.stream import Stream

Case = tuple[Callable[..., Any], tuple]
"""A function of `kernels` and some arrays, and those arrays."""


def cases(precision: Precision, rows: int) -> dict[str, Case]:
    """A seeded call of each kernel, in the forms that a model of this precision uses."""
    random = np.random.default_rng(0)

    def normal(*shape: int, scale: float = 1.0, dtype: str = precision) -> np.ndarray:
        return (scale * random.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype))

    def layer(inputs: int, outputs: int) -> Affine:
        return Affine(normal(inputs, outputs, scale=inputs**-0.5), normal(outputs))  # type: ignore[arg-type]

    def gelu(kernels: Kernels, x: jax.Array, layer: Affine) -> jax.Array:
        return linear_gelu(x, layer, kernels)

    def gated(kernels: Kernels, x: jax.Array, gate: jax.Array, up: jax.Array) -> jax.Array:
        return linear_gated(x, gate, up, kernels)

    def for_gate(width: int) -> tuple:
        return normal(rows, width), layer(width, 128).kernel, layer(width, 128).kernel

    def norm(kernels: Kernels, x: jax.Array, y: jax.Array, context: jax.Array, layer: Affine) -> jax.Array:
        stream = Stream.of(x, precision, compact=precision == "float16")
        return add_adaptive_norm(stream, y, context, layer, kernels).value()

    def recomputed_norm(
        kernels: Kernels, x: jax.Array, y: jax.Array, context: jax.Array, layer: Affine
    ) -> jax.Array:
        return add_adaptive_norm(Stream(x.astype(precision)), y, context, layer, kernels).rounded

    groups = random.integers(0, 3, (2, 144), np.int32)

    def attention(kernels: Kernels, qkv: jax.Array) -> jax.Array:
        return window_attention(qkv, jnp.asarray(groups), 2, kernels)

    for_norm = normal(rows, 128, dtype="float32"), normal(rows, 128), normal(rows, 192), layer(192, 256)
    return {
        "attention": (attention, (normal(2, 2, 144, 384, scale=0.5),)),
        "GELU": (gelu, (normal(rows, 128), layer(128, 256))),
        "wide GELU": (gelu, (normal(rows, 576), layer(576, 256))),
        "gate": (gated, for_gate(128)),
        "gate in steps of 96": (gated, for_gate(480)),
        "AdaLN": (norm, for_norm),
        "recomputed AdaLN": (recomputed_norm, for_norm),
    }


def with_gradient(case: Case) -> Case:
    """The case that also gives the result of the pass that saves for gradients, and those gradients."""
    function, arrays = case

    def both(kernels: Kernels, *arrays: Any) -> Any:
        result, pull_back = jax.vjp(functools.partial(function, kernels), *arrays)
        slope = jnp.cos(jnp.arange(result.size, dtype=jnp.float32)).reshape(result.shape)
        return function(kernels, *arrays), result, pull_back(slope.astype(result.dtype))

    return both, arrays


def disagreement(case: Case, jit: Callable = jax.jit) -> float:
    """The largest difference between kernel and twin, in roundings of the largest value. NaN if either is."""
    function, arrays = case
    fused, plain = jit(lambda *arrays: (function("mosaic", *arrays), function("xla", *arrays)))(*arrays)
    rounding = max(float(jnp.finfo(array.dtype).eps) for array in jax.tree.leaves(arrays))
    pairs = zip(jax.tree.leaves(fused), jax.tree.leaves(plain), strict=True)
    wide = ((np.asarray(a, np.float32), np.asarray(b, np.float32)) for a, b in pairs)
    return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in wide]) / rounding)


TOLERANCE = 4.0
"""Of `disagreement`. The twins round more often than the kernels, which alone makes about 1."""
