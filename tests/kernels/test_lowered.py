"""The whole model lowers for CUDA with its kernels: alone, under `grad` and `vmap`, and on a mesh."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType

from aurora_jax import mesh
from aurora_jax.grid import Grid
from aurora_jax.kernels import attention, checking
from aurora_jax.model import VARIANTS, Aurora, Compute, parameter_shapes
from aurora_jax.swift import SwiftConfig, examples, objectives

CONFIG = VARIANTS["pretrained"].replace(
    stochastic=True,
    encoder_depths=(2, 1),
    decoder_depths=(1, 1),
    encoder_num_heads=(8, 16),
    decoder_num_heads=(16, 8),
)
GRID = Grid.regular(97, 192)  # 4 × 24 × 48 = 4608 tokens in 32 windows, at the finer scale.


def kernel_results(function, *arguments):
    """The shape of each result of each kernel in the program."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    calls = [line.rsplit("->", 1)[1] for line in text.splitlines() if "custom_call @mosaic_gpu" in line]
    return {shape for call in calls for shape in re.findall(r"tensor<(\w+)>", call)}


def step_and_parameters(compute, batch):
    model = Aurora(CONFIG, GRID, compute=compute)
    constants = model.constants(dict.fromkeys(CONFIG.static_vars, np.zeros(GRID.shape)))

    def step(params, state):
        clock = model.clock(["2024-01-01"] * batch)
        return model.step(model.prepare(params, constants), state, clock, jax.random.key(0)).sum()

    state = jax.ShapeDtypeStruct((batch, 2, len(model.inputs), 96, 192), np.float32)
    return step, parameter_shapes(CONFIG), state


def test_a_forecast_uses_every_kernel(hopper):
    shapes = kernel_results(*step_and_parameters(Compute("float16", "mosaic"), batch=1))
    assert {"32x144x512xf16", "4608x2048xf16", "4608x512xf8E5M2", "1152x4096xf16"} <= shapes


def test_on_a_mesh_the_kernels_and_their_gradients_see_one_devices_share(hopper):
    devices = AbstractMesh((2, 1, 2), mesh.AXES, (AxisType.Auto,) * 3, abstract_device=hopper)
    with jax.sharding.use_abstract_mesh(devices):
        step, *arguments = step_and_parameters(Compute("bfloat16", "mosaic", devices, remat=True), batch=2)
        shapes = kernel_results(jax.grad(step), *arguments)
    assert {"16x144x512xbf16", "16x144x1536xbf16", "2304x2048xbf16", "2304x512xf32"} <= shapes
    assert not [shape for shape in shapes if shape.startswith(("32x", "64x", "4608x", "9216x"))]


@pytest.mark.parametrize("name", ["attention", "wide GELU", "gate in steps of 96", "AdaLN"])
def test_kernels_lower_under_vmap(hopper, name):
    function, (first, *others) = checking.cases("float16", 392)[name]
    shapes = kernel_results(jax.vmap(lambda x: function("mosaic", x, *others)), np.stack([first] * 3))
    assert shapes and all(shape.startswith("3x") for shape in shapes)


def test_swift_at_full_width_fuses_its_gate_and_still_has_a_tangent(hopper, monkeypatch):
    # cuDNN's attention cannot even be traced without a card.
    monkeypatch.setattr(attention, "_cudnn", attention._plain)
    model = examples.example_model(SwiftConfig(depth=2))
    constants = model.constants(dict.fromkeys(model.config.static_vars, np.zeros(model.grid.shape)))

    def loss(params, x, condition, t):
        network, twin = (
            each.network(each.prepare(params, constants), condition, [6])
            for each in (model.with_compute(Compute("bfloat16", k, remat=True)) for k in ("mosaic", "xla"))
        )
        return objectives.consistency_loss(network, x, x, t, 1.0, twin=twin).sum()

    arrays = [jax.ShapeDtypeStruct(s, np.float32) for s in [(1, 69, 128, 256), (1, 72, 128, 256), (1,)]]
    assert kernel_results(jax.grad(loss), model.config.parameter_shapes(), *arrays) == {"8192x2816xbf16"}
