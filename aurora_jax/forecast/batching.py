"""How many members or starts the devices take at once."""

import math
import numbers

import jax

from aurora_jax import mesh
from aurora_jax.errors import UserError
from aurora_jax.forecast.interface import Model
from aurora_jax.swift import Swift

MOST_AT_ONCE = 12
"""Of Swift's members on one accelerator: an H100 is busy by then. One of Aurora's keeps it busy alone."""


def sample_shards(model: Model) -> int:
    """The number of groups of devices that have samples of their own."""
    return mesh.MeshShape.of(model.compute.mesh).samples


def batch_size(model: Model, runs: int, asked: int | None) -> int:
    """The batch of all devices together, for `runs` that may share batches.

    All batches have one size, so that one program serves. They are evened out, since a short one costs as
    much as a full one: 50 members go ten at a time, not twelve.
    """
    if asked is not None and (not isinstance(asked, numbers.Integral) or asked < 1):
        raise UserError(f"--batch must be a whole number of at least 1, not {asked!r}.")
    shards = sample_shards(model)
    each = math.ceil(runs / shards)
    return shards * math.ceil(each / math.ceil(each / (asked or _most_at_once(model))))


def _device_bytes() -> int | None:
    """None on a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def _most_at_once(model: Model) -> int:
    memory = _device_bytes()
    if memory is None or not isinstance(model, Swift):
        return 1
    # A forecast holds one block's activations at a time. Half is left for the weights and the frames.
    return min(max(memory // 2 // (model.activation_bytes // model.config.depth), 1), MOST_AT_ONCE)
