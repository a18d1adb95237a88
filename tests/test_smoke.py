"""The installed commands, outside the checkout. `INSTALLED_BIN` names another environment's to test."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from aurora_jax.channels import Channel
from aurora_jax.checkpoints.folder import save_model
from aurora_jax.model import examples
from tests.data import weather
from tests.forecast.small import PLAIN, T2M, describe

BIN = Path(os.environ.get("INSTALLED_BIN") or sysconfig.get_path("scripts"))
CONFIG = PLAIN.replace(stochastic=True)


def runner(folder):
    def run(line):
        program, *words = shlex.split(line)
        done = subprocess.run([BIN / program, *words], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    return run


def test_from_a_checkpoint_to_scores_among_the_users_own_scripts(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # Compiling is most of the work.
    run = runner(tmp_path)
    assert "--mesh" in run("python -m experiments.stage2 --help")
    (tmp_path / "experiments").mkdir()
    for name in "convert.py", "experiments/__init__.py":
        (tmp_path / name).write_text("raise SystemExit('a script of the user was imported')")

    save_model(tmp_path / "random", describe(CONFIG), examples.random_parameters(CONFIG))
    truth = weather.dataset([*CONFIG.inputs, Channel("lsm"), Channel("z")])
    truth.to_netcdf(tmp_path / "era5.nc")

    run("aurora-jax export random random.ckpt")
    run("aurora-jax convert random.ckpt model --static era5.nc")
    start = "--input era5.nc --init 2024-09-24T06"
    run(f"aurora-jax forecast --model model {start} --lead 6h --members 2 --out out.zarr")
    run("aurora-jax plot out.zarr --variable 2t --out map.png")
    assert "ensemble" in run("""python -c "import aurora_jax; print(aurora_jax.load('model'))" """)
    run("aurora-jax verify out.zarr --truth era5.nc --variables 2t --out report")

    members = xr.open_zarr(tmp_path / "out.zarr", chunks=None)[T2M].squeeze(drop=True)
    assert members.shape == (2, 12, 24) and (members[0] != members[1]).mean() > 0.99
    errors = members.mean("number") - truth[T2M][-1]
    rmse = np.sqrt((errors**2).weighted(np.cos(np.deg2rad(errors.latitude))).mean())
    scores = pd.read_csv(tmp_path / "report" / "scores.csv")
    found = scores.query("forecast != 'baseline' and metric == 'rmse' and region == 'global'")
    np.testing.assert_allclose(found.value.item(), rmse, rtol=1e-4)
    assert (tmp_path / "report" / "report.html").stat().st_size


@pytest.mark.slow
def test_the_demo_and_a_rehearsal_on_32_devices(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    run = runner(tmp_path)
    run("aurora-jax demo")
    scores = pd.read_csv(tmp_path / "demo" / "verify" / "scores.csv")
    rows = scores.query("metric == 'rmse' and region == 'global' and lead_hours == 24")
    rmse = rows.query("variable == 'mean_sea_level_pressure'").set_index("forecast").value
    assert rmse.drop("baseline").item() < 0.8 * rmse["baseline"]
    assert "Finished stage2" in run("python -m experiments.stage2 --mesh 8x4")
