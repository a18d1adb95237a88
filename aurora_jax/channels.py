"""Channels, the unit in which readers, models, losses and writers exchange fields."""

import functools
import json
from collections.abc import Mapping
from importlib import resources
from types import MappingProxyType
from typing import NamedTuple

Statistics = Mapping[str, tuple[float, float]]
"""Location and scale by `Channel.key`. For `scaled_*` variables they apply to ln(1 + x / 0.001)."""


class Channel(NamedTuple):
    """One latitude-longitude field: a variable under Aurora's name, and its pressure level in hPa if any.

    `Channel("z", 500)` is geopotential at 500 hPa; `Channel("z")` is the static surface geopotential.
    """

    name: str
    level: float | None = None

    @property
    def key(self) -> str:
        """Upstream's spelling in its statistics: `2t`, `z_500`, `t_0_5`."""
        if self.level is None:
            return self.name
        return f"{self.name}_{round(self.level, 3):.10g}".replace(".", "_")

    def __str__(self) -> str:
        return self.name if self.level is None else f"{self.name} at {self.level:g} hPa"


@functools.cache
def published_statistics() -> Statistics:
    """The normalisation of every published checkpoint, from microsoft-aurora 2.0.1 (MIT licence)."""
    table = json.loads(resources.files("aurora_jax").joinpath("statistics.json").read_text())
    return MappingProxyType({key: (location, scale) for key, (location, scale) in table.items()})
