"""The fastest right way to compute on the devices that are there."""

import dataclasses
import functools
import hashlib
import tempfile
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh

from aurora_jax.caches import cache_folder
from aurora_jax.console import say
from aurora_jax.kernels import checking
from aurora_jax.kernels.compute import Compute, Kernels, Precision
from aurora_jax.model import Aurora
from aurora_jax.swift import Swift

AnyModel = TypeVar("AnyModel", Aurora, Swift)

GPU_COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
"""Autotuning takes most of the compile time, and may choose other kernels, with other bits, in each run."""

KERNELS_NEED_JAX = (0, 11, 2)


def use_compile_cache() -> None:
    """Keep compiled programs on disk, in JAX's own cache folder if the user has set one."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        folder = cache_folder("compiled")
        if _can_keep(folder):
            jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@functools.cache
def _can_keep(folder: Path) -> bool:
    """A read-only home, as on many clusters' nodes, costs time and nothing else."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        say(f"Cannot write to {folder} ({error.strerror}), so each run starts slowly. Set AURORA_JAX_CACHE.")
        return False
    return True


def jit(function: Callable, **options: Any) -> Any:
    """`jax.jit` with our compiler options. It cannot be called from inside another `jit`."""
    return jax.jit(function, compiler_options=GPU_COMPILER_OPTIONS, **options)


def default_compute(
    precision: Precision | None = None,
    mesh: Mesh | None = None,
    training: bool = False,
    half: Precision = "float16",
) -> Compute:
    """Float32 on a CPU. On a GPU, fused kernels, and bfloat16 products to train or `half` to forecast."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return Compute(precision or "float32", "xla", mesh, chunk_elements=2**22)
    precision = precision or ("bfloat16" if training else half)
    return Compute(precision, best_kernels(device, precision, training), mesh, remat=training)


def fitted_to_memory(model: AnyModel, passes: int, free_bytes: int | None = None) -> AnyModel:
    """Recompute blocks in the backward pass only if keeping their activations would not fit.

    Args:
        passes: how many forward passes a device holds at once: samples × members × steps with a gradient.
        free_bytes: what the activations may take. By default, a third of the device's memory.
    """
    if free_bytes is None:
        free_bytes = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 3 * 2**32) // 3
    remat = passes * model.activation_bytes > free_bytes
    return model.with_compute(dataclasses.replace(model.compute, remat=remat))


@functools.cache
def best_kernels(device: Any, precision: Precision, training: bool) -> Kernels:
    """Ours on a Hopper card, once they agree with their twins there; else cuDNN's attention if it can."""
    capability = str(getattr(device, "compute_capability", ""))
    if precision == "float32" or not capability.replace(".", "").isdecimal() or float(capability) < 8:
        return "xla"
    if capability != "9.0":
        say(
            f"The fused kernels are for Hopper cards (H100, H200), so this {device.device_kind} uses cuDNN's."
        )
        return "cudnn"
    if jax.__version_info__ < KERNELS_NEED_JAX:
        say(
            f"jax {jax.__version__} cannot run the fused kernels, so this is slower than it could be. "
            f"Install jax {'.'.join(map(str, KERNELS_NEED_JAX))} or later, which needs Python 3.12."
        )
        return "cudnn"
    if problem := _kernel_problem(device.device_kind, precision, training):
        say(
            f"The fused kernels failed their check, so this is slower than it could be: {problem}. "
            "Install the jax version in .ci/constraints-3.12.txt, and please report this."
        )
        return "cudnn"
    return "mosaic"


def _kernel_problem(card: str, precision: Precision, training: bool) -> str | None:
    """Check the kernels against their twins. A pass is remembered until the card, jax or they change."""
    files = sorted(resources.files("aurora_jax.kernels").iterdir(), key=lambda file: file.name)
    sources = [file.read_bytes() for file in files if file.name.endswith(".py")]
    identity = repr((card, jax.__version__, precision, training, sources))
    passed = cache_folder("kernels") / hashlib.sha256(identity.encode()).hexdigest()
    if passed.exists():
        return None
    # Enough rows that every block takes several tiles, and a last tile that is not whole.
    for name, case in checking.cases(precision, rows=128 * 300 + 8).items():
        try:
            difference = checking.disagreement(checking.with_gradient(case) if training else case, jit)
        except Exception as error:  # Pallas is experimental, and a new jax may refuse a kernel in any way.
            return f"{name} raised {type(error).__name__}: {str(error)[:200]}"
        if not difference <= checking.TOLERANCE:
            return f"{name} is {difference:.3g} roundings from its twin"
    if _can_keep(passed.parent):
        passed.touch()
    return None
