"""Statistics and points of fields in which NaN has a meaning, and of directions."""

import warnings

import numpy as np
import pytest
from scipy import stats

from aurora_jax.channels import Channel
from aurora_jax.data import angles
from aurora_jax.forecast import stepping
from aurora_jax.forecast.places import Points
from aurora_jax.forecast.stores import Store
from aurora_jax.forecast.summaries import Product, Summary
from aurora_jax.grid import Grid
from aurora_jax.model.normalisation import Normalisation

HEIGHT, DIRECTION = Channel("swh"), Channel("mwd")


def summarised(products, members, batch):
    summary = Summary(products, len(members), 1, members.shape[1:], [HEIGHT, DIRECTION])
    store = Store(summary.shapes)
    for turn, first in enumerate(range(0, len(members), batch)):
        done = list(
            summary.add(store, turn, first, 0, products[0].channel, members[first : first + batch].copy())
        )
    return [values for _, values in done]


def with_gaps(members):
    """The first cell has no member, the second has one, and the others lack some."""
    members = np.where(np.random.default_rng(0).random(members.shape) < 0.3, np.nan, members)
    members[:, 0] = members[1:, 1] = np.nan
    members[0, 1] = 1
    return members.astype("float32")


@pytest.mark.parametrize("batch", [1, 3, 7])
def test_members_without_the_wave_are_left_out(batch):
    members = with_gaps(np.random.default_rng(1).gamma(2, size=(7, 60)))
    kinds = [("mean", 0), ("spread", 0), ("quantile", 30), ("quantile", 100), ("above", 2), ("below", 2)]
    with warnings.catch_warnings(action="ignore"):
        sea = np.where(np.isnan(members).all(0), np.nan, 1)
        expected = [
            np.nanmean(members, 0),
            np.nanstd(members, 0, ddof=1),
            *np.nanquantile(members, [0.3, 1], 0),
        ]
    expected += [sea * (members > 2).mean(0), sea * (members < 2).mean(0)]
    np.testing.assert_allclose(
        summarised([Product(HEIGHT, *kind) for kind in kinds], members, batch), expected, 1e-5
    )


def test_directions_around_north_average_to_north():
    members = with_gaps(np.random.default_rng(1).normal(0, 25, (7, 60)) % 360)
    mean, spread = summarised([Product(DIRECTION, "mean"), Product(DIRECTION, "spread")], members, 3)
    given = {"samples": members[:, 1:].astype(float), "high": 360, "axis": 0, "nan_policy": "omit"}
    assert np.isnan([mean[0], spread[0]]).all()
    np.testing.assert_allclose(angles.difference(mean[1:], stats.circmean(**given)), 0, atol=1e-3)
    np.testing.assert_allclose(spread[1:], stats.circstd(**given), atol=0.03)


def test_only_a_wave_s_nan_passes_the_check_for_non_finite_values():
    class Model:
        may_be_absent = (HEIGHT,)

        def normalisation(self, channels):
            return Normalisation(channels, {channel.key: (0, 1) for channel in channels})

    prediction = np.array([[np.nan, 1], [np.inf, np.nan]], "float32")[..., None, None]
    fields, finite = stepping._deliver(Model(), prediction, (HEIGHT, Channel("2t")), (HEIGHT,), False)
    assert finite.tolist() == [[True, True], [False, False]] and np.isnan(fields[0]).all()


def test_a_point_by_the_coast_takes_the_sea_cells():
    points = Points(Grid.of([10, 0], [0, 10, 20]), {"coast": (5, 5), "inland": (0, 15)})
    field = np.array([[350, 20, np.nan], [np.nan, np.nan, np.nan]], "float32")
    np.testing.assert_allclose(points.take(HEIGHT, field), [185, np.nan])
    np.testing.assert_allclose(points.take(DIRECTION, field), [5, np.nan], atol=1e-4)
