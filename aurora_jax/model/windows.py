"""Cutting the grid of tokens into the windows of a Swin block, and putting it together again.

Upstream rolls, pads on both sides and partitions. Here the three are one gather of rows. On a mesh, columns
first move to the shard that holds their window, so the gather stays within a device.

If whole windows fill the grid, a stage keeps its tokens *arranged* so that each unshifted window is one run
of rows, and half of its blocks gather nothing. Attention does not depend on the order within a window.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from aurora_jax import mesh

NOWHERE = 2**28
"""An index past any end, even when three are summed: a gather gives zeros there."""

MUCH_PADDING = 1.05

Terms = tuple[np.ndarray, ...]
"""An index as the sum of one small array for each axis. Whole tables would bloat the compiled program."""


@dataclasses.dataclass(frozen=True)
class Windows:
    """The windows of one block. Each of the `shards` stores ceil(columns / shards) columns of tokens."""

    grid: tuple[int, int, int]  # levels, rows, columns
    window: tuple[int, int, int]
    shifted: bool
    shards: int = 1
    differentiate_forward: bool = False

    def arrange(self, x: jax.Array) -> jax.Array:
        """Move a window's levels and rows inside the axis of columns, which a mesh still splits as before."""
        (batch, _, rows, columns, width), (c, h) = x.shape, self._bundle
        x = x.reshape(batch, -1, c, rows // h, h, columns, width).transpose(0, 1, 3, 5, 2, 4, 6)
        return x.reshape(*x.shape[:3], -1, width)

    def restore(self, x: jax.Array) -> jax.Array:
        """The inverse of `arrange`."""
        bundles = x.reshape(*x.shape[:3], -1, *self._bundle, x.shape[-1])
        return bundles.transpose(0, 1, 4, 2, 5, 3, 6).reshape(len(x), *self.grid[:2], -1, x.shape[-1])

    def partition(self, x: jax.Array) -> jax.Array:
        """Arranged tokens to [batch, window, token, feature]; padding is zero."""
        rows = self._permute(self._move_columns(x, self._sources[2]), self._to_windows, self._from_windows)
        return rows.reshape(len(x), -1, math.prod(self._size), x.shape[-1])

    def reverse(self, x: jax.Array) -> jax.Array:
        """The inverse of `partition`."""
        (levels, rows, columns), (c, h) = self.grid, self._bundle
        x = self._permute(x, self._from_windows, self._to_windows).reshape(
            len(x), levels // c, rows // h, -1, x.shape[-1]
        )
        return self._move_columns(x, _inverse(self._sources[2], columns + -columns % self.shards))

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
            labels.append(np.where(source < 0, NOWHERE, band * 3**axis))
        own = mesh.own_share(labels[2].reshape(self.shards, -1))
        groups = jnp.minimum(_summed(_by_tile([*labels[:2], own], self._size)), NOWHERE)
        return groups.reshape(-1, math.prod(self._size))

    @property
    def much_padded(self) -> bool:
        """Whether multiplying the padding costs more than gathering rows that are three times as wide.

        It never does if those rows would be sent between shards.
        """
        return self.shards == 1 and math.prod(map(len, self._sources)) > MUCH_PADDING * math.prod(self.grid)

    @property
    def _size(self) -> tuple[int, ...]:
        return tuple(map(min, self.grid, self.window))

    @property
    def _whole(self) -> bool:
        return tuple(map(len, self._sources)) == self.grid

    @property
    def _bundle(self) -> tuple[int, ...]:
        """The levels and rows that `arrange` keeps together."""
        return self._size[:2] if self._whole else (1, 1)

    @property
    def _in_order(self) -> bool:
        return self._whole and not any(self._shift)

    @property
    def _shift(self) -> tuple[int, ...]:
        pairs = zip(self.grid, self.window, strict=True)
        return tuple(size // 2 if self.shifted and n > size else 0 for n, size in pairs)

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

    @property
    def _local_sources(self) -> list[np.ndarray]:
        """The same within a device, whose columns `move_columns` has put in order if there are shards."""
        level, row, column = self._sources
        return [level, row, column if self.shards == 1 else np.arange(len(column) // self.shards)]

    @property
    def _to_windows(self) -> Terms:
        sources, sizes = self._local_sources, (*self._bundle, 1)
        counts = [(source.max() + 1) // size for source, size in zip(sources, sizes, strict=True)]
        return _by_tile(_offsets(sources, counts, sizes), self._size)

    @property
    def _from_windows(self) -> Terms:
        sources = self._local_sources
        counts = [len(source) // size for source, size in zip(sources, self._size, strict=True)]
        positions = [_inverse(source, source.max() + 1) for source in sources]
        return _by_tile(_offsets(positions, counts, self._size), (*self._bundle, 1))

    def _move_columns(self, x: jax.Array, source: np.ndarray) -> jax.Array:
        if self.shards == 1 or self._in_order:
            return x
        bundles = x.reshape(*x.shape[:3], -1, math.prod(self._bundle) * x.shape[-1])
        return mesh.move_columns(bundles, source, self.shards).reshape(*x.shape[:3], -1, x.shape[-1])

    def _permute(self, x: jax.Array, order: Terms, inverse: Terms) -> jax.Array:
        rows = x.reshape(len(x), -1, x.shape[-1])
        if self._in_order:
            return rows
        if self.differentiate_forward:
            return _take(rows, order)
        # The gradient of a gather is a scatter; of a permutation, just the inverse gather.
        permute = jax.custom_vjp(lambda rows: _take(rows, order))
        permute.defvjp(lambda rows: (_take(rows, order), None), lambda _, grad: (_take(grad, inverse),))
        return permute(rows)


def _summed(terms: Terms) -> jax.Array:
    """Summed once on the device: the barriers keep XLA from doing it while compiling, or for each feature."""
    level, row, column = jax.lax.optimization_barrier([jnp.asarray(term, jnp.int32) for term in terms])
    return jax.lax.optimization_barrier((level + row + column).ravel())


def _take(rows: jax.Array, order: Terms) -> jax.Array:
    if any(NOWHERE in term for term in order):
        return rows.at[:, _summed(order)].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return rows.at[:, _summed(order)].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _by_tile(terms: Sequence[Any], sizes: Sequence[int]) -> Terms:
    """Shape a term for each axis so that their sum goes through the grid one tile of `sizes` at a time."""
    (level, row, column), (c, h, w) = terms, sizes
    return level.reshape(-1, 1, 1, c, 1, 1), row.reshape(-1, 1, 1, h, 1), column.reshape(-1, 1, 1, w)


def _offsets(
    positions: Sequence[np.ndarray], counts: Sequence[int], sizes: Sequence[int]
) -> list[np.ndarray]:
    """Where positions along each axis lie among rows that hold `counts` tiles of `sizes`, tile by tile."""
    shape, offsets = [*counts, *sizes], []
    for axis, (position, size) in enumerate(zip(positions, sizes, strict=True)):
        tile, within = np.divmod(position, size)
        offset = tile * math.prod(shape[axis + 1 :]) + within * math.prod(shape[axis + 4 :])
        offsets.append(np.where(position < 0, NOWHERE, offset))
    return offsets


def _inverse(source: np.ndarray, length: int) -> np.ndarray:
    inverse = np.full(length, -1)
    inverse[source[source >= 0]] = np.flatnonzero(source >= 0)
    return inverse
