"""Against values recorded from the authors' code, on random non-zero weights and with the south first."""

from pathlib import Path

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from aurora_jax.channels import Channel
from aurora_jax.checkpoints import swift_names
from aurora_jax.checkpoints.state_dicts import find_state_dict
from aurora_jax.checkpoints.torch_files import open_torch_file
from aurora_jax.swift import SwiftConfig, examples, objectives, samplers

DATA = Path(__file__).parent / "data"
CONFIG = SwiftConfig(
    channels=(Channel("2t"), Channel("msl"), Channel("z", 500), Channel("t", 850)),
    grid_shape=(16, 32),
    window_size=(4, 4),
    shift_size=(2, 2),
    embed_dim=48,
    depth=3,
    num_heads=3,
    mlp_dim=128,
)
MODEL = examples.example_model(CONFIG)
RECORDED = {k: v[:, :, ::-1] if v.ndim == 4 else v for k, v in np.load(DATA / "swift_tiny.npz").items()}


@pytest.fixture(scope="module")
def params():
    tensors = find_state_dict(open_torch_file(DATA / "swift_tiny.pt"), "ema", swift_names.SWIFT)
    return unflatten_dict(
        {
            path: swift_names.from_torch(path, tensors[swift_names.torch_name(path)].read(), CONFIG)
            for path in flatten_dict(CONFIG.parameter_shapes())
        }
    )


def network(params):
    constants = MODEL.constants(dict.fromkeys(CONFIG.static_vars, np.zeros(CONFIG.grid_shape)))
    return MODEL.network(MODEL.prepare(params, constants), RECORDED["condition"], RECORDED["hours"])


def distance(found, expected):
    return np.linalg.norm(np.ravel(found - expected)) / np.linalg.norm(np.ravel(expected))


def test_the_network(params):
    found = jax.jit(lambda params: network(params)(RECORDED["z"], RECORDED["t"]))(params)
    np.testing.assert_allclose(found, RECORDED["F"], atol=1e-4 * np.abs(RECORDED["F"]).max())


@pytest.mark.parametrize(
    ("name", "loss", "options"),
    [("trigflow", objectives.trigflow_loss, {}), ("scm", objectives.consistency_loss, {"warm_up": 0.5})],
)
def test_a_loss_and_its_gradients(params, name, loss, options):
    arrays = (
        *(RECORDED[key] for key in ("x0", "z", "t")),
        objectives.loss_weights(CONFIG.channels, MODEL.grid),
    )
    value, gradients = jax.jit(jax.value_and_grad(lambda p: loss(network(p), *arrays, **options).mean()))(
        params
    )
    distances = [distance(value, RECORDED[f"{name}_loss"])]
    for layer in "patch_embed", "head":
        expected = RECORDED[f"{name}_grad/{swift_names.torch_name([layer, 'kernel'])}"]
        distances.append(distance(gradients[layer]["kernel"].T, expected))
    # The recorded gradients are themselves up to 4.4e-4 from float64's. jax 0.12 sums in PyTorch's order and
    # is within 6e-5 of them; jax 0.10 does not.
    assert max(distances) < 8e-4


@pytest.mark.parametrize("draws", [1, 2])
def test_consistency_steps(params, draws):
    noise = np.stack([RECORDED["z"], RECORDED["z2"]], 1)[:, :draws]
    found = jax.jit(lambda params: samplers.consistency(network(params), noise))(params)
    assert distance(found, RECORDED[f"sample_{draws}_step"]) < 1e-4


def test_heun_as_closely_as_float32_allows(params):
    """One head has logits of ±100, so 39 evaluations amplify a last bit some 10,000 times."""
    sample = jax.jit(lambda z, steps: samplers.heun(network(params), z, steps), static_argnums=1)
    z, expected = RECORDED["z"], RECORDED["sample_heun_20"]
    assert distance(sample(z, 20), expected) < 0.02 < 0.05 < distance(sample(z, 21), expected)
