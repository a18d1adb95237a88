"""Weighted sums that add across starts, rows and machines, and the scores that they finish as."""

import numpy as np

from aurora_jax.verify.pointwise import Pointwise, rank_counts

TERMS = (
    "weight",
    "error",
    "absolute_error",
    "squared_error",
    "crps",
    "variance",
    "anomaly_product",
    "forecast_anomaly_squared",
    "truth_anomaly_squared",
)
"""The start of a vector of sums. The counts of the members + 1 ranks follow."""


def size(members: int) -> int:
    """The length of a vector of sums."""
    return len(TERMS) + members + 1


def weighted_sums(
    point: Pointwise, members: int, weights: np.ndarray, anomaly: np.ndarray | None = None
) -> np.ndarray:
    """Sum along the last axis, in float64: `[..., point]` to `[..., size(members)]`.

    `anomaly` is the truth minus its climatology. Points with no weight or no finite error are left out.
    """
    weights = np.where(np.isnan(point.error), 0.0, weights)
    used = weights > 0
    complete = used.all()
    sums = np.zeros((*weights.shape[:-1], size(members)))

    def add(term: str, values: np.ndarray) -> None:
        values = values if complete else np.where(used, values, 0)
        sums[..., TERMS.index(term)] = np.einsum("...p,...p->...", weights, values)

    sums[..., 0] = weights.sum(axis=-1)
    add("error", point.error)
    add("absolute_error", np.abs(point.error))
    add("squared_error", np.square(point.error, dtype=float))
    add("crps", point.crps)
    if members > 1:
        add("variance", point.variance)
        sums[..., len(TERMS) :] = rank_counts(point.below, point.ties, weights, members)
    if anomaly is not None:
        known = np.isfinite(anomaly)
        observed = np.where(known, anomaly, 0).astype(float)
        predicted = np.where(known, observed + point.error, 0)
        add("anomaly_product", predicted * observed)
        add("forecast_anomaly_squared", predicted**2)
        add("truth_anomaly_squared", observed**2)
    return sums


def finish(sums: np.ndarray) -> dict[str, np.ndarray]:
    """Every score of `sums: [..., size(members)]`. One with nothing to go on is NaN."""
    term = dict(zip(TERMS, np.moveaxis(sums, -1, 0), strict=False))
    members = sums.shape[-1] - size(0)
    with np.errstate(invalid="ignore", divide="ignore"):
        scores = {
            "rmse": np.sqrt(term["squared_error"] / term["weight"]),
            "mae": term["absolute_error"] / term["weight"],
            "bias": term["error"] / term["weight"],
            "acc": term["anomaly_product"]
            / np.sqrt(term["forecast_anomaly_squared"] * term["truth_anomaly_squared"]),
            "crps": term["crps"] / term["weight"],
        }
        if members > 1:
            scores["spread"] = np.sqrt(term["variance"] / term["weight"])
            scores["spread_skill"] = np.sqrt((members + 1) / members) * scores["spread"] / scores["rmse"]
    return scores


def rank_frequencies(sums: np.ndarray) -> np.ndarray:
    """The share of the weight at each rank, `[..., members + 1]`."""
    with np.errstate(invalid="ignore"):
        return sums[..., len(TERMS) :] / sums[..., :1]
