"""What training minimises: the loss of a short rollout, and its gradient.

The rollout is made of the same `encode`, `predict` and `advance` as a forecast. Members lie along the batch
axis, each sample's side by side, so that they stay on that sample's devices.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from aurora_jax import mesh
from aurora_jax.model import Aurora, Clock, Constants, Params, Weights
from aurora_jax.training import losses

NOISE, DROP_PATH = 0, 1
"""What a key is for."""


class Batch(NamedTuple):
    """Normalised samples. A rollout has as many steps as they have targets."""

    state: Any  # [batch, time, input channel, latitude, longitude]
    targets: Any  # [batch, step, output channel, latitude, longitude], NaN where missing
    clock: Clock  # each array [batch, step, ...]
    seeds: Any  # [batch, 2] of uint32. Noise belongs to the sample, so it is the same on every mesh.


BATCH_SPECS = Batch(mesh.STATES, mesh.STATES, mesh.SAMPLES, mesh.SAMPLES)  # type: ignore[arg-type]


def make_batch(
    model: Aurora, state: Any, targets: Any, times: Any, seeds: Any, lead_hours: Any = None
) -> Batch:
    """On the host: the batch whose states end at `times`. Each step is `lead_hours` long, or the model's."""
    starts = np.atleast_1d(np.asarray(times, "datetime64[s]"))[:, None]
    leads = None if lead_hours is None else np.reshape(lead_hours, (-1, 1))
    clock = model.clock(starts + np.arange(targets.shape[1]) * model.timestep, leads)
    keys = [np.random.SeedSequence(seed).generate_state(2) for seed in seeds]
    return Batch(state, targets, clock, np.array(keys))


def noise_keys(seeds: jax.Array, step: jax.Array | int, members: int) -> jax.Array:
    """[batch × member]: a key of its own for each sample, member and step of the rollout."""

    def key(seed: jax.Array, member: jax.Array) -> jax.Array:
        return jax.random.fold_in(_key(seed, NOISE, step), member)

    return jax.vmap(jax.vmap(key, (None, 0)), (0, None))(seeds, jnp.arange(members)).ravel()


def _key(seed: jax.Array, purpose: int, step: jax.Array | int) -> jax.Array:
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(key, purpose), step)


@dataclasses.dataclass(frozen=True)
class Objective:
    """The mean over a rollout's steps of the fair CRPS, which for one member is the MAE."""

    model: Aurora
    members: int = 1
    stop_gradient: bool = False
    """Between steps. Each is then differentiated and dropped in turn, so memory does not grow with them."""
    channel_weights: tuple[float, ...] | None = None
    """One for each output. By default the paper's."""
    area_weighted: bool = False

    @property
    def weights(self) -> np.ndarray:
        if self.channel_weights is None:
            return losses.channel_weights(self.model.outputs)
        return np.array(self.channel_weights, np.float32)

    @property
    def row_weights(self) -> np.ndarray | None:
        return self.model.grid.area_weights.astype(np.float32) if self.area_weighted else None

    def scores(self, params: Params, constants: Constants, batch: Batch) -> jax.Array:
        """[batch, step, channel]: each field's score, with no drop path. For validation."""
        return self._rollout(self._prepare(params, constants), batch, training=False)

    def loss(self, params: Params, constants: Constants, batch: Batch) -> jax.Array:
        return self._total(self._rollout(self._prepare(params, constants), batch, training=True))

    def loss_and_gradients(
        self, params: Params, constants: Constants, batch: Batch
    ) -> tuple[jax.Array, Params]:
        """The same as `jax.value_and_grad(self.loss)`, in less memory if the gradient is stopped."""
        steps = batch.targets.shape[1]
        if steps == 1 or not self.stop_gradient:
            return jax.value_and_grad(self.loss)(params, constants, batch)
        weights, pull_back = jax.vjp(lambda params: self._prepare(params, constants), params)

        def step_loss(weights: Weights, state: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
            state, scores = self._step(weights, state, batch, step, training=True)
            return self._total(scores) / steps, state

        def add_step(carry: tuple[jax.Array, Weights], step: jax.Array) -> tuple[Any, jax.Array]:
            (loss, state), slopes = jax.value_and_grad(step_loss, has_aux=True)(weights, carry[0], step)
            return (state, self._sharded(jax.tree.map(jnp.add, carry[1], slopes))), loss

        zeros = self._sharded(jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, jnp.float32), weights))
        start = self._for_members(batch.state), zeros
        (_, total), step_losses = jax.lax.scan(add_step, start, jnp.arange(steps))
        (gradients,) = pull_back(jax.tree.map(lambda slope, leaf: slope.astype(leaf.dtype), total, weights))
        return step_losses.sum(), gradients

    def _rollout(self, weights: Weights, batch: Batch, training: bool) -> jax.Array:
        steps = batch.targets.shape[1]
        if steps == 1:
            return self._step(weights, batch.state, batch, 0, training)[1][:, None]
        _, scores = jax.lax.scan(
            lambda state, step: self._step(weights, state, batch, step, training),
            self._for_members(batch.state),
            jnp.arange(steps),
        )
        return scores.swapaxes(0, 1)

    def _step(
        self, weights: Weights, state: jax.Array, batch: Batch, step: jax.Array | int, training: bool
    ) -> tuple[jax.Array, jax.Array]:
        """The members' next states, and [batch, channel] scores. `state` is by sample or by member."""
        model = self.model
        target, clock = jax.tree.map(lambda leaf: jnp.asarray(leaf)[:, step], (batch.targets, batch.clock))
        members_clock = self._for_members(clock)
        if len(state) == len(target):  # Members that share a state share its encoding.
            tokens, state = self._for_members((model.encode(weights, state, clock), state))
        else:
            tokens = model.encode(weights, state, members_clock)
        prediction = model.predict(
            weights,
            tokens,
            members_clock,
            noise_keys(batch.seeds, step, self.members),
            drop_key=_key(batch.seeds[0], DROP_PATH, step) if training and model.config.drop_path else None,
        )
        scores = losses.field_crps(
            prediction.reshape(-1, self.members, *target.shape[1:]), target, self.row_weights
        )
        state = model.advance(state, prediction)
        return jax.lax.stop_gradient(state) if self.stop_gradient else state, scores

    def _total(self, scores: jax.Array) -> jax.Array:
        return jnp.dot(scores, self.weights, precision="highest").mean()

    def _for_members(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.repeat(leaf, self.members, 0), tree)

    def _prepare(self, params: Params, constants: Constants) -> Weights:
        return self._sharded(self.model.prepare(params, constants))

    def _sharded(self, weights: Weights) -> Weights:
        """Keep the blocks' stacked weights split over F, so that each is gathered only while it is used."""
        return weights._replace(
            backbone=mesh.split_like_parameters(weights.backbone, self.model.compute.mesh)
        )
