import types

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from aurora_jax.cli import main
from aurora_jax.errors import UserError
from aurora_jax.verify.extremes import thresholds
from aurora_jax.verify.extremes.evaluation import extremes
from tests.verify import examples
from tests.verify.examples import HOUR, T2M, at_valid_times, hours

DAY_SIX = hours(126, 132, 138, 144)


@pytest.fixture(scope="module")
def truth():
    return examples.truth(40)[[T2M]]


@pytest.fixture(scope="module")
def past():
    return examples.truth(100, seed=7)[[T2M]]


@pytest.fixture(scope="module")
def forecasts(truth):
    starts, leads = truth.time.values[4:120:4], np.arange(114, 157, 6) * HOUR
    return {
        "ens": examples.forecast(truth, starts, leads, members=4),
        "old": examples.forecast(truth, starts, leads, members=1, error=3, seed=2),
    }


def brute_force(members, observed, days, quantity):
    """Truth, climate, median's error, CRPS and z, from [member, start, lead, ...] and [day, hour, ...]."""
    extreme = np.max if quantity == "tmax" else np.min
    x, y, climate = (
        extreme(members, 2).astype(float),
        extreme(observed, 1).astype(float),
        extreme(days, 1).astype(float),
    )
    pairs = sum(np.abs(x - member).sum(0) for member in x) / max(2 * len(x) * (len(x) - 1), 1)
    z = (y - climate.mean(0)) / climate.std(0, ddof=1)
    return y, climate, np.median(x, 0) - y, np.abs(x - y).mean(0) - pairs, z


def assert_matches(result, name, members, observed, days, lat):
    weights = np.broadcast_to(np.cos(np.deg2rad(lat.astype(float)))[:, None], observed[:, 0].shape)
    events = result.events.set_index(["forecast", "event"])
    curves = result.thresholded_rmse.set_index(["forecast", "quantity", "tail", "z"]).sort_index()
    for quantity, event, percent in (
        ("tmax", "> p90", 90),
        ("tmax", "> p95", 95),
        ("tmin", "< p10", 10),
        ("tmin", "< p05", 5),
    ):
        y, climate, error, crps, z = brute_force(members, observed, days, quantity)
        limit = np.percentile(climate, percent, axis=0).astype("f4")
        beyond = y > limit if percent > 50 else y < limit
        row = events.loc[name, f"{quantity} {event}"]
        assert row["count"] == beyond.sum()
        expected = [np.average(score[beyond], weights=weights[beyond]) for score in (np.abs(error), crps)]
        assert [row["mae"], row["crps"]] == pytest.approx(expected, rel=1e-5)
        assert row["low"] < row["crps"] < row["high"]
        for tail, threshold, where in (("warm", 1.25, z > 1.25), ("cold", -1.75, z < -1.75)):
            expected = np.average(error[where] ** 2, weights=weights[where]) ** 0.5
            assert curves.loc[name, quantity, tail, threshold]["rmse"] == pytest.approx(expected, rel=1e-5)


def test_table_1_and_the_curves_match_brute_force(forecasts, truth, past):
    result = extremes(forecasts, truth, past)
    observed = at_valid_times(truth[T2M], result.starts, DAY_SIX).values
    days = past[T2M].values[1:-3].reshape(99, 4, *observed.shape[2:])  # 06 UTC to the next 00 UTC.
    ens, old = (f[T2M].sel(prediction_timedelta=DAY_SIX).values for f in forecasts.values())
    assert_matches(result, "ens", ens.swapaxes(0, 1), observed, days, truth.latitude.values)
    assert_matches(result, "old", old[None], observed, days, truth.latitude.values)
    curves = result.thresholded_rmse.groupby("forecast")
    ours, theirs = (curves.get_group(name) for name in forecasts)
    np.testing.assert_allclose(ours["relative"], ours["rmse"].values / theirs["rmse"].values - 1)


