"""What training minimises: the loss of a short rollout, and its gradient.

The rollout is made of the same `encode`, `predict` and `advance` as a forecast. Members lie along the batch
axis, each sample's side by side, so that they stay on that sample's devices.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from aurora_jax import mesh
from aurora_jax.channels import Channel
from aurora_jax.model import Aurora, Constants, Params, Weights
from aurora_jax.swift import Swift
from aurora_jax.training import losses

Model = Aurora | Swift

NOISE, DROP_PATH = 0, 1
"""What a key is for."""


class Batch(NamedTuple):
    """Normalised samples. A rollout has as many steps as they have targets."""

    state: Any  # [batch, time, input channel, latitude, longitude]
    targets: Any  # [batch, step, output channel, latitude, longitude], NaN where missing
    clock: Any  # the model's; each array [batch, step, ...]
    seeds: Any  # [batch, 2] of uint32. Noise belongs to the sample, so it is the same on every mesh.
    seen: Any = None  # [batch]: the samples of all earlier optimiser steps, for a loss that has a schedule


BATCH_SPECS = Batch(mesh.STATES, mesh.STATES, mesh.SAMPLES, mesh.SAMPLES, mesh.SAMPLES)


def make_batch(
    model: Model, state: Any, targets: Any, times: Any, seeds: Any, lead_hours: Any = None, seen: Any = 0
) -> Batch:
    """On the host: the batch whose states end at `times`. Each step is `lead_hours` long, or the model's."""
    starts = np.atleast_1d(np.asarray(times, "datetime64[s]"))[:, None]
    leads = np.reshape(model.config.timestep_hours if lead_hours is None else lead_hours, (-1, 1))
    steps = np.arange(targets.shape[1])
    clock = model.clock(starts + steps * np.rint(leads * 3600).astype("timedelta64[s]"), leads, steps)
    keys = [np.random.SeedSequence(seed).generate_state(2) for seed in seeds]
    return Batch(state, targets, clock, np.array(keys), np.full(len(keys), seen, np.float32))


def noise_keys(seeds: jax.Array, step: jax.Array | int, members: int) -> jax.Array:
    """[batch × member]: a key of its own for each sample, member and step of the rollout."""
    by_member = jax.vmap(jax.random.fold_in, (None, 0))
    return jax.vmap(by_member, (0, None))(sample_keys(seeds, NOISE, step), jnp.arange(members)).ravel()


def sample_keys(seeds: jax.Array, purpose: int, step: jax.Array | int = 0) -> jax.Array:
    """[batch]: a key of its own for each sample, purpose and step of the rollout."""
    keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")
    return jax.vmap(lambda key: jax.random.fold_in(jax.random.fold_in(key, purpose), step))(keys)


