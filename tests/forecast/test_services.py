"""`aurora-jax forecast` with all of Aurora 1.5's variables, from stand-ins of the services."""

import json

import numpy as np
import pytest
import xarray as xr

from aurora_jax.channels import Channel, published_statistics
from aurora_jax.checkpoints.folder import ModelDescription, save_model
from aurora_jax.data import inventories, open_forecast
from aurora_jax.forecast.forecaster import Forecaster
from aurora_jax.grid import Grid
from aurora_jax.model import VARIANTS
from aurora_jax.model.examples import random_parameters
from aurora_jax.swift import examples
from tests.data import stand_ins
from tests.data.conftest import pauses, server  # noqa: F401
from tests.data.weather import HOURS, dataset
from tests.forecast.small import CONFIG, SWIFT, describe_swift, run

# ruff: noqa: F811
RUNS = np.datetime64("2026-05-12T00", "s") + np.array([-6, 0]) * HOURS


@pytest.fixture(autouse=True)
def late_morning(monkeypatch):
    """The run of 06 UTC has started, and is not published yet."""
    monkeypatch.setattr(inventories, "now", lambda: int((RUNS[1] + 10 * HOURS).astype(int)))


def forecast(model, source, out, *flags, init="latest"):
    return run(model, source, out, *flags, init=init)


def last_step(path):
    result = open_forecast(path)
    return result.read(CONFIG.inputs, RUNS[1], "12h")


def assert_whole(out, service, start=RUNS[1]):
    saved = xr.open_zarr(out, chunks=None)
    assert saved.time.values == start and saved.geopotential.shape == (1, 2, 2, 2, 12, 24)
    assert len(saved.data_vars) == 30 and service in json.loads(saved.input_origins)["2t"][0]


def assert_same_as_from_a_file(model, out, fields, *flags):
    """The forecast equals one from a plain file of the values that the service should have given."""
    data = dataset(CONFIG.inputs, RUNS)
    columns = iter(
        np.split(fields, np.cumsum([2 if "level" in field.dims else 1 for field in data.values()]), 1)
    )
    data = data.map(lambda field: field.copy(data=next(columns).reshape(field.shape)), keep_attrs=True)
    data.to_netcdf(out.with_name("plain.nc"))
    assert forecast(model, out.with_name("plain.nc"), out.with_name("plain.zarr"), *flags) == 0
    found, wanted = last_step(out)[-1], last_step(out.with_name("plain.zarr"))[-1]
    spread = np.ptp(wanted, axis=(1, 2), keepdims=True)
    assert np.isfinite(found).all() and (np.abs(found - wanted) <= 0.01 * spread).all()


def test_todays_weather_from_open_data(folder, server, tmp_path, monkeypatch, capsys):
    for time, stream in zip(RUNS, ("scda", "oper"), strict=True):
        server.files |= stand_ins.open_data(time, CONFIG.inputs, stream)
    monkeypatch.setenv("AURORA_JAX_ECMWF_OPEN_DATA_URL", server.url)
    out = tmp_path / "today.zarr"
    assert forecast(folder, "ecmwf-open-data", out, "--members", "2") == 0
    assert_whole(out, "ecmwf-open-data")
    assert "cloud layers of AIFS" in capsys.readouterr().err
    origins = json.loads(xr.open_zarr(out).input_origins)
    assert "AIFS" in origins["hcc"][0] and "thickness" in origins["ci"][0]
    assert origins["z_500"] == ["ecmwf-open-data"]
    assert_same_as_from_a_file(folder, out, stand_ins.after_recipe(CONFIG.inputs, RUNS), "--members", "2")

    assert forecast(folder, "ecmwf-open-data", tmp_path / "early.zarr", init="2026-05-12T06") == 1
    assert "not published yet" in capsys.readouterr().err and not list(tmp_path.glob("early*"))


