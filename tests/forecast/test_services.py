"""The command against local stand-ins of the public services, with all of Aurora 1.5's variables."""

import json

import numpy as np
import pytest
import xarray as xr

from aurora_jax.channels import Channel
from aurora_jax.data import inventories
from tests.data import stand_ins, weather
from tests.data.conftest import pauses, server  # noqa: F401
from tests.data.weather import HOURS
from tests.forecast.small import CONFIG, T2M, run

NOON = np.datetime64("2026-06-01T12", "s")
RUNS = NOON + np.array([-6, 0]) * HOURS


@pytest.mark.parametrize("service", ["ecmwf-open-data", "gfs", "arco-era5"])
def test_the_latest_start_of_a_service(server, folder, forecaster, tmp_path, monkeypatch, service):  # noqa: F811
    monkeypatch.setattr(inventories, "now", lambda: int((NOON + 10 * HOURS).astype(int)))
    name, start = f"{service}@{server.url}", NOON
    if service == "arco-era5":
        name, start = stand_ins.arco(server, tmp_path / "arco", "2026-06-01", CONFIG.inputs), NOON + 6 * HOURS
    else:
        for time in RUNS:
            server.files |= (stand_ins.gfs if service == "gfs" else stand_ins.open_data)(time, CONFIG.inputs)
    assert run(folder, name, tmp_path / "today.zarr", "--members", 2, init="latest", lead="6h") == 0
    saved = xr.open_zarr(tmp_path / "today.zarr", chunks=None)
    assert saved.time.values == start and saved[T2M].shape == (1, 2, 1, 12, 24)
    assert len(saved.data_vars) == 30 and np.isfinite(saved[T2M]).all()
    origins = json.loads(saved.input_origins)
    assert service in origins["2t"][0]
    if service == "ecmwf-open-data":
        assert "AIFS" in origins["lcc"][0]
        same = weather.dataset(CONFIG.inputs, RUNS)
        same.sea_ice_cover[:] = stand_ins.after_recipe([Channel("ci")], RUNS)[:, 0]
        xr.testing.assert_allclose(
            saved[T2M], forecaster.forecast(same, NOON, "6h", members=2)[T2M], atol=0.05
        )
