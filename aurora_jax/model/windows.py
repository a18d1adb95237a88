"""Cutting the grid of tokens into the windows of a Swin block, and putting it together again.

Upstream rolls, pads on both sides and partitions. Here the three are one gather of rows. On a mesh, columns
first move to the shard that holds their window, so the gather stays within a device.
"""

import dataclasses
import functools
import math

import jax
import numpy as np

from aurora_jax import mesh

NOWHERE = np.iinfo(np.int32).max


@dataclasses.dataclass(frozen=True)
class Windows:
    """The windows of one block. Each of the `shards` stores ceil(columns / shards) columns of tokens."""

    grid: tuple[int, int, int]  # levels, rows, columns
    window: tuple[int, int, int]
    shifted: bool
    shards: int = 1
    differentiate_forward: bool = False

    def partition(self, x: jax.Array) -> jax.Array:
        """[batch, level, row, column, feature] to [batch, window, token, feature]; padding is zero."""
        if self.shards > 1:
            x = mesh.move_columns(x, self._sources[2], self.shards)
        rows = self._permute(x.reshape(len(x), -1, x.shape[-1]), self._order, self._inverse_order)
        return rows.reshape(len(x), -1, math.prod(self._size), x.shape[-1])

    def reverse(self, x: jax.Array) -> jax.Array:
        """The inverse of `partition`."""
        rows = self._permute(x.reshape(len(x), -1, x.shape[-1]), self._inverse_order, self._order)
        x = rows.reshape(len(x), *self.grid[:2], -1, x.shape[-1])
        if self.shards > 1:
            stored = -(-self.grid[2] // self.shards) * self.shards
            x = mesh.move_columns(x, _inverse(self._sources[2], stored, -1), self.shards)
        return x

    def groups(self) -> jax.Array | None:
        """[window, token]: tokens attend within their group. Unshifted blocks have no mask."""
        if not any(self._shift):
            return None
        labels = []
        for axis, (source, n, size, shift) in enumerate(
            zip(self._sources, self.grid, self._size, self._shift, strict=True)
        ):
            rolled = (source - shift) % n
            # Longitude wraps, so its last two bands are one. As upstream, the bands ignore the padding.
            band = (rolled >= n - size).astype(int) + ((rolled >= n - shift) & (axis < 2))
            labels.append(np.where(source < 0, -27, band * 3**axis))
        level, row, column = labels
        by_shard = [self._in_window_order(level, row, part) for part in column.reshape(self.shards, -1)]
        return mesh.own_share(np.maximum(by_shard, -1).astype(np.int32))

    @property
    def _size(self) -> tuple[int, ...]:
        return tuple(map(min, self.grid, self.window))

    @property
    def _shift(self) -> tuple[int, ...]:
        return tuple(
            w // 2 if self.shifted and n > w else 0 for n, w in zip(self.grid, self.window, strict=True)
        )

    @functools.cached_property
    def _sources(self) -> list[np.ndarray]:
        """For each axis after rolling and padding, where each position comes from; -1 is padding."""
        sources = []
        for n, size, shift, shards in zip(
            self.grid, self._size, self._shift, (1, 1, self.shards), strict=True
        ):
            before = -n % size // 2
            padding = before, -n % (size * shards) - before
            sources.append(np.pad(np.roll(np.arange(n), -shift), padding, constant_values=-1))
        return sources

    @functools.cached_property
    def _order(self) -> np.ndarray:
        """The row of a device's flattened tokens for each place in its windows."""
        level, row, column = self._sources
        if self.shards > 1:
            column = np.arange(len(column) // self.shards)
        strides = self.grid[1] * (column.max() + 1), column.max() + 1, 1
        offsets = (
            np.where(s < 0, NOWHERE, s * n) for s, n in zip((level, row, column), strides, strict=True)
        )
        return np.minimum(self._in_window_order(*offsets), NOWHERE).astype(np.int32).ravel()

    @functools.cached_property
    def _inverse_order(self) -> np.ndarray:
        return _inverse(self._order, np.sum(self._order != NOWHERE), NOWHERE)

    def _in_window_order(self, level: np.ndarray, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """[window, token]: the sum of one term for each axis."""
        c, h, w = self._size
        total = level.reshape(-1, 1, 1, c, 1, 1) + row.reshape(-1, 1, 1, h, 1) + column.reshape(-1, 1, 1, w)
        return total.reshape(-1, c * h * w)

    def _permute(self, rows: jax.Array, order: np.ndarray, inverse: np.ndarray) -> jax.Array:
        if self.differentiate_forward:
            return _take(rows, order)
        # The gradient of a gather is a scatter; of a permutation, just the inverse gather.
        permute = jax.custom_vjp(lambda rows: _take(rows, order))
        permute.defvjp(lambda rows: (_take(rows, order), None), lambda _, grad: (_take(grad, inverse),))
        return permute(rows)


def _take(rows: jax.Array, order: np.ndarray) -> jax.Array:
    if NOWHERE in order:
        return rows.at[:, order].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return rows.at[:, order].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _inverse(source: np.ndarray, length: int, absent: int) -> np.ndarray:
    inverse = np.full(length, absent, np.int32)
    inverse[source[source != absent]] = np.flatnonzero(source != absent)
    return inverse