def test_persistence_on_real_temperatures_with_gaps(shared):
    path = shared / "timeseries/gfs_t2m_1deg_6h_2021-02_2021-03.nc"
    record = xr.load_dataset(path).t2m[:-1, ::3, ::3].reset_coords(drop=True)
    record = record.reindex(time=np.arange(record.time[0].values, record.time[-1].values, 6 * HOUR))
    days = record.values[: len(record) // 4 * 4].reshape(-1, 4, *record.shape[1:])
    whole = np.isfinite(days).all(axis=(1, 2, 3))
    starts = record.time.values[3::4][: len(days) - 1]
    guess = days[:-1] + np.float32(0.5)
    coordinates = {"time": starts, "prediction_timedelta": hours(6, 12, 18, 24)}
    forecast = xr.DataArray(guess, coordinates | {dim: record[dim] for dim in record.dims[1:]}, name=T2M)
    result = extremes(forecast, path, record.dropna("time"), "persistence")
    scored = whole[:-1] & whole[1:]
    assert len(result.scored) == scored.sum() < len(starts)
    assert_matches(
        result,
        "persistence",
        days[None, :-1][:, scored],
        days[1:][scored],
        days[whole],
        record.latitude.values,
    )


def test_thresholds_are_exact_in_bands_and_with_holes(forecasts, truth, past, monkeypatch):
    holed = past.copy(deep=True)
    holed[T2M][:200, 3, 3] = holed[T2M][:, 4, 4] = np.nan
    monkeypatch.setattr(
        thresholds,
        "psutil",
        types.SimpleNamespace(virtual_memory=lambda: types.SimpleNamespace(available=70_000)),
    )
    found = extremes(forecasts, truth, holed, init="2024-09-02").comparison.thresholds
    lows = holed[T2M].values[1:-3].reshape(99, 4, 13, 24).min(1)
    with pytest.warns(RuntimeWarning):
        np.testing.assert_allclose(found["tmin_p05"], np.nanpercentile(lows, 5, axis=0), rtol=1e-6)
        np.testing.assert_allclose(
            found["tmin_std"], np.nanstd(lows.astype(float), axis=0, ddof=1), rtol=1e-5
        )


def test_the_command_saves_thresholds_that_serve_again(forecasts, truth, past, tmp_path):
    for name, dataset in (forecasts | {"truth": truth, "past": past}).items():
        dataset.to_netcdf(tmp_path / f"{name}.nc")
    command = f"extremes {tmp_path}/ens.nc {tmp_path}/old.nc --truth {tmp_path}/truth.nc --out {tmp_path}/out"
    assert main([*command.split(), "--climatology", f"{tmp_path}/past.nc"]) == 0
    events, saved = pd.read_csv(tmp_path / "out/events.csv"), tmp_path / "out/climatology.nc"
    pd.testing.assert_frame_equal(extremes(forecasts, truth, saved).events, events)

    stored = xr.load_dataset(saved)
    celsius = xr.Dataset({name: f.astype(float) - 273.15 * ("std" not in name) for name, f in stored.items()})
    for field in celsius.values():
        field.attrs["units"] = "degC"
    pd.testing.assert_frame_equal(extremes(forecasts, truth, celsius.sortby("latitude")).events, events)
    for changed, message in (
        (stored.assign_attrs(hours_utc="00, 12"), "made for hours_utc"),
        (stored.assign_attrs(aurora_jax_thresholds=2), "Upgrade"),
        (stored.drop_vars("tmin_p05"), "lacks tmin_p05"),
        (celsius.drop_attrs(), "State their `units`"),
    ):
        with pytest.raises(UserError, match=message):
            extremes(forecasts, truth, changed)


def test_a_short_forecast_uses_its_last_whole_day_and_starts_at_00(truth, past):
    forecast = examples.forecast(truth, truth.time.values[:12], np.arange(6, 61, 6) * HOUR, members=1)
    result = extremes(forecast, truth, past)
    np.testing.assert_array_equal(result.comparison.leads, hours(30, 36, 42, 48))
    assert len(result.scored) == 3 and "not at 00 UTC: 9" in result.notes[0]
    assert result.thresholded_rmse["relative"].isna().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f, t: {"climatology": t.isel(time=slice(20))}, "longer record"),
        (lambda f, t: {"climatology": t.groupby("time.hour").mean()}, "has no percentiles"),
        (lambda f, t: {"truth": t.isel(time=slice(20))}, "covers a whole one"),
        (lambda f, t: {"leads": "114h/156h"}, "more than a day"),
        (lambda f, t: {"forecasts": f["old"].isel(prediction_timedelta=[5])}, "several leads"),
        (lambda f, t: {"variable": "msl"}, "no variable msl"),
    ],
)
def test_mistakes_are_named(forecasts, truth, change, message):
    with pytest.raises(UserError, match=message):
        extremes(**{"forecasts": forecasts, "truth": truth, "climatology": truth} | change(forecasts, truth))
