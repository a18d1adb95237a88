"""Aurora: pure functions of arrays, which know nothing of files."""

from aurora_jax.kernels.compute import Compute
from aurora_jax.model.aurora import Aurora, Clock, Params, Weights, init_parameters, parameter_shapes
from aurora_jax.model.config import Config
from aurora_jax.model.encoder import Constants
from aurora_jax.model.variants import VARIANTS

__all__ = [
    "VARIANTS",
    "Aurora",
    "Clock",
    "Compute",
    "Config",
    "Constants",
    "Params",
    "Weights",
    "init_parameters",
    "parameter_shapes",
]
