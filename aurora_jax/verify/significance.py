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

    Plain percentiles are too narrow when groups are few, so they are widened as Student's t widens a normal
    interval (Hesterberg's expanded percentile interval). With hundreds of groups that changes nothing.
    """
    groups = np.count_nonzero(below, axis=0)
    enough = groups >= FEWEST_GROUPS
    size = np.maximum(groups, 2)
    tail = special.ndtr(special.stdtrit(size - 1, 0.025) * np.sqrt(size / (size - 1)))
    with np.errstate(invalid="ignore", divide="ignore"):
        ratios = np.sort((counts @ above) / (counts @ below), axis=0)
    last = np.maximum(np.isfinite(ratios).sum(axis=0) - 1, 0)
    low, high = (
        ratios[np.round(share * last).astype(int), np.arange(len(last))] for share in (tail, 1 - tail)
    )
    return np.where(enough, low, np.nan), np.where(enough, high, np.nan)
