"""The device mesh and every sharding rule.

A mesh `DxFxS` has D data-parallel groups of F devices that share the parameters, and splits each sample's
longitudes over S devices. Samples are spread over D × F.
"""

import contextlib
import dataclasses
import importlib.util
import math
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import clear_backends
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from aurora_jax import heap
from aurora_jax.errors import UserError

AXES = DATA, FSDP, SPACE = "data", "fsdp", "space"

REPLICATED = P()
SAMPLES = P((DATA, FSDP))
"""[batch, ...] with no longitude."""
TOKENS = P((DATA, FSDP), None, None, SPACE)
"""[batch, level, row, column, feature]."""
FIELDS = P((DATA, FSDP), None, None, SPACE)
"""[batch, channel, latitude, longitude]."""
STATES = P((DATA, FSDP), None, None, None, SPACE)
"""[batch, time, channel, latitude, longitude]."""
MAPS = P(None, SPACE)
"""[row, column, feature], the same for every sample."""


@dataclasses.dataclass(frozen=True)
class MeshShape:
    data: int = 1
    fsdp: int = 1
    space: int = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `8`, `8x4` or `8x4x2`."""
        parts = re.split("[x×*]", text.lower().replace(" ", ""))
        if len(parts) > 3 or not all(part.isdecimal() and int(part) > 0 for part in parts):
            raise UserError(f"The mesh {text!r} is not DxF or DxFxS with positive numbers, such as 8x4.")
        return cls(*map(int, parts))

    @classmethod
    def of(cls, mesh: Mesh | AbstractMesh | None) -> Self:
        return cls(*mesh.axis_sizes) if mesh else cls()

    @property
    def size(self) -> int:
        return math.prod(dataclasses.astuple(self))

    @property
    def samples(self) -> int:
        """A batch must be a multiple of this."""
        return self.data * self.fsdp

    def build(self) -> Mesh:
        """The mesh on the first devices. Neighbours, which share a host, go to S and then to F."""
        devices = jax.devices()
        if self.size > len(devices):
            raise UserError(f"The mesh {self} needs {self.size} devices, but there are {len(devices)}.")
        shape = dataclasses.astuple(self)
        return Mesh(np.reshape(np.array(devices[: self.size]), shape), AXES, axis_types=(AxisType.Auto,) * 3)

    def __str__(self) -> str:
        return f"{self.data}x{self.fsdp}" + (f"x{self.space}" if self.space > 1 else "")


class Cluster(NamedTuple):
    """Explicit addresses, for processes that neither `srun` nor `mpirun` started."""

    coordinator: str
    processes: int
    process_id: int


def _connect(cluster: Cluster | None) -> int:
    """Join the job's other processes, and count them without starting the devices."""
    launched = max(int(os.environ.get(name, 1)) for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"))
    if cluster:
        jax.distributed.initialize(*cluster, cluster_detection_method="deactivate")
    elif launched > 1 and not jax.distributed.is_initialized():
        jax.distributed.initialize()
    return cluster.processes if cluster else launched


def start(shape: MeshShape | None = None, cluster: Cluster | None = None, or_virtual: bool = False) -> Mesh:
    """The mesh, by default of all the devices of all the job's processes. Call it before any other JAX work.

    A machine with no accelerator gets as many virtual devices as the mesh needs. With `or_virtual`, so does
    one with too few.
    """
    if jax.config.values["jax_platforms"] == "cpu" or not importlib.util.find_spec("jax_plugins"):
        heap.reuse_workspace()
        # Otherwise a step may begin before the last one's workspace is freed, and take as much again.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    processes = _connect(cluster)
    if shape:
        # Devices that share a few cores reach a collective far apart, and XLA would give up after a minute.
        patience = (
            f"--xla_cpu_collective_call_{kind}_timeout_seconds" for kind in ("warn_stuck", "terminate")
        )
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = " ".join(
            [flags, *(f"{flag}=3600" for flag in patience if flag not in flags)]
        )
        if jax.config.values["jax_num_cpu_devices"] < 0 and "host_platform_device_count" not in flags:
            with contextlib.suppress(RuntimeError):  # JAX has started, with the devices that it has.
                jax.config.update("jax_num_cpu_devices", -(-shape.size // processes))
    if or_virtual and shape and shape.size > jax.device_count() and jax.default_backend() != "cpu":
        jax.config.update("jax_platforms", "cpu")
        clear_backends()
    if jax.default_backend() == "cpu":
        shape = shape or MeshShape(jax.process_count())
    sharing = math.gcd(jax.device_count(), 8)  # The cards of one host, commonly.
    shape = shape or MeshShape(jax.device_count() // sharing, sharing)
    if jax.process_count() > 1 and shape.size != jax.device_count():
        raise UserError(
            f"The mesh {shape} has {shape.size} devices, but the {jax.process_count()} processes have "
            f"{jax.device_count()}. Choose a mesh that uses them all."
        )
    return shape.build()


def parameter_shardings(tree: Any, mesh: Mesh | AbstractMesh) -> Any:
    """Shardings for parameters, gradients or optimiser state: each matrix is split over F on a long axis."""

    def sharding(leaf: Any) -> NamedSharding:
        axes = [axis for axis, size in enumerate(leaf.shape) if size % mesh.shape[FSDP] == 0]
        if len(leaf.shape) < 2 or not axes:
            return NamedSharding(mesh, REPLICATED)
        return NamedSharding(mesh, P(*[None] * max(axes, key=leaf.shape.__getitem__), FSDP))

    return jax.tree.map(sharding, tree)


def split_like_parameters(tree: Any, mesh: Mesh | AbstractMesh | None) -> Any:
    """Inside `jit`: hold arrays made from parameters, and their gradients, to the parameters' rule."""
    if mesh is None or mesh.shape[FSDP] == 1:
        return tree
    return jax.lax.with_sharding_constraint(tree, parameter_shardings(tree, mesh))


def place_whole(tree: Any, shardings: Any) -> Any:
    """Put arrays on the mesh. Each process takes its own shards of a host array, and none is sent."""

    def place(array: Any, sharding: NamedSharding) -> jax.Array:
        if isinstance(array, jax.Array):
            return jax.device_put(array, sharding)
        # The copy keeps a CPU from sharing, and later overwriting, the caller's memory.
        return jax.make_array_from_callback(array.shape, sharding, lambda index: np.array(array[index]))

    return jax.tree.map(place, tree, shardings)


def own_samples(mesh: Mesh, batch: int) -> np.ndarray:
    """The positions in a batch of the samples that this process's devices work on."""
    shares = NamedSharding(mesh, SAMPLES).addressable_devices_indices_map((batch,))
    return np.unique([np.arange(batch)[share] for share in shares.values()])


def place_samples(tree: Any, specs: Any, mesh: Mesh) -> Any:
    """Put host arrays on the mesh. Of a batch, each process passes its `own_samples`, with all longitudes."""
    groups = mesh.shape[DATA] * mesh.shape[FSDP]
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    if jax.process_count() == 1:
        return jax.device_put(tree, shardings)

    def place(sharding: NamedSharding, local: np.ndarray) -> jax.Array:
        rows = len(local) * groups // len(own_samples(mesh, groups)) if sharding.spec else len(local)
        return jax.make_array_from_process_local_data(sharding, local, (rows, *local.shape[1:]))

    return jax.tree.map(place, jax.tree.broadcast(shardings, tree), tree)


def longitude_shards(mesh: Mesh | AbstractMesh | None) -> int:
    return 1 if mesh is None else mesh.shape[SPACE]


def per_device(
    function: Callable, mesh: Mesh | AbstractMesh | None, in_specs: Any, out_specs: Any
) -> Callable:
    """Run `function` on each device's own share, so that kernels see per-device shapes."""
    if mesh is None or mesh.size == 1:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def own_share(table: np.ndarray) -> jax.Array:
    """Inside `per_device`: this device's entry of a table with one entry for each longitude shard."""
    return jnp.asarray(table)[jax.lax.axis_index(SPACE) if len(table) > 1 else 0]


def move_columns(x: jax.Array, source: np.ndarray, shards: int) -> jax.Array:
    """Inside `per_device`: rearrange the columns of tokens that are split over the longitude shards.

    Column j of the whole result is column `source[j]` of the whole input, or zero where that is -1.
    Only columns that change shard are sent.
    """
    width = x.shape[3]
    source = source.reshape(shards, -1)
    owner, column = np.divmod(source, width)
    distance = np.where(source < 0, -1, (owner - np.arange(shards)[:, None]) % shards)
    pieces, position = [x], np.where(distance == 0, column, np.iinfo(np.int32).max)
    for step in range(1, shards):
        wanted = distance == step
        if not wanted.any():
            continue
        sent = np.zeros((shards, wanted.sum(1).max()), int)
        start = sum(piece.shape[3] for piece in pieces)
        for receiver, mask in enumerate(wanted):
            sent[(receiver + step) % shards, : mask.sum()] = column[receiver, mask]
            position[receiver, mask] = start + np.arange(mask.sum())
        routes = [((receiver + step) % shards, receiver) for receiver in range(shards)]
        pieces.append(jax.lax.ppermute(jnp.take(x, own_share(sent), 3, mode="clip"), SPACE, routes))
    return jnp.take(jnp.concatenate(pieces, 3), own_share(position), 3, mode="fill", fill_value=0)
