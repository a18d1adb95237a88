import dataclasses

import jax
import numpy as np
import pytest

from aurora_jax import mesh
from aurora_jax.model import Compute
from aurora_jax.training.objective import noise_keys
from aurora_jax.training.optimiser import Optimiser
from aurora_jax.training.step import TrainStep
from tests.training.gradients import CASES, case, from_upstream, recorded
from tests.training.small import assert_same_gradients

pytestmark = pytest.mark.usefixtures("quick_compiles")


def train_step(name, shape="1", micro_batches=1, **compute):
    objective = case(name)[0]
    model = objective.model.with_compute(Compute(mesh=mesh.MeshShape.parse(shape).build(), **compute))
    return TrainStep(dataclasses.replace(objective, model=model), Optimiser(1e-3, 10), micro_batches)


def arguments(name, step):
    objective, params, static, batch, *_ = case(name)
    size = len(batch.state) // step.micro_batches
    starts = range(0, len(batch.state), size)
    parts = [step.place(jax.tree.map(lambda leaf, i=i: leaf[i : i + size], batch)) for i in starts]
    return step.start(params), step.place_constants(objective.model.constants(static)), parts


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("stage1a", "1", {"micro_batches": 2}),
        ("stage2a", "1", {}),
        ("stage2", "2x2", {}),
        ("stage2", "1x2x2", {}),
        pytest.param("stage2", "1", {}, marks=pytest.mark.slow),
        pytest.param("stage2", "1x2", {"micro_batches": 2, "remat": True}, marks=pytest.mark.slow),
        pytest.param("stage1a", "1x2x2", {"remat": True}, marks=pytest.mark.slow),
        pytest.param("stage2a", "1x1x4", {"remat": True}, marks=pytest.mark.slow),
    ],
)
def test_the_raw_gradient_is_pytorchs_on_every_mesh(name, shape, options):
    """Adam's first moment after one step is a tenth of the gradient that the real step gave it."""
    step, expected = train_step(name, shape, **options), recorded(name)
    state, constants, batches = arguments(name, step)
    after, metrics = step(state, constants, batches)
    np.testing.assert_allclose(metrics.loss, expected.pop("loss"), rtol=1e-5)
    assert_same_gradients(jax.tree.map(lambda m: 10 * np.asarray(m), after.optimiser.first), expected)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state.params))
    shares = mesh.MeshShape.parse(shape).fsdp
    for tree in after.params, after.optimiser.first, after.optimiser.second:
        kernel = tree["backbone"]["encoder_layers_0"]["blocks_0"]["qkv"]["kernel"]
        assert kernel.addressable_shards[0].data.size == kernel.size // shares

    # With the step compiled: a sample that is not finite must move nothing, and leave Adam usable.
    before = jax.tree.map(np.array, after.params)
    poisoned = batches[0]._replace(
        state=jax.device_put(np.asarray(batches[0].state) * np.nan, batches[0].state.sharding)
    )
    after, metrics = step(after, constants, [poisoned, *batches[1:]])
    assert not metrics.applied
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(after.params), before)
    assert all(np.isfinite(leaf).all() for leaf in jax.device_get(jax.tree.leaves(after.optimiser)))
    assert step(after, constants, batches)[1].applied


@pytest.mark.upstream
@pytest.mark.parametrize("name", CASES)
def test_the_recorded_gradients_are_upstreams(name):
    assert_same_gradients(recorded(name), from_upstream(name))


def test_members_samples_and_steps_all_get_their_own_noise():
    """That every mesh draws just these is shown above: PyTorch was given them."""
    seeds = case("stage2")[3].seeds
    keys = np.concatenate([jax.random.key_data(noise_keys(seeds, step, 3)) for step in range(4)])
    assert len(np.unique(keys, axis=0)) == len(seeds) * 3 * 4
    np.testing.assert_array_equal(jax.random.key_data(noise_keys(seeds[2:], 0, 3)), keys[6:12])


@pytest.mark.slow
def test_memory_grows_with_the_steps_only_if_the_gradient_runs_through_them():
    objective, params, static, batch, *_ = case("stage2a")

    def workspace(steps, stop):
        def longer(leaf):
            return np.repeat(leaf[:, :1], steps, 1)

        rolled = batch._replace(targets=longer(batch.targets), clock=jax.tree.map(longer, batch.clock))
        function = jax.jit(dataclasses.replace(objective, stop_gradient=stop).loss_and_gradients)
        compiled = function.lower(params, objective.model.constants(static), rolled).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    short = workspace(2, True)
    assert workspace(16, True) < 1.02 * short
    assert workspace(16, False) > 3 * short