def test_swift_takes_open_data_on_a_finer_grid_with_no_option(server, tmp_path, monkeypatch):
    server.files |= stand_ins.open_data(RUNS[1], SWIFT.channels, "oper")
    monkeypatch.setenv("AURORA_JAX_ECMWF_OPEN_DATA_URL", server.url)
    swift = Forecaster(describe_swift(origin={"regrid": "conservative"}), examples.random_parameters(SWIFT))
    found = swift.forecast("ecmwf-open-data", "latest", "6h")
    xr.testing.assert_allclose(found, swift.forecast(dataset(SWIFT.channels, RUNS), RUNS[1], "6h"), rtol=1e-4)


def test_each_member_from_its_own_start(folder, server, tmp_path):
    own = [channel for channel in CONFIG.inputs if channel not in (*stand_ins.CLOUDS, Channel("ci"))]
    for lead in (0, 6):
        server.files |= stand_ins.ecmwf_step(RUNS[0], own, lead, stream="enfo", members=(1, 2))
        server.files |= stand_ins.ecmwf_step(RUNS[0], [Channel("ci")], lead, stream="scda")
        server.files |= stand_ins.ecmwf_step(RUNS[0] - lead * HOURS, stand_ins.CLOUDS, 6, "aifs-single")
    out = tmp_path / "members.zarr"
    assert forecast(folder, f"ecmwf-open-data-ens@{server.url}", out, "--members", "2") == 0
    assert open_forecast(out).members == (1, 2)
    assert_same_as_from_a_file(
        folder, out, stand_ins.after_recipe(CONFIG.inputs, RUNS, 2), "--member-ids", "2"
    )


def test_from_gfs(folder, server, tmp_path):
    for time in RUNS:
        server.files |= stand_ins.gfs(time, CONFIG.inputs)
    assert forecast(folder, f"gfs@{server.url}", tmp_path / "gfs.zarr", "--members", "2") == 0
    assert_whole(tmp_path / "gfs.zarr", "gfs")
    assert_same_as_from_a_file(
        folder, tmp_path / "gfs.zarr", stand_ins.gfs_filled(CONFIG.inputs, RUNS), "--members", "2"
    )


def test_from_arco_on_another_grid_but_not_from_a_blank_day(folder, server, tmp_path, capsys):
    times = RUNS + 18 * HOURS
    name = stand_ins.arco(
        server, tmp_path / "arco", "2026-05-12", CONFIG.inputs, RUNS[1:], Grid.regular(25, 48)
    )
    flags = "--members", "2", "--regrid", "conservative"
    assert forecast(folder, name, tmp_path / "arco.zarr", *flags) == 0
    assert_whole(tmp_path / "arco.zarr", "arco-era5", times[1])
    result = open_forecast(tmp_path / "arco.zarr")
    assert result.starts == times[1] and np.isfinite(result.read(CONFIG.outputs, times[1], "12h")).all()
    chunks = server.asked(r"/[\d.]+$")
    assert len(chunks) == len(set(chunks))
    assert forecast(folder, name, tmp_path / "blank.zarr", *flags, init="2026-05-12T06") == 1
    assert "for 2026-05-12T00 in arco-era5: it is blank" in capsys.readouterr().err


@pytest.mark.slow
def test_at_full_resolution_on_all_levels(server, tmp_path):
    config, grid = CONFIG.replace(levels=VARIANTS["v1.5"].levels), Grid.regular(721, 1440)
    for time, stream in zip(RUNS, ("scda", "oper"), strict=True):
        server.files |= stand_ins.open_data(time, config.inputs, stream, grid=grid)
    model, out = tmp_path / "model", tmp_path / "today.zarr"
    static = dict.fromkeys(config.static_vars, np.zeros(grid.shape, "float32"))
    description = ModelDescription(config, published_statistics(), grid, static)
    save_model(model, description, random_parameters(config))
    assert forecast(model, f"ecmwf-open-data@{server.url}", out, "--variables", "2t,z500") == 0
    result = open_forecast(out)
    assert (
        result.grid.shape == (720, 1440) and np.isfinite(result.read(result.channels, RUNS[1], "12h")).all()
    )
