"""The residual stream, which is read and written twice in every block and so sets the memory traffic."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

REMAINDER = jnp.float8_e5m2
REMAINDER_SCALE = 2.0**11
"""Brings what float16 rounds off to the size of the value itself, which the remainder's range then covers."""


class Stream(NamedTuple):
    """A value in the products' precision, ready to multiply, with what it takes to go on adding to it.

    `rest` is the float32 value itself, or None if `rounded` is all there is. For float16 it may instead be
    one byte of what was rounded off: the stream then has 14 significant bits in half the traffic.
    Derivatives pass through `rounded` alone.
    """

    rounded: jax.Array
    rest: jax.Array | None = None

    @classmethod
    def of(cls, x: jax.Array, precision: DTypeLike, compact: bool = False) -> "Stream":
        if jnp.dtype(precision) == jnp.float32:
            return cls(x)
        if not compact:
            return cls(x.astype(precision), x)
        # XLA would drop a cast to float16 and back, and with it the remainder.
        rounded = jax.lax.reduce_precision(x, exponent_bits=5, mantissa_bits=10)
        return cls(rounded.astype(precision), ((x - rounded) * REMAINDER_SCALE).astype(REMAINDER))

    @property
    def compact(self) -> bool:
        return self.rest is not None and self.rest.dtype == REMAINDER

    def value(self) -> jax.Array:
        """In float32."""
        return self.rounded.astype(jnp.float32) if self.rest is None else _joined(self)

    def holding(self, x: jax.Array) -> "Stream":
        """A stream of the same kind with the float32 value `x`."""
        if self.rest is None:
            return Stream(x.astype(self.rounded.dtype))
        return Stream.of(x, self.rounded.dtype, self.compact)

    def with_gradient(self, gradient: jax.Array) -> "Stream":
        """The cotangent of a stream of this kind."""
        return Stream(gradient, jax.tree.map(jnp.zeros_like, self.rest))


@jax.custom_jvp
def _joined(x: Stream) -> jax.Array:
    assert x.rest is not None
    return (
        x.rounded.astype(jnp.float32) + x.rest.astype(jnp.float32) / REMAINDER_SCALE if x.compact else x.rest
    )


_joined.defjvp(lambda primals, tangents: (_joined(*primals), tangents[0].rounded.astype(jnp.float32)))
