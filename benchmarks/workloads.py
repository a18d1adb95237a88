"""What both sides of the speed benchmark run, and how a result is recorded."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aurora_jax.grid import Grid
from aurora_jax.model import VARIANTS, Aurora, Config
from aurora_jax.model.variants import GRID_SHAPES

START = np.datetime64("2024-09-24T00", "s")

_LAYOUT = (
    "embed_dim",
    "num_heads",
    "encoder_depths",
    "encoder_num_heads",
    "decoder_depths",
    "decoder_num_heads",
)
SIZES = {
    "full": {},
    "small": {name: getattr(VARIANTS["small"], name) for name in _LAYOUT},
    "tiny": dict(zip(_LAYOUT, (64, 2, (2, 2, 2), (1, 2, 4), (2, 2, 2), (4, 2, 1)), strict=True)),
}


@dataclasses.dataclass(frozen=True)
class Workload:
    """Aurora 1.5 with all its variables and levels, at one size on one grid."""

    size: str
    shape: tuple[int, int]
    repeats: int

    def config(self, ensemble: bool = True) -> Config:
        return VARIANTS["v1.5-ens" if ensemble else "v1.5"].replace(**SIZES[self.size])

    def model(self, ensemble: bool = True) -> Aurora:
        return Aurora(self.config(ensemble), Grid.regular(*self.shape))

    def product_shape(self) -> tuple[int, int, int]:
        """The rows, inputs and outputs of the first block's first MLP layer."""
        *tokens, width = self.model().token_shape
        return math.prod(tokens), width, int(self.config().mlp_ratio * width)

    def variant(self, name: str) -> Aurora:
        """Another published model: on its own grid if ours is 0.25°, and otherwise with as many patches."""
        config = VARIANTS[name].replace(**SIZES[self.size])
        rows, columns = (n // self.config().patch_size * config.patch_size for n in self.shape)
        shape = GRID_SHAPES[name] if self.shape == GRID_SHAPES["v1.5"] else (rows + 1, columns)
        return Aurora(config, Grid.regular(*shape))


class Figure(NamedTuple):
    work: str
    contender: str
    value: float
    unit: str


SHIPPED, TUNED, OURS = "peer as shipped", "peer tuned", "ours"

PRODUCT = "one matrix product"
"""Its ratio shows how much of the others is owed to the matrix libraries."""
ENS_STEP = "1.5 ENS step"
DETERMINISTIC_STEP = "1.5 deterministic step"
HOURLY = "six hourly ENS outputs"
FORECAST_MEMORY = "forecast peak memory"
COLD = "first step, cold"
CACHED = "first step, cached"
TRAINING_STEP = "stage 2 optimiser step, 2 members"
TRAINING_MEMORY = "training peak memory"
COMMAND_OVERHEAD = "10-day member, once loaded, over its steps"
COMPILED_AGAIN = "second run: programs compiled"
ERROR_RATIO = "largest ratio to the peer's"
OTHER_VARIANTS = ("finetuned", "12h", "highres", "air-pollution", "wave")


def variant_figures(name: str, contender: str, seconds: Sequence[float], gib: float) -> list[Figure]:
    return [
        Figure(f"{name} step", contender, typical(seconds), "s"),
        Figure(f"{name} peak memory", contender, gib, "GiB"),
    ]


def typical(seconds: Sequence[float]) -> float:
    """The median after the first, which compiles."""
    return statistics.median(seconds[1:])
