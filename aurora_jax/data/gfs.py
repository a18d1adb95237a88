"""NOAA's GFS on AWS."""

import itertools

import numpy as np

from aurora_jax.channels import Channel
from aurora_jax.data.inventories import LEVELS, Inventory, InventoryStore
from aurora_jax.data.services import SERVICES

_ON_LEVELS = {"HGT": "z", "UGRD": "u", "VGRD": "v", "TMP": "t", "SPFH": "q"}
_NAMES = {
    "TMP:2 m above ground": "2t",
    "DPT:2 m above ground": "2d",
    "UGRD:10 m above ground": "10u",
    "VGRD:10 m above ground": "10v",
    "UGRD:100 m above ground": "100u",
    "VGRD:100 m above ground": "100v",
    "PRMSL:mean sea level": "msl",
    "PRES:surface": "sp",
    "PWAT:entire atmosphere (considered as a single layer)": "tcwv",
    "TCDC:entire atmosphere": "tcc",
    "LCDC:low cloud layer": "lcc",
    "MCDC:middle cloud layer": "mcc",
    "HCDC:high cloud layer": "hcc",
    "TMP:surface": "skt",
    "TSOIL:0-0.1 m below ground": "stl1",
    "SOILW:0-0.1 m below ground": "swvl1",
    "ICEC:surface": "ci",
    "WEASD:surface": "scaled_sd",
    "LAND:surface": "lsm",
    "HGT:surface": "z",
}
_CHANNELS = {key: Channel(name) for key, name in _NAMES.items()} | {
    f"{code}:{level} mb": Channel(name, level) for code, name in _ON_LEVELS.items() for level in LEVELS
}
_ATMOS_FOLDER = np.datetime64("2021-03-22T12")


class Gfs(InventoryStore):
    first_run, delay, longest_lead = "2021-01-01T00", "about 4 hours", 384
    offered, official = tuple(_CHANNELS.values()), (SERVICES["gfs"].address,)

    def paths(self, run: np.datetime64, hours: int) -> tuple[str, str]:
        start = run.item()
        folder = f"gfs.{start:%Y%m%d/%H}" + ("/atmos" if run >= _ATMOS_FOLDER else "")
        path = f"{folder}/gfs.t{start:%H}z.pgrb2.0p25.f{hours:03}"
        return path, f"{path}.idx"

    def parse(self, text: str) -> Inventory:
        lines = [line.split(":") for line in text.splitlines() if line.strip()]
        offsets = sorted({int(line[1]) for line in lines})
        lengths = {start: end - start for start, end in itertools.pairwise(offsets)}
        return {
            (_CHANNELS[f"{name}:{level}"], 0): (int(offset), lengths.get(int(offset)))
            for _, offset, _, name, level, when, *_ in lines
            # A span of hours, as in `0-6 hour ave fcst`, marks a mean.
            if f"{name}:{level}" in _CHANNELS and "-" not in when
        }
