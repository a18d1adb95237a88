"""Swift's architecture, and how its weights are to be sampled, as one frozen value."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from aurora_jax.channels import Channel, Statistics
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.kernels.compute import Compute, Precision
from aurora_jax.times import format_hours

if TYPE_CHECKING:
    from aurora_jax.swift.model import Swift

SOLAR = "tisr"
"""The one forcing that is computed. The others are static fields."""
MOST_SAMPLER_STEPS = 1000

LEVELS = (50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000)
_CHANNELS = (
    *map(Channel, ("2t", "10u", "10v", "msl")),
    *(Channel(name, level) for name in ("z", "u", "v", "t", "q") for level in LEVELS),
)


@dataclasses.dataclass(frozen=True)
class SwiftConfig:
    """The defaults are those of the published consistency model."""

    channels: tuple[Channel, ...] = _CHANNELS
    forcings: tuple[str, ...] = (SOLAR, "z", "lsm")
    grid_shape: tuple[int, int] = (128, 256)
    """The position table ties the weights to it."""

    patch_size: int = 2
    window_size: tuple[int, int] = (16, 16)
    shift_size: tuple[int, int] = (8, 8)
    embed_dim: int = 1056
    depth: int = 12
    num_heads: int = 12
    mlp_dim: int = 2816
    time_scale: float = 1.0
    """Multiplies the noise time before it is embedded."""
    learned_weighting: bool = False
    lora_rank: int = 0
    """Of the adapters on the attention's projections, if there are any."""

    step_hours: tuple[float, ...] = (6, 12, 24)
    """The steps that it was trained for."""
    condition_dropout: float = 0.0
    """The share of training examples whose state was hidden. Guidance needs some."""

    # No parameter depends on the rest, so a forecast may replace them.
    objective: Literal["trigflow", "consistency"] = "consistency"
    sampler_steps: int = 1
    guidance: float = 1.0
    """The weight of the conditional output against the unconditional one. At 1 there is no guidance."""
    timestep_hours: float = 6

    half_precision: ClassVar[Precision] = "bfloat16"
    """No norm precedes a branch, so the gated products can exceed the range of float16."""

    def __post_init__(self) -> None:
        def require(holds: object, problem: str) -> None:
            if not holds:
                raise UserError(f"Bad Swift configuration: {problem}.")

        def whole(value: object, least: int) -> bool:
            return isinstance(value, int) and value >= least

        for name in ("patch_size", "embed_dim", "depth", "num_heads", "mlp_dim", "sampler_steps"):
            require(whole(getattr(self, name), 1), f"{name} is {getattr(self, name)}")
        for name, least in ("grid_shape", 1), ("window_size", 1), ("shift_size", 0):
            pair = getattr(self, name)
            require(len(pair) == 2 and all(whole(size, least) for size in pair), f"{name} is {pair}")
        for name in ("channels", "forcings", "step_hours"):
            require(len(set(getattr(self, name))) == len(getattr(self, name)), f"{name} repeats an entry")
        require(self.channels, "there is no channel")
        twice = [name for name in self.forcings if Channel(name) in self.channels]
        require(not twice, f"{twice} cannot be both predicted and a forcing")
        cells = tuple(self.patch_size * size for size in self.window_size)
        require(
            all(size % window == 0 for size, window in zip(self.grid_shape, cells, strict=True)),
            f"windows of {cells} cells do not tile a grid of {self.grid_shape}",
        )
        require(
            self.embed_dim % math.lcm(2, self.num_heads) == 0,
            f"embed_dim {self.embed_dim} must be even, and a multiple of num_heads {self.num_heads}",
        )
        require(whole(self.lora_rank, 0), f"lora_rank is {self.lora_rank}")
        require(self.step_hours and min(self.step_hours) > 0, f"step_hours is {self.step_hours}")
        require(0 <= self.condition_dropout < 1, f"condition_dropout is {self.condition_dropout}")
        require(self.objective in ("trigflow", "consistency"), f"objective is {self.objective!r}")
        require(self.sampler_steps <= MOST_SAMPLER_STEPS, f"sampler_steps exceeds {MOST_SAMPLER_STEPS}")
        require(0 <= self.guidance < math.inf, f"guidance is {self.guidance}")
        self.check_step(self.timestep_hours)
        if self.guidance != 1 and not self.condition_dropout:
            raise UserError(
                "Guidance needs a model that was trained with condition dropout, and this was not."
            )

    def check_step(self, hours: float) -> None:
        if hours not in self.step_hours:
            raise UserError(f"This model makes steps of {format_hours(self.step_hours)}, not of {hours:g} h.")

    @property
    def inputs(self) -> tuple[Channel, ...]:
        return self.channels

    @property
    def outputs(self) -> tuple[Channel, ...]:
        return self.channels

    @property
    def static_vars(self) -> tuple[str, ...]:
        return tuple(name for name in self.forcings if name != SOLAR)

    @property
    def token_grid(self) -> tuple[int, int]:
        return self.grid_shape[0] // self.patch_size, self.grid_shape[1] // self.patch_size

    @property
    def network_evaluations(self) -> int:
        """For one member and step."""
        unguided = 2 * self.sampler_steps - 1 if self.objective == "trigflow" else self.sampler_steps
        return unguided * (1 if self.guidance == 1 else 2)

    @property
    def flops(self) -> int:
        """Of the matrix products over one sample's tokens, in one evaluation."""
        width, fields = self.embed_dim, 3 * len(self.channels) + len(self.forcings)
        block = 4 * width + 3 * self.mlp_dim + 2 * math.prod(self.window_size)
        return 2 * math.prod(self.token_grid) * width * (self.depth * block + fields * self.patch_size**2)

    def parameter_shapes(self) -> dict[str, Any]:
        """The tree of parameters, with a `jax.ShapeDtypeStruct` for each."""
        from aurora_jax.swift.parameters import parameter_shapes  # It needs this class.

        return parameter_shapes(self)

    def model(self, grid: Grid, statistics: Statistics, compute: Compute | None = None) -> "Swift":
        from aurora_jax.swift.model import Swift  # It needs this class.

        return Swift(self, grid, statistics, compute or Compute())

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`, also after a trip through JSON."""
        frozen: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
        frozen["channels"] = tuple(Channel(*pair) for pair in frozen.get("channels", _CHANNELS))
        return cls(**frozen)
