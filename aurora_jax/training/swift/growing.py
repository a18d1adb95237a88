"""Giving a trained Swift more fields or adapters, without changing its forecasts of the old ones."""

from collections.abc import Sequence

import numpy as np
from flax.traverse_util import unflatten_dict

from aurora_jax.channels import Statistics
from aurora_jax.model import Params
from aurora_jax.swift import SwiftConfig
from aurora_jax.training.drawing import random_kernel
from aurora_jax.training.groups import by_path

_EMBED, _HEAD = "patch_embed/kernel", "head/kernel"


def grow(params: Params, old: SwiftConfig, new: SwiftConfig, statistics: Statistics, seed: int = 0) -> Params:
    """New inputs and adapters start with no influence. New channels and forcings come after the old."""
    before, after = by_path(params), {}
    for path, leaf in by_path(new.parameter_shapes()).items():
        first_factor = path.endswith("_A/kernel")
        after[path] = (
            random_kernel(path, leaf.shape, seed) if first_factor else np.zeros(leaf.shape, np.float32)
        )
        if path == _EMBED:
            kept = [_inputs(new).index(field) for field in _inputs(old)]
            by_cell = new.patch_size**2, -1, new.embed_dim
            after[path].reshape(by_cell)[:, kept] = before[path].reshape(by_cell)
        elif path in before:  # The head has its channels slowest, so its new columns come last too.
            after[path][tuple(map(slice, before[path].shape))] = before[path]
    return unflatten_dict(after, sep="/")


def renewed(old: SwiftConfig, new: SwiftConfig) -> list[str]:
    """New fields have no parameters of their own, only rows and columns in these."""
    return [_EMBED] * (_inputs(old) != _inputs(new)) + [_HEAD] * (old.channels != new.channels)


def _inputs(config: SwiftConfig) -> Sequence[object]:
    return [*(("noisy", channel) for channel in config.channels), *config.channels, *config.forcings]
