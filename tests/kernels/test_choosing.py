"""The stream's precision, and which kernels each card gets."""

import collections

import jax
import numpy as np
import pytest

from aurora_jax import runtime
from aurora_jax.kernels import checking
from aurora_jax.kernels.stream import Stream

Card = collections.namedtuple("Card", "device_kind compute_capability")


def test_a_compact_stream_keeps_fourteen_bits_of_any_float16_value():
    x = (np.geomspace(1e-3, 6e4, 20001) * np.resize([1, -1], 20001)).astype(np.float32)
    stream = jax.jit(lambda x: Stream.of(x, "float16", compact=True))(x)
    assert stream.rest.dtype.itemsize == 1
    np.testing.assert_allclose(stream.value(), x, rtol=2**-14)
    np.testing.assert_array_equal(jax.grad(lambda x: Stream.of(x, "float16", True).value().sum())(x), 1)


@pytest.mark.parametrize(
    ("card", "precision", "kernels"),
    [
        (Card("A100", "8.0"), "float16", "cudnn"),
        (Card("B200", "10.0"), "bfloat16", "cudnn"),
        (Card("T4", "7.5"), "float16", "xla"),
        (Card("MI300", "gfx942"), "float16", "xla"),
        (Card("H100", "9.0"), "float32", "xla"),
    ],
)
def test_cards_that_cannot_run_our_kernels(card, precision, kernels):
    assert runtime.best_kernels(card, precision, False) == kernels


def test_an_old_jax_is_named_as_the_cause(monkeypatch, capsys):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert runtime.best_kernels(Card("H100 with an old jax", "9.0"), "float16", False) == "cudnn"
    assert "Install jax 0.11.2 or later" in capsys.readouterr().err


@pytest.mark.parametrize(("error", "kernels"), [(0, "mosaic"), (0.01, "cudnn"), (np.nan, "cudnn")])
def test_kernels_are_trusted_only_after_agreeing_and_checked_only_once(monkeypatch, capsys, error, kernels):
    checks = []

    def cases(precision, rows):
        checks.append(precision)
        return {
            "doubling": (lambda kernels, x: x * (2 + error * (kernels == "mosaic")), (np.float16([1, 2]),))
        }

    monkeypatch.setattr(jax, "__version_info__", (0, 12, 2))
    monkeypatch.setattr(checking, "cases", cases)
    for _ in range(2):
        runtime.best_kernels.cache_clear()
        assert runtime.best_kernels(Card(f"H100 off by {error}", "9.0"), "float16", False) == kernels
    assert len(checks) == (1 if kernels == "mosaic" else 2)
    assert ("doubling" in capsys.readouterr().err) == (kernels == "cudnn")


def test_the_cpu_compiler_sums_a_broadcast_product_rightly():
    """jaxlib 0.10 does not, without the flag that importing this package sets."""
    a, b = np.random.default_rng(0).standard_normal((2, 13, 3000, 16), np.float32)
    found = jax.jit(lambda a, b: (a[None] * b).sum(-1) * 0.25)(a[0], b)
    np.testing.assert_allclose(found, (a[0] * b).sum(-1) * 0.25, atol=1e-5)
