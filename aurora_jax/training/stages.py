"""The six stages of Aurora 1.5, with the settings of the paper's Table 2."""

import dataclasses

from aurora_jax.training.settings import Settings


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    settings: Settings
    """The batch is the paper's number of GPUs, at one sample each."""
    follows: str
    """The stage, or the published model, that it starts from."""
    data: tuple[str, ...] = ("arco-era5",)
    train: str = "1981/2023"
    validate: str | None = "1979/1980"
    adds_variables: bool = False
    """Whether the model gains those of version 1.5."""
    on_analyses: bool = False
    """Samples are then drawn at the analyses' times, and the other sources only fill in fields."""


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

STAGES = {stage.name: stage for stage in (STAGE_1, STAGE_1A, STAGE_1B, STAGE_2, STAGE_2A, STAGE_2B)}
