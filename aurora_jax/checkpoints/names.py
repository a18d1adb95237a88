"""How each of our parameters is named and laid out in upstream's state dict."""

import re
from collections.abc import Sequence

import numpy as np

# Applied in order to our path, joined by dots.
_RENAMES = (
    (r"^(encoder\.atmos_token_embeds|decoder\.atmos_heads_[^.]+)_at_([\d_]+)\.", r"\1.layers.\2."),
    (r"(token_embeds[\w.]*?)\.kernel_(.+)", r"\1.weights.\2"),
    (r"^(surf|atmos)_feature_combiner_", r"\1_feature_combiner."),
    (r"\.lora_(qkv|proj)_(\d+)_([AB])\.kernel$", r".attn.lora_\1.loras.\2.lora_\3"),
    (r"^decoder\.(surf|atmos)_heads_", r"decoder.\1_heads."),
    (r"\.(level_agg|level_decoder\w*)\.(to_q|to_kv|to_out|ln_q|ln_k)_(\d+)", r".\1.layers.\3.0.\2"),
    (r"\.(level_agg|level_decoder\w*)\.mlp_(\d+)", r".\1.layers.\2.1"),
    (r"\.(level_agg|level_decoder\w*)\.norm1_(\d+)", r".\1.layers.\2.2"),
    (r"\.(level_agg|level_decoder\w*)\.norm2_(\d+)", r".\1.layers.\2.3"),
    (r"^(encoder|decoder)(.*)\.fc1\.", r"\1\2.net.0."),
    (r"^(encoder|decoder)(.*)\.fc2\.", r"\1\2.net.2."),
    (r"^(backbone\.\w+_mlp)_0", r"\1.0"),
    (r"^(backbone\.\w+_mlp)_1", r"\1.2"),
    (r"^backbone\.downsample_(\d+)", r"backbone.encoder_layers.\1.downsample"),
    (r"^backbone\.upsample_(\d+)", r"backbone.decoder_layers.\1.upsample"),
    (r"^(backbone\.\w+_layers)_(\d+)", r"\1.\2"),
    (r"\.blocks_(\d+)\.(qkv|proj)", r".blocks.\1.attn.\2"),
    (r"\.blocks_(\d+)\.(norm[12])", r".blocks.\1.\2.ln_modulation.1"),
    (r"\.blocks_(\d+)", r".blocks.\1"),
    (r"(?<!\.weights)\.(kernel|scale)$", ".weight"),
)


def torch_name(path: Sequence[str]) -> str:
    """The name in upstream's state dict of the parameter at `path` in our tree."""
    name = ".".join(path)
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def to_torch(path: Sequence[str], array: np.ndarray) -> np.ndarray:
    """A view of our parameter in upstream's layout."""
    if path[-1].startswith("kernel_"):  # [time, row, column, width] to [width, 1, time, row, column]
        return np.moveaxis(array, -1, 0)[:, None]
    return array.T if path[-1] == "kernel" else array


def from_torch(path: Sequence[str], array: np.ndarray) -> np.ndarray:
    """A view of upstream's tensor in our layout."""
    if path[-1].startswith("kernel_"):
        return np.moveaxis(array[:, 0], 0, -1)
    return array.T if path[-1] == "kernel" else array
