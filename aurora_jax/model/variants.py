"""The architectures of the published checkpoints."""

from aurora_jax.model.config import INSOLATION, Config

_OUTPUT_ONLY = ("i10fg", "blh", "uvb_1h", "ssrd_1h", "ttr_1h", "scaled_tp_1h", "scaled_sf_1h")

PRETRAINED = Config()

SMALL = PRETRAINED.replace(
    embed_dim=256,
    num_heads=8,
    encoder_depths=(2, 6, 2),
    encoder_num_heads=(4, 8, 16),
    decoder_depths=(2, 6, 2),
    decoder_num_heads=(16, 8, 4),
)

# The order of the variables matters: packed checkpoints are laid out by it.
V1_5 = PRETRAINED.replace(
    surf_vars=(
        *PRETRAINED.surf_vars,
        *("2d", "tcwv", "tcc", "100u", "100v", "sp", "lcc", "mcc", "hcc", "skt", "stl1", "swvl1", "ci"),
        "scaled_sd",
        *_OUTPUT_ONLY,
        INSOLATION,
    ),
    static_vars=(
        *("lsm", "z", "anor", "isor", "cvh", "cl", "dl", "cvl", "slor"),
        *(f"slt_{soil}" for soil in range(8)),
        *("sdfor", "sdor"),
        *(f"tvh_{plant}" for plant in (0, 18, 19, 3, 4, 5, 6)),
        *(f"tvl_{plant}" for plant in (0, 1, 10, 11, 13, 16, 17, 2, 7, 9)),
    ),
    output_only_surf_vars=_OUTPUT_ONLY,
    log_scaled_vars=("scaled_sd", "scaled_tp_1h", "scaled_sf_1h"),
    rollout_input_clipping=(
        *((fraction, 0.0, 1.0) for fraction in ("tcc", "lcc", "mcc", "hcc", "ci")),
        ("tcwv", 0.0, None),
        ("swvl1", 0.0, 70.0),
        ("scaled_sd", 0.0, 10.0),
    ),
    variable_lead_time=True,
    use_updated_lead_time_embedding=True,
)

V1_5_ENS = V1_5.replace(stochastic=True)

VARIANTS = {"v1.5": V1_5, "v1.5-ens": V1_5_ENS, "pretrained": PRETRAINED, "small": SMALL}
