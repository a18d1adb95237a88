"""Aurora's architecture as one frozen value, under the names of upstream's constructor arguments."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from aurora_jax.channels import Channel, Statistics, published_statistics
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.kernels.compute import Compute, Precision

if TYPE_CHECKING:
    from aurora_jax.model.aurora import Aurora, Params

INSOLATION = "insolation"
CALENDAR = ("tod_cos", "tod_sin", "dow_cos", "dow_sin", "doy_cos", "doy_sin")
"""The fields of `dynamic_vars`, each the same everywhere."""
LORA_MODES = ("single", "from_second", "all")
MAX_ADAPTERS = 100


@dataclasses.dataclass(frozen=True)
class Config:
    """The defaults are those of the `pretrained` model; `variants.py` has the others."""

    half_precision: ClassVar[Precision] = "float16"
    """In which it forecasts on a GPU."""

    surf_vars: tuple[str, ...] = ("2t", "10u", "10v", "msl")
    static_vars: tuple[str, ...] = ("lsm", "z", "slt")
    atmos_vars: tuple[str, ...] = ("z", "u", "v", "t", "q")
    levels: tuple[float, ...] = (50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000)
    output_only_surf_vars: tuple[str, ...] = ()
    output_only_atmos_vars: tuple[str, ...] = ()
    log_scaled_vars: tuple[str, ...] = ()
    """Surface variables that the network sees as ln(1 + x / 0.001)."""
    rollout_input_clipping: tuple[tuple[str, float | None, float | None], ...] = ()
    """(variable, least, most) in physical units, applied to what is fed back."""

    timestep_hours: float = 6
    max_history_size: int = 2
    variable_lead_time: bool = False
    use_updated_lead_time_embedding: bool = False
    stochastic: bool = False

    patch_size: int = 4
    embed_dim: int = 512
    latent_levels: int = 4
    num_heads: int = 16
    enc_depth: int = 1
    dec_depth: int = 1
    mlp_ratio: float = 4.0
    dec_mlp_ratio: float = 2.0
    perceiver_ln_eps: float = 1e-5
    stabilise_level_agg: bool = False

    window_size: tuple[int, int, int] = (2, 6, 12)
    encoder_depths: tuple[int, ...] = (6, 10, 8)
    encoder_num_heads: tuple[int, ...] = (8, 16, 32)
    decoder_depths: tuple[int, ...] = (8, 10, 6)
    decoder_num_heads: tuple[int, ...] = (32, 16, 8)
    drop_path: float = 0.0

    # LoRA: see `lora.py`. Upstream fixes the rank and alpha.
    use_lora: bool = False
    lora_mode: str = "single"
    lora_steps: int = 40
    """Adapters are off from this step of a rollout on."""
    lora_r: int = 8
    lora_alpha: float = 8

    # Options of the encoder and decoder that the air-pollution model brought.
    level_condition: tuple[float, ...] = ()
    """The levels that have patch embeddings and heads of their own, if any do."""
    dynamic_vars: bool = False
    atmos_static_vars: bool = False
    simulate_indexing_bug: bool = False
    """On levels, the embedding of the static `z` is given the atmospheric `z`."""
    separate_perceiver: tuple[str, ...] = ()
    modulation_heads: tuple[str, ...] = ()

    # Air pollution: see `pollution.py`. Upstream builds the last three into its class.
    positive_surf_vars: tuple[str, ...] = ()
    positive_atmos_vars: tuple[str, ...] = ()
    clamp_at_first_step: bool = False
    feature_combiners: bool = False
    predict_difference: tuple[tuple[str, int], ...] = ()
    """(variable, the time of the state from which its change is predicted)."""
    cap_so2: bool = False

    # Waves: see `waves.py`.
    density_channel_surf_vars: tuple[str, ...] = ()
    angle_surf_vars: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        def require(holds: object, problem: str) -> None:
            if not holds:
                raise UserError(f"Bad model configuration: {problem}.")

        per_scale = ("encoder_depths", "encoder_num_heads", "decoder_depths", "decoder_num_heads")
        counts = ("patch_size", "embed_dim", "latent_levels", "num_heads", "enc_depth", "dec_depth")
        for name in (*counts, "max_history_size", "window_size", "lora_r", *per_scale):
            value = getattr(self, name)
            values = value if isinstance(value, tuple) else (value,)
            require(values and all(isinstance(v, int) and v > 0 for v in values), f"{name} is {value}")
        for name in ("surf_vars", "static_vars", "atmos_vars", "levels", "level_condition"):
            values = getattr(self, name)
            require(len(set(values)) == len(values), f"{name} repeats an entry: {values}")
        for name, among in [
            ("output_only_surf_vars", self.surf_vars),
            ("output_only_atmos_vars", self.atmos_vars),
            ("log_scaled_vars", self.surf_vars),
            ("density_channel_surf_vars", self.surf_vars),
            ("angle_surf_vars", self.surf_vars),
        ]:
            unknown = [v for v in getattr(self, name) if v not in among]
            require(not unknown, f"{name} has {unknown}, which the model does not predict")
        twice = set(self.surf_vars) & set(self.static_vars)
        require(not twice, f"{sorted(twice)} cannot be both a surface and a static variable")
        require(self.inputs, "the model has no input variable")
        require(self.levels or not self.atmos_vars, f"{self.atmos_vars} need at least one level")
        require(all(0.01 <= p <= 1100 for p in self.levels), f"levels {self.levels} are not in hPa")
        require(self.timestep_hours > 0, f"timestep_hours is {self.timestep_hours}")
        require(0 <= self.drop_path < 1, f"drop_path is {self.drop_path}, not in [0, 1)")
        require(len(self.window_size) == 3, f"window_size is {self.window_size}, not (level, row, column)")
        require(
            len({len(getattr(self, name)) for name in per_scale}) == 1 and len(self.encoder_depths) > 1,
            f"{', '.join(per_scale)} must have one entry for each of at least two scales",
        )
        require(self.embed_dim % 4 == 0, f"embed_dim {self.embed_dim} is not a multiple of 4")
        require(
            self.embed_dim % self.num_heads == 0,
            f"num_heads {self.num_heads} does not divide embed_dim {self.embed_dim}",
        )
        for scale, pair in enumerate(zip(self.encoder_num_heads, self.decoder_num_heads[::-1], strict=True)):
            width = self.embed_dim << scale
            require(all(width % heads == 0 for heads in pair), f"{pair} heads do not divide width {width}")
        require(
            not self.atmos_vars or (self.latent_levels > 1 and self.latent_levels % self.window_size[0] == 0),
            f"latent_levels {self.latent_levels} must exceed 1 and be a multiple of {self.window_size[0]}",
        )
        require(self.lora_mode in LORA_MODES, f"lora_mode is {self.lora_mode!r}, not one of {LORA_MODES}")
        most = MAX_ADAPTERS if self.lora_mode == "all" else 2**30
        require(0 < self.lora_steps <= most, f"lora_steps is {self.lora_steps}, not from 1 to {most}")
        strangers = [level for level in self.levels if level not in (self.level_condition or self.levels)]
        require(not strangers, f"level_condition has no weights for the levels {strangers}")
        require(
            not (self.simulate_indexing_bug and "z" in self.atmos_vars)
            or (self.atmos_static_vars and "z" in self.static_vars),
            "simulate_indexing_bug needs atmos_static_vars and the static z",
        )
        read = {channel.name for channel in self.inputs}
        for name, time in self.predict_difference:
            require(
                name in read and name in self.modulation_heads and 0 <= time < self.max_history_size,
                f"predict_difference needs {name} among the inputs and modulation_heads, at time {time}",
            )

    @property
    def token_levels(self) -> int:
        """Levels of tokens in the backbone: the surface alone in a model with no atmospheric variable."""
        return self.latent_levels if self.atmos_vars else 1

    @property
    def outputs(self) -> tuple[Channel, ...]:
        """What the model predicts: surface variables, then each atmospheric variable level by level."""
        surface = [Channel(name) for name in self.surf_vars if name != INSOLATION]
        return (*surface, *(Channel(name, level) for name in self.atmos_vars for level in self.levels))

    @property
    def inputs(self) -> tuple[Channel, ...]:
        """The outputs that are also read from data and fed back, in the same order."""
        skipped = {True: self.output_only_surf_vars, False: self.output_only_atmos_vars}
        return tuple(
            channel for channel in self.outputs if channel.name not in skipped[channel.level is None]
        )

    def parts(self, channels: Iterable[Channel]) -> tuple[Channel, ...]:
        """What the network has in place of these channels. Only wave variables have parts."""

        def suffixes(channel: Channel) -> list[str]:
            name = channel.name if channel.level is None else None
            values = ["_sin", "_cos"] if name in self.angle_surf_vars else [""]
            return values + ["_density"] * (name in self.density_channel_surf_vars)

        return tuple(Channel(c.name + suffix, c.level) for c in channels for suffix in suffixes(c))

    @property
    def network_surf_vars(self) -> tuple[str, ...]:
        """The surface fields that have an embedding and a head."""
        return tuple(part.name for part in self.parts(map(Channel, self.surf_vars)))

    @property
    def depends_on_step(self) -> bool:
        """Whether a step's result depends on how many came before it."""
        clamps = self.positive_surf_vars or self.positive_atmos_vars
        return bool(self.use_lora or clamps or self.density_channel_surf_vars)

    def parameter_shapes(self) -> "Params":
        """The tree of parameters, with a `jax.ShapeDtypeStruct` for each."""
        from aurora_jax.model.aurora import parameter_shapes  # That module is built on this one.

        return parameter_shapes(self)

    def model(
        self, grid: Grid, statistics: Statistics | None = None, compute: Compute | None = None
    ) -> "Aurora":
        """This architecture on a grid, by default with the published statistics."""
        from aurora_jax.model.aurora import Aurora

        statistics = published_statistics() if statistics is None else statistics
        return Aurora(self, grid, statistics, compute or Compute())

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`, also after a trip through JSON."""

        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value

        return cls(**{name: frozen(value) for name, value in fields.items()})
