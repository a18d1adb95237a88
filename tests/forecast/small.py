"""The smallest ensemble model that has all of Aurora 1.5's variables."""

from aurora_jax.channels import Channel, published_statistics
from aurora_jax.checkpoints.folder import ModelDescription
from aurora_jax.cli import main
from aurora_jax.model import VARIANTS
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
INIT = weather.START
STARTS = weather.TIMES[1:]
T2M = "2m_temperature"


def describe(config=CONFIG, static=("lsm", "z")):
    fields = {name: weather.truth(Channel(name)) for name in static}
    return ModelDescription(config, published_statistics(), weather.GRID, fields)


def command(model, source, out, *more, init=INIT, lead="12h"):
    words = ["forecast", "--model", model, "--input", source, "--init", init, "--lead", lead, "--out", out]
    return [str(word) for word in (*words, *more)]


def run(*arguments, **more):
    return main(command(*arguments, **more))
