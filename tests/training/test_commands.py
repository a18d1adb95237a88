"""The commands as they are typed, on simulated and on real weather."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import aurora_jax
from aurora_jax import cli
from aurora_jax.checkpoints.folder import open_model
from aurora_jax.training import simulation
from aurora_jax.training.log import read_metrics
from aurora_jax.training.stages import AURORA_STAGES
from tests.training.small import ARCHITECTURE, launch, stage

ERA5 = "timeseries/era5_msl_vo850_2.5deg_6h_2025-12_2026-02.nc"


def validations(run):
    return [record for record in read_metrics(run) if "validation_loss" in record]


def test_the_simulation_has_westerly_jets_storms_and_winds_in_balance():
    with xr.open_dataset(simulation.simulated_file()) as data:
        z, u, v = (
            data[name][:, 0] for name in ("geopotential", "u_component_of_wind", "v_component_of_wind")
        )
        for latitude in 47, -47:
            row = {"latitude": latitude, "method": "nearest"}
            assert u.sel(**row).mean() > 3
            assert data.mean_sea_level_pressure.sel(**row)[:20].std("longitude").mean() > 200
            metres = 6.371e6 * np.cos(np.deg2rad(latitude)) * np.pi / 180
            geostrophic = (
                z.sel(**row).differentiate("longitude") / metres / (1.458e-4 * np.sin(np.deg2rad(latitude)))
            )
            assert 0.8 < (geostrophic * v.sel(**row)).mean() / (v.sel(**row) ** 2).mean() < 1.2


def test_a_rehearsal_says_what_it_is_and_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert stage("stage1", "--architecture", *ARCHITECTURE) == 0
    lines = capsys.readouterr().err.splitlines()
    assert "Rehearsal" in lines[0]
    assert "simulated" in lines[0]
    assert "--data arco-era5 --train 1981/2023 --validate 1979/1980 --from pretrained" in lines[2]
    first, *_, last = validations(tmp_path / "runs" / "stage1")
    assert last["step"] == 50
    assert last["validation_loss"] < min(first["validation_loss"], last["persistence_loss"])
    assert stage("stage1a", "--data", simulation.simulated_file()) == 1
    assert "not a finished run on real data" in capsys.readouterr().err


@pytest.mark.slow
def test_the_signature_command(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    with launch("stage2", "--mesh", "8x4", "--out", tmp_path / "run") as process:
        assert "32 virtual CPU devices" in process.communicate()[1].splitlines()[0]
    assert process.returncode == 0
    first, *_, last = validations(tmp_path / "run")
    assert last["validation_loss"] < first["validation_loss"]


@pytest.mark.slow
def test_the_six_stages_chain_from_a_converted_checkpoint_to_an_ensemble(shared, tmp_path):
    reference, model = shared / "reference", tmp_path / "converted"
    options = ["--config", reference / "era5_tiny.json", "--static", reference / "era5_tiny_static.pickle"]
    assert (
        cli.main([*map(str, ["convert", reference / "era5_tiny.ckpt", model, "--variant", "v1.5", *options])])
        == 0
    )
    for name in (each.name for each in AURORA_STAGES):
        options = ["--steps", 5, "--batch", 1, "--validation-samples", 4, "--train", "2025-12/2026-02-10"]
        assert stage(name, "--data", shared / ERA5, "--from", model, "--out", tmp_path / name, *options) == 0
        model = tmp_path / name
        assert all(each["validation/msl"] < 0.8 * each["persistence/msl"] for each in validations(model))
    assert open_model(model).origin["from"]["origin"]["stage"] == "stage2a"
    forecast = aurora_jax.load(model).forecast(shared / ERA5, "2026-02-14", "24h", members=3)
    assert forecast.mean_sea_level_pressure.std("number").mean() > 0


@pytest.mark.slow
def test_a_converted_model_is_rehearsed_without_the_fields_that_the_simulation_lacks(
    model_folder, tmp_path, capsys
):
    assert stage("stage2", "--from", model_folder, "--steps", 3, "--out", tmp_path / "run") == 0
    assert "The simulation lacks 2t, tcc" in capsys.readouterr().err
    assert open_model(tmp_path / "run").origin["simulated"]


@pytest.mark.slow
def test_the_demo_beats_persistence_and_says_that_its_weather_is_simulated(tmp_path, capsys):
    for _ in range(2):
        assert cli.main(["demo", "--out", str(tmp_path), "--steps", "400"]) == 0
        assert "simulated" in capsys.readouterr().err.splitlines()[0]
    assert "simulated" in (tmp_path / "verify" / "report.html").read_text()
    assert (tmp_path / "forecast.png").stat().st_size > 10_000
    scores = pd.read_csv(tmp_path / "verify" / "scores.csv")
    scores = scores.query("metric == 'rmse' and region == 'global' and lead_hours <= 24")
    baseline = scores.forecast == "baseline"
    assert (scores[~baseline].value.to_numpy() < scores[baseline].value.to_numpy()).all()
