"""Swift as pure functions of arrays, with the members that rollouts and training use of Aurora.

state       [batch, 1, channel, latitude, longitude], normalised, north first
condition   [batch, channel + forcing, latitude, longitude], normalised
residual    [batch, channel, latitude, longitude]: a step's change, in units of that step's typical change
noise       [batch, draw, channel, latitude, longitude]
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict
from numpy.typing import ArrayLike

from aurora_jax import mesh
from aurora_jax.channels import Channel, Statistics
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.kernels.compute import Compute
from aurora_jax.kernels.linear import linear
from aurora_jax.keys import as_noise
from aurora_jax.model.normalisation import Normalisation
from aurora_jax.swift import network, samplers, solar
from aurora_jax.swift.config import SOLAR, SwiftConfig
from aurora_jax.swift.parameters import NetworkWeights, Parameters, Params, init_parameters


def residual_key(channel: Channel, hours: float) -> str:
    """Where the statistics keep `(0, standard deviation)` of a channel's change over a step: `z_500/6h`."""
    return f"{channel.key}/{hours:g}h"


class Constants(NamedTuple):
    static: np.ndarray  # [static field, latitude, longitude], normalised


class Weights(NamedTuple):
    """Parameters folded and cast. `Swift.prepare` makes them; they are never stored."""

    network: NetworkWeights
    static: jax.Array


class Clock(NamedTuple):
    """What a step needs to know of the calendar. Each array starts with the batch axis."""

    sun: solar.Sunlight  # at the state's time
    hours: np.ndarray
    scale: np.ndarray  # [batch, channel, 1, 1]: a residual times this is a change of the normalised state


