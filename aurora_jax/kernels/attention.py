"""Self-attention within windows."""

import functools

import jax
import jax.numpy as jnp

from aurora_jax.kernels.compute import Kernels

MASKED = -100.0
"""Added to the logit of two tokens in different groups, as upstream does."""


HEAD = 64
"""The features in a head that the Hopper kernel takes: those of every published model."""


def window_attention(
    qkv: jax.Array, groups: jax.Array | None, heads: int, kernels: Kernels = "xla"
) -> jax.Array:
    """Attend within each window.

    Args:
        qkv: [batch, window, token, 3 × width]; queries, already scaled, then keys, then values.
        groups: [window, token] integers, or None for no mask.
    """
    tokens, size = qkv.shape[2], qkv.shape[3] // (3 * heads)
    if kernels == "xla" or qkv.dtype == jnp.float32 or size % 8 or size > 128 or tokens % 2:
        return _plain(qkv, groups, heads)
    if kernels == "mosaic" and size == HEAD and tokens % 16 == 0 and 64 <= tokens <= 144:
        return _fused(qkv.reshape(-1, *qkv.shape[2:]), groups).reshape(*qkv.shape[:3], -1)
    return _cudnn(qkv, groups, heads)


def _mask(groups: jax.Array) -> jax.Array:
    """[window, 1, query, key]."""
    return jnp.where(groups[:, None, :, None] == groups[:, None, None, :], 0, MASKED)


def _plain(qkv: jax.Array, groups: jax.Array | None, heads: int) -> jax.Array:
    """Heads go first and the softmax's division last, which spares XLA transposes and a pass over logits."""
    precision = "highest" if qkv.dtype == jnp.float32 else None
    product = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
    q, k, v = (part.reshape(*qkv.shape[:3], heads, -1).swapaxes(2, 3) for part in jnp.split(qkv, 3, -1))
    logits = product("bwhqd,bwhkd->bwhqk", q, k)
    if groups is not None:
        logits += _mask(groups)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
    attended = product("bwhqk,bwhkd->bwhqd", weights.astype(qkv.dtype), v) / weights.sum(-1, keepdims=True)
    return attended.astype(qkv.dtype).swapaxes(2, 3).reshape(*qkv.shape[:3], -1)


def _cudnn(qkv: jax.Array, groups: jax.Array | None, heads: int) -> jax.Array:
    batch, windows, tokens, _ = qkv.shape
    q, k, v = (part.reshape(batch * windows, tokens, heads, -1) for part in jnp.split(qkv, 3, -1))
    bias = None if groups is None else jnp.tile(_mask(groups).astype(qkv.dtype), (batch, 1, 1, 1))
    attended = jax.nn.dot_product_attention(q, k, v, bias, scale=1.0, implementation="cudnn")
    return attended.reshape(batch, windows, tokens, -1)


@jax.custom_vjp
def _fused(qkv: jax.Array, groups: jax.Array | None) -> jax.Array:
    from aurora_jax.kernels import attention_hopper

    return attention_hopper.forward(qkv, groups)


def _fused_gradient(saved: tuple[jax.Array, jax.Array | None], grad: jax.Array) -> tuple[jax.Array, None]:
    from aurora_jax.kernels import attention_hopper

    return attention_hopper.backward(*saved, grad), None


_fused.defvjp(lambda *arguments: (_fused(*arguments), arguments), _fused_gradient)
