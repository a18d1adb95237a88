"""How a model is to be computed, as opposed to what it computes."""

import dataclasses
from typing import Literal

from jax.sharding import AbstractMesh, Mesh

Precision = Literal["float32", "float16", "bfloat16"]
Kernels = Literal["xla", "cudnn", "mosaic"]


@dataclasses.dataclass(frozen=True)
class Compute:
    precision: Precision = "float32"
    """Of the operands of matrix products. Sums, statistics, logits and the residual stream are float32."""
    kernels: Kernels = "xla"
    """`xla` is the plain twins, which alone have forward-mode derivatives. `cudnn` adds its attention, and
    `mosaic` is our kernels for Hopper cards. Shapes and precisions that a kernel lacks go to its twin."""
    mesh: Mesh | AbstractMesh | None = None
    remat: bool = False
    """Recompute each block in the backward pass instead of keeping its activations."""
    chunk_elements: int = 2**28
    """The most elements in one activation of the perceivers, which take the grid a few rows at a time."""
