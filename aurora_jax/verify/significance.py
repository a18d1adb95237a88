"""Bootstrap intervals for ratios of sums, resampling whole groups of related cases."""

import numpy as np
from scipy import special

RESAMPLES = 1000
BLOCK_HOURS = 48
"""Starts closer than this share their weather, so they are resampled together."""
MOST_BLOCKS = 128
"""More starts than this make longer blocks, not more of them, which bounds the memory that they take."""
FEWEST_GROUPS = 5
"""With fewer, all of them agree by chance too often for a 95% interval to mean anything."""


def blocks_of(starts: np.ndarray) -> np.ndarray:
    """The block of each of the rising `starts`, numbered from 0."""
    _, blocks = np.unique((starts - starts[0]) // np.timedelta64(BLOCK_HOURS, "h"), return_inverse=True)
    return blocks * min(MOST_BLOCKS, blocks[-1] + 1) // (blocks[-1] + 1)


def resample_counts(strata: np.ndarray, seed: int = 0) -> np.ndarray:
    """How often each group is drawn, `[resample, group]`. Each stratum keeps its number of groups."""
    random = np.random.default_rng(seed)
    counts = np.zeros((RESAMPLES, len(strata)))
    for stratum in np.unique(strata):
        size = np.count_nonzero(strata == stratum)
        counts[:, strata == stratum] = random.multinomial(size, np.full(size, 1 / size), RESAMPLES)
    return counts


def ratio_interval(above: np.ndarray, below: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 95% interval of sum(above) / sum(below), for each column of `[group, column]`.

    Percentiles are too narrow when groups are few, so they are widened as Student's t widens a normal
    interval: by 58% for 5 groups and by 2% for 100.
    """
    groups = np.count_nonzero(below, axis=0)
    size = np.where(groups >= FEWEST_GROUPS, groups, np.nan)
    widening = special.stdtrit(size - 1, 0.975) / special.ndtri(0.975) * np.sqrt(size / (size - 1))
    with np.errstate(invalid="ignore", divide="ignore"):
        ratio = above.sum(axis=0, dtype=float) / below.sum(axis=0, dtype=float)
        ratios = np.sort((counts @ above) / (counts @ below), axis=0)
        last = np.maximum(np.isfinite(ratios).sum(axis=0) - 1, 0)
        low, high = (
            ratios[np.round(share * last).astype(int), np.arange(len(last))] for share in (0.025, 0.975)
        )
        return np.maximum(ratio + widening * (low - ratio), 0), ratio + widening * (high - ratio)
