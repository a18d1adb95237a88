"""Waves are scored and drawn where they exist, and their directions are angles."""

import itertools

import numpy as np
import pytest
import xarray as xr

from aurora_jax.errors import UserError
from aurora_jax.verify import plots, scores
from aurora_jax.verify.pointwise import pointwise
from aurora_jax.verify.verification import verify
from tests.verify import examples
from tests.verify.examples import GRID, T2M, hours

SEA = xr.DataArray(np.where(GRID.lon < 180, 1, np.nan), {"longitude": GRID.lon})
WEATHER = examples.truth(days=5)[[T2M]]
STEADY = WEATHER[T2M] * 0 + SEA - 1
SWING = xr.DataArray(np.resize([-3, 3, 3, -3, 3, -3, -3, 3], 20), {"time": WEATHER.time})
TRUTH = xr.Dataset({"swh": STEADY + 2, "mwd": (STEADY + SWING) % 360})
FORECAST = examples.at_valid_times(TRUTH, TRUTH.time.values[[0, 4]], hours(6, 12)) + xr.Dataset(
    {"swh": ("number", [0.5, 1.5]), "mwd": ("number", [-10, 30])}
)
FORECAST["mwd"] %= 360
FORECAST["swh"] = FORECAST["swh"].where(FORECAST.latitude < 80)  # Ice that the truth does not have.


def found(result, variable, side="forecast"):
    table = result.scores.query("region == 'global' and lead_hours == 6 and forecast == @side")
    return table[table["variable"].str.contains(variable)].set_index("metric")["value"].to_dict()


def test_scores_are_over_the_cells_that_both_have_and_take_the_short_way_round():
    result = verify(FORECAST, TRUTH, "climatology")
    assert found(result, "height")["rmse"] == pytest.approx(1)
    wanted = {"rmse": 10, "mae": 10, "bias": 10, "crps": 0, "spread": 800**0.5, "spread_skill": 12**0.5}
    assert found(result, "direction") == pytest.approx(wanted, abs=1e-3)
    mean = np.rad2deg(np.arctan(np.tan(np.deg2rad(3)) / 5))  # Of 3°, -3°, 3°, -3° and 3°, at 06 UTC.
    assert found(result, "direction", "baseline")["bias"] == pytest.approx(mean, abs=1e-3)
    assert result.samples["points_missing"].sum() == 4 * 12
    np.testing.assert_allclose(scores.rmse(FORECAST, TRUTH)["mwd"], 10, atol=1e-3)


def test_the_crps_of_directions_is_the_pairwise_sum_and_does_not_depend_on_north():
    members, truth = np.split(np.random.default_rng(0).uniform(0, 360, (6, 50)), [5])

    def arc(a, b):
        return np.rad2deg(np.arccos(np.cos(np.deg2rad(a - b))))

    pairs = sum(arc(a, b) for a, b in itertools.permutations(members, 2))
    point = pointwise(members, truth[0], angle=True)
    np.testing.assert_allclose(point.crps, arc(members, truth).mean(0) - pairs / 40, atol=1e-6)
    np.testing.assert_allclose(pointwise((members + 97) % 360, (truth[0] + 97) % 360, True), point, atol=1e-6)


def test_coarser_waves_beside_the_weather():
    truth = [WEATHER, TRUTH.thin(latitude=2, longitude=2)]
    forecast = FORECAST.merge(examples.at_valid_times(WEATHER, FORECAST.time.values, hours(6, 12)))
    assert verify(forecast, truth).comparison.grid.shape == (7, 12)
    assert verify(forecast, truth, variables="2t").comparison.grid == GRID
    assert plots.View.open(truth, "swh").grid.shape == (7, 12)


def test_pictures_of_directions():
    view = plots.View.open(FORECAST, "mwd", truth=TRUTH, leads="6h/12h")
    images = {axes.get_title("left"): axes.images[0].get_array() for axes in plots.field_map(view).axes}
    wanted = {"Ensemble mean": 13, "Truth": 3, "Ensemble spread": 800**0.5, "Forecast minus truth": 10}
    assert {name: image.mean() for name, image in images.items()} == pytest.approx(wanted, abs=1e-3)
    assert all(image.mask.mean() == 0.5 for image in images.values())
    lines = [line.get_ydata()[0] for line in plots.plume(view, "0,30").axes[0].lines]
    assert lines == pytest.approx([-7, 33, 13, 3], abs=1e-3)
    with pytest.raises(UserError, match="of a direction"):
        plots.spectrum(view)
    with pytest.raises(UserError, match="blank"):
        plots.plume(view, "0,270")
