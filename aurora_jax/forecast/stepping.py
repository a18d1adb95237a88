"""A rollout on the device, one lead at a time, in memory that does not grow with its length.

Nothing here waits for the device, or knows of files. The programs take the calendar and the noise's keys as
arrays, so one compile serves every date, seed and length. The costly program, the whole step's prediction,
does not depend on what is saved either.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding, make_single_device_sharding
from numpy.typing import ArrayLike

from aurora_jax import mesh, runtime, variables
from aurora_jax.channels import Channel
from aurora_jax.forecast import rollout
from aurora_jax.forecast.interface import Model

Channels = tuple[Channel, ...]
Wanted = Mapping[np.timedelta64, Sequence[Channel]]
"""The channels to deliver at each lead."""
Noise = jax.Array | Callable[[np.timedelta64], np.ndarray] | None
"""A key for each sample, or a function that gives the noise for a lead as [batch, *noise_shape]."""


class Frame(NamedTuple):
    """One lead of a batch of forecasts."""

    lead: np.timedelta64
    channels: Channels
    fields: Any  # [batch, channel, latitude, longitude], in physical units
    checked: Channels  # all that the model predicted, wanted or not
    finite: Any  # [batch, checked channel]


def sharding(model: Model, spec: PartitionSpec = mesh.REPLICATED) -> Sharding:
    if model.compute.mesh is None:
        return make_single_device_sharding(jax.local_devices()[0])
    return NamedSharding(model.compute.mesh, spec)


def start_state(model: Model, fields: np.ndarray) -> jax.Array:
    """The state on the device, from [batch, time, input channel, latitude, longitude] in physical units."""
    return _normalise(model, jax.device_put(fields, sharding(model, mesh.STATES)))


def start_tokens(model: Model, weights: Any, state: jax.Array, starts: ArrayLike) -> Any:
    """The first step's encoding, which the members that share a start can share."""
    return _encode(model, weights, state, model.clock(starts))


def frames(
    model: Model,
    weights: Any,
    state: jax.Array,
    starts: ArrayLike,
    wanted: Wanted,
    noise: Noise = None,
    *,
    raw: bool = False,
    tokens: Any = None,
) -> Iterator[Frame]:
    """Dispatch the work for each lead in turn, and yield its frame, which may not be ready yet.

    Whole steps that are not wanted, but lead up to one that is, come with no channels. Drop each frame
    before asking for the next but one, or they pile up on the device.

    Args:
        state: normalised. It is donated, so it cannot be used again.
        starts: the latest time of each sample's state.
        raw: leave fractions and amounts outside their physical range.
        tokens: from `start_tokens`, if they are at hand.
    """
    plan = _with_whole_steps(model, wanted)
    for count, (lead, channels) in enumerate(plan.items(), 1):
        when, decoded = rollout.moment(model, starts, lead), _decoded(model, lead, channels)
        if tokens is None:
            tokens = _encode(model, weights, state, when.clock)
        prediction = _predict(
            model, weights, tokens, when, noise(lead) if callable(noise) else noise, decoded
        )
        fields, finite = _deliver(model, prediction, decoded, channels, raw)
        if not lead % model.timestep and count < len(plan):
            tokens, state = None, _advance(model, state, prediction)
        del prediction
        yield Frame(lead, channels, fields, decoded, finite)
        del fields


def precompile(
    model: Model, weights: Any, starts: np.ndarray, wanted: Wanted, noise: Noise = None, *, raw: bool = False
) -> None:
    """Compile all that `frames` will run. Only the shapes and shardings of `weights` are needed."""

    def compiled(program: Any, *arguments: Any) -> Any:
        return program.lower(model, *arguments).compile().out_info

    shape = (len(starts), len(model.history), len(model.inputs), *model.grid.shape)
    state = compiled(
        _normalise, jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding(model, mesh.STATES))
    )
    tokens = compiled(_encode, weights, state, model.clock(starts))
    plan = _with_whole_steps(model, wanted)
    kinds = {(lead % model.timestep, channels): lead for lead, channels in reversed(plan.items())}
    for (offset, channels), lead in kinds.items():
        when, decoded = rollout.moment(model, starts, lead), _decoded(model, lead, channels)
        prediction = compiled(
            _predict, weights, tokens, when, noise(lead) if callable(noise) else noise, decoded
        )
        compiled(_deliver, prediction, decoded, channels, raw)
        if not offset and lead < max(plan):
            compiled(_advance, state, prediction)


def _with_whole_steps(model: Model, wanted: Wanted) -> dict[np.timedelta64, Channels]:
    steps, _ = rollout.split_lead(model, max(wanted))
    plan: dict[np.timedelta64, Channels] = dict.fromkeys(np.arange(1, steps + 1) * model.timestep, ())
    plan |= {lead.astype(model.timestep.dtype): tuple(channels) for lead, channels in wanted.items()}
    return dict(sorted(plan.items()))


def _decoded(model: Model, lead: np.timedelta64, channels: Channels) -> Channels:
    """A sub-step is not fed back, so it decodes only what is wanted."""
    return channels if lead % model.timestep else model.outputs


def _on_mesh(model: Model, x: jax.Array, spec: PartitionSpec) -> jax.Array:
    return x if model.compute.mesh is None else jax.lax.with_sharding_constraint(x, sharding(model, spec))


@functools.partial(runtime.jit, static_argnums=0)
def _normalise(model: Model, fields: jax.Array) -> jax.Array:
    return _on_mesh(model, model.normalisation(model.inputs).normalise(fields), mesh.STATES)


@functools.partial(runtime.jit, static_argnums=0)
def _encode(model: Model, weights: Any, state: jax.Array, clock: Any) -> Any:
    return model.encode(weights, state, clock)


_predict = runtime.jit(rollout.predict, static_argnums=(0, 5))


@functools.partial(runtime.jit, static_argnums=0, donate_argnums=1)
def _advance(model: Model, state: jax.Array, prediction: jax.Array) -> jax.Array:
    return _on_mesh(model, model.advance(state, prediction), mesh.STATES)


@functools.partial(runtime.jit, static_argnums=(0, 2, 3, 4))
def _deliver(
    model: Model, prediction: jax.Array, decoded: Channels, channels: Channels, raw: bool
) -> tuple[jax.Array, jax.Array]:
    fields = model.normalisation(decoded).denormalise(prediction)
    finite = jnp.isfinite(fields) & jnp.isfinite(prediction)
    if model.may_be_absent:
        finite |= np.array([c in model.may_be_absent for c in decoded])[:, None, None] & jnp.isnan(prediction)
    fields = fields[:, np.array([decoded.index(channel) for channel in channels], int)]
    if not raw:
        limits = np.array([variables.lookup(channel).physical for channel in channels], np.float32)
        fields = jnp.clip(fields, *limits.reshape(-1, 2).T[..., None, None])
    return fields, finite.all((2, 3))
