import collections

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from aurora_jax.forecast.noise import blend, draw, fifo, member_keys

STEP = 6 * 3600


def as_vector(second, timestep):
    """The noise at a lead, as the weight of each independent draw."""
    step, offset = divmod(second - 1, timestep)
    weights = collections.Counter()
    for *name, weight in zip(*blend(step, offset + 1, timestep), strict=True):
        weights[tuple(name)] += float(weight)
    return weights


@given(st.sampled_from([3600, STEP, 12 * 3600, 5400]), st.sampled_from([1, 2, 3, 4, 6, 12, 50]), st.data())
def test_any_two_leads_share_as_much_as_their_queues_would(timestep, n, data):
    first, second = (data.draw(st.integers(1, 3 * n)) for _ in range(2))
    a, b = (as_vector(count * timestep // n, timestep) for count in (first, second))
    shared_draws = max(n - abs(first - second), 0)
    assert abs(sum(a[name] * b[name] for name in a) - shared_draws / n) < 1e-6


def test_drawn_noise_has_the_queues_covariance():
    keys, sample = member_keys(0, "2024-09-24", 0), jax.jit(draw, static_argnums=2)
    hours = np.arange(13)
    noise = np.array([sample(keys, blend(h // 6, (h % 6 + 1) * 3600, STEP), (40_000,))[0] for h in hours])
    wanted = (1 - np.abs(hours[:, None] - hours) / 6).clip(0)
    np.testing.assert_allclose(noise @ noise.T / noise.shape[1], wanted, atol=0.025)
    assert sample._cache_size() == 2


def test_keys_tell_seed_start_and_member_apart():
    cases = [
        (seed, day, member)
        for seed in (0, 1, -1, 2**40)
        for day in ("1959-01-02", "2024")
        for member in (0, 1)
    ]
    assert len({np.asarray(jax.random.key_data(member_keys(*case))).tobytes() for case in cases}) == len(
        cases
    )
    assert member_keys(3, "2024-09-24T00", range(50))[5] == member_keys(3, "2024-09-24", 5)[0]


def test_a_seed_gives_the_same_noise_in_every_release():
    noise = draw(member_keys(0, "2024-09-24T00", 0), blend(1, 3600, STEP), (3,))
    np.testing.assert_allclose(noise[0], [-1.2548739, 1.7228068, 1.2459227], atol=1e-6)


def test_fifo_sums_the_last_draws():
    np.testing.assert_allclose(fifo(np.arange(6.0)[:, None], 4), [[3], [5], [7]])
