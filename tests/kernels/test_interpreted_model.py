"""A whole model on the path that a Hopper card takes, run by Pallas's interpreter, against plain float32."""

import jax
import numpy as np
import optax

from aurora_jax.grid import Grid
from aurora_jax.model import VARIANTS, Aurora, Compute, examples

# The smallest that fits every kernel at both scales: heads of 64, and whole windows of 144 tokens.
CONFIG = VARIANTS["pretrained"].replace(
    stochastic=True,
    levels=(500, 850),
    embed_dim=64,
    num_heads=2,
    latent_levels=2,
    encoder_depths=(2, 1),
    decoder_depths=(1, 1),
    encoder_num_heads=(1, 2),
    decoder_num_heads=(2, 1),
)
MODEL = Aurora(CONFIG, Grid.regular(49, 96))


def prediction(compute):
    model, (fields, static) = MODEL.with_compute(compute), examples.random_inputs(MODEL)
    state, constants = model.normalisation(model.inputs).normalise(fields)[None], model.constants(static)
    clock = model.clock("2024-09-24")
    return lambda params: model.step(model.prepare(params, constants), state, clock, jax.random.key(0))


def distance(found, expected):
    return optax.tree.norm(optax.tree.sub(found, expected)) / optax.tree.norm(expected)


def test_a_forecast_is_as_close_to_float32_with_the_kernels_as_without(interpreter):
    exact, plain, fused = (
        jax.jit(prediction(compute))(examples.random_parameters(CONFIG))
        for compute in (Compute(), Compute("float16"), Compute("float16", "mosaic"))
    )
    assert distance(fused, plain) > 0
    assert distance(fused, exact) < 1.1 * distance(plain, exact) < 3e-3


def test_gradients_with_kernels_and_recomputed_blocks_are_within_a_few_roundings(interpreter, monkeypatch):
    # The interpreter cannot run under it. The blocks are recomputed without it.
    monkeypatch.setattr(jax, "checkpoint", lambda function, **_: function)

    def gradients(compute):
        predict = prediction(compute)
        return jax.jit(jax.grad(lambda params: (predict(params) ** 2).mean()))(
            examples.random_parameters(CONFIG)
        )

    found, expected = gradients(Compute("bfloat16", "mosaic", remat=True)), gradients(Compute())
    distances = jax.tree.leaves(jax.tree.map(distance, found["backbone"], expected["backbone"]))
    assert np.max(distances) < 0.025  # Bfloat16 rounds to 0.004.
