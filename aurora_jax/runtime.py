"""The fastest right way to compute on the devices that are there."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from aurora_jax.caches import cache_folder
from aurora_jax.kernels.compute import Compute, Precision


def use_compile_cache() -> None:
    """Keep compiled programs on disk, in JAX's own cache folder if the user has set one."""
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


GPU_COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
"""Autotuning takes most of the compile time, and may choose other kernels, with other bits, in each run."""


def jit(function: Callable, **options: Any) -> Any:
    """`jax.jit` with our compiler options. It cannot be called from inside another `jit`."""
    return jax.jit(function, compiler_options=GPU_COMPILER_OPTIONS, **options)


def default_compute(
    precision: Precision | None = None, mesh: Mesh | None = None, training: bool = False
) -> Compute:
    """Float32 on a CPU. On a GPU, float16 products to forecast and bfloat16 to train, with fused kernels."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return Compute(precision or "float32", "xla", mesh, chunk_elements=2**22)
    return Compute(precision or ("bfloat16" if training else "float16"), "xla", mesh, remat=training)
