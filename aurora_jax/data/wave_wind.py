"""The wind over waves as the two components that Aurora's wave model reads, from its speed and direction."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from aurora_jax.channels import Channel
from aurora_jax.data.reader import Found, Reader
from aurora_jax.data.store import Field, Job, Request, Store

_SPEED, _DIRECTION = Channel("wind"), Channel("dwi")
_COMPONENTS = {Channel("10u_wave"): np.sin, Channel("10v_wave"): np.cos}

Address = tuple[Channel, Found, Found]


class WaveWind(Store):
    """The components wherever one store has the speed. The direction may be in any other."""

    last_resort = True

    def __init__(self, speeds: Store, both: Reader):
        self.name, self.points, self._both = f"{speeds.name} (from wind and dwi)", speeds.points, both
        self.remote, self.holdings = speeds.remote, dict.fromkeys(_COMPONENTS, speeds.holdings[_SPEED])

    def locate(self, request: Request) -> Address | None:
        speed, direction = (self._both.find(request._replace(channel=c)) for c in (_SPEED, _DIRECTION))
        if speed and direction and speed.store.points.grid == self.points.grid:
            return request.channel, speed, direction
        return None

    def jobs(self, addresses: Sequence[Address]) -> list[Job]:
        return [functools.partial(self._read, slot, *address) for slot, address in enumerate(addresses)]

    def _read(self, slot: int, channel: Channel, *found: Found) -> Iterator[tuple[int, Field]]:
        grid = self.points.grid
        speed, direction = self._both.read([place.request for place in found], found, grid, keep_nan=True)
        # A wind's direction is where it comes from.
        values = -speed * _COMPONENTS[channel](np.deg2rad(direction))
        yield slot, Field(values, "m s-1", self.points.of(grid.lat, grid.lon))


def with_wave_wind(stores: Sequence[Store]) -> list[Store]:
    """The stores, and one more for each that has the speed, if any has the direction."""
    if not any(_DIRECTION in store.holdings for store in stores):
        return list(stores)
    both = Reader([store for store in stores if _SPEED in store.holdings or _DIRECTION in store.holdings])
    return [*stores, *(WaveWind(store, both) for store in both.stores if _SPEED in store.holdings)]