@dataclasses.dataclass(frozen=True)
class Swift:
    """An architecture on its grid. It holds no arrays and hashes, so it can be static under `jit`.

    Example:
        model = Swift(config, grid, statistics)
        weights = model.prepare(params, model.constants(static))
        prediction = model.step(weights, state, model.clock(times), noise=key)
        state = model.advance(state, prediction)
    """

    config: SwiftConfig
    grid: Grid
    """Cropped to whole patches on construction: 73 rows become 72."""
    statistics: Statistics = dataclasses.field(repr=False)
    """Of each channel and forcing, and under `residual_key` of the change over each step that is made."""
    compute: Compute = dataclasses.field(default_factory=Compute)

    def __post_init__(self) -> None:
        c = self.config
        if self.grid.shape not in (c.grid_shape, (c.grid_shape[0] + 1, c.grid_shape[1])):
            raise UserError(
                f"Swift's weights are tied to a grid of {c.grid_shape[0]} × {c.grid_shape[1]}, so it cannot "
                f"run on {self.grid}. Pass --regrid conservative to bring the input to the model's grid."
            )
        object.__setattr__(self, "grid", Grid(self.grid.latitudes[: c.grid_shape[0]], self.grid.longitudes))
        object.__setattr__(self, "statistics", FrozenDict({k: tuple(v) for k, v in self.statistics.items()}))
        self.normalisation([*c.channels, *map(Channel, c.forcings)])
        across, shards = c.token_grid[1] // c.window_size[1], mesh.longitude_shards(self.compute.mesh)
        if across % shards:
            raise UserError(
                f"The grid's {across} columns of windows do not split evenly over {shards} devices."
            )

    def with_compute(self, compute: Compute) -> Self:
        return dataclasses.replace(self, compute=compute)

    def for_steps(self, steps: int) -> Self:
        """Adapters are always merged, however long the rollout."""
        return self

    @property
    def may_be_absent(self) -> tuple[Channel, ...]:
        return ()

    @property
    def inputs(self) -> tuple[Channel, ...]:
        return self.config.channels

    @property
    def outputs(self) -> tuple[Channel, ...]:
        return self.config.channels

    @property
    def timestep(self) -> np.timedelta64:
        return np.timedelta64(round(self.config.timestep_hours * 3600), "s")

    @property
    def history(self) -> np.ndarray:
        return np.zeros(1, "timedelta64[s]")

    @property
    def token_shape(self) -> tuple[int, int, int, int]:
        return 1, *self.config.token_grid, self.config.embed_dim

    @property
    def noise_shape(self) -> tuple[int, ...]:
        """Of one sample's standard normal noise. Only consistency steps add noise of their own."""
        draws = self.config.sampler_steps if self.config.objective == "consistency" else 1
        return draws, len(self.outputs), *self.grid.shape

    @property
    def activation_bytes(self) -> int:
        """An estimate of what one evaluation's backward pass needs on a device if nothing is recomputed."""
        c = self.config
        logits = 2 * c.num_heads * math.prod(c.window_size) * (self.compute.kernels == "xla")
        elements = c.depth * math.prod(c.token_grid) * (12 * c.embed_dim + 4 * c.mlp_dim + logits)
        return (
            elements * jnp.dtype(self.compute.precision).itemsize // mesh.longitude_shards(self.compute.mesh)
        )

    def normalisation(self, channels: Sequence[Channel]) -> Normalisation:
        return Normalisation(channels, self.statistics)

    def init(self, key: jax.Array) -> Params:
        return init_parameters(self.config, key)

    def constants(self, static: Mapping[str, ArrayLike]) -> Constants:
        """On the host: from static fields in physical units, which may still have the southernmost row."""
        names = self.config.static_vars
        return Constants(self.normalisation([*map(Channel, names)]).normalise(self.grid.stack(static, names)))

    def clock(self, times: ArrayLike, lead_hours: ArrayLike | None = None, step: ArrayLike = 0) -> Clock:
        """On the host: for states at `times`, in UTC. Each may have its own lead; by default the model's.

        Swift is the same at every `step` of a rollout.
        """
        times = np.atleast_1d(np.asarray(times, "datetime64[s]"))
        hours = np.broadcast_to(self.config.timestep_hours if lead_hours is None else lead_hours, times.shape)
        steps, which = np.unique(hours, return_inverse=True)
        scales = np.array([self._residual_scale(step) for step in steps])[which.reshape(times.shape)]
        return Clock(solar.sunlight(times, self.grid), hours.astype(np.float32), scales)

    def _residual_scale(self, hours: float) -> np.ndarray:
        self.config.check_step(hours)
        keys = [residual_key(channel, hours) for channel in self.outputs]
        if missing := [key for key in keys if key not in self.statistics]:
            raise UserError(f"This model lacks the statistics of {hours:g} h steps, such as {missing[0]}.")
        changes = np.array([self.statistics[key][1] for key in keys], np.float32)
        return changes[:, None, None] / self.normalisation(self.outputs).scale

    def prepare(self, params: Params, constants: Constants) -> Weights:
        """Fold and cast: once for a forecast, and inside the differentiated step for training."""
        folded: Any = Parameters(self.config, self.compute.precision).apply({"params": params})
        return Weights(folded, jnp.asarray(constants.static))

    def encode(self, weights: Weights, state: jax.Array, clock: Clock) -> jax.Array:
        """The condition: the state, and then the forcings."""
        expected = (1, len(self.inputs), *self.grid.shape)
        if state.shape[1:] != expected:
            raise UserError(f"A state must have the shape (batch, *{expected}), not {state.shape}.")
        fields = dict(zip(self.config.static_vars, weights.static, strict=True))
        if SOLAR in self.config.forcings:
            fields[SOLAR] = self.normalisation([Channel(SOLAR)]).normalise(clock.sun.field()[:, None])
        shape = len(state), 1, *self.grid.shape
        forcings = (jnp.broadcast_to(fields[name], shape) for name in self.config.forcings)
        return jnp.concatenate([state[:, 0], *forcings], 1)

    def hiding_state(self, condition: jax.Array, hidden: ArrayLike = True) -> jax.Array:
        """For guidance: the condition with the state at its mean, in the samples where `hidden` is true."""
        is_state = np.arange(condition.shape[1]) < len(self.inputs)
        return jnp.where((jnp.reshape(hidden, (-1, 1)) & is_state)[..., None, None], 0, condition)  # type: ignore[arg-type]

    def network(self, weights: Weights, condition: jax.Array, hours: ArrayLike) -> samplers.Network:
        """F(x_t, t), without guidance."""
        c, south_first, steps = self.config, jnp.flip(condition, 2), jnp.asarray(hours, jnp.float32)
        return lambda x, t: jnp.flip(
            network.evaluate(weights.network, jnp.flip(x, 2), t, south_first, steps, c, self.compute), 2
        )

    def log_variance(self, weights: Weights, t: jax.Array, hours: ArrayLike) -> jax.Array:
        """[batch], for `objectives.learned_weighting`. It is zero in a model without that."""
        if weights.network.logvar_embed is None:
            return jnp.zeros_like(t)
        context = network.embed(weights.network, t, jnp.asarray(hours, jnp.float32), self.config)
        return linear(context, weights.network.logvar_embed)[:, 0]

    def sample(
        self, weights: Weights, condition: jax.Array, clock: Clock, noise: jax.Array | None
    ) -> jax.Array:
        """A residual, by the configured sampler. `noise` is an array, a key, or a key for each sample."""
        c, noise = self.config, as_noise(noise, len(condition), self.noise_shape)
        function = self.network(weights, condition, clock.hours)
        if c.guidance != 1:
            blind = self.network(weights, self.hiding_state(condition), clock.hours)
            function = samplers.guided(function, blind, c.guidance)
        if c.objective == "trigflow":
            return samplers.heun(function, noise[:, 0], c.sampler_steps)
        return samplers.consistency(function, noise)

    def predict(
        self,
        weights: Weights,
        condition: jax.Array,
        clock: Clock,
        noise: jax.Array | None = None,
        *,
        channels: Sequence[Channel] | None = None,
    ) -> jax.Array:
        """The normalised state a step later, [batch, channel, latitude, longitude]. Nothing is clamped."""
        prediction = condition[:, : len(self.inputs)] + clock.scale * self.sample(
            weights, condition, clock, noise
        )
        if not channels or tuple(channels) == self.outputs:
            return prediction
        return prediction[:, np.array([self.outputs.index(channel) for channel in channels])]

    def step(
        self, weights: Weights, state: jax.Array, clock: Clock, noise: jax.Array | None = None, **options: Any
    ) -> jax.Array:
        """`encode` and then `predict`, which takes the options."""
        return self.predict(weights, self.encode(weights, state, clock), clock, noise, **options)

    def advance(self, state: jax.Array, prediction: jax.Array) -> jax.Array:
        return prediction[:, None]
