"""Adapters against plain layers whose weights were changed by hand. test_variants has upstream's rollouts."""

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from aurora_jax.errors import UserError
from aurora_jax.model import examples, lora
from aurora_jax.model.backbone import Backbone
from tests.model.test_aurora import CONFIG, MODEL

PLAIN = CONFIG.replace(encoder_depths=(2, 1))


def folded(config, params):
    return jax.jit(Backbone(config, "float32").apply)({"params": params["backbone"]})


def by_hand(config, params, adapter):
    """The backbone's weights, from plain parameters that have one adapter added to them."""
    plain = examples.random_parameters(PLAIN)
    for stage in ("encoder_layers_0", "encoder_layers_1", "decoder_layers_0", "decoder_layers_1"):
        for name, block in plain["backbone"][stage].items():
            for layer in ("qkv", "proj") * (adapter is not None):
                own = params["backbone"][stage][name]
                down, up = (own[f"lora_{layer}_{adapter}_{letter}"]["kernel"] for letter in "AB")
                block[layer]["kernel"] += down @ up * config.lora_alpha / config.lora_r
    return folded(PLAIN, plain)


def assert_close(ours, expected):
    for a, b in zip(*map(jax.tree.leaves, (ours, expected)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "adapters"),
    [
        ({}, {0: 0, 39: 0, 40: None}),
        ({"lora_mode": "from_second", "lora_r": 2}, {0: None, 1: 0, 39: 0, 40: None}),
        ({"lora_mode": "all", "lora_steps": 3}, {0: 0, 2: 2, 3: None, 500: None}),
    ],
)
def test_each_step_gets_its_adapter_or_none(changes, adapters):
    config = PLAIN.replace(use_lora=True, **changes)
    params = examples.random_parameters(config)
    weights, at_step = folded(config, params), jax.jit(lora.at_step, static_argnums=2)
    for step, adapter in adapters.items():
        assert_close(at_step(weights, step, config), by_hand(config, params, adapter))


def test_an_adapter_that_serves_the_whole_rollout_leaves_the_plain_models_program():
    def program(model):
        constants = model.constants(examples.random_inputs(model)[1])
        weights = jax.eval_shape(model.prepare, model.config.parameter_shapes(), constants)
        state = np.zeros((1, 2, len(model.inputs), 8, 16), np.float32)
        return (
            jax.jit(model.step).lower(weights, state, model.clock("2024-01-01"), jax.random.key(0)).as_text()
        )

    model = CONFIG.replace(use_lora=True).model(MODEL.grid)
    assert program(model.for_steps(40)) == program(MODEL) != program(model.for_steps(40).for_steps(41))
    assert not model.config.replace(lora_mode="from_second").model(MODEL.grid).for_steps(2).lora_merged
    with pytest.raises(UserError, match="ends after 40 steps"):
        model.for_steps(40).clock("2024-01-01", step=40)
    with pytest.raises(UserError, match="same step"):
        model.clock(["2024-01-01"] * 2, step=[0, 1])


@pytest.mark.parametrize("old", [PLAIN, PLAIN.replace(use_lora=True, lora_r=2)])
def test_new_or_wider_adapters_change_no_weight_and_can_learn(old):
    params, new = examples.random_parameters(old), lora.with_rank(old, 5)
    grown = lora.resized(params, old, new)
    assert_close(lora.merged(grown, new), lora.merged(params, old))
    assert jax.tree.map(np.shape, grown) == jax.tree.map(np.shape, new.parameter_shapes())
    assert all(
        leaf.all() for path, leaf in flatten_dict(grown, sep="/").items() if path.endswith("_A/kernel")
    )
    with pytest.raises(UserError, match="at least 5"):
        lora.with_rank(new, 4)
