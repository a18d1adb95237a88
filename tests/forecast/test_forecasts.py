"""What is forecast: members, leads, starts, grids and devices."""

import dataclasses
import json
import logging
import time

import jax
import numpy as np
import pytest
import xarray as xr

import aurora_jax
from aurora_jax.channels import Channel
from aurora_jax.errors import UserError
from aurora_jax.forecast import pipeline, stepping
from aurora_jax.forecast.forecaster import Forecaster
from aurora_jax.grid import Grid
from aurora_jax.model import examples
from tests.data import weather
from tests.data.weather import GRID, HOURS
from tests.forecast.small import CONFIG, INIT, PLAIN, STARTS, T2M, describe


@pytest.fixture(scope="module")
def plain():
    return Forecaster(describe(PLAIN), examples.random_parameters(PLAIN))


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(Forecaster, "_weights", lambda *_: pytest.fail("The model was loaded."))


def test_the_layout_is_weatherbenchs(ensemble):
    assert ensemble.geopotential.dims == (
        "time",
        "number",
        "prediction_timedelta",
        "level",
        "latitude",
        "longitude",
    )
    assert ensemble[T2M].shape == (2, 5, 2, 12, 24) and len(ensemble.data_vars) == 30
    np.testing.assert_array_equal(ensemble.prediction_timedelta, np.array([6, 12]) * HOURS)
    np.testing.assert_array_equal(ensemble.latitude, GRID.lat[:-1])
    assert ensemble[T2M].units == "K" and ensemble.total_precipitation.accumulation_window == "1h"
    origins = json.loads(ensemble.input_origins)
    assert origins["t_850"] == ["the given dataset"] and origins["lsm"] == ["the model's folder"]


def test_a_member_alone_is_that_member_of_the_ensemble(forecaster, analysis, ensemble):
    alone = forecaster.forecast(analysis, STARTS[1], "12h", member_ids="3")
    xr.testing.assert_equal(alone, ensemble.sel(time=STARTS[1:], number=[3]))
    reseeded = forecaster.forecast(analysis, STARTS[1], "12h", member_ids=[3], seed=1)
    assert (reseeded[T2M] != alone[T2M]).mean() > 0.99 and (ensemble[T2M].diff("number") != 0).mean() > 0.99


@pytest.mark.parametrize("every", [3, 4, 6, 12])
def test_the_weather_does_not_depend_on_which_leads_are_saved(forecaster, analysis, hourly, every):
    sparse = forecaster.forecast(analysis, INIT, "12h", every=f"{every}h", members=2)
    xr.testing.assert_equal(sparse, hourly.isel(prediction_timedelta=slice(every - 1, None, every)))


def test_a_forecast_may_end_between_steps(forecaster, analysis, hourly):
    short = forecaster.forecast(analysis, INIT, "8h", every="1h", members=2)
    xr.testing.assert_equal(short, hourly.isel(prediction_timedelta=slice(8)))


def test_the_time_zone_changes_nothing(forecaster, analysis, ensemble, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "America/Los_Angeles")
        time.tzset()
        found = forecaster.forecast(analysis, "2024-09-24T08:00+02:00", "12h")
    time.tzset()
    xr.testing.assert_equal(found, ensemble.isel(time=[0], number=[0]))


def test_other_dates_seeds_lengths_and_members_compile_nothing(forecaster, analysis, hourly, caplog):
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        forecaster.forecast(analysis, STARTS[1], "20h", every="2h", seed=7, member_ids="9")
        assert not caplog.messages
        jax.jit(lambda x: x + 1)(1)
        assert caplog.messages


def test_saved_values_are_physical_unless_raw(forecaster, analysis, ensemble):
    raw = forecaster.forecast(analysis, STARTS, "12h", members=5, raw=True)
    assert raw.total_cloud_cover.min() < 0 and raw.total_cloud_cover.max() > 1 and raw.snowfall.min() < 0
    xr.testing.assert_equal(ensemble.total_cloud_cover, raw.total_cloud_cover.clip(0, 1))
    xr.testing.assert_equal(ensemble.snowfall, raw.snowfall.clip(0))
    for name in (T2M, "u_component_of_wind", "top_net_thermal_radiation"):
        xr.testing.assert_equal(ensemble[name], raw[name])


@pytest.mark.parametrize(("room", "encodings"), [(2**28, 1 + 3), (0, 3 + 3)])
def test_sub_steps_and_members_share_encodings(forecaster, analysis, hourly, monkeypatch, room, encodings):
    calls, encode = [], stepping._encode
    monkeypatch.setattr(stepping, "_encode", lambda *arguments: calls.append(1) or encode(*arguments))
    monkeypatch.setattr(pipeline, "DEVICE_BYTES", room)
    found = forecaster.forecast(analysis, INIT, "12h", every="1h", members=3)
    assert len(calls) == encodings
    xr.testing.assert_equal(found.isel(number=[0, 1]), hourly)


