"""Forecasts with Swift: its options, batches of members, long rollouts, and input on a finer grid."""

import gc

import jax
import numpy as np
import pytest
import xarray as xr

from aurora_jax.data import open_sources
from aurora_jax.errors import UserError
from aurora_jax.forecast import batching, stepping, stores
from aurora_jax.forecast.forecaster import Forecaster
from aurora_jax.forecast.noise import member_keys
from aurora_jax.forecast.rollout import rollout, schedule
from aurora_jax.grid import Grid
from aurora_jax.swift import SwiftConfig, examples
from tests.data import weather
from tests.forecast import small
from tests.forecast.small import INIT, STARTS, SWIFT, T2M, describe_swift
from tests.forecast.test_resuming import interrupt

PARAMS = examples.random_parameters(SWIFT)
DESCRIPTION = describe_swift()


@pytest.fixture(scope="module")
def swift():
    return Forecaster(DESCRIPTION, PARAMS)


@pytest.fixture(scope="module")
def era5():
    return weather.dataset(SWIFT.channels, STARTS, grid=DESCRIPTION.grid)


@pytest.fixture(scope="module")
def five(swift, era5):
    return swift.forecast(era5, STARTS, "12h", members=5)


@pytest.mark.parametrize(
    "options, changes, evaluations",
    [
        ({"step": "24h"}, {}, 1),
        ({"step": 12, "sampler_steps": 3, "guidance": 1.5}, {}, 6),
        ({}, {"objective": "trigflow", "sampler_steps": 20, "timestep_hours": 24}, 39),
    ],
)
def test_options_and_folder_choose_the_sampler(era5, options, changes, evaluations):
    description = describe_swift(SWIFT.replace(**changes))
    forecast = Forecaster(description, PARAMS).forecast(era5, INIT, "48h", member_ids=[3], **options)
    hours = 12 if "guidance" in options else 24
    assert (forecast.network_evaluations, forecast.step_hours) == (evaluations, hours)

    sampler = {name: value for name, value in options.items() if name != "step"}
    config = description.config.replace(timestep_hours=hours, **sampler)
    model = config.model(description.grid, description.statistics)
    state = model.normalisation(model.inputs).normalise(open_sources(era5).read(model.inputs, [INIT]))[None]

    @jax.jit
    def predictions(moments, keys):
        weights = model.prepare(PARAMS, model.constants(description.static_fields))
        return model.normalisation(model.outputs).denormalise(
            rollout(model, weights, state, moments, keys)[1]
        )

    expected = predictions(schedule(model, INIT, 48 // hours), member_keys(0, INIT, [3]))
    np.testing.assert_allclose(forecast[T2M][0, 0], expected[:, 0, 0], atol=2e-3)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"step": "3h"}, "steps of 6, 12, 24 h, not of 3 h"),
        ({"step": "24h", "every": "12h"}, "multiple of 24h for --every, or a shorter --step"),
        ({"every": "1h"}, r"multiple of 6h for --every\."),
        ({"sampler_steps": 0}, "--sampler-steps must be"),
        ({"sampler_steps": 1.5}, "--sampler-steps must be"),
        ({"guidance": float("nan")}, "--guidance must be"),
        ({"batch": 0}, "--batch must be"),
        ({"any_grid": True}, "--regrid conservative instead"),
        ({"variables": "t", "levels": 500}, "t at 850 hPa"),
        ({"noise": np.zeros((4, 1, 8, 16))}, r"\(4, 1, 1, 3, 8, 16\), which is \(step, member, draw"),
        ({"sampler": "heun"}, "no option sampler. Did you mean sampler_steps"),
    ],
)
def test_senseless_options_are_refused_before_any_weights_are_read(era5, options, message):
    with pytest.raises(UserError, match=message):
        Forecaster(DESCRIPTION, {}).forecast(era5, INIT, "24h", **options)


def test_options_that_this_model_cannot_take(era5, forecaster, analysis):
    with pytest.raises(UserError, match="condition dropout"):
        Forecaster(describe_swift(SWIFT.replace(condition_dropout=0)), {}).forecast(
            era5, INIT, "6h", guidance=2
        )
    without = describe_swift(steps=[6])
    with pytest.raises(UserError, match=r"normalize_diff_std_24.npz"):
        Forecaster(without, {}).forecast(era5, INIT, "24h", step="24h")
    for option in {"step": "12h"}, {"sampler_steps": 2}, {"guidance": 1}:
        with pytest.raises(UserError, match="Swift"):
            forecaster.forecast(analysis, small.INIT, "12h", **option)


