import os

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh


@pytest.fixture
def hopper():
    """An imagined H100 with two multiprocessors, which is enough to interpret or lower a kernel for."""
    if jax.__version_info__ < (0, 12) and not os.environ.get("REQUIRE_KERNELS"):
        pytest.skip("interpreting the kernels needs jax 0.12")
    device = AbstractDevice("NVIDIA H100 80GB HBM3", 2, "cuda")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        yield device


@pytest.fixture
def interpreter(hopper):
    from jax.experimental.pallas import mosaic_gpu

    with mosaic_gpu.force_gpu_interpret_mode():
        yield
