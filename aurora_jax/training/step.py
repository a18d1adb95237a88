"""One optimiser step: jitted, sharded, in place, and safe from non-finite numbers."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from aurora_jax import mesh, runtime
from aurora_jax.model import Constants, Params, parameter_shapes
from aurora_jax.training.objective import BATCH_SPECS, Batch, Objective
from aurora_jax.training.optimiser import Optimiser


class TrainState(NamedTuple):
    params: Params
    optimiser: optax.OptState


class Metrics(NamedTuple):
    loss: jax.Array
    gradient_norm: jax.Array
    applied: jax.Array  # False if either is not finite, and the parameters stayed as they were


class TrainStep:
    """An optimiser step on the model's mesh, or on one device if it has none.

    Micro-batches are taken one call at a time, so that a device never holds more than one of them.

    Example:
        step = TrainStep(Objective(model, members=2), Optimiser(5e-5, steps=1000))
        state, constants = step.start(params), step.place_constants(model.constants(static))
        state, metrics = step(state, constants, [step.place(batch)])
    """

    def __init__(self, objective: Objective, optimiser: Optimiser, micro_batches: int = 1):
        self.objective, self.micro_batches = objective, micro_batches
        self.mesh: Any = objective.model.compute.mesh or mesh.MeshShape().build()
        self._transformation = optimiser.transformation()
        self.shapes = jax.eval_shape(self._start, parameter_shapes(objective.model.config))
        self.shardings = mesh.parameter_shardings(self.shapes, self.mesh)

        replicated = jax.NamedSharding(self.mesh, mesh.REPLICATED)
        sums, results = (replicated, self.shardings.params), (self.shardings, replicated)
        self.whole = runtime.jit(self._whole, out_shardings=results, donate_argnums=0)
        self.zeros = runtime.jit(self._zeros, out_shardings=sums)
        self.add = runtime.jit(self._add, out_shardings=sums, donate_argnums=0)
        self.update = runtime.jit(self._update, out_shardings=results, donate_argnums=0)

    def start(self, params: Params) -> TrainState:
        """The state before the first step. It takes over the memory of `params` if they are on the mesh."""
        params = mesh.place_whole(params, self.shardings.params)
        moments = runtime.jit(self._transformation.init, out_shardings=self.shardings.optimiser)(params)
        return TrainState(params, moments)

    def abstract_state(self) -> TrainState:
        """Shapes with their shardings, to load a checkpoint into or to compile for."""
        return jax.tree.map(
            lambda leaf, sharding: leaf.update(sharding=sharding), self.shapes, self.shardings
        )

    def place(self, batch: Batch) -> Batch:
        """Put this process's samples of a micro-batch on its devices."""
        return mesh.place_samples(batch, BATCH_SPECS, self.mesh)

    def place_constants(self, constants: Constants) -> Constants:
        return mesh.place_samples(constants, mesh.REPLICATED, self.mesh)

    def __call__(
        self, state: TrainState, constants: Constants, batches: Iterable[Batch]
    ) -> tuple[TrainState, Metrics]:
        """Take `micro_batches` from `batches`. The old `state` is gone afterwards."""
        if self.micro_batches == 1:
            return self.whole(state, constants, next(iter(batches)))
        sums = self.zeros()
        for batch in itertools.islice(batches, self.micro_batches):
            # Without the wait, every micro-batch would be queued on the devices at once.
            sums = self.add(jax.block_until_ready(sums), state.params, constants, batch)
        return self.update(state, *sums)

    def _start(self, params: Params) -> TrainState:
        return TrainState(params, self._transformation.init(params))

    def _whole(self, state: TrainState, constants: Constants, batch: Batch) -> tuple[TrainState, Metrics]:
        loss, gradients = self.objective.loss_and_gradients(state.params, constants, batch)
        return self._update(state, loss, mesh.split_like_parameters(gradients, self.mesh))

    def _zeros(self) -> tuple[jax.Array, Params]:
        return jnp.float32(0), optax.tree.zeros_like(self.shapes.params)

    def _add(self, sums: Any, params: Params, constants: Constants, batch: Batch) -> tuple[jax.Array, Params]:
        terms = self.objective.loss_and_gradients(params, constants, batch)
        return optax.tree.add_scale(sums, 1 / self.micro_batches, terms)

    def _update(self, state: TrainState, loss: jax.Array, gradients: Params) -> tuple[TrainState, Metrics]:
        norm = optax.tree.norm(gradients)
        finite = jnp.isfinite(loss) & jnp.isfinite(norm)
        # A bad step counts as a zero gradient that moves nothing. Choosing between an old and a new state
        # instead would need the memory of both.
        if_finite = functools.partial(jax.tree.map, lambda leaf: jnp.where(finite, leaf, 0))
        updates, moments = self._transformation.update(if_finite(gradients), state.optimiser, state.params)
        params: Any = optax.apply_updates(state.params, if_finite(updates))
        return TrainState(params, moments), Metrics(loss, norm, finite)
