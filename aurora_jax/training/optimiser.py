"""AdamW or Muon, with a warm-up, an optional cosine decay, and groups of parameters with other rates."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import unflatten_dict

from aurora_jax.model import Params
from aurora_jax.training.groups import HIDDEN, by_path, part, selects

_MOMENTUM = 0.95
"""Muon's."""
_EMA_RAMP = 0.05
"""The most that the average's half-life may be, as a share of the samples seen."""


class Moments(NamedTuple):
    """The optimiser's state. A frozen parameter has neither moment, and one that Muon moves has no second."""

    steps: jax.Array
    first: Params
    second: Params


@dataclasses.dataclass(frozen=True)
class Optimiser:
    """The weight decay, on which Aurora's paper is silent, is that of Bodnar et al. 2025."""

    rate: float
    steps: int
    schedule: str = "constant"
    """Or `cosine`, which falls to `rate_floor` at the last step."""
    warmup: int = 0
    special_rate: float | None = None
    special: tuple[str, ...] = ()
    freeze: tuple[str, ...] = ()
    weight_decay: float = 5e-6
    clip_norm: float = 0
    muon: bool = False
    muon_rate: float | None = None
    """With Jordan's scaling. Without it, Muon moves a matrix by about as much as Adam would."""
    rate_floor: float = 0
    """The share of the highest rate from which the warm-up rises, and to which the cosine falls."""
    undecayed: tuple[str, ...] = ()
    betas: tuple[float, ...] = ()
    """Adam's: by default 0.9 and 0.999, or beside Muon 0.95 and 0.99."""
    epsilon: float = 1e-8

    def curve(self, step: jax.Array | int) -> jax.Array:
        """The share of its highest rate that every parameter has in a step, counting from 0."""
        share = jnp.minimum((step + 1) / max(self.warmup, 1), 1)
        if self.schedule == "cosine":
            progress = jnp.clip((step - self.warmup) / max(self.steps - self.warmup, 1), 0, 1)
            share *= (1 + jnp.cos(jnp.pi * progress)) / 2
        return self.rate_floor + (1 - self.rate_floor) * share

    def trains(self, path: str) -> bool:
        return not selects(self.freeze, path)

    def by_muon(self, path: str) -> bool:
        return self.muon and selects([HIDDEN], path)

    def highest_rate(self, path: str) -> float:
        if self.special_rate is not None and selects(self.special, path):
            return self.special_rate
        return self.muon_rate if self.muon_rate is not None and self.by_muon(path) else self.rate

    def transformation(self) -> optax.GradientTransformation:
        """Frozen parameters get updates of zero, or may be left out of the trees."""
        return optax.GradientTransformation(self._init, self._update)

    def _init(self, params: Any) -> Moments:
        trained = part(params, self.trains)
        by_adam = part(trained, lambda path: not self.by_muon(path))
        return Moments(jnp.int32(0), optax.tree.zeros_like(trained), optax.tree.zeros_like(by_adam))

    def _update(self, gradients: Any, state: Any, params: Any = None) -> tuple[Params, Moments]:
        """Unlike optax's Muon, this one has no bias correction, and leaves plain AdamW for the rest."""
        adam = optax.scale_by_adam(*self.betas or ((0.95, 0.99) if self.muon else (0.9, 0.999)), self.epsilon)
        first, second, values = by_path(state.first), by_path(state.second), by_path(params)
        updates = optax.tree.zeros_like(by_path(gradients))
        slopes: Any = by_path(part(gradients, self.trains))
        if self.clip_norm:
            slopes = optax.clip_by_global_norm(self.clip_norm).update(slopes, optax.EmptyState())[0]
        moments = optax.ScaleByAdamState(state.steps, {path: first[path] for path in second}, second)
        result: Any = adam.update({path: slopes[path] for path in second}, moments)
        directions, first, second = result[0], first | result[1].mu, result[1].nu
        for path, slope in slopes.items():
            if path not in directions:
                first[path] = _MOMENTUM * first[path] + (1 - _MOMENTUM) * slope
                directions[path] = self._muon_direction(_MOMENTUM * first[path] + (1 - _MOMENTUM) * slope)
            decay = 0 if selects(self.undecayed, path) else self.weight_decay * values[path]
            updates[path] = (directions[path] + decay) * self.highest_rate(path)
        updates = optax.tree.scale(-self.curve(state.steps), updates)
        updates, first, second = (unflatten_dict(tree, sep="/") for tree in (updates, first, second))
        return updates, Moments(state.steps + 1, first, second)

    def _muon_direction(self, momentum: jax.Array) -> jax.Array:
        """Kernels are [input, output]. A single row is Swift's logit scales, which have one output."""
        inputs, outputs = momentum.shape if len(momentum) > 1 else momentum.shape[::-1]
        size = 0.04 * max(inputs, outputs) if self.muon_rate is None else max(1, outputs / inputs)
        return orthogonalised(momentum) * size**0.5


@jax.jit
def orthogonalised(matrix: jax.Array) -> jax.Array:
    """The same singular vectors, with singular values near 1: five of Jordan's Newton-Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T

    def improve(_: int, x: jax.Array) -> jax.Array:
        gram = x @ x.T
        return 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x

    return jax.lax.fori_loop(0, 5, improve, matrix / (jnp.linalg.norm(matrix) + 1e-12))


@dataclasses.dataclass(frozen=True)
class Averaging:
    """The exponential moving average of the parameters. It counts in samples."""

    half_life: float
    batch: int
    seen: int = 0
    """In earlier stages, whose average goes on."""

    def update(self, average: Params, params: Params, step: jax.Array) -> Params:
        """After the optimiser's `step`, counting from 0."""
        half_life = jnp.minimum(self.half_life, _EMA_RAMP * (float(self.seen) + step * float(self.batch)))
        share = -jnp.expm1(-jnp.log(2) * self.batch / half_life)
        return jax.tree.map(lambda mean, value: mean + share * (value - mean), average, params)
