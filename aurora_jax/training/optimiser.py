"""AdamW with a warm-up, an optional cosine decay, and a group of parameters with a rate of its own."""

import dataclasses
import re
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from aurora_jax.model import Params

LAYER_NORMS = r"(.*/)?(norm\w*|surf_norm|ln_\w+)/.*"
"""With the modulations of the backbone's adaptive norms, which are all the weights those have."""

SURFACE_TIME_AND_NORMS = (
    r"encoder/surf_token_embeds/.*",
    r"decoder/surf_heads_.*",
    r"encoder/(lead|absolute)_time_embed/.*",
    r"backbone/time_mlp_.*",
    LAYER_NORMS,
)
"""Note a of the paper's Table 2."""

NOISE_AND_NORMS = (r"backbone/(noise_mlp|context_down_layers)_.*", f"backbone/{LAYER_NORMS}")
"""Note b, and the merges that take the noise to the coarser scales, which are new in stage 2 too."""


@dataclasses.dataclass(frozen=True)
class Optimiser:
    """The defaults that the paper leaves open are those of Bodnar et al. 2025."""

    rate: float
    steps: int
    schedule: Literal["cosine", "constant"] = "constant"
    warmup: int = 0
    special_rate: float | None = None
    special: tuple[str, ...] = ()
    """Regular expressions for the whole paths, joined by `/`, of the parameters with the special rate."""
    weight_decay: float = 5e-6
    clip_norm: float | None = None

    def rate_at(self, step: jax.Array | int) -> jax.Array:
        """Of the ordinary parameters. The special ones follow the same curve."""
        rate = self.rate * jnp.minimum((step + 1) / max(self.warmup, 1), 1)
        if self.schedule == "constant":
            return rate
        progress = jnp.clip((step - self.warmup) / max(self.steps - self.warmup, 1), 0, 1)
        return rate * (1 + jnp.cos(jnp.pi * progress)) / 2

    def is_special(self, params: Params) -> Params:
        """A tree of booleans."""

        def matches(path: tuple, _: object) -> bool:
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            return any(re.fullmatch(pattern, name) for pattern in self.special)

        return jax.tree.map_with_path(matches, params)

    def transformation(self) -> optax.GradientTransformation:
        return optax.chain(
            optax.clip_by_global_norm(self.clip_norm) if self.clip_norm else optax.identity(),
            optax.scale_by_adam(),
            optax.add_decayed_weights(self.weight_decay),
            optax.masked(optax.scale((self.special_rate or self.rate) / self.rate), self.is_special),
            optax.scale_by_learning_rate(self.rate_at),
        )
