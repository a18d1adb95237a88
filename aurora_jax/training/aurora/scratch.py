"""First parameters for training from scratch, fitted so that the first forecast is already a linear one.

Aurora predicts the next state, not the change, so random weights spend most of a short run learning to copy
their input. Here each patch is embedded as its whitened principal components, the perceivers and the blocks
hand those on unchanged, and the heads are the least-squares fit of the next state to them.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from aurora_jax.model import Aurora, Params, features, waves
from aurora_jax.model.config import INSOLATION
from aurora_jax.model.encoder import patchify
from aurora_jax.training.aurora.growing import average_of_four
from aurora_jax.training.drawing import random_kernel
from aurora_jax.training.samples import Sample

_ZERO = re.compile(
    r".*/(bias|surf_level_encoding|blocks_\d+/norm\d/kernel|(surf_norm|norm2_\d+|norm1_[1-9]\d*)/scale)"
    r"|encoder/(absolute_time|lead_time|scale)_embed/.*|decoder/\w+_heads_.*"
)
_MOST_PATCHES = 50_000
_NOISE_FLOOR = 0.01
"""Added to each component's variance, so that whitening does not blow up what is mere rounding."""
_TAG, _NOISE = 2.0, 0.3
"""The length of the vector that marks a level, and the first size of the noise beside the lead's context."""

Flat = dict[str, np.ndarray]


class Directions(NamedTuple):
    """Orthonormal rows that divide a token's features among their uses. Each has mean zero."""

    weather: np.ndarray
    levels: np.ndarray
    other: np.ndarray  # for the place, the static fields and the sun


def first_parameters(model: Aurora, some: Sequence[Sample], seed: int) -> Params:
    """`some` are a few samples at the model's own lead time."""
    c = model.config
    params: Flat = {}
    for path, leaf in flatten_dict(c.parameter_shapes(), sep="/").items():
        if _ZERO.fullmatch(path) or path.endswith("/scale"):
            params[path] = np.full(leaf.shape, not _ZERO.fullmatch(path), np.float32)
        elif "context_down_layers" in path:
            params[path] = average_of_four(c.embed_dim)
        else:
            quiet = _NOISE if "noise_mlp_1" in path else 0.3 if "/lin2/" in path else 1
            params[path] = random_kernel(path, leaf.shape, seed) * quiet

    square = random_kernel("directions", (c.embed_dim, c.embed_dim), seed).astype(float)
    square[:, 0] = 1
    rows = np.linalg.qr(square)[0].T[1:]
    count, spare = c.token_levels - 1, c.embed_dim // 4
    directions = Directions(rows[count + spare :], rows[:count], rows[count : count + spare])

    for name in (*c.static_vars, *[INSOLATION] * (INSOLATION in c.surf_vars)):
        path = f"encoder/surf_token_embeds/kernel_{name}"
        params[path] = params[path] @ directions.other.T @ directions.other
    params["encoder/pos_embed/kernel"] = _place_kernel(model, directions.other)
    for kind, levels in ("surf", [[None]]), ("atmos", _level_groups(model)):
        params |= _linear_forecast(model, some, kind, levels, directions.weather)
    if c.atmos_vars:
        params |= _transparent_perceivers(model, directions.levels)
    return unflatten_dict({path: np.asarray(leaf, np.float32) for path, leaf in params.items()}, sep="/")


def _level_groups(model: Aurora) -> list[list]:
    """The pressure levels that each latent level starts as the mean of."""
    levels, count = sorted(model.config.levels), model.config.token_levels - 1
    parts = np.array_split(np.arange(len(levels)), count) if count else []
    return [[levels[index] for index in part] for part in parts if len(part)]


