"""What a rollout needs of a model."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import numpy as np
from numpy.typing import ArrayLike

from aurora_jax.channels import Channel
from aurora_jax.grid import Grid
from aurora_jax.kernels.compute import Compute
from aurora_jax.model.normalisation import Normalisation


class Model(Protocol):
    """A hashable value that holds no arrays. `Swift` is one, and so is `Aurora`, which explains each member.

    state       [batch, time, input channel, latitude, longitude], normalised, oldest time first
    prediction  [batch, output channel, latitude, longitude], normalised
    """

    @property
    def grid(self) -> Grid: ...

    @property
    def compute(self) -> Compute: ...

    @property
    def inputs(self) -> tuple[Channel, ...]: ...

    @property
    def outputs(self) -> tuple[Channel, ...]: ...

    @property
    def timestep(self) -> np.timedelta64: ...

    @property
    def history(self) -> np.ndarray: ...

    @property
    def noise_shape(self) -> tuple[int, ...] | None: ...

    @property
    def may_be_absent(self) -> tuple[Channel, ...]:
        """The channels in which NaN has a meaning, such as no wave."""

    def normalisation(self, channels: Sequence[Channel]) -> Normalisation: ...

    def clock(self, times: ArrayLike, lead_hours: ArrayLike | None = None, step: ArrayLike = 0) -> Any:
        """NumPy arrays for a rollout's `step`, from 0. A lead that cannot be made is a `UserError`."""

    def encode(self, weights: Any, state: jax.Array, clock: Any) -> Any:
        """Any tree of arrays that depends on neither lead nor noise."""

    def predict(
        self,
        weights: Any,
        tokens: Any,
        clock: Any,
        noise: jax.Array | None = None,
        *,
        channels: Sequence[Channel] | None = None,
    ) -> jax.Array:
        """`noise` is standard normal, [batch, *noise_shape]."""

    def advance(self, state: jax.Array, prediction: jax.Array) -> jax.Array: ...
