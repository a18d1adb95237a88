"""Upstream's rollout of a small model with every parameter randomised.

To record it again, with the `torch` extra installed: python -m tests.reference.rollouts
"""

from pathlib import Path

import numpy as np

from aurora_jax.channels import Channel
from aurora_jax.grid import Grid
from aurora_jax.model import VARIANTS, Aurora, examples

FILE = Path(__file__).with_name("rollout.npz")
START = np.datetime64("2023-12-31T12", "s")  # The rollout crosses into a new year.
STEPS, SUBSTEPS = 4, 2
CONFIG = VARIANTS["v1.5-ens"].replace(
    surf_vars=("2t", "tcc", "tcwv", "scaled_sd", "blh", "scaled_tp_1h", "insolation"),
    output_only_surf_vars=("blh", "scaled_tp_1h"),
    log_scaled_vars=("scaled_sd", "scaled_tp_1h"),
    # Narrower than the published limits, so that each of them is reached.
    rollout_input_clipping=(("tcc", 0.5, 0.75), ("tcwv", 18.0, None), ("scaled_sd", 0.001, 0.01)),
    static_vars=("lsm", "z"),
    atmos_vars=("t", "u"),
    levels=(500, 850),
    embed_dim=16,
    num_heads=2,
    latent_levels=2,
    window_size=(2, 2, 4),
    encoder_depths=(2, 2, 1),
    decoder_depths=(1, 2, 2),
    encoder_num_heads=(1, 2, 2),
    decoder_num_heads=(2, 2, 1),
)
# A row is cropped. The 5 × 9 tokens merge to 3 × 5 and then 2 × 3, and windows need padding.
GRID = Grid.regular(21, 36)
MODEL = Aurora(CONFIG, GRID)


def inputs():
    """Plausible fields [time, channel, lat, lon], static fields, and the draws of noise."""
    random = np.random.default_rng(1)

    def fields(channels, *leading):
        values = random.uniform(0, 0.8, (*leading, len(channels), *GRID.shape)).astype("float32")
        return MODEL.normalisation(channels).denormalise(values)

    static = dict(zip(CONFIG.static_vars, fields([*map(Channel, CONFIG.static_vars)]), strict=True))
    draws = random.standard_normal(((STEPS + 1) * SUBSTEPS - 1, 1, *MODEL.noise_shape), "float32")
    return fields(MODEL.inputs, 2), static, draws


def upstream_rollout():
    """[lead, output channel, lat, lon], in physical units."""
    import aurora
    import torch

    from convert import layers

    fields, static, draws = inputs()
    upstream = layers.upstream_model(CONFIG, examples.random_parameters(CONFIG))
    batch = layers.upstream_batch(MODEL, fields[:, :, :-1], static, START)
    hours = [6 * (count + 1) / SUBSTEPS for count in range(SUBSTEPS)]
    with layers.same_conditions(MODEL, draws), torch.no_grad():
        predictions = aurora.rollout(upstream, batch, STEPS, hours)
        return np.array([layers.upstream_fields(MODEL, each)[0].numpy() for each in predictions])


if __name__ == "__main__":
    np.savez_compressed(FILE, forecast=upstream_rollout())
