"""Aurora as pure functions of arrays: the one step that forecasting and training share.

state       [batch, time, input channel, latitude, longitude], normalised, oldest time first
prediction  [batch, output channel, latitude, longitude], normalised
tokens      [batch, level, row, column, feature]; noise has the same shape
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict
from numpy.typing import ArrayLike

from aurora_jax import keys, mesh
from aurora_jax.channels import Channel, Statistics, published_statistics
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.kernels.compute import Compute
from aurora_jax.kernels.linear import linear
from aurora_jax.model import backbone, decoder, encoder, features, insolation, lora, pollution, waves
from aurora_jax.model.backbone import Backbone, BackboneWeights, Observer
from aurora_jax.model.config import INSOLATION, Config
from aurora_jax.model.decoder import Decoder, DecoderWeights
from aurora_jax.model.encoder import Constants, Encoder, EncoderMaps, EncoderWeights
from aurora_jax.model.insolation import Sun
from aurora_jax.model.normalisation import Normalisation

Params = dict[str, Any]


class Weights(NamedTuple):
    """Parameters folded, stacked and cast. `Aurora.prepare` makes them; they are never stored."""

    encoder: EncoderWeights
    maps: EncoderMaps
    backbone: BackboneWeights
    decoder: DecoderWeights
    combiners: pollution.Combiners | None = None
    sea: jax.Array | None = None  # [latitude, longitude]: where there can be waves


class Clock(NamedTuple):
    """What a step needs to know of the calendar. Each array starts with the batch axis."""

    sun: Sun  # at each of the state's times, normalised
    time: np.ndarray
    lead: np.ndarray
    step: np.ndarray | None = None  # of the rollout, from 0, if the model depends on it
    calendar: np.ndarray | None = None


class Encoding(NamedTuple):
    """What `encode` gives in place of bare tokens if the model predicts changes."""

    tokens: jax.Array
    earlier: jax.Array


class Parameters(nn.Module):
    """The Flax module that owns all of Aurora's parameters."""

    config: Config
    dtype: str = "float32"

    @nn.compact
    def __call__(self, constants: Constants) -> Weights:
        c, sea = self.config, None
        if c.density_channel_surf_vars and waves.SEA_DEPTH in c.static_vars:
            sea = jnp.asarray(constants.static)[c.static_vars.index(waves.SEA_DEPTH)] > 0
        return Weights(
            *Encoder(self.config, self.dtype, name="encoder")(constants),
            Backbone(self.config, self.dtype, name="backbone")(),
            Decoder(self.config, self.dtype, name="decoder")(),
            pollution.combiners(c),
            sea,
        )


def init_parameters(config: Config, key: jax.Array) -> Params:
    """New parameters, which do not depend on the grid."""
    size = config.patch_size
    place = features.place_features(Grid.regular(size + 1, size).cropped(size), size, config.embed_dim)
    constants = Constants(np.zeros((len(config.static_vars), size, size), np.float32), place)
    # Under `jit`, the folding that the module does besides is never run.
    return jax.jit(Parameters(config).init)(key, constants)["params"]


@functools.cache
def _parameter_shapes(config: Config) -> Params:
    return jax.eval_shape(lambda: init_parameters(config, jax.random.key(0)))


def parameter_shapes(config: Config) -> Params:
    """The tree of parameters, with a `jax.ShapeDtypeStruct` for each."""
    return jax.tree.map(lambda leaf: leaf, _parameter_shapes(config))


