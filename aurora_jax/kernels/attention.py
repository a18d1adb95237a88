"""Self-attention within windows."""

import jax
import jax.numpy as jnp

from aurora_jax.kernels.compute import Kernels

MASKED = -100.0
"""Added to the logit of two tokens in different groups, as upstream does."""


def window_attention(
    qkv: jax.Array, groups: jax.Array | None, heads: int, kernels: Kernels = "xla"
) -> jax.Array:
    """Attend within each window.

    Args:
        qkv: [batch, window, token, 3 × width]; queries, already scaled, then keys, then values.
        groups: [window, token] integers, or None for no mask.
    """
    q, k, v = (part.reshape(*qkv.shape[:3], heads, -1) for part in jnp.split(qkv, 3, -1))
    precision = "highest" if qkv.dtype == jnp.float32 else None
    logits = jnp.einsum("bwqhd,bwkhd->bwhqk", q, k, precision=precision, preferred_element_type=jnp.float32)
    if groups is not None:
        logits += jnp.where(groups[:, None, :, None] == groups[:, None, None, :], 0, MASKED)
    weights = jax.nn.softmax(logits).astype(qkv.dtype)
    return jnp.einsum("bwhqk,bwkhd->bwqhd", weights, v, precision=precision).reshape(*qkv.shape[:3], -1)