def test_device_memory_does_not_grow_with_leads_or_members(forecaster, analysis, ensemble, monkeypatch):
    sizes, check = [], pipeline._check_finite

    def measure(*arguments):
        sizes.append(sum(array.nbytes for array in jax.live_arrays()))
        check(*arguments)

    monkeypatch.setattr(pipeline, "_check_finite", measure)
    forecaster.forecast(analysis, INIT, "60h", members=4)
    frame = 4 * len(CONFIG.outputs) * 12 * 24
    # On a CPU, the few frames that are being written count too, and some arrays are listed twice.
    assert len(sizes) == 40 and max(sizes) <= sizes[0] + 15 * frame


def test_a_mesh_spreads_members_and_longitudes(folder, analysis, ensemble):
    spread = aurora_jax.load(folder, mesh="2x1x2")
    # Three members from two starts: one batch mixes the starts. Then one batch is half empty.
    found = spread.forecast(analysis, STARTS, "12h", members=3)
    mean = spread.forecast(analysis, STARTS, "12h", members=3, statistics="mean")
    wanted = ensemble.isel(number=[0, 1, 2])
    for name in (T2M, "geopotential"):
        tolerance = 1e-4 * float(wanted[name].std())
        xr.testing.assert_allclose(found[name], wanted[name], rtol=0, atol=tolerance)
        xr.testing.assert_allclose(mean[name], wanted[name].mean("number"), rtol=0, atol=tolerance)
    state = stepping.start_state(spread.model, np.ones((2, 2, len(CONFIG.inputs), 12, 24), "float32"))
    assert state.addressable_shards[0].data.shape == (1, 2, len(CONFIG.inputs), 12, 12)


def test_each_member_starts_from_its_own_member_of_the_input(plain):
    starts = {number: weather.dataset(PLAIN.inputs, member=number) for number in (1, 2, 7)}
    source = xr.concat(starts.values(), xr.DataArray(list(starts), dims="number", name="number"))
    found = plain.forecast(source, INIT, "12h", members=3)
    assert found.number.values.tolist() == [1, 2, 7]
    xr.testing.assert_equal(found.sel(number=7, drop=True), plain.forecast(starts[7], INIT, "12h"))
    with pytest.raises(UserError, match="starts for 3 members, not 4"):
        plain.forecast(source, INIT, "12h", members=4)
    with pytest.raises(UserError, match="members 3"):
        plain.forecast(source, INIT, "12h", member_ids="2-3")


def test_one_member_of_an_input_is_a_start_for_many(forecaster, analysis, ensemble):
    found = forecaster.forecast(analysis.assign_coords(realization=1), STARTS, "12h", members=5)
    xr.testing.assert_equal(found, ensemble)


def test_latest_is_the_last_start_that_the_files_have(forecaster, analysis, ensemble):
    xr.testing.assert_equal(
        forecaster.forecast(analysis, "latest", "12h"), ensemble.isel(time=[1], number=[0])
    )


def test_static_fields_that_the_model_lacks_come_from_the_input(plain):
    source = weather.dataset(PLAIN.inputs)
    lacking = Forecaster(describe(PLAIN, static=["z"]), plain.load_params())
    with pytest.raises(UserError, match="static fields lsm"):
        lacking.forecast(source, INIT, "12h")
    mask = weather.dataset([Channel("lsm")], [INIT]).squeeze(drop=True)
    xr.testing.assert_equal(
        lacking.forecast([source, mask], INIT, "12h"), plain.forecast(source, INIT, "12h")
    )


def test_everything_missing_is_in_one_message_before_any_work(no_work):
    source = weather.dataset(CONFIG.inputs, weather.TIMES[1:], grid=Grid.regular(25, 48))
    source = source.drop_vars("total_cloud_cover").sel(level=[500])
    forecaster = Forecaster(describe(static=["z"]), {})
    with pytest.raises(UserError) as refusal:
        forecaster.forecast(source, INIT, "12h")
    for words in ("tcc", "850 hPa", "2024-09-24T00", "lsm", "25 × 48", "--any-grid", "--regrid"):
        assert words in str(refusal.value)


def test_bad_values_are_refused_before_any_work(forecaster, analysis, no_work):
    holed = analysis.assign({T2M: analysis[T2M].where(analysis.latitude != 0)})
    with pytest.raises(UserError, match=r"2t.*2024-09-24"):
        forecaster.forecast(holed, INIT, "12h")


def test_regridding_and_a_cropped_input(plain):
    source = weather.dataset(PLAIN.inputs)
    wanted = plain.forecast(source, INIT, "12h")
    xr.testing.assert_equal(plain.forecast(source.isel(latitude=slice(12)), INIT, "12h"), wanted)
    finer = weather.dataset(PLAIN.inputs, grid=Grid.regular(25, 48))
    xr.testing.assert_allclose(plain.forecast(finer, INIT, "12h", regrid="bilinear"), wanted, atol=1e-3)


