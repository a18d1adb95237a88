"""How each of Swift's parameters is named and laid out in its authors' state dict."""

import re
from collections.abc import Sequence

import numpy as np
from flax import traverse_util

from aurora_jax.checkpoints.state_dicts import Family
from aurora_jax.swift import SwiftConfig

SWIFT = Family("Swift", r"(.*\.|)model\.latent_embed\.l1\.weight", "model.latent_embed.l1.weight")

_MODULES = {
    "patch_embed": "patch_embed.emb",
    "step_embed": "auxiliary_embed",
    "latent_embed_1": "latent_embed.l1",
    "latent_embed_2": "latent_embed.l2",
    "head": "head.head.0",
    # Within a block, 0 is the attention and 1 the feed-forward layer.
    "logit_scale": "0.scale",
    "qkv": "0.to_qkv",
    "proj": "0.wo",
    "norm1": "0.norm.norm",
    "modulation1": "0.norm.modulation",
    "up": "1.w1",
    "down": "1.w2",
    "norm2": "1.norm.norm",
    "modulation2": "1.norm.modulation",
    "kernel": "weight",
    "scale": "weight",
}


def torch_name(path: Sequence[str]) -> str:
    """The name in the authors' state dict of the parameter at `path` in our tree."""
    parts = (_MODULES.get(part) or re.sub("^blocks_", "transformer.layers.", part) for part in path)
    return ".".join(["model", *parts])


def to_torch(path: Sequence[str], array: np.ndarray) -> np.ndarray:
    """Our parameter, or its gradient, in the authors' layout."""
    if path[-1] == "pos_embed":
        return array.reshape(1, -1, array.shape[-1])
    if path[-1] == "logit_scale":
        return array[..., None, None]
    return array.T if path[-1] == "kernel" else array


def from_torch(path: Sequence[str], array: np.ndarray, config: SwiftConfig) -> np.ndarray:
    """The authors' tensor in our layout."""
    if path[-1] == "pos_embed":
        return array.reshape(*config.token_grid, -1)
    if path[-1] == "logit_scale":
        return array[..., 0, 0]
    return array.T if path[-1] == "kernel" else array


def torch_shapes(config: SwiftConfig) -> dict[str, tuple[int, ...]]:
    """The authors' tensors, in the sorted order of our parameters."""
    shapes = sorted(traverse_util.flatten_dict(config.parameter_shapes()).items())
    return {torch_name(path): to_torch(path, np.broadcast_to(0, leaf.shape)).shape for path, leaf in shapes}


def turned_over(path: Sequence[str], array: np.ndarray, config: SwiftConfig) -> np.ndarray:
    """Our parameter for fields whose rows are in the other order. The windows' shift must be reversed too."""
    size, width = config.patch_size, config.embed_dim
    match tuple(path):
        case ("pos_embed",):
            return array[::-1]
        case ("patch_embed", "kernel"):
            return array.reshape(size, -1, width)[::-1].reshape(array.shape)
        case ("head", "kernel"):
            return array.reshape(width, -1, size, size)[:, :, ::-1].reshape(array.shape)
    return array
