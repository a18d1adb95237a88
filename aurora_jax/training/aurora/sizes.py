"""Aurora models to train from scratch: an architecture that fits the data, and settings for its size."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from aurora_jax.channels import Channel
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.model import Config
from aurora_jax.model.config import INSOLATION
from aurora_jax.model.variants import PRETRAINED, SMALL
from aurora_jax.training import design
from aurora_jax.training.aurora import growing
from aurora_jax.training.settings import Settings
from aurora_jax.training.stages import Stage

TINY = PRETRAINED.replace(
    embed_dim=64,
    num_heads=2,
    mlp_ratio=2.0,
    dec_mlp_ratio=1.0,
    encoder_depths=(2, 2),
    encoder_num_heads=(4, 8),
    decoder_depths=(2, 2),
    decoder_num_heads=(8, 4),
)

SIZES = {"tiny": TINY, "small": SMALL, "full": PRETRAINED}

OF_THE_DATA = ("_vars", "_clipping")
"""How the names end of a configuration's entries about its variables."""

_ADJUSTABLE = (
    *("timestep", "max_history", "use_updated", "patch", "embed", "latent", "num_heads", "enc", "dec", "mlp"),
    *("perceiver", "stabilise", "window"),
)
"""How the names begin of those that `--architecture` may set."""

_RATES = {"tiny": 4e-3, "small": 1e-3, "full": 5e-4}
_STEPS_AND_BATCH = {"tiny": (4000, 2), "small": (20_000, 8)}
"""Of a first stage. One that takes more passes through the model for a sample takes fewer steps."""
_LINEAR_NORMS = 100.0
"""The perceivers' epsilon. So large a one keeps a patch's amplitude, which normalising would discard."""


def suited_settings(size: str, stage: Stage, fresh: bool, steps: int | None) -> dict[str, Any]:
    """What replaces the paper's settings, for a new model or for one that an earlier stage made from scratch.

    The paper's are for refining a billion parameters that already forecast well.
    """
    paper = stage.settings
    usual, batch = paper.total_steps, paper.batch
    if size in _STEPS_AND_BATCH:
        usual, batch = _STEPS_AND_BATCH[size]
        usual //= paper.rollout * paper.members * (1 if fresh else 2)
    rate = _RATES[size] / (1 if fresh else 10 if paper.rollout > 1 else 3)
    # A very short run has no time to recover from what a high rate shakes loose.
    rate *= min(1, (steps or usual) / min(usual / 4, 1000)) ** 0.5
    return {
        "samples": usual * batch,
        "batch": batch,
        "rate": rate,
        "schedule": "cosine",
        "special": ("fitted", "modulations"),
        "special_rate": rate / 4,
        "freeze": ("calendar", "area"),
        "muon": size != "full",
        "clip_norm": 1.0,
        "drop_path": 0.0,
        "turn": 0.5,
        "spread_weight": 1.12 if paper.stop_gradient and not fresh else 1.0,
        "balance": True,
        "area_weighted": True,
        "favoured_leads": (6,),
        "favour": 50.0,
    } | ({"steps": usual} if size in _STEPS_AND_BATCH else {})


def with_fields(
    config: Config, channels: Sequence[Channel], static: Sequence[str], unread: Sequence[str]
) -> Config:
    """Aurora's variables share their levels. Fields that do not fit become surface ones, like `t_850`."""
    levels: dict[str, set[float]] = {}
    for name, level in channels:
        if level is not None:
            levels.setdefault(name, set()).add(level)

    def having(shared: set[float]) -> list[str]:
        return [name for name, found in levels.items() if shared <= found]

    shared = max(levels.values(), key=lambda shared: len(shared) * len(having(shared)), default=set())
    atmosphere = having(shared)
    surface = [c.key for c in channels if not (c.name in atmosphere and c.level in shared)]
    # A configuration needs an input at every stage of its making.
    seeded = config.replace(
        surf_vars=("",), static_vars=(), atmos_vars=tuple(atmosphere), levels=tuple(sorted(shared))
    )
    grown = growing.with_variables(
        seeded, [*surface, INSOLATION], (), static, [name for name in unread if name not in atmosphere]
    )
    return grown.replace(
        surf_vars=tuple(filter(None, grown.surf_vars)),
        output_only_atmos_vars=tuple(name for name in atmosphere if name in unread),
    )


def fitted(config: Config, grid: Grid, times: np.ndarray, settings: Settings) -> Config:
    """Choose the patch, the window and the time step, and then apply `--architecture`."""
    known = [name for name in vars(TINY) if name.startswith(_ADJUSTABLE)]
    changes = design.architecture_changes(settings, known)
    tiny = settings.size == "tiny"
    config = config.replace(
        patch_size=changes.get("patch_size") or _patch_size(grid, tiny),
        timestep_hours=design.timestep_hours(times),
        perceiver_ln_eps=_LINEAR_NORMS,
        variable_lead_time=True,
        use_updated_lead_time_embedding=True,
    )
    if tiny:
        levels = changes.get("latent_levels") or min(len(config.levels), 3) + 1
        rows, columns = (n // config.patch_size for n in grid.shape)
        window = levels, _least_padding(rows, (3, 4, 5)), _least_padding(columns, (6, 8, 5, 4))
        config = config.replace(latent_levels=levels, window_size=window)
    config = design.changed(config, changes)
    if config.embed_dim < max(16, config.num_heads * config.token_levels, 2 * config.token_levels):
        raise UserError(f"embed_dim {config.embed_dim} is too small for these heads and levels. Raise it.")
    return config


def _patch_size(grid: Grid, tiny: bool) -> int:
    """Aurora's 4 where it covers the grid. On a fine grid, a tiny model takes as much as a token holds."""
    fine = tiny and math.prod(grid.shape) > 2**15
    return design.covering_patch(grid, (6, 5, 4, 3, 2) if fine else (4, 3, 5, 6, 2))


def _least_padding(tokens: int, sizes: Sequence[int]) -> int:
    def padded(size: int) -> int:
        return sum(math.ceil(n / size) * min(size, n) for n in (tokens, math.ceil(tokens / 2)))

    return min(sizes, key=padded)
