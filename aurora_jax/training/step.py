"""One optimiser step: jitted, sharded, in place, and safe from non-finite numbers."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from aurora_jax import mesh, runtime
from aurora_jax.model import Params
from aurora_jax.training.groups import overlaid, part
from aurora_jax.training.objective import BATCH_SPECS, Batch, Objective
from aurora_jax.training.optimiser import Averaging, Moments, Optimiser


class TrainState(NamedTuple):
    params: Params
    optimiser: Moments
    average: Params | None = None
    """Of the parameters that are trained, in a run that keeps one."""

    @property
    def for_forecasts(self) -> Params:
        return overlaid(self.params, self.average or {})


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

    def __init__(
        self,
        objective: Objective,
        optimiser: Optimiser,
        micro_batches: int = 1,
        averaging: Averaging | None = None,
    ):
        self.objective, self.micro_batches = objective, micro_batches
        self.mesh: Any = objective.model.compute.mesh or mesh.MeshShape().build()
        self._transformation, self._averaging = optimiser.transformation(), averaging
        self._trained = functools.partial(part, wanted=optimiser.trains)
        params = objective.model.config.parameter_shapes()
        self.shapes = TrainState(params, *jax.eval_shape(self._start, params))
        self.shardings = mesh.parameter_shardings(self.shapes, self.mesh)

        replicated = jax.NamedSharding(self.mesh, mesh.REPLICATED)
        sums, results = (replicated, self.shardings.optimiser.first), (self.shardings, replicated)
        self.whole = runtime.jit(self._whole, out_shardings=results, donate_argnums=0)
        self.zeros = runtime.jit(self._zeros, out_shardings=sums)
        self.add = runtime.jit(self._add, out_shardings=sums, donate_argnums=0)
        self.update = runtime.jit(self._update, out_shardings=results, donate_argnums=0)

    def start(self, params: Params, raw: Params | None = None) -> TrainState:
        """The state before the first step. It takes over the memory of `params` if they are on the mesh.

        If `params` are an earlier run's average, training goes on from that run's `raw` parameters.
        """
        params = mesh.place_whole(params, self.shardings.params)
        moments, average = runtime.jit(self._start, out_shardings=self.shardings[1:])(params)
        if raw is not None:
            params = overlaid(params, mesh.place_whole(self._trained(raw), self.shardings.optimiser.first))
        return TrainState(params, moments, average)

    def abstract_state(self) -> TrainState:
        """Shapes with their shardings, to load a checkpoint into or to compile for."""
        return jax.tree.map(
            lambda leaf, sharding: leaf.update(sharding=sharding), self.shapes, self.shardings
        )

    def place(self, batch: Batch) -> Batch:
        """Put this process's samples of a micro-batch on its devices."""
        return mesh.place_samples(batch, BATCH_SPECS, self.mesh)

    def place_constants(self, constants: Any) -> Any:
        return mesh.place_samples(constants, mesh.REPLICATED, self.mesh)

    def __call__(
        self, state: TrainState, constants: Any, batches: Iterable[Batch]
    ) -> tuple[TrainState, Metrics]:
        """Take `micro_batches` from `batches`. The old `state` is gone afterwards."""
        if self.micro_batches == 1:
            return self.whole(state, constants, next(iter(batches)))
        sums = self.zeros()
        for batch in itertools.islice(batches, self.micro_batches):
            # Without the wait, every micro-batch would be queued on the devices at once.
            sums = self.add(jax.block_until_ready(sums), state.params, constants, batch)
        return self.update(state, *sums)

    def loss_and_gradients(self, params: Params, constants: Any, batch: Batch) -> tuple[jax.Array, Params]:
        """Of the parameters that are trained. The compiler drops the work that only the others need."""
        loss, gradients = self.objective.loss_and_gradients(params, constants, batch)
        return loss, self._trained(gradients)

    def _start(self, params: Params) -> tuple[Any, Params | None]:
        average = jax.tree.map(jnp.copy, self._trained(params)) if self._averaging else None
        return self._transformation.init(params), average

    def _whole(self, state: TrainState, constants: Any, batch: Batch) -> tuple[TrainState, Metrics]:
        loss, gradients = self.loss_and_gradients(state.params, constants, batch)
        return self._update(state, loss, mesh.split_like_parameters(gradients, self.mesh))

    def _zeros(self) -> tuple[jax.Array, Params]:
        return jnp.float32(0), optax.tree.zeros_like(self.shapes.optimiser.first)

    def _add(self, sums: Any, params: Params, constants: Any, batch: Batch) -> tuple[jax.Array, Params]:
        terms = self.loss_and_gradients(params, constants, batch)
        return optax.tree.add_scale(sums, 1 / self.micro_batches, terms)

    def _update(self, state: TrainState, loss: jax.Array, gradients: Params) -> tuple[TrainState, Metrics]:
        norm = optax.tree.norm(gradients)
        finite = jnp.isfinite(loss) & jnp.isfinite(norm)
        # A bad step counts as a zero gradient that moves nothing. Choosing between an old and a new state
        # instead would need the memory of both.
        if_finite = functools.partial(jax.tree.map, lambda leaf: jnp.where(finite, leaf, 0))
        trained: Any = self._trained(state.params)
        updates, moments = self._transformation.update(if_finite(gradients), state.optimiser, trained)
        trained = optax.apply_updates(trained, if_finite(updates))
        average = state.average
        if self._averaging and average:
            average = self._averaging.update(average, trained, state.optimiser.steps)
        return TrainState(overlaid(state.params, trained), moments, average), Metrics(loss, norm, finite)
