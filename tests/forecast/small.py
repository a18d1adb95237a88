"""The smallest ensemble model that has all of Aurora 1.5's variables, and a small Swift."""

from aurora_jax.channels import Channel, published_statistics
from aurora_jax.checkpoints.folder import ModelDescription
from aurora_jax.cli import main
from aurora_jax.model import VARIANTS
from aurora_jax.swift import SwiftConfig, examples, residual_key
from tests.data import weather

CONFIG = VARIANTS["v1.5-ens"].replace(
    static_vars=("lsm", "z"),
    levels=(500, 850),
    embed_dim=8,
    num_heads=1,
    latent_levels=2,
    window_size=(2, 2, 2),
    encoder_depths=(1, 1),
    decoder_depths=(1, 1),
    encoder_num_heads=(1, 1),
    decoder_num_heads=(1, 1),
)
PLAIN = CONFIG.replace(
    surf_vars=("2t",),
    atmos_vars=("t",),
    output_only_surf_vars=(),
    log_scaled_vars=(),
    rollout_input_clipping=(),
    stochastic=False,
    variable_lead_time=False,
)
SWIFT = SwiftConfig(
    channels=(Channel("2t"), Channel("z", 500), Channel("t", 850)),
    grid_shape=(8, 16),
    window_size=(2, 2),
    shift_size=(1, 1),
    embed_dim=8,
    depth=2,
    num_heads=1,
    mlp_dim=8,
    condition_dropout=0.1,
)
INIT = weather.START
STARTS = weather.TIMES[1:]
T2M = "2m_temperature"


def describe(config=CONFIG, static=("lsm", "z")):
    fields = {name: weather.truth(Channel(name)) for name in static}
    return ModelDescription(config, published_statistics(), weather.GRID, fields)


def describe_swift(config=SWIFT, steps=(6, 12, 24), origin=None):
    example = examples.example_model(config)
    statistics = {**published_statistics(), "tisr": example.statistics["tisr"]}
    for hours in steps:
        statistics |= {
            residual_key(c, hours): (0, 0.002 * hours * statistics[c.key][1]) for c in config.channels
        }
    fields = {name: weather.truth(Channel(name), grid=example.grid) for name in config.static_vars}
    return ModelDescription(config, statistics, example.grid, fields, origin or {})


def command(model, source, out, *more, init=INIT, lead="12h"):
    words = ["forecast", "--model", model, "--input", source, "--init", init, "--lead", lead, "--out", out]
    return [str(word) for word in (*words, *more)]


def run(*arguments, **more):
    return main(command(*arguments, **more))
