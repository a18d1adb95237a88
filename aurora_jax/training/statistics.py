"""What is measured on the training period before the first step: normalisation, and the loss's weights."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel, Statistics
from aurora_jax.data import BadField, Source
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.model.normalisation import Normalisation
from aurora_jax.training.samples import Sample, Samples, duration
from aurora_jax.training.settings import Settings, assignments

_MOST_TIMES = 64
_EXAMPLE_BYTES, _MOST_EXAMPLES = 2**30, 32


def measure(
    source: Source, channels: Sequence[Channel], times: np.ndarray, log_scaled: Sequence[str] = ()
) -> dict[str, tuple[float, float]]:
    """The mean and standard deviation of each channel, over times drawn from `times`."""
    unscaled = Normalisation(channels, {channel.key: (0, 1) for channel in channels}, log_scaled)

    def read(time: np.datetime64) -> np.ndarray:
        fields = source.read(channels, [time], missing="nan")[0]
        return unscaled.normalise(np.where(unscaled.logarithmic, fields.clip(0), fields))

    return {channel.key: _usable(*pair) for channel, pair in _moments(read, channels, times).items()}


def changes(
    source: Source, channels: Sequence[Channel], starts: np.ndarray, hours: float, grid: Grid
) -> dict[Channel, float]:
    """The standard deviation of each channel's change over `hours` on the grid, from some of the `starts`."""

    def read(time: np.datetime64) -> np.ndarray:
        before, after = source.read(channels, [time, time + duration(hours)], grid=grid, missing="nan")
        return after - before

    return {channel: deviation for channel, (_, deviation) in _moments(read, channels, starts).items()}


def _moments(
    read: Callable[[np.datetime64], np.ndarray], channels: Sequence[Channel], times: np.ndarray
) -> dict[Channel, tuple[float, float]]:
    parts: list[list[tuple[int, float, float]]] = [[] for _ in channels]
    problem, moments = "it is blank or absent at every time that was tried", {}
    for time in np.random.default_rng(0).permutation(times)[: _MOST_TIMES if channels else 0]:
        try:
            fields = read(time)
        except BadField as error:
            problem = str(error)
            continue
        for found, field in zip(parts, fields, strict=True):
            if (values := field[np.isfinite(field)].astype(float)).size:
                found.append((values.size, values.mean(), values.var()))
    for channel, found in zip(channels, parts, strict=True):
        if not found:
            raise UserError(f"There are no values of {channel} in the training period: {problem}")
        counts, means, variances = np.array(found).T
        mean = np.average(means, weights=counts)
        moments[channel] = (
            float(mean),
            float(np.average(variances + (means - mean) ** 2, weights=counts) ** 0.5),
        )
    return moments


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


def variable_weights(settings: Settings, channels: Sequence[Channel]) -> dict[str, float]:
    """`--variable-weights`, by the names that the channels have."""
    names, weights = {channel.name for channel in channels}, {}
    for text, value in assignments(settings.variable_weights, "variable_weights").items():
        name = text if text in names else variables.lookup(text).name
        try:
            weights[name] = float(value)
        except ValueError:
            weights[name] = math.nan
        if name not in names or not 0 <= weights[name] < math.inf:
            raise UserError(
                f"--variable-weights {text}={value} is not one of {', '.join(sorted(names))} with a weight "
                "of at least 0."
            )
    return weights
