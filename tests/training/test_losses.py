import jax
import numpy as np
import pytest

from aurora_jax.channels import Channel
from aurora_jax.training import losses


def pairwise(ensemble, target, weights, rows):
    """Equation 2 of the paper as it is written, in float64."""
    count, x = ensemble.shape[1], ensemble.astype(float)
    cells = np.abs(x - target[:, None]).mean(1)
    for member in range(count if count > 1 else 0):
        cells -= np.abs(x - x[:, [member]]).sum(1) / (2 * count * (count - 1))
    area = np.isfinite(target) * rows[:, None]
    return (np.nansum(cells * area, (2, 3)) / np.maximum(area.sum((2, 3)), 1e-30) @ weights).mean()


@pytest.mark.parametrize("members", [1, 2, 3, 8, 9])
def test_crps_is_the_papers_formula_with_missing_targets_left_out(members):
    """The fields are large enough for XLA to fuse their sums."""
    random = np.random.default_rng(members)
    ensemble = random.standard_normal((2, members, 3, 120, 240), np.float32)
    target = random.standard_normal((2, 3, 120, 240), np.float32)
    target[random.random(target.shape) < 0.3] = np.nan
    target[1, 2] = np.nan
    weights, rows = random.random(3, np.float32), random.random(120, np.float32)
    found, slopes = jax.jit(jax.value_and_grad(losses.crps))(ensemble, target, weights, rows)
    np.testing.assert_allclose(found, pairwise(ensemble, target, weights, rows), rtol=2e-5)
    slopes = np.moveaxis(np.asarray(slopes), 1, -1)
    assert np.isfinite(slopes).all()
    assert not slopes[np.isnan(target)].any()
    assert slopes[np.isfinite(target)].any()


@pytest.mark.parametrize("members", [2, 12])
def test_it_is_fair_so_any_number_of_members_estimates_the_gaussians_closed_form(members):
    ensemble = np.random.default_rng(0).standard_normal((1, members, 1, 300, 300), np.float32)
    found = jax.jit(losses.crps)(ensemble, np.zeros((1, 1, 300, 300), np.float32))
    np.testing.assert_allclose(found, (2**0.5 - 1) / np.pi**0.5, rtol=0.02)


@pytest.mark.parametrize("weight", [1, 1.12])
def test_the_best_spread_is_the_closed_forms(weight):
    draws = np.random.default_rng(0).standard_normal((1, 3, 1, 400, 400), np.float32)
    slope = jax.jit(jax.grad(lambda s: losses.field_crps(s * draws[:, :2], draws[:, 2], None, weight).sum()))
    best = weight / (2 - weight**2) ** 0.5
    assert slope(0.95 * best) < 0 < slope(1.05 * best)


def test_mae_by_hand():
    prediction, target = np.float32([[[[1, 2]], [[0, 0]]]]), np.float32([[[[2, 5]], [[np.nan, -4]]]])
    assert jax.jit(losses.mae)(prediction, target) == (2 + 4) / 2
    assert jax.jit(losses.mae)(prediction, target, np.float32([1, 0.5])) == 2 + 2


def test_each_variable_counts_once_however_many_levels_it_has():
    channels = [Channel("2t"), Channel("mine"), Channel("z", 500), Channel("z", 850), Channel("t", 850)]
    expected = np.array([0.25 * 3, 0.25, 2.8 / 2, 2.8 / 2, 1.7]) / 4
    np.testing.assert_allclose(losses.channel_weights(channels), expected, rtol=1e-6)
