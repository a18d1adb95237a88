"""Each kernel, run by Pallas's interpreter, against its twin."""

import jax
import numpy as np
import pytest
from scipy import special

from aurora_jax.kernels import checking
from aurora_jax.kernels.attention import window_attention
from aurora_jax.kernels.linear import Affine
from aurora_jax.kernels.norm import add_adaptive_norm
from aurora_jax.kernels.stream import Stream

ROWS = 392  # Three tiles and a bit.
NAMES = list(checking.cases("float16", ROWS))


@pytest.mark.parametrize("name", NAMES)
def test_values_in_float16(interpreter, name):
    assert 0 < checking.disagreement(checking.cases("float16", ROWS)[name]) < 2


@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients_in_bfloat16(interpreter, name):
    assert 0 < checking.disagreement(checking.with_gradient(checking.cases("bfloat16", ROWS)[name])) < 2


def test_attention_without_a_mask_on_short_windows_with_huge_logits(interpreter):
    qkv = 20 * np.random.default_rng(0).standard_normal((1, 2, 96, 192)).astype(np.float16)
    assert checking.disagreement((lambda kernels, qkv: window_attention(qkv, None, 1, kernels), (qkv,))) < 2


def test_adaln_carries_the_remainder_through(interpreter):
    x, y, context, layer = checking.cases("float16", ROWS)["AdaLN"][1]
    nothing = Affine(0 * layer.kernel, 0 * layer.bias)
    carried = jax.jit(
        lambda x: add_adaptive_norm(Stream.of(x, "float16", True), y, context, nothing, "mosaic")
    )(x)
    np.testing.assert_allclose(carried.value(), x, rtol=2**-14, atol=1e-5)


def test_the_kernels_gelu_is_the_exact_one(hopper):
    from aurora_jax.kernels import linear_hopper

    x = np.concatenate([np.linspace(-12, 12, 10001), [-6e4, -300, 300, 6e4]]).astype(np.float32)
    np.testing.assert_allclose(linear_hopper.gelu(x), x * special.ndtr(x), atol=3e-5, rtol=1e-6)