@dataclasses.dataclass(frozen=True)
class Aurora:
    """An architecture on a grid. It holds no arrays and hashes, so it can be static under `jit`.

    Example:
        model = Aurora(config, grid)
        weights = model.prepare(params, model.constants(static))
        prediction = model.step(weights, state, model.clock(times, step=0), noise=key)
        state = model.advance(state, prediction)
    """

    config: Config
    grid: Grid
    """Cropped to whole patches on construction: 721 rows become 720."""
    statistics: Statistics = dataclasses.field(default_factory=published_statistics, repr=False)
    compute: Compute = dataclasses.field(default_factory=Compute)
    lora_merged: bool = False
    """Set by `for_steps`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "grid", self.grid.cropped(self.config.patch_size))
        object.__setattr__(self, "statistics", FrozenDict({k: tuple(v) for k, v in self.statistics.items()}))
        self.normalisation([*map(Channel, self.config.surf_vars + self.config.static_vars), *self.outputs])
        columns, shards = self.token_shape[2], mesh.longitude_shards(self.compute.mesh)
        if columns % shards:
            raise UserError(
                f"The grid's {columns} columns of patches do not split evenly over {shards} devices."
            )

    def with_compute(self, compute: Compute) -> Self:
        return dataclasses.replace(self, compute=compute)

    def for_steps(self, steps: int) -> Self:
        """The model for rollouts of at most this length. `prepare` merges an adapter that serves them all."""
        c = self.config
        merged = c.use_lora and c.lora_mode == "single" and steps <= c.lora_steps
        return self if merged == self.lora_merged else dataclasses.replace(self, lora_merged=merged)

    @property
    def inputs(self) -> tuple[Channel, ...]:
        return self.config.inputs

    @property
    def outputs(self) -> tuple[Channel, ...]:
        return self.config.outputs

    @property
    def may_be_absent(self) -> tuple[Channel, ...]:
        """The channels in which NaN means that there is no sea or no such wave."""
        return tuple(map(Channel, self.config.density_channel_surf_vars))

    @property
    def scored(self) -> tuple[Channel, ...]:
        """What a loss compares: the outputs, but wave variables in parts, which have no NaN and no jump."""
        return self.config.parts(self.outputs)

    def to_scored(self, target: jax.Array) -> jax.Array:
        """From [..., output channel, latitude, longitude]. Absent and calm waves have NaN values."""
        target = waves.without_calm(target, self.outputs, self.config, self.statistics)
        return waves.split(target, self.outputs, self.config, np.nan)

    def from_scored(self, prediction: jax.Array) -> jax.Array:
        return waves.join(prediction, self.outputs, self.config)

    @property
    def timestep(self) -> np.timedelta64:
        return np.timedelta64(round(self.config.timestep_hours * 3600), "s")

    @property
    def history(self) -> np.ndarray:
        """The times of a state relative to its latest, such as -6 h and 0 h."""
        return np.arange(1 - self.config.max_history_size, 1) * self.timestep

    @property
    def token_shape(self) -> tuple[int, int, int, int]:
        c, (rows, columns) = self.config, self.grid.shape
        return c.token_levels, rows // c.patch_size, columns // c.patch_size, c.embed_dim

    @property
    def noise_shape(self) -> tuple[int, ...] | None:
        """Of one sample's standard normal noise; None if the model is deterministic."""
        return self.token_shape if self.config.stochastic else None

    @property
    def activation_bytes(self) -> int:
        """An estimate of what one sample's backward pass needs on a device if nothing is recomputed."""
        c, elements = self.config, math.prod(self.token_shape)
        depths = np.add(c.encoder_depths, c.decoder_depths[::-1])
        # A block keeps about 32 arrays of its tokens' size, and the perceivers 32 for each level.
        arrays = 32 * (depths @ 0.5 ** np.arange(len(depths)) + len(c.levels) / c.token_levels)
        itemsize = jnp.dtype(self.compute.precision).itemsize
        return int(arrays * elements * itemsize) // mesh.longitude_shards(self.compute.mesh)

    def normalisation(self, channels: Sequence[Channel]) -> Normalisation:
        return Normalisation(channels, self.statistics, self.config.log_scaled_vars)

    def init(self, key: jax.Array) -> Params:
        return init_parameters(self.config, key)

    def constants(self, static: Mapping[str, ArrayLike]) -> Constants:
        """On the host: from static fields in physical units, which may still have the southernmost row."""
        names = self.config.static_vars
        return Constants(
            self.normalisation([*map(Channel, names)]).normalise(self.grid.stack(static, names)),
            features.place_features(self.grid, self.config.patch_size, self.config.embed_dim),
        )

    def clock(self, times: ArrayLike, lead_hours: ArrayLike | None = None, step: ArrayLike = 0) -> Clock:
        """On the host: for states that end at `times`, in UTC. The lead is one step by default.

        `step` counts the steps of the rollout that led to these states. A batch has one value for it.
        """
        c, times = self.config, np.atleast_1d(np.asarray(times, "datetime64[s]"))
        lead = np.broadcast_to(c.timestep_hours if lead_hours is None else lead_hours, times.shape)
        if not c.variable_lead_time and np.any(lead != c.timestep_hours):
            raise UserError(f"This model only makes steps of {c.timestep_hours:g} h.")
        steps = np.broadcast_to(step, times.shape).astype(np.int32)
        if self.lora_merged and np.any(steps >= c.lora_steps):
            raise UserError(f"LoRA ends after {c.lora_steps} steps. Give `for_steps` the rollout's length.")
        if c.use_lora and not self.lora_merged and np.any(steps != steps[:1]):
            raise UserError("With LoRA, all samples of a batch must be at the same step of their rollouts.")
        sun = insolation.sun(times[..., None] + self.history, self.grid)
        location, scale = self.statistics.get(INSOLATION, (0, 1))
        return Clock(
            Sun((sun.mean - location) / scale, sun.swing / scale, sun.hour),
            features.time_features(times, c.embed_dim),
            features.lead_features(lead, c.embed_dim, c.use_updated_lead_time_embedding),
            steps if c.depends_on_step else None,
            features.calendar_features(times) if c.dynamic_vars else None,
        )

    def prepare(self, params: Params, constants: Constants) -> Weights:
        """Fold, stack and cast: once for a forecast, and inside the differentiated step for training."""
        config = self.config
        if self.lora_merged:
            params, config = lora.merged(params, config), config.replace(use_lora=False)
        weights: Any = Parameters(config, self.compute.precision).apply({"params": params}, constants)
        return weights

    def encode(self, weights: Weights, state: jax.Array, clock: Clock) -> jax.Array | Encoding:
        """The part of a step that depends on neither lead time nor noise."""
        expected = (self.config.max_history_size, len(self.inputs), *self.grid.shape)
        if state.shape[1:] != expected:
            raise UserError(f"A state must have the shape (batch, *{expected}), not {state.shape}.")
        c, (sun, time, _, step, calendar) = self.config, jax.tree.map(jnp.asarray, clock)
        observed = step is not None and waves.from_data(step, c.max_history_size)
        x = waves.without_calm(state, self.inputs, c, self.statistics, observed)
        x = waves.split(pollution.compressed(x, weights.combiners, c), self.inputs, c, absent=0)
        tokens = encoder.encode(weights.encoder, weights.maps, x, sun, time, calendar, c, self.compute)
        return Encoding(tokens, pollution.earlier_fields(state, c)) if c.predict_difference else tokens

    def predict(
        self,
        weights: Weights,
        tokens: jax.Array | Encoding,
        clock: Clock,
        noise: jax.Array | None = None,
        *,
        channels: Sequence[Channel] | None = None,
        scored: bool = False,
        drop_key: jax.Array | None = None,
        observe: Observer = lambda name, value: None,
    ) -> jax.Array:
        """The rest of a step.

        Args:
            noise: for a stochastic model; an array, one key, or a key for each sample.
            channels: the outputs to compute, if not all.
            scored: give wave variables in parts, as a loss needs them.
            drop_key: turns drop path on, for training; one key, or a key for each sample.
        """
        c, lead = self.config, jnp.asarray(clock.lead)
        tokens, earlier = tokens if isinstance(tokens, Encoding) else (tokens, None)
        step, blocks = None if clock.step is None else jnp.asarray(clock.step), weights.backbone
        if step is not None and c.use_lora and not self.lora_merged:
            blocks = lora.at_step(blocks, step[0], c)
        x = tokens + linear(lead, weights.encoder.lead_time_embed)[:, None, None, None]
        observe("encoder", x)
        drop_keys = None if drop_key is None else keys.by_sample(drop_key, len(x))
        noise = keys.as_noise(noise, len(x), self.token_shape) if c.stochastic else None
        x = backbone.process(blocks, x, lead, noise, drop_keys, c, self.compute, observe)
        observe("backbone", x)

        channels = channels or self.outputs
        parts = c.parts(channels)
        x = decoder.decode(weights.decoder, x, parts + pollution.modulations(parts, c), c, self.compute)
        observe("decoder", x)
        x = pollution.clamped(pollution.with_earlier(x, parts, earlier, c), parts, step, c)
        x = waves.with_densities(x, parts, weights.sea, c)
        return x if scored else waves.join(x, channels, c)

    def step(
        self, weights: Weights, state: jax.Array, clock: Clock, noise: jax.Array | None = None, **options: Any
    ) -> jax.Array:
        """`encode` and then `predict`, which takes the options."""
        return self.predict(weights, self.encode(weights, state, clock), clock, noise, **options)

    def layers(
        self, weights: Weights, state: jax.Array, clock: Clock, noise: jax.Array | None = None
    ) -> dict[str, jax.Array]:
        """The output of each layer in a step, under upstream's names, and then the `prediction`."""
        outputs: dict[str, jax.Array] = {}
        outputs["prediction"] = self.step(weights, state, clock, noise, observe=outputs.__setitem__)
        return outputs

    def advance(self, state: jax.Array, prediction: jax.Array) -> jax.Array:
        """The next state: the oldest time goes, and the prediction of a whole step comes in, clipped."""
        limits = {name: bounds for name, *bounds in self.config.rollout_input_clipping}
        physical = np.array([limits.get(channel.name, (None, None)) for channel in self.inputs], np.float32)
        least, most = self.normalisation(self.inputs).normalise(
            physical.T[..., None, None]
        )  # NaN if no limit
        fed_back = prediction[:, np.array([self.outputs.index(channel) for channel in self.inputs])]
        fed_back = jnp.clip(fed_back, np.fmax(least, -np.inf), np.fmin(most, np.inf))
        return jnp.concatenate([state[:, 1:], fed_back[:, None]], 1)
