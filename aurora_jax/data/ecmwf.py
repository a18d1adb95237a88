"""ECMWF's open data: IFS, its ensemble, and the recipe for the four inputs of Aurora 1.5 that IFS lacks."""

import datetime
import functools
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from ecmwf.opendata import Client
from ecmwf.opendata.urls import URLS

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.console import say
from aurora_jax.data.inventories import CYCLE, LEVELS, Address, Inventory, InventoryStore
from aurora_jax.data.points import Points
from aurora_jax.data.store import Field, Job, Request, Store
from aurora_jax.data.values import BadField

MIRRORS = {name: URLS[name] for name in ("google", "aws", "ecmwf")}

FULL_COVER = 0.5
"""The thickness of sea ice, in metres, from which a cell counts as covered."""

_CLOUD_LAYERS = tuple(map(Channel, ("lcc", "mcc", "hcc")))
_THICKNESS = Channel("sithick")
_FORECAST = (
    *map(Channel, ("2t", "2d", "10u", "10v", "100u", "100v", "msl", "sp", "tcwv", "tcc", "skt")),
    *map(Channel, ("stl1", "swvl1", "scaled_sd", "tp_since_start")),
    *(Channel(name, level) for name in ("z", "u", "v", "t", "q") for level in LEVELS),
)


class Ifs(InventoryStore):
    """The deterministic run. Its inventory decides whether it has cloud layers and sea ice of its own."""

    first_run, delay, longest_lead = "2024-02-29T00", "7 to 9 hours", 360
    offered: Sequence[Channel] = (
        *_FORECAST,
        *_CLOUD_LAYERS,
        *map(Channel, ("ci", "lsm", "z", "slor", "sdor")),
    )
    official = tuple(MIRRORS.values())
    model, stream, kind = "ifs", "oper", "fc"

    def paths(self, run: np.datetime64, hours: int) -> tuple[str, str]:
        return _paths(self.model, self.stream, self.kind, run.item(), hours)

    def parse(self, text: str) -> Inventory:
        inventory = {}
        for entry in map(json.loads, filter(str.strip, text.splitlines())):
            name, level, kind = entry["param"], entry.get("levelist"), entry["levtype"]
            if kind == "sol":
                channel = Channel(variables.SOIL.get(name, name) if level == "1" else f"{name}{level}")
            else:
                variable = variables.lookup(name)
                variable = variables.accumulation(name, None) if variable.window_hours else variable
                channel = Channel(variable.name, int(level) if kind == "pl" else None)
            key = channel, int(entry.get("number", 0))
            if name == "z" or key not in inventory:  # Where there are both, geopotential goes before height.
                inventory[key] = int(entry["_offset"]), int(entry["_length"])
        return inventory


class Ensemble(Ifs):
    """The 50 perturbed members."""

    offered, members, stream, kind = _FORECAST, tuple(range(1, 51)), "enfo", "ef"


class Aifs(Ifs):
    offered, model = _CLOUD_LAYERS, "aifs-single"


@functools.lru_cache(maxsize=1024)
def _paths(model: str, stream: str, kind: str, run: datetime.datetime, hours: int) -> tuple[str, str]:
    # ECMWF's client knows which runs have gone under which stream. This asks it nothing over the network.
    request = {
        "model": model,
        "stream": stream,
        "type": kind,
        "_yyyymmdd": f"{run:%Y%m%d}",
        "_H": f"{run:%H}",
    }
    stream = Client(source="google").patch_stream(request)
    stem = f"{run:%Y%m%d/%H}z/{model}/0p25/{stream}/{run:%Y%m%d%H}0000-{hours}h-{stream}-{kind}"
    return f"{stem}.grib2", f"{stem}.index"


class Borrowed(NamedTuple):
    store: InventoryStore
    address: Address


class Recipe(Store):
    """Cloud layers from AIFS and sea ice from its thickness, for what no source has itself."""

    remote = last_resort = True

    def __init__(self, name: str, ifs: Ifs, aifs: Aifs):
        self.name, self._ifs, self._aifs = f"{name} (recipe)", ifs, aifs
        self.holdings = dict.fromkeys((*_CLOUD_LAYERS, Channel("ci")), ifs.holdings[Channel("ci")])
        self._stated: set[bool] = set()

    @property
    def points(self) -> Points:  # type: ignore[override]
        return self._ifs.points

    def locate(self, request: Request) -> Borrowed | None:
        if request.time is None:
            return None
        if request.channel not in _CLOUD_LAYERS:
            address = self._ifs.address(Request(_THICKNESS, request.time, 0))
            # An ensemble's start lies six hours into the newest run.
            address = address or self._ifs.address(Request(_THICKNESS, request.time, CYCLE))
            return Borrowed(self._ifs, address) if address else None
        # AIFS diagnoses cloud as it steps, so hour 6 of the run before is surer than hour 0.
        for lead in (CYCLE, 0):
            if address := self._aifs.address(Request(request.channel, request.time, lead)):
                return Borrowed(self._aifs, address)
        return None

    def jobs(self, addresses: Sequence[Borrowed]) -> list[Job]:
        for ice in sorted({address.store is self._ifs for address in addresses} - self._stated):
            self._stated.add(ice)
            lacks = "sea ice cover" if ice else "low, medium or high cloud"
            say(f"ECMWF's open IFS data has no {lacks}. Using {self._method(ice)}.")
        return [functools.partial(self._read, slot, *borrowed) for slot, borrowed in enumerate(addresses)]

    def _read(self, slot: int, store: InventoryStore, address: Address) -> Iterator[tuple[int, Field]]:
        for _, field in store.jobs([address])[0]():
            if not np.nan_to_num(field.values).any():
                raise BadField(
                    f"{self.origin(Borrowed(store, address))} is zero everywhere. Add another source."
                )
            if store is self._ifs:
                yield slot, Field((field.values / FULL_COVER).clip(0, 1), "1", field.points)
            else:  # AIFS gives percent, also under codes that stand for fractions.
                yield slot, field._replace(units="%" if field.units == "%" else "")

    def _method(self, ice: bool) -> str:
        return f"IFS ice thickness / {FULL_COVER} m, at most 1" if ice else "the cloud layers of AIFS"

    def origin(self, address: Borrowed) -> str:
        hour = (address.address.request.lead or 0) // 3600
        return f"{self.name}: {self._method(address.store is self._ifs)}, hour {hour}"


def open_data(name: str, root: str, as_forecast: bool, ensemble: bool = False) -> list[Store]:
    root = MIRRORS.get(root, root)
    ifs = Ifs(name, root, as_forecast and not ensemble)
    main = Ensemble(name, root, as_forecast) if ensemble else ifs
    if as_forecast:
        return [main]
    stores: list[Store] = [main, Recipe(name, ifs, Aifs(name, root))]
    if ensemble:  # Its static fields are in the deterministic run's files.
        statics = Ifs(name, root)
        statics.holdings = {channel: holding for channel, holding in ifs.holdings.items() if holding.static}
        stores.append(statics)
    return stores