def test_any_grid_runs_on_the_inputs_grid_and_levels(plain):
    """It is what a model gives that was trained on those."""
    grid, config = Grid(GRID.latitudes[::3], GRID.longitudes[::3]), PLAIN.replace(levels=(500, 700))
    source = weather.dataset(config.inputs, grid=grid)
    with pytest.raises(UserError, match="--any-grid"):
        plain.forecast(source, INIT, "6h")
    found = plain.forecast(source, INIT, "6h", any_grid=True)
    assert found.temperature.shape == (1, 1, 2, 4, 8) and found.level.values.tolist() == [500, 700]
    static = {name: weather.truth(Channel(name), grid=grid) for name in PLAIN.static_vars}
    native = type(plain.description)(config, plain.description.statistics, grid, static)
    xr.testing.assert_equal(found, Forecaster(native, plain.load_params()).forecast(source, INIT, "6h"))


def test_a_pollutant_whose_statistics_are_in_other_units_is_refused(no_work):
    config = PLAIN.replace(surf_vars=("2t", "pm2p5"))
    description = dataclasses.replace(describe(config), statistics={"pm2p5": (12.0, 20.0)})
    with pytest.raises(UserError, match=r"pm2p5 .* not in kg m-3"):
        Forecaster(description, {}).forecast(weather.dataset(PLAIN.inputs), INIT, "6h")


def test_any_grid_refuses_a_region_across_greenwich(plain):
    source = weather.dataset(PLAIN.inputs, grid=Grid.of(GRID.lat[:4], [0, 15, 30, 45, 300, 315, 330, 345]))
    with pytest.raises(UserError, match="crosses 0°"):
        plain.forecast(source, INIT, "6h", any_grid=True)


@pytest.mark.parametrize("names", [("2t", "../../outside"), ("2t", "t2m"), ("2t", "latitude")])
def test_variables_that_could_not_be_saved_under_their_names(no_work, names):
    config = PLAIN.replace(surf_vars=names, output_only_surf_vars=names[1:])
    description = dataclasses.replace(describe(config), statistics=dict.fromkeys(names, (0, 1)))
    with pytest.raises(UserError, match="cannot be saved"):
        Forecaster(description, {}).forecast(weather.dataset(PLAIN.inputs), INIT, "6h")


def test_a_non_finite_field_stops_the_forecast_even_if_it_is_not_saved(analysis):
    params = examples.random_parameters(CONFIG)
    params["decoder"]["surf_heads_tcc"]["bias"][3] = np.inf
    with pytest.raises(
        UserError, match=r"Member 4 from 2024-09-24T06 turned non-finite at lead 6h, in tcc\."
    ):
        Forecaster(describe(), params).forecast(
            analysis, INIT, "24h", every="24h", member_ids=4, variables="2t"
        )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lead": "10h"}, "Use --lead 12h"),
        ({"lead": "0h"}, "longer than zero"),
        ({"lead": "999999d"}, "at most 100,000 leads"),
        ({"members": 0}, "from 1 to"),
        ({"members": 2, "member_ids": "1"}, "not both"),
        ({"member_ids": "7-5"}, "not a member's number"),
        ({"seed": 0.5}, "whole number"),
        ({"noise": np.zeros((1, 1, 36, 8))}, r"shape \(2, 1, 36, 8\)"),
        ({"variables": "2t,rain"}, "no variable rain"),
        ({"levels": "500,600"}, "no level 600"),
        ({"variables": "2t", "totals": "6h"}, "one-hour accumulation"),
        ({"variables": "tp_24h"}, "at least that"),
        ({"region": "1,2,1,2"}, "no point of"),
        ({"points": "Sydney=151,-34"}, "latitude first"),
        ({"points": ["A=1,1", "A=2,2"]}, "Two different points"),
        ({"points": {"A": (1, 2, 3, 4)}}, "nor a point"),
        ({"points": "stations.csv"}, "neither a file nor a point"),
        ({"statistics": "mean"}, "at least two"),
        ({"members": 2, "statistics": "q0.9"}, "Write q90"),
        ({"members": 2, "statistics": "mode"}, "not a statistic"),
        ({"members": 2, "above": "2t=30"}, "30 K is not a likely 2t"),
        ({"members": 2, "above": "tp=1"}, "State the unit"),
        ({"members": 2, "above": "2t=30mm"}, "not a unit"),
        ({"members": 2, "below": "t=250"}, "needs a level"),
        ({"tracks": "tracks.csv"}, "needs --best-track"),
        ({"lead": "9000d", "members": 100_000}, "Stream it to disk"),
    ],
)
def test_mistakes(forecaster, analysis, no_work, options, words):
    with pytest.raises(UserError, match=words):
        forecaster.forecast(analysis, INIT, **{"lead": "12h", **options})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"every": "1h"}, "trained for leads of 6 h, and this forecast needs 1 h"),
        ({"members": 2}, "would be the same"),
        ({"noise": [0]}, "no --noise"),
    ],
)
def test_what_a_plain_model_cannot_do(plain, no_work, options, words):
    with pytest.raises(UserError, match=words):
        plain.forecast(weather.dataset(PLAIN.inputs), INIT, "12h", **options)
