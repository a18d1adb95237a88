"""The examples in the docs run as they are written, in a folder with the files that they name."""

import dataclasses
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from aurora_jax.channels import Channel
from aurora_jax.checkpoints.folder import save_model
from aurora_jax.cli import main
from aurora_jax.data.points import between_poles
from aurora_jax.grid import Grid
from aurora_jax.model.variants import V1_5_ENS
from aurora_jax.swift.examples import random_parameters
from aurora_jax.verify import report
from aurora_jax.verify.verification import verify
from tests.data import weather
from tests.forecast import small
from tests.verify import examples
from tests.verify.examples import HOUR, MSL, START, T2M

DOCS = Path(__file__).parents[2] / "docs"
FIELDS = [Channel("2t"), Channel("msl"), *(Channel(name, level) for name in "zt" for level in (500, 850))]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "_embedded", lambda figure: "")  # Other tests draw the reports' figures.


def follow(page, **names):
    """Run each block of a page, and give what its Python leaves defined."""
    for language, block in re.findall(r"```(\w*)\n(.*?)```", (DOCS / page).read_text(), re.S):
        if language == "python":
            exec(block, names)
            continue
        for name, words in re.findall(r'^(\w+)="(.*)"$', block, re.M):
            block = block.replace(f"${name}", words)
        for command in re.findall(r"^aurora-jax (.*)$", block, re.M):
            assert main(shlex.split(command, comments=True)) == 0, command
    return names


def save(dataset, *names):
    for name in names:
        if name.endswith(".zarr"):
            dataset.to_zarr(name, zarr_format=2)
        else:
            Path(name).parent.mkdir(exist_ok=True)
            dataset.to_netcdf(name)


def grib(path, name, fields, start=START, grid=weather.GRID, **keys):
    """`fields: [member, lead, lat, lon]` at leads of 6, 12, … hours."""
    Path(path).parent.mkdir(exist_ok=True)
    messages = (
        weather.message(keys | {"shortName": name}, fields[member, i], start, 6 * (i + 1), member, grid=grid)
        for member, i in np.ndindex(fields.shape[:2])
    )
    Path(path).write_bytes(b"".join(messages))


@pytest.fixture
def forecasts(monkeypatch):
    truth = weather.dataset(FIELDS, START + np.arange(-8, 48) * 6 * HOUR)
    ours, worse = (examples.forecast(truth, [START], examples.hours(6, 12, 18, 24), 3, e) for e in (1, 3))
    save(truth, "era5/all.nc", "analyses/all.nc", "arco.zarr")
    save(ours, "forecast.zarr", "ours.zarr", "ens.zarr", "next.zarr")
    save(worse, "ifs-ens/run.nc", "hres/run.nc", "aurora.zarr", "theirs.zarr")
    monkeypatch.setenv("AURORA_JAX_ARCO_ERA5_URL", "arco.zarr")
    return {"forecast": ours, "truth": truth}


def test_verification(forecasts):
    follow("verification.md", **forecasts)
    card = pd.read_csv("compared/scorecard.csv").query("region == 'global' and metric == 'rmse'")
    assert card["relative"].mean() == pytest.approx((4 / 28) ** 0.5 - 1, abs=0.02)
    assert "of targets beat theirs" in Path("compared/report.html").read_text()
    assert set(pd.read_csv("three/scores.csv")["forecast"]) == {"forecast", "baseline", "aurora"}


def test_extremes(forecasts):
    page = follow("extremes.md", **forecasts)
    assert len(page["result"].events) == len(pd.read_csv("extremes/events.csv")) > 0


def test_plots(forecasts):
    fields = forecasts["forecast"]["geopotential"].values[0, :, :, 1]
    grib("ens.grib", "z", fields, typeOfLevel="isobaricInhPa", level=850)
    follow("plots.md", **forecasts)
    assert all(Path(name).stat().st_size > 10_000 for name in ("ensemble.png", "london.png", "loop.gif"))


