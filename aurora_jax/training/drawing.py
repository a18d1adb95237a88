"""Random values for new parameters. Each depends only on the seed and its parameter's path."""

import zlib

import numpy as np


def random_kernel(path: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Normal values that keep the variance of the input."""
    values = np.random.default_rng([seed, zlib.crc32(path.encode())]).standard_normal(shape, np.float32)
    return values * float(np.prod(shape[:-1])) ** -0.5
