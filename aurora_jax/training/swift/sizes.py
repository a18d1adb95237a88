"""Swift models to train from scratch: an architecture that fits the data, and settings that suit its size."""

import math
from collections.abc import Sequence
from typing import Any

from aurora_jax.channels import Channel
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.swift import SwiftConfig
from aurora_jax.training import design
from aurora_jax.training.settings import Settings
from aurora_jax.training.stages import Stage

SIZES = {
    "tiny": SwiftConfig(embed_dim=96, depth=4, num_heads=4, mlp_dim=192, window_size=(8, 8)),
    "small": SwiftConfig(embed_dim=384, depth=8, num_heads=6, mlp_dim=1024, window_size=(8, 8)),
    "full": SwiftConfig(),
}
_ADJUSTABLE = (
    *("grid_shape", "patch_size", "window_size", "shift_size", "embed_dim", "depth", "num_heads", "mlp_dim"),
    "learned_weighting",
)
_MOST_TOKENS = {"tiny": 1024, "small": 4096, "full": math.inf}
"""On a finer grid the patches grow, as far as a token can hold them."""

_STEPS_AND_BATCH = {"tiny": (4000, 4), "small": (20_000, 16)}
_RATES = {"tiny": 4e-3, "small": 1e-3}


def suited_settings(size: str, stage: Stage, fresh: bool, steps: int | None) -> dict[str, Any]:
    """The full size keeps the authors' settings, which are for a model that starts from scratch too."""
    if size == "full":
        return {}
    (usual, batch), rate = _STEPS_AND_BATCH[size], _RATES[size]
    settings: dict[str, Any] = {}
    if stage.objective == "crps":
        usual, batch, rate = usual // 8, batch // 2, rate / (1 if fresh else 10)
        settings = {"scored": "state"}
    elif not fresh:
        usual, rate = usual // 4, rate / 3
    elif stage.objective == "consistency":
        # Until its tangent comes in, the loss is nearly TrigFlow's, which learns faster. Scaled to the run.
        settings = {"tangent_warmup": stage.settings.samples * 9 // 10}
    return settings | {
        "samples": usual * batch,
        "steps": usual,
        "batch": batch,
        "rate": rate,
        "schedule": "cosine",
        "muon": True,
        "muon_rate": None,
        "weight_decay": 0.01,
        "clip_norm": 1.0,
        "turn": 0.9,
        "state_noise": 0.3,
        # Each of a diffusion model's samples costs 39 evaluations.
        "validation_samples": 4 if stage.objective == "trigflow" else 16,
    }


def grid_for(settings: Settings, data: Grid) -> Grid:
    """The data's, or a global one of the `grid_shape` asked for, whose cells span from pole to pole."""
    shape = design.architecture_changes(settings, _ADJUSTABLE).get("grid_shape", data.shape)
    if not (
        isinstance(shape, tuple) and len(shape) == 2 and all(isinstance(n, int) and n > 0 for n in shape)
    ):
        raise UserError(f"--architecture grid_shape is {shape}. Give rows and columns, such as 128,256.")
    if shape in (data.shape, (data.shape[0] - 1, data.shape[1])):
        return data
    if settings.data and not settings.regrid:
        raise UserError(f"The data is on {data}, not on {shape}. Pass --regrid conservative.")
    return centred_grid(*shape)


def centred_grid(rows: int, columns: int) -> Grid:
    latitudes = [90 - (row + 0.5) * 180 / rows for row in range(rows)]
    return Grid.of(latitudes, [column * 360 / columns for column in range(columns)])


def fitted(
    settings: Settings, channels: Sequence[Channel], forcings: Sequence[str], grid: Grid
) -> SwiftConfig:
    """Choose the patch, the width and the window, and then apply `--architecture`."""
    base, changes = SIZES[str(settings.size)], design.architecture_changes(settings, _ADJUSTABLE)
    changes.pop("grid_shape", None)
    for name, value in changes.items():
        if name in ("patch_size", "embed_dim", "num_heads") and not (isinstance(value, int) and value > 0):
            raise UserError(f"--architecture {name} is {value}. It must be a whole number above 0.")

    def needs(patch: int) -> int:
        """The noise reaches the output only through the tokens, which must also hold the state."""
        return 2 * len(channels) * patch**2

    def tokens(patch: int) -> float:
        return max(math.prod(grid.shape) / patch**2, _MOST_TOKENS[str(settings.size)])

    held = [n for n in range(2, 9) if n == 2 or needs(n) <= changes.get("embed_dim", base.embed_dim)]
    patch = changes.get("patch_size") or design.covering_patch(grid, sorted(held, key=tokens))
    shape = grid.cropped(patch).shape
    window = changes.get("window_size") or tuple(
        _nearest_divisor(cells // patch, usual) for cells, usual in zip(shape, base.window_size, strict=True)
    )
    unit = 8 * changes.get("num_heads", base.num_heads)
    width = changes.get("embed_dim") or max(base.embed_dim, math.ceil(needs(patch) / unit) * unit)
    chosen = {
        "channels": tuple(channels),
        "forcings": tuple(forcings),
        "grid_shape": shape,
        "patch_size": patch,
        "window_size": window,
        "shift_size": tuple(size // 2 for size in window) if isinstance(window, tuple) else (),
        "embed_dim": width,
        "mlp_dim": base.mlp_dim * width // base.embed_dim,
    }
    return design.changed(base, chosen | changes)


def _nearest_divisor(count: int, wanted: int) -> int:
    """A window of one token would see no neighbour."""
    divisors = [n for n in range(2, count + 1) if count % n == 0]
    return min(divisors, key=lambda n: abs(math.log(n / wanted)), default=1)