def _linear_forecast(
    model: Aurora, some: Sequence[Sample], kind: str, groups: list[list], weather: np.ndarray
) -> Flat:
    """The patch embeddings and the heads of the surface or of the atmosphere."""
    c = model.config
    inputs, outputs = (
        list(dict.fromkeys(name for name, level in channels if (level is None) == (kind == "surf")))
        for channels in (c.parts(model.inputs), model.scored)
    )
    if not inputs:
        return {}
    levels = [level for group in groups for level in group]
    positions = model.token_shape[1] * model.token_shape[2]
    count = min(max(_MOST_PATCHES // (len(some) * len(levels)), 1), positions)

    def patches(fields: Sequence[np.ndarray], channels: Sequence, names: list[str]) -> np.ndarray:
        """[level, patch, (time, variable, cell)], from the same random places at every call."""
        where = np.array([[channels.index((name, level)) for level in levels] for name in names])
        random, chosen = np.random.default_rng(0), []
        for field in fields:
            whole = patchify(field[:, where][None], c.patch_size)  # type: ignore[arg-type]
            chosen.append(whole.reshape(len(levels), positions, -1)[:, random.permutation(positions)[:count]])
        return np.concatenate(chosen, 1).astype(float)

    states = [np.asarray(waves.split(jnp.asarray(s.state), model.inputs, c, absent=0)) for s in some]
    x = patches(states, c.parts(model.inputs), inputs)
    x = np.stack([x[[levels.index(level) for level in group]].mean(0) for group in groups for _ in group])
    x = x.reshape(-1, x.shape[-1])
    variances, components = (
        part[..., ::-1][..., : len(weather)] for part in np.linalg.eigh(x.T @ x / len(x))
    )
    whiten, weather = components / np.sqrt(variances + _NOISE_FLOOR), weather[: len(variances)]
    kernels = (whiten @ weather).reshape(c.max_history_size, len(inputs), c.patch_size, c.patch_size, -1)
    params = {f"encoder/{kind}_token_embeds/kernel_{name}": kernels[:, i] for i, name in enumerate(inputs)}

    x = x @ whiten
    targets = [np.asarray(model.to_scored(jnp.asarray(sample.targets[:1]))) for sample in some]
    for name in outputs:
        y = patches(targets, model.scored, [name]).reshape(len(x), -1)
        known = np.isfinite(y).all(1)
        params[f"decoder/{kind}_heads_{name}/kernel"] = _on_skip(_ridge(x[known], y[known]).T @ weather).T
    return params


def _transparent_perceivers(model: Aurora, tags: np.ndarray) -> Flat:
    """Each level attends to the one with its tag, and copies it.

    That is linear because `sizes.py` gives the perceivers' norms an epsilon far above their variance.
    """
    c, groups = model.config, _level_groups(model)
    params: Flat = {}
    own = tags[[next(i for i, group in enumerate(groups) if level in group) for level in c.levels]]
    for side, name, basis, marks in [
        ("encoder", "level_agg", tags, own),
        ("decoder", "level_decoder", _on_skip(tags), _on_skip(own)),
    ]:
        width = basis.shape[1]
        size = width // c.num_heads
        to_heads = basis.T @ np.tile(np.eye(len(tags), size), c.num_heads) * (1.5 * size**0.25)
        levels = features.fourier(c.levels, width, features.LEVEL_HPA)
        params |= {
            f"{side}/atmos_levels_embed/kernel": _ridge(levels, _TAG * marks),
            f"{side}/{name}/to_q_0/kernel": to_heads,
            f"{side}/{name}/to_kv_0/kernel": np.concatenate([to_heads, np.eye(width)], 1),
            f"{side}/{name}/to_out_0/kernel": np.eye(width),
            f"{side}/{name}/norm1_0/scale": np.full(width, np.sqrt(c.perceiver_ln_eps + 1)),
            f"{side}/{name}/norm2_0/scale": np.full(width, 0.1 * np.sqrt(c.perceiver_ln_eps + 1)),
        }
    return params | {"encoder/atmos_latents": _TAG * tags}


def _place_kernel(model: Aurora, other: np.ndarray) -> np.ndarray:
    """Waves a few patches long. Attention has no other way to tell which neighbour is which."""
    c, rows = model.config, model.token_shape[1]
    place = features.place_features(model.grid, c.patch_size, c.embed_dim)
    halves, used = [], 0
    for given, lengths in (place.latitude, (4, 8, 2 * rows)), (place.longitude, (4, 12)):
        phases = 2 * np.pi * np.arange(len(given))[:, None] / np.array(lengths)
        waves = np.concatenate([np.sin(phases), np.cos(phases)], 1)
        halves.append(1.5 * _ridge(given, waves) @ other[(used + np.arange(waves.shape[1])) % len(other)])
        used += waves.shape[1]
    return np.concatenate(halves)


def _on_skip(rows: np.ndarray) -> np.ndarray:
    """The backbone's output is its last tokens, then those of its first stage."""
    return np.concatenate([np.zeros_like(rows), rows], 1)


def _ridge(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    x = x.astype(float)
    return np.linalg.solve(x.T @ x + 0.01 * np.eye(x.shape[1]), x.T @ y)
