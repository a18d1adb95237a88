import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.verify import scores
from aurora_jax.verify.pointwise import pointwise, rank_counts
from tests.verify import examples
from tests.verify.examples import T2M, hours

SPACE = ["latitude", "longitude"]


def brute_force(members, truth, normal):
    """Every score of [member, ..., lat, lon] from its definition, in float64."""
    weights = (
        np.cos(np.deg2rad(truth.latitude.astype(float))).broadcast_like(truth).transpose(*truth.dims).values
    )
    x, y, c = (np.asarray(a, float) for a in (members.transpose("number", *truth.dims), truth, normal))
    used = np.isfinite(x).all(0) & np.isfinite(y)
    x, y, c, weights = x[:, used], y[used], np.broadcast_to(c, y.shape)[used], weights[used]
    count, centre = len(x), x.mean(0)

    def mean(values):
        return np.average(values, weights=weights)

    pairs = sum(np.abs(x - member).sum(0) for member in x) / (2 * count * (count - 1))
    rmse, spread = mean((centre - y) ** 2) ** 0.5, mean(x.var(0, ddof=1)) ** 0.5
    below, ties = (x < y).sum(0), (x == y).sum(0)
    return {
        "rmse": rmse,
        "mae": mean(np.abs(centre - y)),
        "bias": mean(centre - y),
        "acc": mean((centre - c) * (y - c)) / np.sqrt(mean((centre - c) ** 2) * mean((y - c) ** 2)),
        "crps": mean(np.abs(x - y).mean(0) - pairs),
        "spread": spread,
        "spread_skill": np.sqrt((count + 1) / count) * spread / rmse,
        "rank_histogram": [mean(((below <= r) & (r <= below + ties)) / (ties + 1)) for r in range(count + 1)],
    }


def assert_scores(found, expected):
    assert set(found) == set(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-5, atol=1e-12, err_msg=name)


@pytest.fixture(params=["ifs_z850", "era5_msl", "era5_vo"])
def real(request, shared):
    """An ensemble, a truth and a climatology from real files."""
    if request.param == "ifs_z850":  # The 50 members against the control.
        path = shared / "ensembles/ifs_ens_51_members_20131025.grib"
        members, truth = (
            xr.load_dataset(
                path, engine="cfgrib", indexpath="", filter_by_keys={"shortName": "z", "dataType": kind}
            )
            for kind in ("pf", "cf")
        )
        members, truth = members.z.reset_coords(drop=True), truth.z.reset_coords(drop=True)
        return members, truth, truth.mean("longitude").broadcast_like(truth)
    path = shared / "timeseries/era5_msl_vo850_2.5deg_6h_2025-12_2026-02.nc"
    with xr.open_dataset(path) as file:  # Earlier days as members; the packing makes ties.
        field = file[request.param[5:]][:60].squeeze().reset_coords(drop=True).drop_vars("valid_time").load()
    return field[:40:4].rename(valid_time="number"), field[40], field[41:].mean("valid_time")


def test_every_score_matches_brute_force_on_real_files(real):
    members, truth, normal = real
    assert_scores(scores.all_scores(members, truth, climatology=normal), brute_force(*real))


def test_scores_match_another_library_on_real_files(real):
    other = pytest.importorskip("scores")
    members, truth, _ = real
    x, y = members.astype(float), truth.astype(float)
    options = {"weights": np.cos(np.deg2rad(y.latitude.astype(float)))}
    expected = {
        scores.rmse: other.continuous.rmse(x.mean("number"), y, **options),
        scores.mae: other.continuous.mae(x.mean("number"), y, **options),
        scores.bias: other.continuous.additive_bias(x.mean("number"), y, **options),
        scores.crps: other.probability.crps_for_ensemble(x, y, "number", method="fair", **options),
        scores.rank_histogram: other.probability.rank_histogram(x, y, "number", **options),
    }
    for function, value in expected.items():
        np.testing.assert_allclose(function(members, truth), value, rtol=1e-5, err_msg=function.__name__)


