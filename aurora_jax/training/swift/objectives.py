"""What Swift's stages minimise: TrigFlow's loss, the consistency loss, and the CRPS after a rollout.

All three are validated alike, by the fair CRPS of the forecasts that the model's own sampler makes.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from aurora_jax import mesh
from aurora_jax.channels import Channel
from aurora_jax.model import Params
from aurora_jax.swift import Swift, objectives
from aurora_jax.swift.model import Clock, Weights
from aurora_jax.swift.samplers import Network
from aurora_jax.training import losses
from aurora_jax.training.objective import NOISE, Batch, Objective, noise_keys, sample_keys

TIME, HIDING, ROUGHNESS = 2, 3, 4
"""What a key is for, besides those of `training.objective`."""


class Taught(NamedTuple):
    """The constants of a run that distils."""

    static: Any
    teacher: Params


@dataclasses.dataclass(frozen=True)
class FineTuning(Objective):
    """The fair CRPS of a rollout's last step, back-propagated through time. It is in units of residuals."""

    members: int = 2
    area_weighted: bool = True
    detached_steps: int = 0
    """The first steps, which get no gradient. With `stop_gradient`, only the last step gets one."""
    scored: str = "increment"
    """The last step's change, as the authors have it, or the `state` that it ends in."""
    state_noise: float = 0
    """The most white noise on the first state, in residuals. A model that learns to remove it also removes
    its own, which a long rollout would otherwise pile up."""

    @property
    def channels(self) -> tuple[Channel, ...]:
        return self.model.outputs

    @property
    def weights(self) -> np.ndarray:
        """For scores of normalised states."""
        return self.residual_weights / self.model.clock(np.datetime64(0, "s")).scale.ravel()

    @property
    def residual_weights(self) -> np.ndarray:
        if self.channel_weights is None:
            return objectives.channel_weights(self.channels)
        return np.array(self.channel_weights, np.float32)

    @property
    def row_weights(self) -> np.ndarray | None:
        return objectives.row_weights(self.model.grid) if self.area_weighted else None

    def loss(self, params: Params, constants: Any, batch: Batch) -> jax.Array:
        weights, steps, batch = (
            self._prepare(params, constants),
            batch.targets.shape[1],
            self._roughened(batch),
        )
        detached = steps - 1 if self.stop_gradient else min(self.detached_steps, steps - 1)

        def roll(weights: Any, states: tuple[jax.Array, jax.Array], numbers: range) -> Any:
            def take_step(states: tuple[jax.Array, jax.Array], step: Any) -> tuple[Any, None]:
                prediction = self._predict(weights, states[1], batch, step, training=True)
                return (states[1], self._advance(states[1], prediction)), None

            return jax.lax.scan(take_step, states, np.array(numbers))[0] if numbers else states

        start = self._for_members(jnp.asarray(batch.state))
        states = roll(jax.lax.stop_gradient(weights), (start, start), range(detached))
        before, forecast = (state[:, 0] for state in roll(weights, states, range(detached, steps)))
        target, scale = batch.targets[:, -1], batch.clock.scale[:, -1]
        if self.scored == "increment":
            forecast, target = (
                forecast - before,
                target - (batch.targets[:, -2] if steps > 1 else batch.state[:, 0]),
            )
        ensemble = forecast.reshape(-1, self.members, *target.shape[1:]) / scale[:, None]
        scores = losses.field_crps(ensemble, target / scale, self.row_weights, self.spread_weight)
        return jnp.dot(scores, self.residual_weights, precision="highest").mean()

    def loss_and_gradients(self, params: Params, constants: Any, batch: Batch) -> tuple[jax.Array, Params]:
        return jax.value_and_grad(self.loss)(params, constants, batch)

    def _predict(
        self, weights: Any, state: jax.Array, batch: Batch, step: Any, training: bool, member: Any = None
    ) -> jax.Array:
        clock = self._for_members(self._clock(batch, step))
        state = self._for_members(state) if len(state) == len(batch.seeds) else state
        hidden = self._for_members(self._hidden(batch)) if training else None
        condition = _condition(self.model, weights, state, clock, hidden)
        noise = noise_keys(batch.seeds, step, self.members)
        return state[:, 0] + clock.scale * self.model.sample(weights, condition, clock, noise)

    def _roughened(self, batch: Batch) -> Batch:
        def draw(key: jax.Array) -> jax.Array:
            size, cells = jax.random.split(key)
            return jax.random.uniform(size) * jax.random.normal(cells, batch.state.shape[1:])

        if not self.state_noise:
            return batch
        noise = jax.vmap(draw)(sample_keys(batch.seeds, ROUGHNESS))
        return batch._replace(state=batch.state + self.state_noise * batch.clock.scale[:, :1] * noise)

    def _hidden(self, batch: Batch) -> jax.Array | None:
        """[batch]: the samples whose state the network does not see, so that it also learns to do without."""
        share = self.model.config.condition_dropout
        draw = jax.vmap(functools.partial(jax.random.bernoulli, p=share))
        return draw(sample_keys(batch.seeds, HIDING)) if share else None

    def _advance(self, state: jax.Array, prediction: jax.Array) -> jax.Array:
        return self.model.advance(state, prediction)

    def _sharded(self, weights: Any) -> Any:
        return weights._replace(network=mesh.split_like_parameters(weights.network, self.model.compute.mesh))


