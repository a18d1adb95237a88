"""The examples in docs/from-pytorch.md run, and give upstream's forecast."""

import re
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from aurora_jax.cli import main
from aurora_jax.data import open_sources
from tests.reference import published

PAGE = (Path(__file__).parents[2] / "docs" / "from-pytorch.md").read_text()
CASE = published.CASES["finetuned"]


def saved_batch():
    """What `Batch.to_netcdf` writes."""
    weather = xr.load_dataset("era5.nc").rename(lat="latitude", lon="longitude")
    batch = weather.drop_vars("time").rename(time="history").expand_dims("batch")
    batch = batch.rename(
        {name: f"{'atmos' if 'level' in batch[name].dims else 'surf'}_{name}" for name in batch}
    )
    static = {
        f"static_{name}": (("latitude", "longitude"), field) for name, field in CASE.inputs()[1].items()
    }
    return batch.assign(static).assign_coords(time=[published.START], rollout_step=0)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CASE.write(tmp_path)
    for old, new in {
        CASE.file: "mine.ckpt",
        "config.json": "arguments.json",
        "weather.nc": "era5.nc",
    }.items():
        Path(old).rename(new)


def test_the_examples(files):
    for line in re.search(r"```sh\n(.*?)```", PAGE, re.S)[1].splitlines():
        assert main(line.split()[1:]) == 0
    saved_batch().to_netcdf("batch.nc")
    page = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.S)[1], page)

    temperature = page["forecast"]["2m_temperature"]
    np.testing.assert_array_equal(temperature, xr.open_zarr("forecast.zarr", chunks=None)["2m_temperature"])
    first = np.broadcast_to(page["t2m"], (published.STEPS, len(CASE.model.outputs), *page["t2m"].shape))
    recorded = np.load(published.ROLLOUTS)["finetuned"]
    np.testing.assert_allclose(published.sample(first)[0, 0], recorded[0, 0], atol=2e-3)  # 1e-4 of 21 K
    assert Path("back.ckpt").exists()


@pytest.mark.upstream
def test_the_saved_batch_is_what_upstream_writes(files):
    import aurora

    saved_batch().to_netcdf("ours.nc")
    aurora.Batch.from_netcdf("ours.nc").to_netcdf("theirs.nc")
    xr.testing.assert_allclose(xr.load_dataset("ours.nc"), xr.load_dataset("theirs.nc"))
    theirs, plain = open_sources("theirs.nc", step="6h"), open_sources("era5.nc")
    np.testing.assert_array_equal(*(each.read(plain.channels, plain.times) for each in (theirs, plain)))