@given(st.integers(2, 12), st.integers(0, 2**31), st.sampled_from([0, 1, 5]), st.booleans())
def test_scores_match_brute_force_with_ties_and_holes(members, seed, digits, holes):
    random = np.random.default_rng(seed)
    values = (1e3 + random.standard_normal((members + 1, 2, 5, 8))).round(digits).astype("f4")
    values[:-1] += 1
    if holes:
        values.flat[random.choice(values.size, 9)] = [np.nan, np.inf, -np.inf] * 3
    grid = Grid.regular(5, 8)
    field = xr.DataArray(values, {"latitude": grid.lat, "longitude": grid.lon}, ("number", "time", *SPACE))
    ensemble, truth, normal = field[:-1], field[-1], xr.full_like(field[0, 0], 999)
    assert_scores(
        scores.all_scores(ensemble, truth, climatology=normal), brute_force(ensemble, truth, normal)
    )


def test_more_members_than_a_byte_counts():
    point = pointwise(np.arange(300.0)[:, None], np.array([279.0]))
    assert (point.below, point.ties) == (279, 1)


def test_a_dry_day_is_spread_over_all_ranks():
    point = pointwise(np.zeros((4, 3)), np.zeros(3))
    np.testing.assert_allclose(rank_counts(point.below, point.ties, np.ones(3), 4), [0.6] * 5)


@pytest.mark.parametrize(("spread", "calibrated"), [(1.0, True), (0.5, False)])
def test_calibration_shows_in_spread_skill_and_ranks(spread, calibrated):
    truth = examples.truth(grid=Grid.regular(46, 90))[[T2M]]
    forecast = examples.forecast(truth, truth.time.values[:30], hours(6), members=4, spread=spread)
    found = scores.all_scores(forecast[T2M], truth[T2M]).squeeze()
    ratio = np.sqrt(5 / 4) * spread / np.sqrt(1 + spread**2 / 4)
    assert found.spread_skill == pytest.approx(ratio, rel=0.01)
    assert (ratio == pytest.approx(1)) == calibrated
    assert bool(np.abs(5 * found.rank_histogram - 1).max() < 0.03) == calibrated
    assert calibrated or found.rank_histogram[0] > 2 * found.rank_histogram[2]


def test_points_and_times_are_matched_by_coordinates():
    truth = examples.truth()
    forecast = examples.forecast(truth).isel(latitude=slice(-1))
    verifying = examples.at_valid_times(truth, forecast.time.values, hours(6, 24)).isel(latitude=slice(-1))
    other = truth.assign_coords(longitude=(truth.longitude + 180) % 360 - 180).sortby(SPACE)
    other = other.rename(latitude="lat", longitude="lon").transpose("lon", "lat", ...).isel(level=[1, 0])
    found = scores.crps(forecast.rename(number="member"), other)
    assert found.temperature.dims == ("prediction_timedelta", "level")
    where = {"prediction_timedelta": hours(24)[0], "level": 850}
    expected = brute_force(forecast.temperature.sel(where), verifying.temperature.sel(where), 0)
    assert found.temperature.sel(where) == pytest.approx(expected["crps"], rel=1e-5)


def test_the_layouts_of_cfgrib_and_weatherbenchx_meet_the_truth_at_valid_times():
    truth = examples.truth().temperature
    forecast = examples.forecast(truth.to_dataset()).temperature
    expected = scores.rmse(forecast, truth)
    analyses = truth.assign_coords(step=hours(0)[0], valid_time=truth.time, number=0)
    for names in (
        {"prediction_timedelta": "step"},
        {"time": "issued"},
        {"prediction_timedelta": "lead_time", "time": "init_time"},
    ):
        xr.testing.assert_equal(scores.rmse(forecast.rename(names), analyses), expected)
    xr.testing.assert_equal(scores.rmse(forecast, truth.sel(level=850)), expected.sel(level=[850]))
    with pytest.raises(UserError, match="none of the forecast's levels"):
        scores.rmse(forecast.sel(level=500), truth.sel(level=850))
    with pytest.raises(UserError, match="dimension time"):
        scores.rmse(forecast.isel(time=0, drop=True), truth)