@dataclasses.dataclass(frozen=True)
class Pretraining(FineTuning):
    """One noised step: TrigFlow's loss or the consistency loss, as the model's configuration says."""

    tangent_warmup: int = 0
    """The samples over which the consistency loss's tangent comes in."""
    teacher: Swift | None = None
    """A TrigFlow model to distil. Its parameters come in `Taught` constants."""

    @property
    def name(self) -> str:
        return "TrigFlow loss" if self.model.config.objective == "trigflow" else "consistency loss"

    def loss(self, params: Params, constants: Any, batch: Batch) -> jax.Array:
        model, clock, hidden = self.model, self._clock(batch, 0), self._hidden(batch)
        weights, batch = self._prepare(params, constants), self._roughened(batch)

        def network(model: Swift, weights: Any) -> Network:
            return model.network(weights, _condition(model, weights, batch.state, clock, hidden), clock.hours)

        x0 = (batch.targets[:, 0] - batch.state[:, 0]) / clock.scale
        rows = np.ones(1, np.float32) if self.row_weights is None else self.row_weights
        present = jnp.isfinite(x0)
        cells = jnp.where(present, np.outer(self.residual_weights, rows)[..., None], 0)
        z = jax.vmap(lambda key: jax.random.normal(key, x0.shape[1:]))(sample_keys(batch.seeds, NOISE))
        t = jax.vmap(objectives.noise_times)(sample_keys(batch.seeds, TIME))
        arguments = network(model, weights), jnp.where(present, x0, 0), z, t, cells
        if model.config.objective == "trigflow":
            terms = objectives.trigflow_loss(*arguments)
        else:
            warm_up = jnp.minimum(batch.seen / self.tangent_warmup, 1) if self.tangent_warmup else 1.0
            teacher = twin = None
            if self.teacher:
                frozen = self.teacher.with_compute(model.compute)
                teacher = network(frozen, self._sharded(frozen.prepare(constants.teacher, constants)))
            if model.compute.kernels != "xla":
                plain = model.with_compute(dataclasses.replace(model.compute, kernels="xla"))
                twin = network(plain, jax.lax.stop_gradient(weights))
            terms = objectives.consistency_loss(*arguments, warm_up, teacher=teacher, twin=twin)
        log_variance = model.log_variance(weights, t, clock.hours)
        return objectives.learned_weighting(terms, log_variance, len(self.channels)).mean()


def _condition(
    model: Swift, weights: Weights, state: Any, clock: Clock, hidden: jax.Array | None
) -> jax.Array:
    condition = model.encode(weights, state, clock)
    return condition if hidden is None else model.hiding_state(condition, hidden)
