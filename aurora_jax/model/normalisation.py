"""Between physical units and the values that a network sees."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from aurora_jax.channels import Channel, Statistics
from aurora_jax.errors import UserError

LOG_UNIT = 1e-3


class Normalisation:
    """For NumPy or JAX arrays [..., channel, latitude, longitude]; the result is of the same kind."""

    def __init__(self, channels: Sequence[Channel], statistics: Statistics, log_scaled: Collection[str] = ()):
        missing = [channel.key for channel in channels if channel.key not in statistics]
        if missing:
            raise UserError(
                f"There are no normalisation statistics for {', '.join(missing)}. "
                'Give them as "locations" and "scales" in the file passed to --config.'
            )
        table = np.array([statistics[channel.key] for channel in channels], np.float32).reshape(-1, 2, 1, 1)
        self.location, self.scale = table[:, 0], table[:, 1]
        self.logarithmic = np.array(
            [channel.level is None and channel.name in log_scaled for channel in channels], bool
        ).reshape(-1, 1, 1)

    def normalise(self, x: Any) -> Any:
        if self.logarithmic.any():
            xp = x.__array_namespace__()
            x = xp.where(self.logarithmic, xp.log1p(xp.where(self.logarithmic, x, 0) / LOG_UNIT), x)
        return (x - self.location) / self.scale

    def denormalise(self, x: Any) -> Any:
        x = x * self.scale + self.location
        if self.logarithmic.any():
            xp = x.__array_namespace__()
            x = xp.where(self.logarithmic, LOG_UNIT * xp.expm1(xp.where(self.logarithmic, x, 0)), x)
        return x
