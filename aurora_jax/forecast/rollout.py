"""A rollout as one pure function, for use under `jit`, `grad` and `vmap`. `stepping` streams long ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from aurora_jax.channels import Channel
from aurora_jax.errors import UserError
from aurora_jax.forecast.interface import Model
from aurora_jax.forecast.noise import Blend, blend, draw
from aurora_jax.keys import is_key
from aurora_jax.times import HOUR

SECOND = np.timedelta64(1, "s")


class Moment(NamedTuple):
    """What the model is told in order to predict one lead."""

    clock: Any
    blend: Blend


def split_lead(model: Model, lead: np.timedelta64) -> tuple[int, np.timedelta64]:
    """The step, from 0, that predicts a lead, and how far into that step the lead is."""
    step = int((lead - SECOND) // model.timestep)
    return step, lead - step * model.timestep


def moment(model: Model, starts: ArrayLike, lead: np.timedelta64) -> Moment:
    step, offset = split_lead(model, lead)
    return Moment(
        model.clock(np.asarray(starts, "datetime64[s]") + step * model.timestep, offset / HOUR, step),
        blend(step, int(offset // SECOND), int(model.timestep // SECOND)),
    )


def schedule(model: Model, starts: ArrayLike, steps: int, substeps: int = 1) -> Moment:
    """On the host: the calendar of a rollout from `starts`, in UTC. Arrays begin with [step, sub-step]."""
    if steps < 1 or substeps < 1 or (model.timestep // SECOND) % substeps:
        raise UserError(f"Cannot make {steps} steps of {substeps} sub-steps, each a whole number of seconds.")
    leads = np.arange(1, steps * substeps + 1) * (model.timestep // substeps)
    moments = [moment(model, starts, lead) for lead in leads]
    most = max(len(each.blend.weight) for each in moments)
    moments = [
        Moment(clock, Blend(*(np.pad(column, (0, most - len(column))) for column in terms)))
        for clock, terms in moments
    ]
    return jax.tree.map(lambda *leaves: np.reshape(leaves, (steps, substeps, *leaves[0].shape)), *moments)


def predict(
    model: Model,
    weights: Any,
    tokens: Any,
    when: Moment,
    noise: jax.Array | None,
    channels: Sequence[Channel] | None = None,
) -> jax.Array:
    """The prediction for one lead. `noise` is a key for each sample, or the noise itself."""
    if model.noise_shape is None:
        noise = None
    elif noise is not None and is_key(noise):
        noise = draw(noise, when.blend, model.noise_shape)
    return model.predict(weights, tokens, when.clock, noise, channels=channels)


def rollout(
    model: Model,
    weights: Any,
    state: jax.Array,
    moments: Moment,
    noise: jax.Array | None = None,
    channels: Sequence[Channel] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The last state, and the predictions [lead, batch, channel, latitude, longitude], all normalised.

    The backward pass keeps each step's state and recomputes the rest.

    Args:
        state: [batch, time, input channel, latitude, longitude].
        moments: from `schedule`.
        noise: for a stochastic model; one key, a key for each sample, or an array [lead, batch, ...].
        channels: the outputs to return, if not all.
    """
    steps, substeps, _ = moments.blend.weight.shape
    keys = given = None
    if noise is not None and is_key(noise):
        keys = noise if noise.ndim else jax.random.split(noise, len(state))
    elif noise is not None and model.noise_shape is not None:
        given = jnp.reshape(noise, (steps, substeps, len(state), *model.noise_shape))
    kept = np.array([model.outputs.index(channel) for channel in channels or model.outputs])

    @jax.checkpoint
    def step(state: jax.Array, inputs: tuple[Moment, jax.Array | None]) -> tuple[jax.Array, jax.Array]:
        tokens = model.encode(weights, state, jax.tree.map(lambda leaf: leaf[-1], inputs[0].clock))
        predictions = jax.lax.map(
            lambda sub: predict(model, weights, tokens, sub[0], keys if given is None else sub[1]), inputs
        )
        return model.advance(state, predictions[-1]), predictions[:, :, kept]

    state, predictions = jax.lax.scan(step, jnp.asarray(state), (moments, given))
    return state, predictions.reshape(-1, *predictions.shape[2:])
