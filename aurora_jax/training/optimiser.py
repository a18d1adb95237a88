"""AdamW or Muon, with a warm-up, an optional cosine decay, and groups of parameters with other rates."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from aurora_jax.model import Params

_NORMS = r"(.*/)?(norm\w*|surf_norm|ln_\w+)/.*"

GROUPS = {
    # Note a of the paper's Table 2. The modulations are all the weights that an adaptive norm has.
    "surface": r"encoder/surf_token_embeds/.*|decoder/surf_heads_.*",
    "time": r"encoder/(lead|absolute)_time_embed/.*|backbone/time_mlp_.*",
    "norms": _NORMS,
    # Note b, and the merges that take the noise to the coarser scales.
    "noise": r"backbone/(noise_mlp|context_down_layers)_.*",
    "backbone-norms": f"backbone/{_NORMS}",
    # For training from scratch: what is fitted before the first step, and what could tell samples apart.
    "fitted": r"(encoder|decoder)/(?!.*mlp).*",
    "modulations": r"backbone/.*/blocks_\d+/norm\d/kernel",
    "calendar": r"encoder/absolute_time_embed/.*",
    "area": r"encoder/scale_embed/.*",
}
"""Regular expressions for parameters' whole paths, joined by `/`."""

_HIDDEN = r"backbone/(?!time_mlp|.*/norm\d/).*/kernel|.*mlp\w*/fc\d/kernel"
"""The matrices that Muon moves: not embeddings, heads or modulations."""

NOISE_AND_NORMS = ("noise", "backbone-norms")


def selects(groups: Sequence[str], path: str) -> bool:
    """Whether a parameter is in any of these groups, each a name in `GROUPS` or a pattern like theirs."""
    return any(re.fullmatch(GROUPS.get(group, group), path) for group in groups)


@dataclasses.dataclass(frozen=True)
class Optimiser:
    """The weight decay, on which the paper is silent, is that of Bodnar et al. 2025."""

    rate: float
    steps: int
    schedule: str = "constant"
    """Or `cosine`, which falls to zero at the last step."""
    warmup: int = 0
    special_rate: float | None = None
    special: tuple[str, ...] = ()
    frozen: tuple[str, ...] = ()
    weight_decay: float = 5e-6
    clip_norm: float = 0
    muon: bool = False

    def curve(self, step: jax.Array | int) -> jax.Array:
        """The share of its highest rate that every parameter has in a step, counting from 0."""
        share = jnp.minimum((step + 1) / max(self.warmup, 1), 1)
        if self.schedule == "constant":
            return share
        progress = jnp.clip((step - self.warmup) / max(self.steps - self.warmup, 1), 0, 1)
        return share * (1 + jnp.cos(jnp.pi * progress)) / 2

    def highest_rate(self, path: str) -> float:
        if selects(self.frozen, path):
            return 0
        return (
            self.special_rate if self.special_rate is not None and selects(self.special, path) else self.rate
        )

    def transformation(self) -> optax.GradientTransformation:
        def scaled(path: tuple, update: jax.Array) -> jax.Array:
            return update * self.highest_rate(jax.tree_util.keystr(path, simple=True, separator="/"))

        return optax.chain(
            optax.clip_by_global_norm(self.clip_norm) if self.clip_norm else optax.identity(),
            _muon() if self.muon else optax.scale_by_adam(),
            optax.add_decayed_weights(self.weight_decay),
            optax.stateless(lambda updates, _: jax.tree.map_with_path(scaled, updates)),
            optax.scale_by_learning_rate(self.curve),
        )


def _muon(momentum: float = 0.95) -> optax.GradientTransformation:
    """Adam, but hidden matrices move along their orthogonalised momentum, by about as much as Adam's would.

    Unlike optax's Muon it has Adam's very state, so that checkpoints have one layout.
    """
    adam = optax.scale_by_adam(momentum, 0.99)

    def direction(path: tuple, by_adam: jax.Array, mean: jax.Array, gradient: jax.Array) -> jax.Array:
        if not re.fullmatch(_HIDDEN, jax.tree_util.keystr(path, simple=True, separator="/")):
            return by_adam
        return orthogonalised(momentum * mean + (1 - momentum) * gradient) * 0.2 * max(mean.shape) ** 0.5

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = adam.update(gradients, state, params)
        return jax.tree.map_with_path(direction, updates, state.mu, gradients), state

    return optax.GradientTransformation(adam.init, update)


@jax.jit
def orthogonalised(matrix: jax.Array) -> jax.Array:
    """The same singular vectors, with singular values near 1: five of Jordan's Newton-Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T

    def improve(_: int, x: jax.Array) -> jax.Array:
        gram = x @ x.T
        return 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x

    return jax.lax.fori_loop(0, 5, improve, matrix / (jnp.linalg.norm(matrix) + 1e-12))


def moments(state: optax.OptState) -> dict[str, Params]:
    """All that a checkpoint needs of the optimiser besides the step, under names that outlive optax's."""
    return {"first": optax.tree.get(state, "mu"), "second": optax.tree.get(state, "nu")}


def with_moments(state: optax.OptState, stored: dict[str, Params], count: jax.Array) -> optax.OptState:
    state = optax.tree.set(state, mu=stored["first"], nu=stored["second"])
    # Each counter needs a buffer of its own, because the step takes them over.
    return jax.tree.map(lambda leaf: count.copy() if leaf.dtype == count.dtype else leaf, state)