def test_cyclones():
    storm, grid = examples.storm(), Grid.of(np.arange(30, 4, -2), np.arange(0, 360, 2))
    forecast = examples.storm_forecast([storm], grid, np.array([START]), examples.hours(6, 12), (0, 1))
    save(forecast, "forecast.zarr", "ens.zarr", "aurora.zarr")
    grib("ifs/run.grib2", "msl", forecast[MSL].values[0], grid=grid)
    for name in "ibtracs.last3years.list.v04r01.csv", "IBTrACS.ALL.v04r01.nc", "ibtracs.csv":
        Path(name).write_text(examples.ibtracs_text(storm))
    frame = {Channel("msl"): forecast[MSL].values[0, 0, 0]}
    rollout = {
        "grid": grid,
        "channels": list(frame),
        "init": START,
        "member": 0,
        "lead": "6h",
        "fields": frame,
    }
    follow("cyclones.md", forecast=forecast, **rollout)
    assert pd.read_csv("compared/tracks.csv")["forecast"].unique().tolist() == ["ens", "ecmwf", "aurora"]
    assert len(pd.read_csv("tracks.csv")) == 1


def test_inputs(monkeypatch):
    with_everything = weather.dataset(V1_5_ENS.inputs, weather.TIMES[:2])
    fine = Grid.regular(721, 1440)
    save(with_everything, "hres/all.nc")
    Path("era5").mkdir()  # At 0.25°, with no chunk written: `inspect` reads no value.
    empty = with_everything.isel(latitude=0, longitude=0, drop=True).chunk()
    empty = empty.expand_dims(latitude=fine.lat, longitude=fine.lon)
    empty.to_zarr("era5/all.zarr", compute=False, zarr_format=2)
    save(weather.dataset(FIELDS, np.array(["2020-05-01T06"], "datetime64[s]")), "arco.zarr")
    monkeypatch.setenv("AURORA_JAX_ARCO_ERA5_URL", "arco.zarr")
    grib("ens.grib2", "2t", np.full((2, 12, *weather.GRID.shape), 280.0), weather.TIMES[0])
    page = follow("inputs.md")
    weather.assert_close(page["fields"], weather.expected(page["channels"], weather.TIMES[:2]))
    assert (page["members"][:, 0] == 280).all() and xr.open_zarr("era5.zarr").sizes["latitude"] == 121


def test_swifts_studies(quick_compiles):
    channels, grid = (Channel("2t"), Channel("msl"), Channel("u", 850)), between_poles(32, 64)
    config = small.SWIFT.replace(channels=channels, grid_shape=grid.shape, forcings=(), depth=1)
    for name, objective, steps in ("swift", "consistency", 1), ("models/diffusion", "trigflow", 20):
        described = small.describe_swift(config.replace(objective=objective, sampler_steps=steps))
        described = dataclasses.replace(described, grid=grid, origin={"regrid": "conservative"})
        save_model(Path(name), described, random_parameters(config))
    start = np.datetime64("2020-08-22T06", "s")
    fine = Grid.regular(61, 120)
    era5 = weather.dataset(channels, start + np.arange(-4, 40) * 6 * HOUR, grid=fine)
    era5[MSL] += examples.low(fine, 15, -60, radius_km=500).astype("f4")
    save(era5, "era5/all.nc")
    storm = examples.storm(name="LAURA", north=0, east=0)
    storm.times[:] += start - START
    Path("ibtracs.csv").write_text(examples.ibtracs_text(storm))
    follow("swift-studies.md")
    assert pd.read_csv("cost/costs.csv")["network_evaluations"].tolist() == [1, 39, 2]
    verify("swift.zarr", "era5/", regrid="conservative", variables="msl").write("asked")
    unasked, asked = (pd.read_csv(f"{name}/scores.csv") for name in ("cost", "asked"))
    assert len(asked.merge(unasked)) == len(asked) > 0
    assert len(pd.read_csv("laura/tracks.csv")) == 4 * 20
    assert xr.open_zarr("season.zarr")[T2M].sizes["prediction_timedelta"] == 75
