"""What an ensemble says about the truth at each point: the one pass that all scores share."""

from typing import NamedTuple

import numpy as np

from aurora_jax.data import angles

_BLOCK_VALUES = 2**17
"""Members × points worked on together, so that each block is read from memory once and stays in cache."""
_FEW = 16
"""Members up to which visiting every pair is quicker than sorting."""


class Pointwise(NamedTuple):
    """Arrays of the truth's shape. `error` is NaN wherever the truth or any member is not finite."""

    error: np.ndarray  # ensemble mean minus truth
    crps: np.ndarray  # fair CRPS; the absolute error of a single member
    variance: np.ndarray  # unbiased; NaN for a single member
    below: np.ndarray  # members below the truth
    ties: np.ndarray  # members equal to the truth


def pointwise(members: np.ndarray, truth: np.ndarray, angle: bool = False) -> Pointwise:
    """Compare `members: [member, ...]` with `truth: [...]`, which with `angle` are directions in degrees.

    The truth is subtracted first, so float32 loses nothing to a large offset such as 1e5 Pa. The CRPS's sum
    over pairs of many members is taken from their order, in M log M rather than M² operations.
    """
    if angle:
        return _on_a_circle(members, truth)
    count, shape = len(members), truth.shape
    dtype = np.result_type(members, truth, np.float32)
    members, truth = members.reshape(count, truth.size), truth.reshape(-1).astype(dtype, copy=False)
    error, crps, variance = (np.full(truth.size, np.nan, dtype) for _ in range(3))
    below, ties = (np.empty(truth.size, np.min_scalar_type(count + 1)) for _ in range(2))
    pair_weights = ((2 * np.arange(count) - count + 1) / max(count * (count - 1), 1)).astype(dtype)
    width = max(_BLOCK_VALUES // count, 1)
    with np.errstate(invalid="ignore"):
        for start in range(0, truth.size, width):
            block = slice(start, start + width)
            errors = np.subtract(members[:, block], truth[block], order="C")
            np.add.reduce((errors < 0).view(np.uint8), out=below[block], dtype=below.dtype)
            np.add.reduce((errors == 0).view(np.uint8), out=ties[block], dtype=ties.dtype)
            error[block] = errors.mean(axis=0)
            crps[block] = np.abs(errors).mean(axis=0)
            if count > 1:
                errors -= error[block]
                variance[block] = np.einsum("mp,mp->p", errors, errors) / (count - 1)
            if 1 < count <= _FEW:
                apart = (np.abs(errors[shift:] - errors[:-shift]).sum(axis=0) for shift in range(1, count))
                crps[block] -= sum(apart) / (count * (count - 1))
            elif count > 1:
                ordered = errors.T.copy()  # NumPy sorts a contiguous axis with vector instructions.
                ordered.sort()
                crps[block] -= np.einsum("pm,m->p", ordered, pair_weights)
    error[np.isinf(error)] = np.nan
    return Pointwise(*(values.reshape(shape) for values in (error, crps, variance, below, ties)))


def _on_a_circle(members: np.ndarray, truth: np.ndarray) -> Pointwise:
    """Errors and spread are turns about the members' mean direction; the CRPS takes the shorter way round."""
    count, errors = len(members), angles.difference(members, truth)
    mean = angles.difference(angles.mean(errors), 0)
    point = pointwise(mean + angles.difference(errors, mean), np.zeros_like(truth))
    crps = np.abs(errors).mean(axis=0)
    for first in range(1, count):
        apart = np.abs(errors[first:] - errors[first - 1])
        crps -= np.minimum(apart, 360 - apart).sum(axis=0) / (count * (count - 1))
    return point._replace(error=mean, crps=crps)


def rank_counts(below: np.ndarray, ties: np.ndarray, weights: np.ndarray, members: int) -> np.ndarray:
    """Weighted counts of the truth's rank along the last axis: `[..., point]` to `[..., members + 1]`.

    A truth that ties with k members could take any of k + 1 ranks, and gives each an equal share. That is
    what breaking ties at random gives on average, so dry days do not pile up in the first rank.
    """
    *shape, points = below.shape
    groups, width = int(np.prod(shape)), members + 2
    first = (below.reshape(groups, points) + width * np.arange(groups)[:, None]).ravel()
    weights, ties = np.broadcast_to(weights, below.shape).ravel(), ties.ravel()
    tied = np.flatnonzero(ties)
    ranks = ties[tied].astype(np.intp) + 1
    # Each tied point is a step up at its first rank and a step down after its last.
    steps = np.bincount(first[tied], weights[tied] / ranks, groups * width)
    steps = steps - np.bincount(first[tied] + ranks, weights[tied] / ranks, groups * width)
    counts = np.bincount(first, weights * (ties == 0), groups * width).reshape(groups, width)
    counts = counts + steps.reshape(groups, width).cumsum(axis=-1).clip(0)
    return counts[:, :-1].reshape(*shape, members + 1)
