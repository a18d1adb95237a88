"""Waves and air pollution where upstream has no counterpart: subsets, batches, meshes and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from aurora_jax.channels import Channel
from aurora_jax.grid import Grid
from aurora_jax.mesh import MeshShape
from aurora_jax.model import VARIANTS, Compute, examples, features
from tests.reference.published import SIZE

GRID = Grid.regular(12, 24)
WAVE = (
    VARIANTS["wave"]
    .replace(
        **SIZE,
        surf_vars=("2t", "swh", "mwd"),
        density_channel_surf_vars=("swh", "mwd"),
        angle_surf_vars=("mwd",),
        atmos_vars=("t",),
        levels=(850,),
    )
    .model(GRID)
)
AIR = (
    VARIANTS["air-pollution"]
    .replace(
        **SIZE,
        surf_vars=("2t", "pm1"),
        static_vars=("z",),
        atmos_vars=("z", "so2"),
        levels=(500, 850),
        level_condition=(850, 700, 500),
        positive_surf_vars=("pm1",),
        positive_atmos_vars=("so2",),
        predict_difference=(("pm1", 0), ("so2", 1)),
    )
    .model(GRID)
)
TIMES = ["2024-02-29T12", "2025-07-06T00"]


def arguments(model):
    (first, static), (second, _) = (examples.random_inputs(model, seed) for seed in (0, 1))
    state = model.normalisation(model.inputs).normalise(np.stack([first, second]))
    return jax.jit(model.prepare)(examples.random_parameters(model.config), model.constants(static)), state


@pytest.mark.parametrize(
    ("model", "chosen"),
    [(WAVE, [("t", 850), ("mwd", None), ("2t", None)]), (AIR, [("so2", 850), ("pm1", None), ("z", 500)])],
)
def test_some_channels_of_a_batch_on_a_mesh_are_those_of_one_whole_sample(model, chosen):
    (weights, state), chosen = arguments(model), tuple(Channel(*pair) for pair in chosen)
    whole = jax.jit(model.step)(weights, state[1:], model.clock(TIMES[1], step=1))
    split = model.with_compute(Compute(mesh=MeshShape(2, 1, 2).build(), chunk_elements=1))
    some = jax.jit(split.step, static_argnames="channels")(
        weights, state, model.clock(TIMES, step=1), channels=chosen
    )
    np.testing.assert_allclose(some[1], whole[0, [model.outputs.index(c) for c in chosen]], 1e-5, 1e-4)


def test_scored_channels_hold_the_same_waves():
    fields = np.array([[1, 2], [0.5, np.nan], [350, np.nan], [3, 4]], np.float32)[None, :, None]
    scored = np.asarray(WAVE.to_scored(fields))
    sine, cosine = np.sin(np.deg2rad(350)), np.cos(np.deg2rad(350))
    expected = {"2t": [1, 2], "swh": [0.5, np.nan], "swh_density": [1, 0], "mwd_sin": [sine, np.nan]}
    expected |= {"mwd_cos": [cosine, np.nan], "mwd_density": [1, 0], "t": [3, 4]}
    assert [channel.name for channel in WAVE.scored] == list(expected)
    np.testing.assert_allclose(scored[0, :, 0], list(expected.values()), atol=1e-6)
    np.testing.assert_allclose(WAVE.from_scored(np.nan_to_num(scored)), fields, atol=1e-4)
    fields[0, 1:3, 0, 1] = -WAVE.statistics["swh"][0] / WAVE.statistics["swh"][1], 90  # A calm sea.
    np.testing.assert_array_equal(WAVE.to_scored(fields), scored)


def test_absent_waves_leave_no_nan_in_the_gradient_of_a_step_that_was_fed_back():
    weights, state = arguments(WAVE)
    scored = np.random.default_rng(0).random((2, len(WAVE.scored), *GRID.shape), np.float32)
    scored[:, 3:5, 0] = 0  # A direction with neither sine nor cosine.

    def total(scored):
        advanced = WAVE.advance(state, WAVE.from_scored(scored))
        return jnp.square(WAVE.encode(weights, advanced, WAVE.clock(TIMES, step=1))).sum()

    slopes = np.asarray(jax.jit(jax.grad(total))(scored))
    assert np.isnan(state).any() and np.isfinite(slopes).all() and slopes[:, [1, 3, 4]].any((0, 2, 3)).all()


def test_the_calendar_counts_hours_weekdays_and_days_of_the_month():
    found = features.calendar_features(np.array(["2024-02-29T18:45", "1969-12-28T00"], "datetime64[s]"))
    angles = 2 * np.pi * np.array([[18 / 24, 3 / 7, 29 / 365.25], [0, 6 / 7, 28 / 365.25]])
    np.testing.assert_allclose(found[:, 0::2] + 1j * found[:, 1::2], np.exp(1j * angles), atol=1e-6)
