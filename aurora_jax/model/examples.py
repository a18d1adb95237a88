"""Made-up parameters and inputs, for comparisons and timings where the real ones are not at hand."""

import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from aurora_jax.channels import Channel
from aurora_jax.model.aurora import Aurora, Params, parameter_shapes
from aurora_jax.model.config import Config


def random_parameters(config: Config, seed: int = 0, gain: float = 1.0) -> Params:
    """Parameters of which none is zero or one, so that every layer matters.

    Each depends only on the seed and its own name. A larger `gain` makes logits and activations larger.
    """
    shapes = flatten_dict(parameter_shapes(config))

    def draw(path: tuple[str, ...]) -> np.ndarray:
        shape = shapes[path].shape
        if not path[-1].startswith("kernel"):
            spread = 0.1
        elif path[-2] in ("norm1", "norm2") or "_heads_" in path[-2] or path[-2].endswith("token_embeds"):
            spread = 0.4 * float(np.prod(shape[:-1])) ** -0.5  # Small, so that a rollout stays tame.
        elif "token_embeds_at_" in path[-2] or (path[-2].startswith("lora_") and path[-2].endswith("B")):
            spread = 0.3 * float(np.prod(shape[:-1])) ** -0.5
        else:
            spread = gain * shape[0] ** -0.5
        values = np.random.default_rng([seed, zlib.crc32("/".join(path).encode())]).random(shape, np.float32)
        values -= 0.5
        values *= spread * 12**0.5
        return values + 1 if path[-1] == "scale" else values

    with ThreadPoolExecutor() as pool:
        return unflatten_dict(dict(zip(shapes, pool.map(draw, shapes), strict=True)))


def random_inputs(model: Aurora, seed: int = 0) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """In physical units: a state [time, input channel, latitude, longitude], and the static fields."""
    random = np.random.default_rng(seed)

    def fields(channels: list[Channel], *leading: int) -> np.ndarray:
        values = random.standard_normal((*leading, len(channels), *model.grid.shape), np.float32)
        normalisation = model.normalisation(channels)
        return normalisation.denormalise(np.where(normalisation.logarithmic, np.abs(values), values))

    names = model.config.static_vars
    static = dict(zip(names, fields([*map(Channel, names)]), strict=True))
    state = fields([*model.inputs], model.config.max_history_size)
    for i, (name, level) in enumerate(model.inputs):
        if level is None and name in model.config.angle_surf_vars:
            state[:, i] = 100 * state[:, i] % 360
        if (name, level) in model.may_be_absent:
            absent = random.random(state[:, i].shape) < 0.2  # No wave is calm, as in a rollout's later steps.
            state[:, i] = np.where(absent, np.nan, np.abs(state[:, i]) + 0.01)
    return state, static
