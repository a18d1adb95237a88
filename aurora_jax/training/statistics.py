"""What is measured on the training period before the first step: normalisation, and the loss's weights."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel, Statistics
from aurora_jax.data import BadField, Source
from aurora_jax.errors import UserError
from aurora_jax.model import Aurora
from aurora_jax.model.normalisation import Normalisation
from aurora_jax.training import losses
from aurora_jax.training.samples import Sample, Samples
from aurora_jax.training.settings import Settings, assignments

_MOST_TIMES = 64
_EXAMPLE_BYTES, _MOST_EXAMPLES = 2**30, 32


def measure(
    source: Source, channels: Sequence[Channel], times: np.ndarray, log_scaled: Sequence[str] = ()
) -> dict[str, tuple[float, float]]:
    """The mean and standard deviation of each channel, over times drawn from `times`.

    A store from `aurora-jax prepare` brings its own, which cover all of its times.
    """
    known = {c.key: source.statistics[c.key] for c in channels if c.key in source.statistics}
    channels = [channel for channel in channels if channel.key not in known]
    unscaled = Normalisation(channels, {channel.key: (0, 1) for channel in channels}, log_scaled)
    moments: list[list[tuple[int, float, float]]] = [[] for _ in channels]
    problem = "it is blank or absent at every time that was tried"
    for time in np.random.default_rng(0).permutation(times)[: _MOST_TIMES if channels else 0]:
        try:
            fields = source.read(channels, [time], missing="nan")[0]
        except BadField as error:
            problem = str(error)
            continue
        fields = unscaled.normalise(np.where(unscaled.logarithmic, fields.clip(0), fields))
        for found, field in zip(moments, fields, strict=True):
            if (values := field[np.isfinite(field)].astype(float)).size:
                found.append((values.size, values.mean(), values.var()))
    for channel, found in zip(channels, moments, strict=True):
        if not found:
            raise UserError(f"There are no values of {channel} in the training period: {problem}")
        counts, means, variances = np.array(found).T
        mean = np.average(means, weights=counts)
        known[channel.key] = _usable(mean, np.average(variances + (means - mean) ** 2, weights=counts) ** 0.5)
    return known


def of_static_fields(fields: Mapping[str, np.ndarray]) -> Statistics:
    return {name: _usable(field.mean(dtype=float), field.std(dtype=float)) for name, field in fields.items()}


def _usable(mean: float, deviation: float) -> tuple[float, float]:
    """A constant field has no scale of its own."""
    return float(mean), float(deviation if deviation > 1e-7 * abs(mean) else abs(mean) or 1)


def examples(samples: Samples) -> list[Sample]:
    """A few whole samples from across the period."""
    blank = samples.blank()
    count = np.clip(_EXAMPLE_BYTES // (blank.state.nbytes + blank.targets.nbytes), 2, _MOST_EXAMPLES)
    drawn = list(samples.spread(int(count)))
    if not (whole := [sample for sample in drawn if not sample.skipped]):
        raise UserError(f"Every sample that was tried has a bad field. The first: {drawn[0].skipped[0]}")
    return whole


def loss_weights(model: Aurora, settings: Settings, some: Sequence[Sample]) -> tuple[float, ...]:
    """One weight for each output. `some` samples are needed only to balance them."""
    names, changes = {channel.name for channel in model.outputs}, {}
    for text, value in assignments(settings.variable_weights, "variable_weights").items():
        name = text if text in names else variables.lookup(text).name
        try:
            changes[name] = float(value)
        except ValueError:
            changes[name] = math.nan
        if name not in names or not 0 <= changes[name] < math.inf:
            raise UserError(
                f"--variable-weights {text}={value} is not one of {', '.join(sorted(names))} with a weight "
                "of at least 0."
            )
    if not settings.balance:
        table = losses.VARIABLE_WEIGHTS | changes
        return tuple(losses.channel_weights(model.outputs, table, settings.surface_weight).tolist())
    # The floor keeps a field that barely changes, such as soil moisture, from taking the whole loss.
    weights = losses.channel_weights(model.outputs, changes, 1) / np.maximum(_persistence(model, some), 0.03)
    return tuple(weights.tolist())


def _persistence(model: Aurora, some: Sequence[Sample]) -> np.ndarray:
    """[output channel]: the mean absolute error of no change; of the mean, for a field that is no input."""
    errors = np.zeros((2, len(model.outputs)))
    for sample in some:
        forecast = np.zeros_like(sample.targets[0])
        forecast[[model.outputs.index(channel) for channel in model.inputs]] = sample.state[-1]
        error = np.abs(forecast - sample.targets[0])
        errors += np.nansum(error, (1, 2)), np.isfinite(error).sum((1, 2))
    return np.where(errors[1] > 0, errors[0] / np.maximum(errors[1], 1), 1)