@pytest.mark.parametrize("mesh, batch", [(None, 4), ("2x1x2", 2)])
def test_members_do_not_depend_on_their_batch(era5, five, mesh, batch):
    swift = Forecaster(DESCRIPTION, PARAMS, mesh=mesh)
    xr.testing.assert_allclose(swift.forecast(era5, STARTS, "12h", members=5, batch=batch), five, rtol=1e-5)
    assert (five[T2M].std("number") > 0).all()


def test_statistics_of_batched_members(swift, era5, five):
    found = swift.forecast(era5, STARTS, "12h", members=5, batch=3, statistics="spread,median")
    np.testing.assert_allclose(found[f"{T2M}_spread"], five[T2M].std("number", ddof=1), atol=1e-3)
    np.testing.assert_allclose(found[f"{T2M}_q50"], five[T2M].median("number"), atol=1e-3)


@pytest.mark.parametrize(
    "gigabytes, runs, size", [(60, 12, 12), (60, 50, 10), (60, 13, 7), (60, 1, 1), (6, 12, 3), (0.1, 12, 1)]
)
def test_an_accelerator_takes_up_to_twelve_members(monkeypatch, gigabytes, runs, size):
    monkeypatch.setattr(batching, "_device_bytes", lambda: int(gigabytes * 1e9))
    assert batching.batch_size(examples.example_model(SwiftConfig()), runs, None) == size


@pytest.mark.parametrize("name", ["out.zarr", "out.nc", "points.zarr"])
def test_levels_that_a_variable_lacks_are_nan(swift, era5, five, tmp_path, name):
    points = {"points": "A=10,20"} if "points" in name else {}
    with xr.open_dataset(swift.save(tmp_path / name, era5, INIT, "6h", **points)) as saved:
        for forecast in saved, five:
            assert forecast.geopotential.sel(level=850).isnull().all()
            assert forecast.temperature.sel(level=850).notnull().all()
    assert set(open_sources(five).channels) == set(SWIFT.channels)


def test_a_table_has_no_column_for_a_level_that_a_variable_lacks(swift, era5, tmp_path):
    header = swift.save(tmp_path / "a.csv", era5, INIT, "6h", points="A=10,20").read_text().split()[0]
    assert header.endswith("valid_time,2m_temperature,geopotential_500,temperature_850")


def test_75_days_stream(swift, era5, tmp_path, monkeypatch):
    held, write = [], stores.ZarrStore.write

    def counting(self, name, index, values):
        if name == T2M and index[2] in (20, 290):
            gc.collect()
            held.append(len(jax.live_arrays()))
        write(self, name, index, values)

    monkeypatch.setattr(stores.ZarrStore, "write", counting)
    compiled = swift.forecast(era5, INIT, "12h", variables="2t") and stepping._predict._cache_size()
    out = swift.save(tmp_path / "out.zarr", era5, INIT, "75d", variables="2t")
    assert held[1] < held[0] + 20 and stepping._predict._cache_size() == compiled
    assert xr.open_zarr(out, chunks=None)[T2M].notnull().sum() == 300 * 8 * 16


def test_resuming_tells_the_sampler_s_options_apart(swift, era5, five, tmp_path):
    out = tmp_path / "out.zarr"
    interrupt(swift, out, era5, 4, members=5, batch=4)
    for name, value in ("step", "12h"), ("sampler_steps", 2), ("guidance", 2):
        with pytest.raises(UserError, match=f"differs in its .*--{name.replace('_', '-')}"):
            swift.save(out, era5, STARTS, "12h", members=5, **{name: value})
    swift.save(out, era5, STARTS, "12h", members=5, step="6h", sampler_steps=1)
    xr.testing.assert_allclose(xr.open_zarr(out, chunks=None), five, rtol=1e-5)


def test_finer_input_is_regridded_unasked_only_if_the_training_data_were(swift):
    fine, coarse = (weather.dataset(SWIFT.channels, [INIT], grid=Grid.regular(n + 1, 2 * n)) for n in (36, 4))
    published = Forecaster(describe_swift(origin={"regrid": "conservative"}), PARAMS)
    forecast = published.forecast(fine, "latest", "6h")
    assert forecast.input_regridding == "conservative"
    xr.testing.assert_equal(forecast, swift.forecast(fine, INIT, "6h", regrid="conservative"))
    for forecaster, source in (swift, fine), (published, coarse):
        with pytest.raises(
            UserError, match=r"--regrid conservative to bring the input to the model's grid\.$"
        ):
            forecaster.forecast(source, INIT, "6h")
