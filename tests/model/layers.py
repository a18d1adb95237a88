"""Upstream's output after each layer, with every parameter randomised. To record it again:

python -m tests.model.layers
"""

from pathlib import Path

import numpy as np

from aurora_jax.grid import Grid
from aurora_jax.model import VARIANTS, Aurora, examples

FILE = Path(__file__).with_name("layers.npz")
TIME, SAMPLES = np.datetime64("2024-11-24T06"), 2000

_NARROW = {"embed_dim": 16, "num_heads": 2, "levels": (100, 500, 850)}
MODELS = {
    # 29 × 54 tokens merge to 15 × 27 and 8 × 14: odd merges, and padding at every scale.
    "ensemble": Aurora(
        VARIANTS["v1.5-ens"].replace(
            **_NARROW,
            encoder_depths=(2, 3, 2),
            decoder_depths=(2, 1, 4),
            encoder_num_heads=(1, 2, 4),
            decoder_num_heads=(4, 2, 1),
        ),
        Grid.regular(117, 216),
    ),
    # The coarser scale has fewer rows than a window, and the patch centres are not exact in float32.
    "deep perceivers": Aurora(
        VARIANTS["pretrained"].replace(
            **_NARROW,
            encoder_depths=(2, 2),
            decoder_depths=(2, 2),
            encoder_num_heads=(2, 2),
            decoder_num_heads=(2, 2),
            enc_depth=2,
            dec_depth=2,
            stabilise_level_agg=True,
            patch_size=3,
            max_history_size=3,
            timestep_hours=12,
        ),
        Grid.of(np.linspace(61.3, -20.9, 27), np.linspace(10.1, 300.7, 150)),
    ),
}


def lead_hours(model):
    return 5.0 if model.config.variable_lead_time else model.config.timestep_hours


def noise(model):
    return np.random.default_rng(1).standard_normal((1, *model.token_shape), np.float32)


def sample(values):
    """The same scattered values of any array of this size. One wrong window would spoil dozens of them."""
    values = np.ravel(values)
    return values[np.random.default_rng(0).integers(values.size, size=SAMPLES)]


def upstream_samples(name):
    from convert import layers

    model = MODELS[name]
    upstream = layers.upstream_model(model.config, examples.random_parameters(model.config))
    batch = layers.upstream_batch(model, *examples.random_inputs(model), TIME)
    outputs = layers.upstream_layers(model, upstream, batch, noise(model), lead_hours(model))
    return {layer: sample(values) for layer, values in outputs.items() if layer != "prediction"}


def recorded_samples(name):
    with np.load(FILE) as file:
        return {key.split("/")[1]: file[key] for key in file if key.startswith(f"{name}/")}


if __name__ == "__main__":
    np.savez(FILE, **{f"{name}/{k}": v for name in MODELS for k, v in upstream_samples(name).items()})
