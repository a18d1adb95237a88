"""The six stages of Aurora 1.5, with the settings of the paper's Table 2, and Swift's three."""

import dataclasses

from aurora_jax.training.settings import Settings


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    settings: Settings
    """The batch is the paper's number of GPUs, at one sample each."""
    follows: str | None
    """The stage, or the published model, that it starts from. With none it starts from scratch."""
    data: tuple[str, ...] = ("arco-era5",)
    train: str = "1981/2023"
    validate: str | None = "1979/1980"
    adds_variables: bool = False
    """Whether the model gains those of version 1.5."""
    on_analyses: bool = False
    """Samples are then drawn at the analyses' times, and the other sources only fill in fields."""
    objective: str = "aurora"
    """Or one of Swift's: `trigflow`, `consistency` or `crps`."""
    warmup_share: float | None = None
    """Of the steps, where the warm-up grows with the run."""
    options: tuple[str, ...] = ()
    """What else the command for the paper's run needs."""

    @property
    def architecture(self) -> str:
        return "aurora" if self.objective == "aurora" else "swift"


_HOURLY = tuple(range(13))

STAGE_1 = Stage(
    "stage1",
    Settings(
        samples=3_760_000,
        batch=32,
        rate=5e-5,
        schedule="cosine",
        special=("surface", "time", "norms", "new"),
        special_rate=2e-4,
        leads=_HOURLY,
        drop_path=0.1,
    ),
    follows="pretrained",
    adds_variables=True,
)

STAGE_1A = Stage(
    "stage1a", Settings(samples=376_000, batch=8, rate=3e-6, rollout=2, drop_path=0.1), follows="stage1"
)

STAGE_1B = Stage(
    "stage1b",
    Settings(samples=26_000, batch=8, rate=3e-6, rollout=2),
    follows="stage1a",
    data=("weatherbench2-hres-t0", "arco-era5"),
    train="2018/2023",
    validate=None,
    on_analyses=True,
)

STAGE_2 = Stage(
    "stage2",
    Settings(
        samples=1_900_000,
        batch=32,
        rate=5e-5,
        schedule="cosine",
        special=("noise", "backbone-norms", "new"),
        special_rate=2e-4,
        members=2,
        leads=_HOURLY,
    ),
    follows="stage1",
)

STAGE_2A = Stage(
    "stage2a",
    Settings(samples=128_000, batch=32, rate=5e-6, members=2, rollout=4, stop_gradient=True),
    follows="stage2",
)

STAGE_2B = dataclasses.replace(
    STAGE_1B,
    name="stage2b",
    settings=STAGE_2A.settings.replace(samples=26_000, batch=24, rate=3e-6),
    follows="stage2a",
)

SWIFT_DIFFUSION = Stage(
    "swift_diffusion",
    Settings(
        samples=15_000_000,
        batch=120,
        rate=5e-4,
        schedule="cosine",
        rate_floor=1e-4,
        betas=(0.9, 0.95),
        epsilon=1e-6,
        weight_decay=1e-5,
        undecayed=("position", "norms"),
        ema_half_life=500_000,
        leads=(6, 12, 24),
        favoured_leads=(),
        area_weighted=True,
    ),
    follows=None,
    train="1979/2018",
    validate="2019",
    objective="trigflow",
    warmup_share=2 / 15,
    options=("--size", "full", "--architecture", "grid_shape=128,256", "--regrid", "conservative"),
)

SWIFT_CONSISTENCY = dataclasses.replace(
    SWIFT_DIFFUSION,
    name="swift_consistency",
    settings=SWIFT_DIFFUSION.settings.replace(
        rate=3e-4,
        muon=True,
        muon_rate=0.02,
        epsilon=1e-10,
        weight_decay=0.01,
        undecayed=(),
        tangent_warmup=3_000_000,
    ),
    objective="consistency",
)

SWIFT_FINETUNE = dataclasses.replace(
    SWIFT_DIFFUSION,
    name="swift_finetune",
    settings=SWIFT_DIFFUSION.settings.replace(
        samples=5_000_000,
        rate=1e-5,
        schedule="constant",
        members=2,
        curriculum=("1=1.5M", "2=1.5M", "3=1M", "4=500K", "8=500K"),
    ),
    follows="swift_consistency",
    objective="crps",
    warmup_share=0,
    options=("--regrid", "conservative"),
)

AURORA_STAGES = STAGE_1, STAGE_1A, STAGE_1B, STAGE_2, STAGE_2A, STAGE_2B
STAGES = {stage.name: stage for stage in (*AURORA_STAGES, SWIFT_DIFFUSION, SWIFT_CONSISTENCY, SWIFT_FINETUNE)}
