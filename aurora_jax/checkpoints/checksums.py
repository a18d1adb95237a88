"""A checksum for each item of a checkpoint, in an item of its own. Orbax keeps none."""

import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from aurora_jax.errors import UserError
from aurora_jax.model import Params

ITEM = "checksums"


def checksum(tree: Params) -> int:
    """The sum of the bits of all its float32 values, modulo 2³². Any one changed value changes it.

    It is the same however the arrays are split, so parts add up, and each device sums only its own shards.
    """
    leaves = jax.tree.leaves(tree)
    sums = [part.view(np.uint32).sum(dtype=np.uint32) for leaf in leaves for part in _own_parts(leaf)]
    total = np.sum(jax.device_get(sums), dtype=np.uint32)
    if not all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves):
        total = multihost_utils.process_allgather(total).sum(dtype=np.uint32)
    return int(total)


def _own_parts(array: Any) -> list[Any]:
    """This process's shards, without replicas. NumPy reads a CPU's in place, and has nothing to compile."""
    if not isinstance(array, jax.Array):
        return [array]
    shards = [shard for shard in array.addressable_shards if shard.replica_id == 0]
    return [np.asarray(shard.data) if shard.device.platform == "cpu" else shard.data for shard in shards]


def verify(checkpoint: Path, items: Mapping[str, Params]) -> None:
    """Hold what was loaded to the checkpoint's checksums, if it has any."""
    if (sums := stated(checkpoint, items)) is not None:
        whole = sums == {name: checksum(tree) for name, tree in items.items()}
    else:
        whole = all(_fits_crc32(checkpoint / f"{name}.crc32", tree) for name, tree in items.items())
    if not whole:
        raise UserError("its bytes fail their checksum")


def stated(checkpoint: Path, items: Iterable[str]) -> dict[str, int] | None:
    """None for a checkpoint of 0.2.0 or earlier."""
    from orbax.checkpoint import v1 as ocp  # Orbax takes seconds to import.

    if not (checkpoint / ITEM).is_dir():
        return None
    context = ocp.Context()
    context.pytree.loading.partial_load = True
    with context:
        return ocp.load_checkpointables(checkpoint.resolve(), {ITEM: dict.fromkeys(items, 0)})[ITEM]


def _fits_crc32(file: Path, tree: Params) -> bool:
    """A model converted by 0.2.0 has the sum of its arrays' CRC-32s instead, which needs them on the host."""
    leaves = jax.tree.leaves(tree)
    if not file.is_file() or isinstance(leaves[0], jax.Array):
        return True
    with ThreadPoolExecutor() as pool:
        found = sum(pool.map(lambda leaf: zlib.crc32(np.ascontiguousarray(leaf).data), leaves))
    return found == int(file.read_text())