def test_times_that_the_truth_lacks_are_left_out():
    truth = examples.truth()[T2M]
    forecast = examples.forecast(truth.to_dataset(), leads=hours(6))[T2M]
    gappy = truth.drop_sel(time=forecast.time.values[1] + hours(6))
    xr.testing.assert_allclose(scores.rmse(forecast, gappy), scores.rmse(forecast[[0, 2]], truth))


@pytest.mark.parametrize("dims", ["time", ["time", "longitude"], ["latitude"], SPACE])
def test_any_dimensions_can_be_kept(dims):
    truth = examples.truth()
    forecast = examples.forecast(truth)[T2M]
    error = forecast.mean("number") - examples.at_valid_times(truth[T2M], forecast.time.values, hours(6, 24))
    expected = (error**2).weighted(np.cos(np.deg2rad(error.latitude))).mean(dims) ** 0.5
    found = scores.rmse(forecast, truth[T2M], dims)
    np.testing.assert_allclose(found.transpose(*expected.dims), expected, atol=1e-4)


def test_dask_arrays_give_the_same():
    truth = examples.truth()
    forecast = examples.forecast(truth)
    lazy = scores.all_scores(forecast.temperature.chunk(time=1, number=2), truth.temperature.chunk(time=4))
    xr.testing.assert_allclose(lazy, scores.all_scores(forecast.temperature, truth.temperature))


def test_a_climatology_by_day_and_hour_is_taken_at_the_valid_time():
    truth = examples.truth()[T2M]
    forecast = examples.forecast(truth.to_dataset(), leads=hours(30))[T2M]
    normal = examples.truth(seed=5)[T2M]
    calendar = normal.assign_coords(dayofyear=normal.time.dt.dayofyear, hour=normal.time.dt.hour)
    calendar = calendar.set_index(time=["dayofyear", "hour"]).unstack()
    verifying = (examples.at_valid_times(field, forecast.time.values, hours(30)) for field in (truth, normal))
    expected = brute_force(forecast, *verifying)["acc"]
    assert scores.acc(forecast, truth, calendar).item() == pytest.approx(expected, rel=1e-5)
    assert scores.acc(forecast, truth, normal).item() == pytest.approx(expected, rel=1e-5)


def test_one_member_has_crps_equal_to_mae_and_no_spread():
    truth = examples.truth()
    forecast = examples.forecast(truth, members=1)
    xr.testing.assert_allclose(scores.crps(forecast, truth), scores.mae(forecast, truth))
    with pytest.raises(UserError, match="needs an ensemble"):
        scores.spread(forecast, truth)


def test_grids_that_meet_only_by_coincidence_are_refused():
    forecast = examples.forecast(examples.truth(grid=Grid.regular(19, 36)))
    with pytest.raises(UserError, match="do not line up"):
        scores.rmse(forecast, examples.truth())


@pytest.mark.parametrize("member", ["ensemble", "sample", "realization"])
def test_the_readers_spellings_and_leads_in_plain_hours_are_understood(member):
    truth = examples.truth()
    forecast = examples.forecast(truth)[T2M]
    other = forecast.assign_coords(prediction_timedelta=[6, 24]).drop_vars("number")
    other = other.rename(
        number=member, time="forecast_reference_time", prediction_timedelta="forecast_period"
    )
    twice = xr.concat([truth, truth.isel(time=[5])], "time")
    xr.testing.assert_allclose(scores.crps(other, twice), scores.crps(forecast, truth[T2M]))
