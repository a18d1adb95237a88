"""The samplers and losses on Gaussian data, for which the ideal networks are known in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from aurora_jax.grid import Grid
from aurora_jax.swift import SwiftConfig, examples, objectives, samplers

MEAN, SPREAD = 0.7, 0.4
NOISE = np.random.default_rng(0).standard_normal((2, 8, 1, 100, 100), np.float32)


def marginal(t):
    t = t[:, None, None, None]
    return jnp.cos(t), jnp.sin(t), jnp.hypot(jnp.cos(t) * SPREAD, jnp.sin(t))


def ideal_velocity(x, t):
    cos, sin, spread = marginal(t)
    return -sin * MEAN + cos * sin * (1 - SPREAD**2) * (x - cos * MEAN) / spread**2


def ideal_consistency(x, t):
    cos, sin, spread = marginal(t)
    return (cos * x - MEAN - SPREAD * (x - cos * MEAN) / spread) / sin


def test_heuns_error_falls_with_the_square_of_the_step():
    z = NOISE[:, 0]
    finest = samplers.heun(ideal_velocity, z, 640)
    np.testing.assert_allclose(finest, MEAN + SPREAD * z, atol=1e-2)
    coarse, fine = (np.abs(samplers.heun(ideal_velocity, z, steps) - finest).max() for steps in (20, 39))
    assert 3.5 < coarse / fine < 4.7


@pytest.mark.parametrize("draws", [1, 2, 3, 8])
def test_any_number_of_consistency_steps_keeps_the_distribution(draws):
    sample = samplers.consistency(ideal_consistency, NOISE[:, :draws])
    assert stats.kstest(np.ravel(sample), stats.norm(MEAN, SPREAD).cdf).statistic < 0.015


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({}, 1),
        ({"sampler_steps": 3}, 3),
        ({"objective": "trigflow", "sampler_steps": 20}, 39),
        ({"objective": "trigflow", "sampler_steps": 2, "guidance": 1.5, "condition_dropout": 0.1}, 6),
    ],
)
def test_the_stated_cost_is_the_number_of_calls(changes, count, monkeypatch):
    config = SwiftConfig(grid_shape=(32, 32), **changes)
    model, calls = examples.example_model(config), []
    monkeypatch.setattr(type(model), "network", lambda *_: lambda x, t: calls.append(t) or x)
    with jax.disable_jit():
        model.sample(None, np.zeros((1, 72, 32, 32), np.float32), model.clock("2020"), jax.random.key(0))
    assert len(calls) == config.network_evaluations == count


def test_the_ideal_consistency_model_has_nothing_to_learn_from_the_ideal_teacher():
    x0, z, t = MEAN + SPREAD * NOISE[:, 0], NOISE[:, 1], jnp.array([0.3, 1.4])

    def loss(network, **options):
        return objectives.consistency_loss(network, x0, z, t, 1.0, **options)

    assert loss(ideal_consistency, teacher=ideal_velocity).max() < 1e-8
    assert loss(ideal_consistency).min() > 1e-3
    assert loss(ideal_velocity, teacher=ideal_velocity).min() > 1e-3


def test_the_gradient_follows_a_finite_difference_of_the_consistency_function():
    x0, z, t, h = NOISE[:, 0].astype(float), NOISE[:, 1].astype(float), np.array([0.3, 1.4]), 1e-6

    def f(t):
        cos, sin = np.cos(t)[:, None, None, None], np.sin(t)[:, None, None, None]
        x = cos * x0 + sin * z
        return cos * x - sin * np.tanh(x) * t[:, None, None, None]

    def loss(offset):
        def network(x, t):
            return jnp.tanh(x) * t[:, None, None, None] + offset

        return objectives.consistency_loss(network, x0, z, t, 1.0).sum()

    g = np.cos(t)[:, None, None, None] * (f(t + h) - f(t - h)) / (2 * h)
    g /= np.sqrt((g**2).mean((1, 2, 3), keepdims=True)) + 0.1
    np.testing.assert_allclose(jax.grad(loss)(jnp.zeros(x0.shape)) * x0[0].size / -2, g, atol=1e-4)


def test_noise_levels_are_log_uniform():
    sigma = np.tan(np.asarray(objectives.noise_times(jax.random.key(0), (4000,)), float))
    assert stats.kstest(sigma, stats.loguniform(0.02, 200).cdf).pvalue > 0.05


def test_the_learned_weighting_is_least_at_the_log_of_a_channels_loss():
    best = np.log(3.0 / 69)
    assert jax.grad(lambda u: objectives.learned_weighting(3.0, u, 69))(best) == pytest.approx(0, abs=1e-4)


def test_loss_weights_have_the_authors_values():
    config = SwiftConfig()
    weights = dict(
        zip((c.key for c in config.channels), objectives.channel_weights(config.channels), strict=True)
    )
    assert [weights["2t"], weights["q_500"]] == pytest.approx([0.158730, 0.013173], abs=1e-6)
    rows = objectives.row_weights(examples.example_model(config).grid)
    assert (rows == np.float32(0.1)).sum() == 6 and rows.mean() == pytest.approx(1.00285, abs=1e-5)


def test_a_regional_grid_is_weighted_by_its_own_latitudes():
    europe = Grid.of(np.arange(70, 30, -1), np.arange(40))
    np.testing.assert_allclose(objectives.row_weights(europe), europe.area_weights, rtol=1e-6)
