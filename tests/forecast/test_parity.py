"""Against upstream's recorded forecasts. Errors are in units of each variable's normalisation scale."""

import jax
import numpy as np
import pytest
import xarray as xr

from aurora_jax import variables
from aurora_jax.channels import published_statistics
from aurora_jax.checkpoints.folder import ModelDescription
from aurora_jax.cli import main
from aurora_jax.forecast.forecaster import Forecaster
from aurora_jax.forecast.noise import fifo
from aurora_jax.forecast.rollout import rollout, schedule
from aurora_jax.model import examples
from tests.forecast.small import run
from tests.reference import rollouts
from tests.reference.rollouts import CONFIG, GRID, MODEL, START, STEPS, SUBSTEPS

normalise = MODEL.normalisation(MODEL.outputs).normalise


@pytest.fixture(scope="module")
def recorded():
    return np.load(rollouts.FILE)["forecast"]


def assert_matches(normalised, recorded):
    import chex

    chex.assert_trees_all_close(np.asarray(normalised), normalise(recorded), atol=1e-4, rtol=0)


def test_the_recording_reaches_every_limit_of_the_clipping(recorded):
    fed_back = dict(zip(MODEL.outputs, recorded[SUBSTEPS - 1], strict=True))
    for name, least, most in CONFIG.rollout_input_clipping:
        assert (fed_back[name, None] < least).mean() > 0.1
        assert most is None or (fed_back[name, None] > most).mean() > 0.1


def test_a_forecast_of_four_steps_with_random_parameters(recorded):
    fields, static, draws = rollouts.inputs()
    dims, coords = ("time", "lat", "lon"), {"time": START + MODEL.history, "lat": GRID.lat, "lon": GRID.lon}
    source = xr.Dataset({c.key: (dims, fields[:, i]) for i, c in enumerate(MODEL.inputs)}, coords)
    description = ModelDescription(CONFIG, published_statistics(), GRID, static)
    forecaster = Forecaster(description, examples.random_parameters(CONFIG))
    forecast = forecaster.forecast(source, START, "24h", every="3h", noise=draws, raw=True).squeeze()
    found = [
        forecast[variables.lookup(c).long_name].sel({"level": c.level} if c.level else {})
        for c in MODEL.outputs
    ]
    assert_matches(normalise(np.stack(found, 1)), recorded)


def test_the_pure_rollout_with_random_parameters(recorded):
    fields, static, draws = rollouts.inputs()
    weights = jax.jit(MODEL.prepare)(examples.random_parameters(CONFIG), MODEL.constants(static))
    state = MODEL.normalisation(MODEL.inputs).normalise(fields[None, :, :, :-1])
    moments = schedule(MODEL, START, STEPS, SUBSTEPS)
    _, predictions = jax.jit(rollout, static_argnums=0)(MODEL, weights, state, moments, fifo(draws, SUBSTEPS))
    assert_matches(predictions[:, 0], recorded)


@pytest.mark.upstream
def test_the_recording_is_what_upstream_gives(recorded):
    assert_matches(normalise(rollouts.upstream_rollout()), recorded)


@pytest.mark.parametrize(
    ("checkpoint", "variant", "recordings"),
    [("era5_tiny", "v1.5", ("six_hourly", "hourly")), ("era5_tiny_ens", "v1.5-ens", ("ensemble_hourly",))],
)
def test_trained_checkpoints_through_the_command_line(shared, tmp_path, checkpoint, variant, recordings):
    reference, era5 = shared / "reference", next(shared.glob("timeseries/era5_*.nc"))
    words = [reference / f"{checkpoint}.ckpt", tmp_path / "model", "--variant", variant]
    words += ["--config", reference / "era5_tiny.json", "--static", reference / "era5_tiny_static.pickle"]
    assert main(["convert", *map(str, words)]) == 0
    np.save(tmp_path / "noise.npy", np.random.default_rng(0).standard_normal((17, 1, 1296, 64), "float32"))
    for name in recordings:
        every, out = 6 if name == "six_hourly" else 1, tmp_path / f"{name}.zarr"
        more = ["--every", f"{every}h", *["--noise", tmp_path / "noise.npy"] * (name == "ensemble_hourly")]
        assert run(tmp_path / "model", era5, out, *more, init="2026-02-14T00", lead=f"{12 * every}h") == 0
        forecast = xr.open_zarr(out, chunks=None).squeeze()
        found = np.stack([forecast.mean_sea_level_pressure, forecast.vorticity], 1)
        errors = np.abs(found - np.load(reference / "era5_tiny_forecasts.npz")[name]).max((2, 3))
        errors /= [published_statistics()["msl"][1], 4.5e-5]
        # Rounding alone grows to 5e-4 in twelve steps.
        assert errors[: 12 // every].max() < 1e-4 and errors.max() < 1e-3
