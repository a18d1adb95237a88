"""What the model does that upstream's outputs cannot show."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from aurora_jax import runtime
from aurora_jax.channels import Channel
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.model import VARIANTS, Aurora, Compute, Config, backbone, examples

pytestmark = pytest.mark.usefixtures("quick_compiles")

CONFIG = Config(
    surf_vars=("2t", "tcc", "scaled_tp_1h"),
    output_only_surf_vars=("scaled_tp_1h",),
    log_scaled_vars=("scaled_tp_1h",),
    rollout_input_clipping=(("tcc", 0.0, 1.0),),
    atmos_vars=("z", "t"),
    levels=(500, 700, 850),
    stochastic=True,
    embed_dim=8,
    num_heads=2,
    encoder_depths=(1, 1),
    decoder_depths=(1, 1),
    encoder_num_heads=(1, 1),
    decoder_num_heads=(1, 1),
)
MODEL, KEY = Aurora(CONFIG, Grid.regular(9, 16)), jax.random.key(0)


def arguments(model, params=None):
    fields, static = examples.random_inputs(model)
    weights = jax.jit(model.prepare)(
        params or examples.random_parameters(model.config), model.constants(static)
    )
    return weights, model.normalisation(model.inputs).normalise(fields)[None], model.clock("2024-01-01")


def test_some_channels_are_those_of_the_whole_prediction():
    chosen = (Channel("t", 850), Channel("tcc"), Channel("z", 500))
    whole, some = jax.jit(lambda *a: (MODEL.step(*a), MODEL.step(*a, channels=chosen)))(
        *arguments(MODEL), KEY
    )
    np.testing.assert_allclose(some, whole[:, [MODEL.outputs.index(c) for c in chosen]], atol=1e-5)


def test_forward_and_reverse_derivatives_agree_under_vmap():
    weights, state, clock = arguments(MODEL)
    direction = np.random.default_rng(0).standard_normal(state.shape, np.float32)

    def slopes(key):
        def total(state):
            return jnp.square(MODEL.step(weights, state, clock, key)).sum()

        return jax.jvp(total, (state,), (direction,))[1], jnp.vdot(jax.grad(total)(state), direction)

    forward, reverse = jax.jit(jax.vmap(slopes))(jax.random.split(KEY, 2))
    np.testing.assert_allclose(forward, reverse, rtol=1e-3)
    assert forward[0] != forward[1]


@pytest.mark.parametrize(
    "changes",
    [
        {"atmos_vars": (), "levels": (), "static_vars": ()},
        {"surf_vars": (), "output_only_surf_vars": (), "log_scaled_vars": ()},
    ],
)
def test_a_model_may_lack_a_kind_of_variable(changes):
    model = Aurora(CONFIG.replace(**changes), MODEL.grid)
    weights, state, clock = arguments(model)
    first, second = (jax.jit(model.step)(weights, x, clock, KEY) for x in (state, -state))
    assert first.shape == (1, len(model.outputs), 8, 16)
    assert np.abs(first - second).mean() > 0.01


def test_only_inputs_are_fed_back_and_they_are_clipped():
    state = np.random.default_rng(0).standard_normal((1, 2, 8, 8, 16), np.float32)
    prediction = 9 * np.random.default_rng(1).standard_normal((1, 9, 8, 16), np.float32)
    advanced = np.asarray(MODEL.advance(state, prediction))
    np.testing.assert_array_equal(advanced[:, 0], state[:, 1])
    np.testing.assert_array_equal(advanced[:, 1, [0, *range(2, 8)]], prediction[:, [0, *range(3, 9)]])
    cloud = MODEL.normalisation(MODEL.inputs).denormalise(advanced)[:, 1, 1]
    np.testing.assert_allclose([cloud.min(), cloud.max()], [0, 1], atol=1e-6)


def test_drop_path_rises_along_each_side_and_keeps_the_mean():
    config = CONFIG.replace(drop_path=0.3, encoder_depths=(1, 3), decoder_depths=(2, 2))
    for side in backbone._drop_path_gates(jax.random.split(KEY, 5000), config):
        gates = np.array([gate for stage in side for gate in stage])
        np.testing.assert_allclose((gates == 0).mean((1, 2)), [0, 0.1, 0.2, 0.3], atol=0.02)
        np.testing.assert_allclose(gates.mean((1, 2)), 1, atol=0.03)


def test_dropping_every_block_leaves_what_unmodulated_blocks_do(monkeypatch):
    model = Aurora(CONFIG.replace(drop_path=0.5), MODEL.grid)
    params = examples.random_parameters(model.config)
    unmodulated = jax.tree.map_with_path(
        lambda path, leaf: leaf * (path[-2].key not in ("norm1", "norm2")), params
    )
    monkeypatch.setattr(backbone, "_drop_path_gates", lambda *_: [[[jnp.zeros((1, 2))]] * 2] * 2)
    step = jax.jit(model.step)
    dropped = step(*arguments(model, params), KEY, drop_key=KEY)
    np.testing.assert_allclose(dropped, step(*arguments(model, unmodulated), KEY), atol=1e-5)
    assert np.abs(dropped - step(*arguments(model, params), KEY)).mean() > 0.01


@pytest.mark.parametrize("config", VARIANTS.values())
def test_a_config_survives_json(config):
    assert Config.from_dict(json.loads(json.dumps(dataclasses.asdict(config)))) == config


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_heads": 3}, "num_heads 3 does not divide"),
        ({"encoder_depths": (1, 1, 1)}, "one entry for each"),
        ({"levels": (50000,)}, "not in hPa"),
        ({"atmos_vars": ("z", "z")}, "repeats"),
        ({"output_only_surf_vars": ("blh",)}, "blh"),
        ({"embed_dim": 0}, "embed_dim is 0"),
    ],
)
def test_a_bad_config_is_refused_by_name(changes, message):
    with pytest.raises(UserError, match=message):
        CONFIG.replace(**changes)


def test_mistakes_in_the_arguments_are_named():
    with pytest.raises(UserError, match="no normalisation statistics for z_501, t_501"):
        Aurora(CONFIG.replace(levels=(501,)), MODEL.grid)
    with pytest.raises(UserError, match="do not cover"):
        Aurora(CONFIG, Grid.regular(11, 16))
    with pytest.raises(UserError, match="z, slt are missing"):
        MODEL.constants({"lsm": np.zeros((9, 16)), "z": np.zeros((16, 9))})
    with pytest.raises(UserError, match="only makes steps of 6 h"):
        MODEL.clock("2024-01-01", 1)
    with pytest.raises(UserError, match="pass `noise`"):
        jax.eval_shape(MODEL.step, *arguments(MODEL))


def test_blocks_are_recomputed_only_where_their_activations_would_not_fit():
    def recomputes(rows, columns):
        model = Aurora(VARIANTS["v1.5-ens"], Grid.regular(rows, columns), compute=Compute("bfloat16"))
        return runtime.fitted_to_memory(model, passes=2, free_bytes=25 * 2**30).compute.remat

    assert recomputes(721, 1440) and not recomputes(121, 240)
