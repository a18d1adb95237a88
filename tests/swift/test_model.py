import dataclasses
import json

import jax
import numpy as np
import pytest

from aurora_jax.channels import Channel
from aurora_jax.errors import UserError
from aurora_jax.forecast import rollout
from aurora_jax.grid import Grid
from aurora_jax.kernels.compute import Compute
from aurora_jax.mesh import MeshShape
from aurora_jax.swift import SwiftConfig, examples, objectives, solar

pytestmark = pytest.mark.usefixtures("quick_compiles")

CONFIG = SwiftConfig(
    channels=(Channel("msl"), Channel("z", 500)),
    grid_shape=(8, 32),
    window_size=(2, 4),
    shift_size=(1, 2),
    embed_dim=16,
    depth=2,
    num_heads=2,
    mlp_dim=24,
    condition_dropout=0.1,
)
MODEL, PARAMS = examples.example_model(CONFIG), examples.random_parameters(CONFIG)
STATE, NOISE = np.random.default_rng(0).standard_normal((2, 2, 1, 2, 8, 32), np.float32)
STATIC = {"z": NOISE[0, 0, 0] * 2, "lsm": NOISE[0, 0, 1] * 3}
CONSTANTS, TIMES = MODEL.constants(STATIC), np.array(["2020-08-22T06", "2021-01-01T00"], "datetime64[s]")


def step(model, params=PARAMS, state=STATE, hours=None):
    def run(params, state):
        return model.step(model.prepare(params, CONSTANTS), state, model.clock(TIMES, hours), NOISE)

    return np.asarray(jax.jit(run)(params, state))


def test_the_default_is_the_published_size():
    leaves = jax.tree.leaves(SwiftConfig().parameter_shapes())
    assert (len(leaves), sum(leaf.size for leaf in leaves)) == (166, 225_980_976)
    assert SwiftConfig().flops == pytest.approx(2.75e12, rel=1e-3)


def test_a_new_model_is_persistence():
    np.testing.assert_array_equal(step(MODEL, MODEL.init(jax.random.key(0))), STATE[:, 0])


def test_each_sample_moves_by_the_residual_scale_of_its_own_step():
    weights, clock = MODEL.prepare(PARAMS, CONSTANTS), MODEL.clock(TIMES, [24, 6])
    residual = jax.jit(MODEL.sample)(weights, MODEL.encode(weights, STATE, clock), clock, NOISE)
    expected = 0.1 * np.sqrt([24, 6])[:, None, None, None] * residual
    np.testing.assert_allclose(step(MODEL, hours=[24, 6]) - STATE[:, 0], expected, atol=1e-5)


def test_the_condition_is_the_state_and_then_the_forcings_at_the_input_time():
    condition = MODEL.encode(MODEL.prepare(PARAMS, CONSTANTS), STATE, MODEL.clock(TIMES, 24))
    sun = (solar.sunlight(TIMES, MODEL.grid).field() - 1.1e6) / 1.4e6
    for sample in range(2):
        expected = [*STATE[sample, 0], sun[sample], STATIC["z"], STATIC["lsm"]]
        np.testing.assert_allclose(condition[sample], expected, atol=1e-6)


def test_guidance_extrapolates_from_a_forecast_that_cannot_see_the_state():
    guided = step(dataclasses.replace(MODEL, config=CONFIG.replace(guidance=3.0))) - STATE[:, 0]
    seeing, blind = step(MODEL) - STATE[:, 0], step(MODEL, state=0 * STATE)
    assert np.abs(seeing - blind).max() > 0.1
    np.testing.assert_allclose(guided, blind + 3 * (seeing - blind), atol=1e-4)


def test_adapters_add_their_product_to_the_projections():
    config = CONFIG.replace(lora_rank=2)
    params = examples.random_parameters(config)
    merged = jax.tree.map(np.copy, params)
    for block in (merged[f"blocks_{number}"] for number in range(config.depth)):
        for name in "qkv", "proj":
            first, second = (block.pop(f"lora_{name}_{part}")["kernel"] for part in "AB")
            block[name]["kernel"] += first @ second
    np.testing.assert_allclose(step(examples.example_model(config), params), step(MODEL, merged), atol=1e-5)


def test_bfloat16_rounds_the_change_and_not_the_state():
    exact, rounded = step(MODEL), step(MODEL.with_compute(Compute("bfloat16")))
    assert 0 < (rounded - exact).std() < 0.03 * (exact - STATE[:, 0]).std()


@pytest.mark.parametrize("shape", ["2x1x2", "1x1x4"])
def test_consistency_gradients_on_a_mesh_with_recomputing_are_those_of_one_device(shape):
    def gradients(compute):
        model = MODEL.with_compute(compute)

        def loss(params):
            weights, clock = model.prepare(params, CONSTANTS), model.clock(TIMES)
            network = model.network(weights, model.encode(weights, STATE, clock), clock.hours)
            return objectives.consistency_loss(
                network, STATE[:, 0], NOISE[:, 0], np.float32([0.4, 1.2]), 1
            ).sum()

        return jax.tree.leaves(jax.jit(jax.grad(loss))(PARAMS))

    sharded = gradients(Compute(mesh=MeshShape.parse(shape).build(), remat=True))
    for found, expected in zip(sharded, gradients(Compute()), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


def test_the_shared_rollout_feeds_each_prediction_back():
    weights, noise = MODEL.prepare(PARAMS, CONSTANTS), np.stack([NOISE, NOISE[::-1]])
    _, predictions = rollout.rollout(MODEL, weights, STATE, rollout.schedule(MODEL, TIMES, 2), noise)
    second = jax.jit(MODEL.step)(weights, step(MODEL)[:, None], MODEL.clock(TIMES + MODEL.timestep), noise[1])
    np.testing.assert_allclose(predictions[1], second, atol=1e-4)


def test_a_configuration_survives_json():
    assert SwiftConfig.from_dict(json.loads(json.dumps(dataclasses.asdict(CONFIG)))) == CONFIG


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: CONFIG.replace(window_size=(3, 4)), "do not tile"),
        (lambda: CONFIG.replace(timestep_hours=3), "steps of 6, 12, 24 h, not of 3 h"),
        (lambda: SwiftConfig(guidance=2), "condition dropout"),
        (lambda: CONFIG.replace(forcings=("msl",)), "both predicted and a forcing"),
        (lambda: MODEL.clock(TIMES, 1), "not of 1 h"),
        (lambda: CONFIG.model(Grid.regular(721, 1440), MODEL.statistics), "--regrid"),
        (lambda: MODEL.constants({"z": STATIC["z"]}), "lsm are missing"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(UserError, match=words):
        mistake()