@dataclasses.dataclass(frozen=True)
class Objective:
    """The mean over a rollout's steps of the fair CRPS, which for one member is the MAE."""

    model: Any
    """An `Aurora`. The objectives in `training.swift` derive from this one."""
    members: int = 1
    stop_gradient: bool = False
    """Between steps. Each is then differentiated and dropped in turn, so memory does not grow with them."""
    channel_weights: tuple[float, ...] | None = None
    """One for each of `channels`. By default the paper's."""
    area_weighted: bool = False
    spread_weight: float = 1
    """Over 1, it asks for more spread than the errors on the training samples warrant."""

    @property
    def name(self) -> str:
        return self.score_name

    @property
    def score_name(self) -> str:
        return "MAE" if self.members == 1 else "CRPS"

    @property
    def channels(self) -> tuple[Channel, ...]:
        """What is scored: the outputs, with wave variables in their parts."""
        return self.model.scored

    @property
    def weights(self) -> np.ndarray:
        if self.channel_weights is None:
            return losses.channel_weights(self.channels)
        return np.array(self.channel_weights, np.float32)

    @property
    def row_weights(self) -> np.ndarray | None:
        return self.model.grid.area_weights.astype(np.float32) if self.area_weighted else None

    def targets(self, fields: Any) -> Any:
        """From outputs to `channels`. A wholly blank field is missing, and does not mean a calm sea."""
        if self.channels == self.model.outputs:
            return fields
        parts = [len(self.model.config.parts([channel])) for channel in self.model.outputs]
        blank = jnp.repeat(jnp.isnan(fields).all((-2, -1), keepdims=True), np.array(parts), -3)
        return jnp.where(blank, jnp.nan, self.model.to_scored(fields))

    def persistence(self, state: Any) -> Any:
        """[batch, channel, ...]: no change. What is no input, or is absent, is forecast as its mean."""
        inputs, xp = self.model.inputs, state.__array_namespace__()
        where = np.array([inputs.index(c) if c in inputs else -1 for c in self.model.outputs])
        return xp.nan_to_num(self.targets(xp.where((where >= 0)[:, None, None], state[:, -1, where], 0)))

    def scores(self, params: Params, constants: Constants, batch: Batch) -> jax.Array:
        """[batch, step, channel]: each field's score, with no drop path. For validation."""
        fair = dataclasses.replace(self, spread_weight=1)
        return fair._rollout(self._prepare(params, constants), batch, training=False)

    def loss(self, params: Params, constants: Constants, batch: Batch) -> jax.Array:
        return self._total(self._rollout(self._prepare(params, constants), batch, training=True))

    def loss_and_gradients(
        self, params: Params, constants: Constants, batch: Batch
    ) -> tuple[jax.Array, Params]:
        """The same as `jax.value_and_grad(self.loss)`, in less memory.

        Steps with a stopped gradient are differentiated in turn, and so are members if blocks are recomputed.
        """
        steps = batch.targets.shape[1]
        turns = self.members > 1 and self.model.compute.remat
        if not (self.stop_gradient if steps > 1 else turns):
            return jax.value_and_grad(self.loss)(params, constants, batch)
        weights, pull_back = jax.vjp(lambda params: self._prepare(params, constants), params)

        def add_step(carry: tuple[jax.Array, Weights], step: jax.Array) -> tuple[Any, jax.Array]:
            state, total = carry
            if turns:
                loss, prediction, total = self._add_by_member(total, weights, state, batch, step)
            else:
                predict = functools.partial(self._predict, state=state, batch=batch, step=step, training=True)
                loss, prediction, total = self._add_gradient(total, weights, predict, batch, step)
            return (self._advance(state, prediction), total), loss

        # Two members' gradients can be summed in the products' precision; more terms get float32.
        wide = jnp.float32 if steps * self.members > 2 else None
        zeros = self._sharded(jax.tree.map(lambda leaf: jnp.zeros_like(leaf, wide), weights))
        if steps == 1:
            loss, _, total = self._add_by_member(zeros, weights, batch.state, batch, 0)
        else:
            start = self._for_members(batch.state), zeros
            (_, total), step_losses = jax.lax.scan(add_step, start, jnp.arange(steps))
            loss = step_losses.sum()
        (gradients,) = pull_back(jax.tree.map(lambda slope, leaf: slope.astype(leaf.dtype), total, weights))
        return loss, gradients

    def _add_gradient(
        self, total: Weights, weights: Weights, predict: Callable, batch: Batch, step: jax.Array | int
    ) -> tuple[jax.Array, jax.Array, Weights]:
        """One step's share of the loss, the members' prediction, and `total` with that share's gradient."""

        def share(weights: Weights) -> tuple[jax.Array, jax.Array]:
            prediction = predict(weights)
            return self._total(self._score(prediction, batch, step)) / batch.targets.shape[1], prediction

        (loss, prediction), slopes = jax.value_and_grad(share, has_aux=True)(weights)
        return loss, prediction, self._sharded(jax.tree.map(jnp.add, total, slopes))

    def _add_by_member(
        self, total: Weights, weights: Weights, state: jax.Array, batch: Batch, step: jax.Array | int
    ) -> tuple[jax.Array, jax.Array, Weights]:
        """`_add_gradient` with one member's activations in memory at a time.

        A member's gradient needs the others' predictions, so all but the first are predicted twice.
        """

        def predict(weights: Weights, member: jax.Array) -> jax.Array:
            return self._predict(weights, state, batch, step, training=True, member=member)

        def take_turn(carry: tuple[jax.Array, Weights], member: jax.Array) -> tuple[Any, jax.Array]:
            others, total = carry

            def with_own(weights: Weights) -> jax.Array:
                by_member = others.reshape(-1, self.members, *others.shape[1:])
                return by_member.at[:, member].set(predict(weights, member)).reshape(others.shape)

            loss, prediction, total = self._add_gradient(total, weights, with_own, batch, step)
            return (prediction, total), loss

        later = jax.lax.map(lambda member: predict(weights, member), jnp.arange(1, self.members))
        others = jnp.pad(later.swapaxes(0, 1), [(0, 0), (1, 0), (0, 0), (0, 0), (0, 0)])
        start = others.reshape(-1, *others.shape[2:]), total
        (prediction, total), turn_losses = jax.lax.scan(take_turn, start, jnp.arange(self.members))
        return turn_losses[-1], prediction, total

    def _rollout(self, weights: Weights, batch: Batch, training: bool) -> jax.Array:
        steps = batch.targets.shape[1]
        if steps == 1:
            return self._score(self._predict(weights, batch.state, batch, 0, training), batch, 0)[:, None]

        def take_step(state: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
            prediction = self._predict(weights, state, batch, step, training)
            state = self._advance(state, prediction)
            return jax.lax.stop_gradient(state) if self.stop_gradient else state, self._score(
                prediction, batch, step
            )

        return jax.lax.scan(take_step, self._for_members(batch.state), jnp.arange(steps))[1].swapaxes(0, 1)

    def _predict(
        self,
        weights: Weights,
        state: jax.Array,
        batch: Batch,
        step: jax.Array | int,
        training: bool,
        member: jax.Array | None = None,
    ) -> jax.Array:
        """The prediction of every member, or of one. `state` is by sample or by member."""
        model, samples = self.model, len(batch.seeds)
        clock = self._clock(batch, step)
        noise = noise_keys(batch.seeds, step, self.members)
        drop_keys = sample_keys(batch.seeds, DROP_PATH, step) if training else None
        if member is not None:
            own_state = (
                state if len(state) == samples else state.reshape(samples, -1, *state.shape[1:])[:, member]
            )
            return model.step(
                weights,
                own_state,
                clock,
                noise.reshape(samples, -1)[:, member],
                drop_key=drop_keys,
                scored=True,
            )
        members_clock, drop_keys = self._for_members((clock, drop_keys))
        if len(state) == samples:  # Members that share a state share its encoding.
            tokens = self._for_members(model.encode(weights, state, clock))
        else:
            tokens = model.encode(weights, state, members_clock)
        return model.predict(weights, tokens, members_clock, noise, drop_key=drop_keys, scored=True)

    def _advance(self, state: jax.Array, prediction: jax.Array) -> jax.Array:
        return self.model.advance(state, self.model.from_scored(prediction))

    def _clock(self, batch: Batch, step: jax.Array | int) -> Any:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[:, step], batch.clock)

    def _score(self, prediction: jax.Array, batch: Batch, step: jax.Array | int) -> jax.Array:
        """[batch, channel]."""
        target = self.targets(jnp.asarray(batch.targets)[:, step])
        return losses.field_crps(
            prediction.reshape(-1, self.members, *target.shape[1:]),
            target,
            self.row_weights,
            self.spread_weight,
        )

    def _total(self, scores: jax.Array) -> jax.Array:
        return jnp.dot(scores, self.weights, precision="highest").mean()

    def _for_members(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.repeat(leaf, self.members, 0), tree)

    def _prepare(self, params: Params, constants: Constants) -> Weights:
        """Masks become numbers, since gradients are summed over the whole tree."""
        weights = self.model.prepare(params, constants)
        return self._sharded(jax.tree.map(lambda x: x.astype(float) if x.dtype == bool else x, weights))

    def _sharded(self, weights: Weights) -> Weights:
        """Keep the blocks' stacked weights split over F, so that each is gathered only while it is used."""
        return weights._replace(
            backbone=mesh.split_like_parameters(weights.backbone, self.model.compute.mesh)
        )
