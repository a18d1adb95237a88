"""One pass through the installed command on made-up data: export, convert, forecast, verify."""

import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from aurora_jax.channels import Channel
from aurora_jax.checkpoints.folder import save_model
from aurora_jax.model import examples
from tests.data import weather
from tests.forecast.small import PLAIN, T2M, describe

COMMAND = Path(sysconfig.get_path("scripts")) / "aurora-jax"
CONFIG = PLAIN.replace(stochastic=True)


def test_from_a_checkpoint_to_scores(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # Compiling is most of the work.

    def run(words):
        done = subprocess.run([COMMAND, *words.split()], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    save_model(tmp_path / "random", describe(CONFIG), examples.random_parameters(CONFIG))
    truth = weather.dataset([*CONFIG.inputs, Channel("lsm"), Channel("z")])
    truth.to_netcdf(tmp_path / "era5.nc")

    run("export random random.ckpt")
    run("convert random.ckpt model --static era5.nc")
    run("forecast --model model --input era5.nc --init 2024-09-24T06 --lead 6h --members 2 --out out.zarr")
    run("verify out.zarr --truth era5.nc --variables 2t --out report")

    members = xr.open_zarr(tmp_path / "out.zarr", chunks=None)[T2M].squeeze(drop=True)
    assert members.shape == (2, 12, 24) and (members[0] != members[1]).mean() > 0.99
    errors = members.mean("number") - truth[T2M][-1]
    rmse = np.sqrt((errors**2).weighted(np.cos(np.deg2rad(errors.latitude))).mean())
    scores = pd.read_csv(tmp_path / "report" / "scores.csv")
    found = scores.query("forecast != 'baseline' and metric == 'rmse' and region == 'global'")
    np.testing.assert_allclose(found.value.item(), rmse, rtol=1e-4)
    assert (tmp_path / "report" / "report.html").stat().st_size
