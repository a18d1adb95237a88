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

FINETUNED = PRETRAINED.replace(use_lora=True)

TWELVE_HOURS = PRETRAINED.replace(timestep_hours=12)

HIGHRES = FINETUNED.replace(patch_size=10, encoder_depths=(6, 8, 8), decoder_depths=(8, 8, 6))

_PARTICLES, _COLUMNS = ("pm1", "pm2p5", "pm10"), ("tcco", "tc_no", "tcno2", "gtco3", "tcso2")
_GASES = ("co", "no", "no2", "go3", "so2")
# Particles and nitrogen oxides change from the older time, which is a day before the prediction.
_DIFFERENCES = (
    *((name, 0) for name in _PARTICLES),
    *(("co", 1), ("tcco", 1), ("no", 0), ("tc_no", 0), ("no2", 0), ("tcno2", 0)),
    *(("so2", 1), ("tcso2", 1), ("go3", 1), ("gtco3", 1)),
)

AIR_POLLUTION = FINETUNED.replace(
    surf_vars=(*PRETRAINED.surf_vars, *_PARTICLES, *_COLUMNS),
    static_vars=(
        *PRETRAINED.static_vars,
        *(f"static_{emitted}{form}" for emitted in ("ammonia", "co", "nox", "so2") for form in ("", "_log")),
    ),
    atmos_vars=(*PRETRAINED.atmos_vars, *_GASES),
    patch_size=3,
    timestep_hours=12,
    level_condition=PRETRAINED.levels,
    dynamic_vars=True,
    atmos_static_vars=True,
    simulate_indexing_bug=True,
    separate_perceiver=_GASES,
    modulation_heads=tuple(name for name, _ in _DIFFERENCES),
    positive_surf_vars=(*_PARTICLES, *_COLUMNS),
    positive_atmos_vars=_GASES,
    feature_combiners=True,
    predict_difference=_DIFFERENCES,
    cap_so2=True,
)

_WAVES = (
    *("swh", "mwd", "mwp", "pp1d", "shww", "mdww", "mpww", "shts", "mdts", "mpts"),
    *("swh1", "mwd1", "mwp1", "swh2", "mwd2", "mwp2", "wind", "10u_wave", "10v_wave"),
)

WAVE = FINETUNED.replace(
    surf_vars=(*PRETRAINED.surf_vars, *_WAVES),
    static_vars=(*PRETRAINED.static_vars, "wmb", "lat_mask"),
    lora_mode="from_second",
    stabilise_level_agg=True,
    density_channel_surf_vars=_WAVES,
    angle_surf_vars=("mwd", "mdww", "mdts", "mwd1", "mwd2"),
)

VARIANTS = {
    "v1.5": V1_5,
    "v1.5-ens": V1_5_ENS,
    "pretrained": PRETRAINED,
    "finetuned": FINETUNED,
    "small": SMALL,
    "12h": TWELVE_HOURS,
    "highres": HIGHRES,
    "air-pollution": AIR_POLLUTION,
    "wave": WAVE,
}

GRID_SHAPES = dict.fromkeys(VARIANTS, (721, 1440)) | {"highres": (1801, 3600), "air-pollution": (451, 900)}
"""The global grid that each was trained on."""
