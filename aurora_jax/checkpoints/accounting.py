"""Strict conversion, for any architecture: every tensor is expected, has its shape, and is finite."""

from collections.abc import Mapping

import numpy as np

from aurora_jax.checkpoints.state_dicts import listing
from aurora_jax.checkpoints.torch_files import Tensor
from aurora_jax.errors import UserError


def describe_faults(tensors: Mapping[str, Tensor], expected: Mapping[str, tuple[int, ...]]) -> str:
    """The tensors that are unknown, missing or misshapen; empty if they are exactly those expected."""
    known = {name: tensor for name, tensor in tensors.items() if name in expected}
    faults = {
        "unknown": [name for name in tensors if name not in expected],
        "missing": [name for name in expected if name not in tensors],
        "misshapen": [
            f"{name} is {tensor.shape} and not {expected[name]}"
            for name, tensor in known.items()
            if tensor.shape != expected[name]
        ],
        "not floating-point": [name for name, tensor in known.items() if tensor.dtype.kind in "iub"],
    }
    return "; ".join(f"{fault}: {listing(found)}" for fault, found in faults.items() if found)


def read_finite(tensor: Tensor, name: str) -> np.ndarray:
    """A tensor's values in float32."""
    with np.errstate(all="ignore"):
        array = tensor.read().astype(np.float32, copy=False)
    if not np.isfinite(array).all():
        raise UserError(
            f"{name} has NaN or infinite values, so every forecast would too. Use a checkpoint from before "
            "the training diverged."
        )
    return array
