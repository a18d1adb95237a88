"""A made-up Swift, for comparisons and timings where the real one is not at hand."""

import jax
import numpy as np

from aurora_jax.channels import Channel
from aurora_jax.grid import Grid
from aurora_jax.swift.config import SOLAR, SwiftConfig
from aurora_jax.swift.model import Swift, residual_key
from aurora_jax.swift.parameters import Params


def example_model(config: SwiftConfig) -> Swift:
    """On a global grid without poles. Fields are already normalised, and change as the root of the step."""
    rows, columns = config.grid_shape
    grid = Grid.of(90 - (np.arange(rows) + 0.5) * 180 / rows, np.arange(columns) * 360 / columns)
    statistics = {channel.key: (0.0, 1.0) for channel in (*config.channels, *map(Channel, config.forcings))}
    for hours in config.step_hours:
        statistics |= {residual_key(channel, hours): (0.0, 0.1 * hours**0.5) for channel in config.channels}
    return Swift(config, grid, statistics | {SOLAR: (1.1e6, 1.4e6)})


def random_parameters(config: SwiftConfig, seed: int = 0) -> Params:
    """Parameters of which none is zero or one, so that every layer matters."""
    random = np.random.default_rng(seed)

    def draw(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        name = jax.tree_util.keystr(path[-1:], simple=True)
        spread = 0.5 * leaf.shape[0] ** -0.5 if name == "kernel" else 0.1
        return spread * random.standard_normal(leaf.shape, np.float32) + name.endswith("scale")

    return jax.tree.map_with_path(draw, config.parameter_shapes())
