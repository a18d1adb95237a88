"""Turning parameters into weights a part at a time, so that neither host nor device holds both whole."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from aurora_jax import runtime
from aurora_jax.forecast import stepping
from aurora_jax.model import Aurora
from aurora_jax.swift import Swift

PART_BYTES = 2**29


class Preparation:
    """A model's `prepare`, compiled before its parameters need be read."""

    def __init__(self, model: Aurora | Swift, static: Mapping[str, np.ndarray]) -> None:
        sharding, constants = stepping.sharding(model), model.constants(static)
        whole, self._sharding, self._constants = jax.jit(model.prepare), sharding, constants  # Traced once.
        shapes = jax.tree.map(lambda leaf: leaf.update(sharding=sharding), model.config.parameter_shapes())
        (params, given), (weights, self._tree) = map(
            jax.tree.flatten, (shapes, whole.eval_shape(shapes, constants))
        )

        def some_weights(wanted: list[int], params: list[Any], constants: Any) -> list[jax.Array]:
            leaves = jax.tree.leaves(whole(jax.tree.unflatten(given, params), constants))
            return [leaves[index] for index in wanted]

        ends = list(itertools.accumulate(leaf.size * leaf.dtype.itemsize for leaf in weights))
        parts = itertools.groupby(range(len(ends)), lambda index: ends[index] // PART_BYTES)
        self._programs = [
            runtime.jit(functools.partial(some_weights, list(part)), out_shardings=sharding)
            .lower(params, constants)
            .compile()
            for _, part in parts
        ]

    @property
    def out_info(self) -> Any:
        """The weights' shapes and shardings."""
        return jax.tree.unflatten(self._tree, [leaf for part in self._programs for leaf in part.out_info])

    def __call__(self, params: list[Any]) -> Any:
        """The weights, from the parameters' leaves. Each leaves the list once nothing more needs it."""
        # A program has no sharding for the arguments that it does not use.
        uses = [[bool(sharding) for sharding in part.input_shardings[0][0]] for part in self._programs]
        weights = []
        for number, (program, used) in enumerate(zip(self._programs, uses, strict=True)):
            for index in itertools.compress(range(len(params)), used):
                params[index] = jax.device_put(params[index], self._sharding)
            weights += jax.block_until_ready(program(params, self._constants))
            for index, leaf in enumerate(params):
                if not any(later[index] for later in uses[number + 1 :]):
                    params[index] = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
        return jax.tree.unflatten(self._tree, weights)
