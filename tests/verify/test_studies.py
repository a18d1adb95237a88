"""Cost, long rollouts and coarse tracks, against closed forms."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from aurora_jax.data.points import between_poles
from aurora_jax.grid import Grid
from aurora_jax.verify import plots, report
from aurora_jax.verify.cyclones.evaluation import cyclones
from aurora_jax.verify.verification import verify
from tests.verify import examples
from tests.verify.examples import HOUR, MSL, START, T2M, hours

GRID = between_poles(16, 32)
DAYS = np.arange(0, 301) / 4
LEADS = np.arange(1, 301) * 6 * HOUR
LAT, LON = np.deg2rad(GRID.lat)[:, None], np.deg2rad(GRID.lon)


def record(formula, grid=GRID):
    """Temperature by a formula of the day, six-hourly for 75 days."""
    values = np.array([np.broadcast_to(formula(day), grid.shape) for day in DAYS], "f4")
    coords = {"time": START + np.arange(301) * 6 * HOUR, "latitude": grid.lat, "longitude": grid.lon}
    return xr.DataArray(values, coords).to_dataset(name=T2M)


def rollout(*formulas):
    return xr.concat([examples.at_valid_times(record(f), [START], LEADS) for f in formulas], "number")


def view(forecast, formula, days=20, **options):
    """With a truth that ends early."""
    return plots.View.open(forecast, "2t", truth=record(formula).isel(time=slice(4 * days + 1)), **options)


def line(axes, label):
    return next(line for line in axes.lines if line.get_label() == label)


def test_drift_is_the_trend_of_the_area_mean_beside_variability_and_extremes():
    def weather(day, warming=0.0):
        return 280 + warming * day + 12 * (np.sin(LAT) ** 2 - 1 / 3) + 4 * np.cos(2 * LON)

    forecast = rollout(lambda day: weather(day, 0.1), lambda day: weather(day, 0.3))
    mean, deviation, highest, lowest = plots.drift(view(forecast, weather)).axes
    assert mean.get_title("left") == "Mean: trend of +6 °C in 30 days"
    np.testing.assert_allclose(line(mean, "Median").get_ydata(), 6.85 + 0.2 * DAYS[1:], atol=0.02)
    np.testing.assert_allclose(line(mean, "Truth").get_ydata(), np.full(80, 6.85), atol=0.02)
    np.testing.assert_allclose(line(deviation, "Median").get_ydata(), (144 * 4 / 45 + 8) ** 0.5, rtol=5e-3)
    assert f"at most {weather(75, 0.3).max() - 273.15:.5g}" in highest.get_title("left")
    assert f"at least {weather(0.25, 0.1).min() - 273.15:.5g}" in lowest.get_title("left")


def test_hemispheres_follow_the_seasons_and_the_truths_last_part_day_is_left_out():
    def weather(day):
        return 280 + 10 * np.sign(LAT) * (day // 1 if day % 1 else day - 1) / 75 + 3 * np.sin(2 * np.pi * day)

    truth = record(weather).isel(time=slice(83))
    north, _, south = plots.seasonal_cycle(plots.View.open(rollout(weather), "2t", truth=truth)).axes
    seasons = 10 * np.arange(75) / 75
    np.testing.assert_allclose(line(north, "Forecast").get_ydata(), 6.85 + seasons, atol=1e-3)
    np.testing.assert_allclose(line(south, "Truth").get_ydata(), 6.85 - seasons[:20], atol=1e-3)


def test_a_hovmoller_diagram_has_the_truths_own_departures_for_as_long_as_that_lasts():
    def wave(day):
        return 280 + 5 * np.cos(LON - 2 * np.pi * day / 75)

    forecast = rollout(lambda day: wave(day) + 2, lambda day: 560 - wave(day))
    ours, theirs, _ = plots.hovmoller(view(forecast, wave, region="tropics")).axes
    anomaly = np.array([wave(day) - 280 for day in DAYS[1:]])
    np.testing.assert_allclose(ours.collections[0].get_array(), anomaly, atol=1e-3)
    np.testing.assert_allclose(
        theirs.collections[0].get_array(), anomaly[:80] - anomaly[:80].mean(0), atol=1e-3
    )
    assert theirs.get_ylim() == ours.get_ylim() and ours.yaxis_inverted()


def test_each_members_power_is_set_against_the_truths_also_after_it_ends():
    def waves(day, size=1.0):
        return 280 + size * sum(np.cos(k * (LON - day)) / k for k in range(1, 16))

    forecast = rollout(lambda day: waves(day, 0.5), lambda day: waves(day, -2))  # Their mean would cancel.
    power, ratio = plots.spectrum(view(forecast, waves)).axes
    assert [line.get_label()[:6] for line in power.lines] == ["24h", "day 26", "day 50", "day 75", "Truth"]
    np.testing.assert_allclose(power.lines[3].get_ydata()[:15], 2.125 / 2 / np.arange(1, 16) ** 2, rtol=2e-3)
    ratios = np.array([line.get_ydata()[:15] for line in ratio.lines[:12]])
    np.testing.assert_allclose(ratios.T, np.tile([0.25, 4, 2.125], (15, 4)), rtol=2e-3)


def test_a_finer_truth_is_averaged_over_the_forecasts_cells():
    fine = Grid.regular(49, 96)
    truth = record(lambda day: 280 + 5 * np.cos(32 * np.deg2rad(fine.lon)), fine).isel(time=slice(3))
    shown = plots.View.open(rollout(lambda day: 280), "2t", truth=truth, leads="6h")
    np.testing.assert_allclose(shown.stacked(np.asarray, shown.leads)[1], 280, atol=1e-3)


def test_scores_stop_where_the_truth_does():
    result = verify(rollout(lambda day: 280 + day), record(lambda day: 280).isel(time=slice(9)))
    rmse = result.scores.query("metric == 'rmse' and region == 'global'")["value"]
    np.testing.assert_allclose(rmse, DAYS[1:9], rtol=1e-6)
    assert result.notes == ["Not scored, because the truth ends before them: 54h to 1800h every 6h."]


@pytest.mark.parametrize(("step", "costs"), [(6, [1, 39, 2]), (24, [4, 156, 2])])
def test_error_is_drawn_against_network_evaluations(monkeypatch, step, costs):
    truth = examples.truth(days=6)[[T2M]]
    exact = examples.forecast(truth, leads=hours(12, 24, 48), members=1, error=0)
    one, heun, two = (
        (exact + error * exact.prediction_timedelta / (24 * HOUR)).assign_attrs(
            network_evaluations=count, step_hours=hours
        )
        for error, count, hours in ((3, 1, 6), (1, 39, 6), (2, 2, step))
    )
    result = verify(one, truth, {"heun": heun, "persistence": "persistence", "two": two})
    assert result.costs["forecast"].tolist() == ["forecast", "baseline", "two"]
    monkeypatch.setattr(report, "_embedded", lambda figure: figure)
    [figure] = next(s for s in result.report().sections if s.title == "Error against cost").pictures
    points = {line.get_label(): line.get_xydata()[0].tolist() for line in figure.axes[0].lines}
    assert list(points) == ["Forecast", "heun", "two"]
    np.testing.assert_allclose(list(points.values()), np.transpose([costs, [3, 1, 2]]), rtol=1e-4)


@pytest.mark.parametrize("every", [6, 24])
def test_members_of_a_weak_storm_are_followed_between_the_points_of_swifts_grid(tmp_path, every):
    storm, leads = examples.storm(lat=17.4, lon=-64.5, north=0.1, east=-0.24), np.arange(every, 121, every)
    (best := tmp_path / "best.csv").write_text(examples.ibtracs_text(storm))
    drifts = np.array([-0.8, 0, 0.5])
    forecast = examples.storm_forecast([storm], between_poles(128, 256), [START], leads * HOUR, drifts)
    forecast[MSL] = 101000 + (forecast[MSL] - 101000) / 10  # 3 hPa deep, as such cells leave a young storm.
    tracks = cyclones(forecast, best).tracks
    apart = pd.Series(111.19 * np.abs(np.outer(drifts, leads / 24)).ravel())
    assert len(tracks) == 3 * len(leads) and (tracks["error_km"] - apart).abs().max() < 15
