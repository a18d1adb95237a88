"""How variables are named, coloured and scaled in figures."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.data.values import conversion

_SIGNED = ("u", "v", "w", "vo", "10u", "10v", "100u", "100v", "10u_wave", "10v_wave")
COMPASS = "hsv"
"""The colours of directions, which end as they begin."""
_COLOURS = {
    "K": "RdYlBu_r",
    "Pa": "Spectral_r",
    "m2 s-2": "Spectral_r",
    "J m-2": "magma",
    "1": "Blues_r",
    "m": "YlGnBu",
    "kg m-2": "YlGnBu",
    "kg kg-1": "YlGnBu",
    "kg m-3": "YlOrBr",
    "degree": COMPASS,
}
_HEADLINES = (
    *("swh", "mwp", "mwd", "pm2p5", "tcno2", "gtco3"),
    *("2t", "z500", "t850", "msl", "10u", "q700", "u850", "tcc", "tp", "tp_6h", "ssrd", "2d", "tcwv"),
)


def title(channel: Channel) -> str:
    """`Geopotential at 500 hPa`."""
    name = (
        variables.lookup(channel).long_name.replace("_", " ").replace("10m ", "10 m ").replace("2m ", "2 m ")
    )
    name = name.replace("100m ", "100 m ").replace("component of ", "")
    name = re.sub(r"(?<=\d)um$", " µm", name.replace("combined wind waves and swell", "all waves"))
    name = name.replace("ocean surface stress equivalent ", "")
    return name[:1].upper() + name[1:] + ("" if channel.level is None else f" at {channel.level:g} hPa")


def superscripts(units: str) -> str:
    """`m s⁻¹` for `m s-1`, and nothing for a fraction."""
    return (
        ""
        if units == "1"
        else "degrees"
        if units == "degree"
        else units.translate(str.maketrans("-123", "⁻¹²³"))
    )


def units(channel: Channel) -> str:
    return superscripts(variables.lookup(channel).units)


def headline_channels(channels: Sequence[Channel], most: int) -> list[Channel]:
    """The channels that forecasters look at first, then the others."""
    usual = [channel for channel in map(variables.parse_channel, _HEADLINES) if channel in channels]
    return list(dict.fromkeys([*usual, *channels]))[:most]


class Look(NamedTuple):
    """A variable as on a weather chart: in these units, which are value × factor + offset."""

    units: str
    colours: str
    factor: float = 1.0
    offset: float = 0.0

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return values * self.factor + self.offset


def look(channel: Channel) -> Look:
    variable = variables.lookup(channel)
    stored = variable.units
    if variable.molar_mass:
        counted = "ppb" if variable.kind == "level" else "DU"
        factor, _ = conversion(channel, counted) or (1, 0)
        return Look(counted, _COLOURS["kg m-3"], 1 / factor)
    colours = "RdBu_r" if channel.name in _SIGNED else _COLOURS.get(stored, "viridis")
    if stored == "m" and variables.split_accumulation(channel.name):
        return Look("mm", colours, 1e3)
    return {
        "K": Look("°C", colours, offset=-273.15),
        "Pa": Look("hPa", colours, 0.01),
        "m2 s-2": Look("dam", colours, 0.1 / variables.GRAVITY),
        "kg kg-1": Look("g kg⁻¹", colours, 1e3),
        "kg m-3": Look("µg m⁻³", colours, 1e9),
        "s-1": Look("10⁻⁵ s⁻¹", colours, 1e5),
        "J m-2": Look("kJ m⁻²", colours, 1e-3),
    }.get(stored, Look(superscripts(stored), colours))
