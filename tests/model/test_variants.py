"""The published models besides 1.5, from their files through the command line, against microsoft-aurora."""

import json

import numpy as np
import pytest
import xarray as xr

from aurora_jax import variables
from aurora_jax.cli import main
from aurora_jax.model import VARIANTS
from tests.checkpoints.test_converting import headers
from tests.reference import published
from tests.reference.published import CASES, START, STEPS

pytestmark = pytest.mark.usefixtures("quick_compiles")

DIRECTION_SCALE = 360 / 12**0.5
"""The spread of directions, in degrees. Upstream's statistics give 1, of which 1e-4 is 3 float32 steps."""


def forecast(case, folder):
    """[step, output channel, lat, lon], with the variant left for the converter to recognise."""
    case.write(folder)
    options = ["--config", folder / "config.json", "--static", folder / "static.pickle"]
    assert main(["convert", *map(str, [folder / case.file, folder / "model", *options])]) == 0
    words = ["--model", folder / "model", "--input", folder / "weather.nc", "--out", folder / "out.zarr"]
    words += ["--init", START, "--lead", f"{STEPS * case.model.config.timestep_hours}h", "--raw"]
    assert main(["forecast", *map(str, words)]) == 0
    saved = xr.open_zarr(folder / "out.zarr", chunks=None).squeeze().load()
    fields = [
        saved[variables.lookup(channel).long_name].sel({"level": channel.level} if channel.level else {})
        for channel in case.model.outputs
    ]
    return np.stack(fields, 1)


def largest_error(model, ours, theirs):
    """In units of each variable's scale. A wave must be absent in the same places."""
    np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs))
    errors = np.abs(ours - theirs)
    is_angle = np.array([c.name in model.config.angle_surf_vars for c in model.outputs])[:, None, None]
    turns = np.minimum(errors, 360 - errors) / DIRECTION_SCALE
    return np.nanmax(np.where(is_angle, turns, errors / model.normalisation(model.outputs).scale))


@pytest.mark.parametrize("name", CASES)
def test_three_steps_from_the_published_layout_match_the_recording(tmp_path, name):
    ours, recorded = published.sample(forecast(CASES[name], tmp_path)), np.load(published.ROLLOUTS)[name]
    assert largest_error(CASES[name].model, ours, recorded) < 1e-4


@pytest.mark.upstream
@pytest.mark.parametrize("name", CASES)
def test_every_point_matches_live_upstream_and_so_does_the_export(tmp_path, name):
    case = CASES[name]
    ours, theirs = forecast(case, tmp_path), case.upstream_rollout(tmp_path / case.file)
    assert largest_error(case.model, ours, theirs) < 1e-4
    assert largest_error(case.model, published.sample(theirs), np.load(published.ROLLOUTS)[name]) < 3e-5
    assert main(["export", str(tmp_path / "model"), str(tmp_path / "back.ckpt")]) == 0
    np.testing.assert_array_equal(case.upstream_rollout(tmp_path / "back.ckpt"), theirs)


def test_the_recordings_reach_the_clamps_and_have_absent_waves():
    recorded, air = np.load(published.ROLLOUTS), CASES["air-pollution"].model
    values = air.normalisation(air.outputs).normalise(recorded["air-pollution"])
    positive = values[:, [c.name in air.config.modulation_heads for c in air.outputs]]
    assert (positive[0] < 0).any() and (positive[1:] == 0).any() and (positive[1:] >= 0).all()
    so2 = {level: values[:, air.outputs.index(("so2", level))].max() for level in (700, 850)}
    assert so2[850] == pytest.approx(1) and so2[700] > 1
    assert 0.3 < np.isnan(recorded["wave"][:, 4:23]).mean() < 0.8


def expected_shapes(variant):
    return {name: tensor.shape for name, tensor in headers(VARIANTS[variant]).items()}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_expected_tensors_are_those_recorded_from_upstreams_class(variant):
    assert published.summary(expected_shapes(variant)) == json.loads(published.TENSORS.read_text())[variant]


@pytest.mark.upstream
@pytest.mark.parametrize("variant", published.CLASSES)
def test_the_expected_tensors_are_those_of_upstreams_class(variant):
    assert expected_shapes(variant) == published.upstream_shapes(variant)
