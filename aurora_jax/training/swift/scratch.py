"""First parameters for a small Swift, which has few steps in which to learn.

With the authors' initial values each block adds a vector five times as long as the embedded patch, and
attention, which has no relative positions, must find a token's neighbours in a table of random vectors. Here
the blocks start quiet, the state's patches are whitened, and each head starts by looking to one side.
"""

import re
from collections.abc import Sequence

import numpy as np
from flax.traverse_util import unflatten_dict

from aurora_jax.model import Params
from aurora_jax.swift import SwiftConfig
from aurora_jax.training.drawing import random_kernel
from aurora_jax.training.groups import by_path
from aurora_jax.training.samples import Sample

_ZERO = re.compile(r".*/bias|head/.*|logvar_embed/.*|.*/modulation\d/.*|.*_B/kernel")
_BRANCH_GAIN = 0.3
_NOISE_FLOOR = 0.01
"""Added to each component's variance, so that whitening does not blow up what is mere rounding."""
_MOST_PATCHES = 50_000
_SIDES = ((0, 1), (0, -1), (1, 0), (-1, 0))


def first_parameters(config: SwiftConfig, some: Sequence[Sample], seed: int) -> Params:
    params = {}
    for path, leaf in by_path(config.parameter_shapes()).items():
        if _ZERO.fullmatch(path):
            params[path] = np.zeros(leaf.shape)
        elif path.endswith("scale"):
            params[path] = np.full(leaf.shape, np.log(10) if "logit" in path else _BRANCH_GAIN)
        else:
            params[path] = random_kernel(path, leaf.shape, seed)

    width, count, cells = config.embed_dim, len(config.channels), config.patch_size**2
    angles = _angles(config)
    directions = np.linalg.qr(random_kernel("directions", (width, width), seed))[0]
    waves = min(2 * angles.shape[-1], width // config.num_heads, width // 4)
    place, other = directions[:waves], directions[waves:]
    params["pos_embed"] = 2 * _waves(angles)[..., :waves] @ place

    # Rows run by cell, and within a cell over the noisy residual, the state and the forcings.
    kernel = (0.3 * params["patch_embed/kernel"] @ other.T @ other).reshape(cells, -1, width)
    rows = other[np.arange(2 * cells * count) % len(other)].reshape(2, cells * count, width)
    kernel[:, :count] = rows[0].reshape(cells, count, width)
    kernel[:, count : 2 * count] = (_whitening(config, some) @ rows[1]).reshape(cells, count, width)
    params["patch_embed/kernel"] = kernel.reshape(-1, width)

    for block in range(config.depth):
        qkv = params[f"blocks_{block}/qkv/kernel"].reshape(width, config.num_heads, 3, -1)
        qkv[:, :, :2] *= 0.2
        for head in range(config.num_heads):
            shift = angles[tuple(np.mod(_SIDES[head % len(_SIDES)], config.token_grid))]
            qkv[:, head, 0, :waves] += place.T @ _rotation(shift)[:waves, :waves]
            qkv[:, head, 1, :waves] += place.T
    return unflatten_dict({path: np.asarray(leaf, np.float32) for path, leaf in params.items()}, sep="/")


def _angles(config: SwiftConfig) -> np.ndarray:
    """[row, column, wave]: phases of waves about 4 and 12 tokens long, which close round the globe."""
    places = np.indices(config.token_grid)
    phases = [
        2 * np.pi * place * max(round(count / length), 1) / count
        for length in (4, 12)
        for place, count in zip(places, config.token_grid, strict=True)
    ]
    return np.stack([*phases, np.pi * places[0] / config.token_grid[0]], -1)


def _waves(angles: np.ndarray) -> np.ndarray:
    return np.stack([np.cos(angles), np.sin(angles)], -1).reshape(*angles.shape[:-1], -1)


def _rotation(shift: np.ndarray) -> np.ndarray:
    """The matrix that takes `_waves(angles)` to `_waves(angles + shift)`."""
    quarter_turn = np.array([[0, 1], [-1, 0]])
    return np.kron(np.diag(np.cos(shift)), np.eye(2)) + np.kron(np.diag(np.sin(shift)), quarter_turn)


def _whitening(config: SwiftConfig, some: Sequence[Sample]) -> np.ndarray:
    """The matrix that decorrelates a patch of the state. Like the network, it has the south first."""
    (rows, columns), size = config.token_grid, config.patch_size
    random, patches = np.random.default_rng(0), []
    for sample in some:
        fields = sample.state[0, :, ::-1].reshape(-1, rows, size, columns, size)
        whole = fields.transpose(1, 3, 2, 4, 0).reshape(rows * columns, -1)
        patches.append(random.permutation(whole)[: _MOST_PATCHES // len(some)])
    x = np.concatenate(patches).astype(float)
    variances, components = np.linalg.eigh(x.T @ x / len(x))
    return components / np.sqrt(variances + _NOISE_FLOOR)
