"""Ensemble noise, drawn again from keys whenever it is needed and never stored.

The paper sums the last n sub-step draws and divides by √n. That is how far a Brownian path has moved during
the last whole step, so each member has one such path. Its move over each step is drawn first, and points in
between are filled in by halving. The statistics are the paper's for every n, and the noise at a given lead is
the same whichever other leads are computed.
"""

import functools
import hashlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

_HOUR = 3600


class Blend(NamedTuple):
    """The noise at one lead, as a weighted sum of independent draws. Each array is [term]."""

    step: np.ndarray
    second: np.ndarray  # With `step`, it names the draw.
    weight: np.ndarray


def member_keys(seed: int, starts: ArrayLike, members: ArrayLike) -> jax.Array:
    """The keys that forecasts use, [batch]. `starts` and `members` broadcast against each other."""
    seconds = np.asarray(starts, "datetime64[s]").astype(np.int64)
    digests = b"".join(
        hashlib.sha256(f"{seed} {second} {member}".encode()).digest()[:8]
        for second, member in np.broadcast(seconds, members)
    )
    words = jax.device_put(np.frombuffer(digests, "<u4").reshape(-1, 2))
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def blend(step: int, offset: int, timestep: int) -> Blend:
    """The noise `offset` seconds into a step, counted from 0, that lasts `timestep` seconds.

    The end of a step has one term. All whole hours before it have equally many, so they share a program.
    """
    path = _path(offset, timestep)
    terms = [(step + 1, second, weight) for second, weight in path.items()]
    if offset < timestep:
        terms += [(step, second, (second == timestep) - weight) for second, weight in path.items()]
        most = max((2 * len(_path(hour, timestep)) for hour in range(_HOUR, timestep, _HOUR)), default=0)
        terms += [(0, 0, 0.0)] * (most - len(terms))
    steps, seconds, weights = zip(*terms, strict=True)
    return Blend(np.array(steps, np.uint32), np.array(seconds, np.uint32), np.array(weights, np.float32))


@functools.cache
def _path(offset: int, timestep: int) -> dict[int, float]:
    """The path's move from a step's start to `offset`, as the weight of the draw made for each second."""
    early, late = 0, timestep
    known: dict[int, dict[int, float]] = {early: {}, late: {late: 1.0}}
    while offset not in known:
        span = late - early
        unit = next(unit for unit in (_HOUR, 60, 1) if unit < span)
        middle = early + max(span // unit // 2, 1) * unit
        share = (middle - early) / span
        known[middle] = {
            second: (1 - share) * known[early].get(second, 0) + share * known[late].get(second, 0)
            for second in sorted(known[early] | known[late])
        } | {middle: (share * (1 - share) * span / timestep) ** 0.5}
        early, late = (early, middle) if offset < middle else (middle, late)
    return known[offset]


def draw(keys: jax.Array, terms: Blend, shape: tuple[int, ...]) -> jax.Array:
    """Standard normal noise, [batch, *shape], from a key for each sample."""

    def weighted(term: Blend) -> jax.Array:
        def normal(key: jax.Array) -> jax.Array:
            key = jax.random.fold_in(jax.random.fold_in(key, term.step), term.second)
            return jax.random.normal(key, shape, jnp.float32)

        return term.weight * jax.vmap(normal)(keys)

    if len(terms.weight) == 1:
        return weighted(Blend(*(column[0] for column in terms)))
    # A loop, so that only the sum is ever in memory.
    zero = jnp.zeros((len(keys), *shape), jnp.float32)
    return jax.lax.scan(lambda total, term: (total + weighted(term), None), zero, terms)[0]


def fifo(draws: np.ndarray, substeps: int) -> np.ndarray:
    """The noise at each output, [output, ...], from draws in the order in which upstream makes them.

    That is `substeps` of them for the first output, and one more for each later one.
    """
    windows = np.lib.stride_tricks.sliding_window_view(draws, substeps, axis=0)
    return windows.sum(-1, np.float32) / np.float32(substeps**0.5)
