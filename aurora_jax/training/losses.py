"""Weighted MAE and fair CRPS of normalised fields. A target that is NaN is missing, and counts for nothing.

prediction, target  [batch, channel, latitude, longitude]
ensemble            [batch, member, channel, latitude, longitude]
"""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from aurora_jax.channels import Channel

SURFACE_WEIGHT = 0.25
VARIABLE_WEIGHTS = {
    **{"2t": 3.0, "10u": 0.77, "10v": 0.66, "msl": 1.5},
    **{"z": 2.8, "q": 0.78, "t": 1.7, "u": 0.87, "v": 0.6},
}
"""From Bodnar et al. 2025. Those of the variables new in 1.5 are unpublished: they get 1."""


def channel_weights(
    channels: Sequence[Channel],
    variable_weights: Mapping[str, float] = VARIABLE_WEIGHTS,
    surface_weight: float = SURFACE_WEIGHT,
) -> np.ndarray:
    """[channel]: (0.25 Σ surface + Σ atmospheric) / variables, where each variable is a mean over levels."""
    levels = Counter((name, level is None) for name, level in channels)
    weights = [
        variable_weights.get(name, 1) * (surface_weight if level is None else 1) / levels[name, level is None]
        for name, level in channels
    ]
    return np.array(weights, np.float32) / len(levels)


def mae(
    prediction: jax.Array,
    target: jax.Array,
    weights: ArrayLike | None = None,
    row_weights: ArrayLike | None = None,
) -> jax.Array:
    """The mean absolute error: the CRPS of one member."""
    return crps(prediction[:, None], target, weights, row_weights)


def crps(
    ensemble: jax.Array,
    target: jax.Array,
    weights: ArrayLike | None = None,
    row_weights: ArrayLike | None = None,
) -> jax.Array:
    """The fair CRPS, averaged over samples.

    Args:
        weights: [channel], of each field's mean. By default the channels are averaged.
        row_weights: [latitude], such as `Grid.area_weights`. By default all cells count alike.
    """
    scores = field_crps(ensemble, target, row_weights).mean(0)
    return scores.mean() if weights is None else jnp.dot(scores, weights, precision="highest")


def field_crps(
    ensemble: jax.Array, target: jax.Array, row_weights: ArrayLike | None = None, spread_weight: float = 1
) -> jax.Array:
    """[batch, channel]: the mean over the cells that have a target, or zero where none has.

    A `spread_weight` w on the members' distances is no longer the CRPS: for Gaussian errors its minimum has
    w / √(2 - w²) times the calibrated spread.
    """
    present = jnp.isfinite(target)
    cells = jnp.where(present, 1.0 if row_weights is None else jnp.asarray(row_weights)[:, None], 0.0)
    # The NaN goes before the subtraction: masking afterwards would leave it in the gradient.
    scores = _cell_crps(ensemble.astype(jnp.float32) - jnp.where(present, target, 0)[:, None], spread_weight)
    total = cells.sum((-2, -1))
    return (scores * cells).sum((-2, -1)) / jnp.where(total > 0, total, 1)


def _cell_crps(errors: jax.Array, spread_weight: float) -> jax.Array:
    """Equation 2 of the paper, from each member's error."""
    count = errors.shape[1]
    if count > 8:
        # Over sorted members, the sum of all distances is linear in them.
        slopes = np.arange(1 - count, count, 2, dtype=np.float32)[:, None, None, None]
        distances = (jnp.sort(errors, 1) * slopes).sum(1)
        return jnp.abs(errors).mean(1) - distances * (spread_weight / (count * (count - 1)))
    # A few members fuse into one pass, which a sort would break.
    members = jnp.unstack(errors, axis=1)
    score = sum(map(jnp.abs, members), jnp.float32(0)) / count
    for one, other in itertools.combinations(members, 2):
        # As in PyTorch, identical members get no slope; `jnp.abs` would give them one.
        score -= (one - other) * jnp.sign(one - other) * (spread_weight / (count * (count - 1)))
    return score
