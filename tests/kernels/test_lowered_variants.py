"""Each published architecture besides 1.5 lowers for CUDA with the kernels, at its real size and grid.

Without noise there is no modulation for each token, and so no work for the AdaLN kernel.
"""

import jax
import numpy as np
import pytest

from aurora_jax.grid import Grid
from aurora_jax.model import VARIANTS, Compute
from aurora_jax.model.variants import GRID_SHAPES
from tests.kernels.test_lowered import kernel_results

# The rows that GELU takes in the three scales, in the encoder's two MLPs and in the decoder's.
QUARTER_DEGREE = ["259200x2048", "64800x4096", "16200x8192", "64800x2048", "97200x2048", "93600x2048"]
POLLUTION = ["180000x2048", "45000x4096", "11400x8192", "45000x2048", "117000x2048"]


@pytest.mark.parametrize("variant", ["finetuned", "12h", "highres", "air-pollution", "wave"])
def test_a_forecast_uses_the_kernels(hopper, variant):
    config = VARIANTS[variant]
    model = config.model(Grid.regular(*GRID_SHAPES[variant]), compute=Compute("float16", "mosaic"))
    constants = model.constants(dict.fromkeys(config.static_vars, np.zeros(model.grid.shape, np.float32)))
    weights = jax.eval_shape(model.prepare, config.parameter_shapes(), constants)
    state = jax.ShapeDtypeStruct((1, 2, len(model.inputs), *model.grid.shape), np.float32)
    shapes = kernel_results(model.step, weights, state, model.clock("2024-01-01"))
    windows, products = (1250, POLLUTION) if variant == "air-pollution" else (1800, QUARTER_DEGREE)
    assert {f"{shape}xf16" for shape in [f"{windows}x144x512", *products]} <= shapes
