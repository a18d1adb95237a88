"""An ensemble's tracks as one: outliers, mean and median positions, and the truth's radial rank.

Positions are `[case, member]` in degrees, NaN where a member has lost the storm.
"""

import warnings

import numpy as np

from aurora_jax.verify.alignment import east_of
from aurora_jax.verify.cyclones.sphere import centroid, unit_vectors

OUTLIER_DEGREES = 15
SUBSAMPLES = 1000
RANK_BINS = 10


def median_position(lat: np.ndarray, lon: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Medians of the used members, with longitudes unwrapped around the first of them."""
    first = np.take_along_axis(lon, used.argmax(axis=-1)[..., None], axis=-1)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Cases with no member are NaN.
        north, east = (np.nanmedian(np.where(used, x, np.nan), axis=-1) for x in (lat, east_of(lon, first)))
    return north, east_of(first[..., 0] + east, 0)


def outliers(lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    """Members more than 15° of latitude or longitude from the median."""
    north, east = median_position(lat, lon, np.isfinite(lat))
    return np.maximum(np.abs(lat - north[..., None]), np.abs(east_of(lon, east[..., None]))) > OUTLIER_DEGREES


def radial_ranks(
    lat: np.ndarray, lon: np.ndarray, truth: tuple[np.ndarray, np.ndarray], used: np.ndarray
) -> np.ndarray:
    """Counts in `RANK_BINS` bins of the truth's rank by distance from the centroid of the used members.

    Rank r of n + 1 is spread over r / (n + 1) to (r + 1) / (n + 1), and over more if it ties, so that equally
    likely ranks give a flat histogram for any n, also when n varies from case to case.
    """
    centre = unit_vectors(*centroid(lat, lon, used))
    observed = np.vecdot(centre, unit_vectors(*truth))[..., None]
    gap = (unit_vectors(lat, lon) @ centre[..., None])[..., 0] - observed  # positive for a nearer member
    count = used.sum(axis=-1)
    low = (used & (gap > 1e-13)).sum(axis=-1) / (count + 1)
    high = 1 - (used & (gap < -1e-13)).sum(axis=-1) / (count + 1)
    edges = np.linspace(0, 1, RANK_BINS + 1)
    return np.diff(np.clip((edges - low[:, None]) / (high - low)[:, None], 0, 1)[count > 1].sum(axis=0))


def subsampled_ranks(
    lat: np.ndarray, lon: np.ndarray, truth: tuple[np.ndarray, np.ndarray], used: np.ndarray, size: int
) -> np.ndarray:
    """`radial_ranks` of `size` members, averaged over `SUBSAMPLES` random draws."""
    random = np.random.default_rng(0)
    draws = random.permuted(np.tile(np.arange(lat.shape[1]) < size, (SUBSAMPLES, 1)), axis=1)
    counts = np.zeros(RANK_BINS)
    for case, position in enumerate(zip(*truth, strict=True)):
        counts += radial_ranks(lat[case], lon[case], position, draws & used[case])
    return counts / SUBSAMPLES
