"""Bringing a field to the table's units, and refusing values that no weather has."""

import functools
import math
import re
import unicodedata

import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.data.points import wraps
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid


class BadField(UserError):
    """A field that is there but unusable: blank, with holes, or absurd. Training skips and counts these."""


Conversion = tuple[float, float]
"""A factor, then an offset."""

_SAME, _PERCENT = (1.0, 0.0), (0.01, 0.0)
_FRACTIONS = {
    "1 0-1 01 fraction proportion dimensionless m3m-3": _SAME,
    "% percent": _PERCENT,
}

# For each of the table's units, the spellings that files use, as `_spelling` reduces them.
_CONVERSIONS: dict[str, dict[str, Conversion]] = {
    "K": {
        "k kelvin degk degreek degreesk degreeskelvin": _SAME,
        "c °c oc degc celsius degreec degreesc degreecelsius degreescelsius": (1.0, 273.15),
        "f °f degf fahrenheit degreesf degreesfahrenheit": (5 / 9, 459.67 * 5 / 9),
    },
    "Pa": {
        "pa pascal pascals nm-2": _SAME,
        "hpa hectopascal hectopascals mb mbar millibar millibars": (100.0, 0.0),
        "kpa": (1e3, 0.0),
    },
    "m s-1": {
        "ms-1 mps": _SAME,
        "kt kts kn knot knots": (1852 / 3600, 0.0),
        "kmh-1 kmhr-1 kph": (1 / 3.6, 0.0),
        "mph": (0.44704, 0.0),
    },
    "m2 s-2": {
        "m2s-2 jkg-1": _SAME,
        "m gpm gpmeter geopotentialmeter geopotentialmetre": (variables.GRAVITY, 0.0),
        "dam gpdm": (10 * variables.GRAVITY, 0.0),
    },
    "kg kg-1": {"kgkg-1 1 gg-1": _SAME, "gkg-1": (1e-3, 0.0)},
    "kg m-3": {"kgm-3": _SAME, "gm-3": (1e-3, 0.0), "mgm-3": (1e-6, 0.0), "ugm-3 μgm-3": (1e-9, 0.0)},
    "s": {"s ss": _SAME},
    "degree": {
        "degree degrees deg ° degreetrue degreestrue degtrue": _SAME,
        "rad radian radians": (180 / math.pi, 0.0),
    },
    "kg m-2": {"kgm-2 mm": _SAME, "cm": (10.0, 0.0)},
    "m": {
        "m mofwaterequivalent mofwater": _SAME,
        "mm kgm-2": (1e-3, 0.0),
        "cm": (0.01, 0.0),
        "km": (1e3, 0.0),
    },
    "J m-2": {"jm-2 wm-2s wsm-2": _SAME, "kjm-2": (1e3, 0.0), "mjm-2": (1e6, 0.0)},
    "1": _FRACTIONS,
    "m3 m-3": _FRACTIONS,
    "%": {"% percent": _SAME, "1 0-1 fraction": (100.0, 0.0)},
    "s-1": {"s-1 1s-1": _SAME},
    "Pa s-1": {"pas-1 pascals-1": _SAME, "hpas-1": (100.0, 0.0)},
}
_AIR, _AVOGADRO = 28.9647, 6.02214076e23
_COUNTS = {
    "kg kg-1": {"molmol-1 molemole-1": 1 / _AIR, "ppm ppmv": 1e-6 / _AIR, "ppb ppbv": 1e-9 / _AIR},
    "kg m-2": {"molm-2": 1e-3, "du dobson dobsonunits": 4.4615e-7, "moleccm-2 moleculescm-2": 10 / _AVOGADRO},
}
"""Units that count a gas's molecules, each with the factor that its molar mass completes."""
_UNSTATED = ("", "~", "-", "unknown", "none", "numeric")
_LIKELY = {"Pa": "hPa", "K": "degC", "1": "%", "kg m-3": "ug m-3"}
"""What a field that states no units is taken to be in, when that alone makes its values plausible."""


def _spelling(units: str) -> str:
    text = unicodedata.normalize("NFKC", units).lower().replace("−", "-").replace(" per ", "/")
    text = re.sub(r"^met(er|re)s?", "m", re.sub(r"sec(ond)?", "s", text))
    text = re.sub(r"[\s*^_{}()\[\]·]|\.\.|\.(?!\d)", "", text)
    return re.sub(r"/([a-z]+)(\d?)", lambda match: f"{match[1]}-{match[2] or 1}", text)


@functools.lru_cache(maxsize=4096)
def conversion(channel: Channel, units: str) -> Conversion | None:
    """How to reach the table's units from those stated, or None where none are stated."""
    variable, spelling = variables.lookup(channel), _spelling(units)
    if variable.units not in _CONVERSIONS:
        return _SAME
    if spelling in _UNSTATED:
        return None
    for spellings, found in _CONVERSIONS[variable.units].items():
        if spelling in spellings.split():
            return found
    for spellings, factor in _COUNTS.get(variable.units, {}).items():
        if variable.molar_mass and spelling in spellings.split():
            return factor * variable.molar_mass, 0.0
    if variable.units == "J m-2" and variable.window_hours and spelling == "wm-2":
        return 3600.0 * variable.window_hours, 0.0
    raise UserError(
        f"its units are {units!r}, which cannot be turned into {variable.units}. Convert it first."
    )


def is_blank(field: np.ndarray) -> bool:
    return bool(np.isnan(field.flat[0]) and np.isnan(field).all())


def is_gap(channel: Channel, field: np.ndarray, grid: Grid) -> bool:
    """Whether a field is blank where it should not be. A region inland has no sea ice; the globe has."""
    variable = variables.lookup(channel)
    return is_blank(field) and (wraps(grid) or not (variable.keeps_nan or isinstance(variable.fill, float)))


@functools.lru_cache(maxsize=64)
def is_global(grid: Grid) -> bool:
    return wraps(grid) and grid.latitudes[0] - grid.latitudes[-1] > 150


def _is_height(surface: np.ndarray, grid: Grid) -> bool:
    """Whether it is the Earth's surface in metres: Tibet tops it, at a tenth of its geopotential."""
    row, column = np.unravel_index(np.nanargmax(surface), surface.shape)
    in_tibet = 25 <= grid.latitudes[row] <= 40 and 70 <= grid.longitudes[column] <= 105
    return is_global(grid) and in_tibet and 3000 < surface[row, column] < 8900


def normalise(values: np.ndarray, channel: Channel, units: str, check_range: bool, grid: Grid) -> int:
    """Convert a field in place and count its NaNs. Absurd values raise `BadField`."""
    low, high = float(values.min()), float(values.max())
    holes = 0
    if math.isnan(low):
        holes = int(np.isnan(values).sum())
        if holes == values.size:
            return holes
        low, high = float(np.nanmin(values)), float(np.nanmax(values))
    least, most = variables.plausible_range(channel)
    target = variables.lookup(channel).units

    def fits(factor: float, offset: float) -> bool:
        return math.isfinite(high - low) and least <= low * factor + offset <= high * factor + offset <= most

    found = conversion(channel, units)
    if found is None and channel == Channel("z") and _is_height(values, grid):
        found = conversion(channel, "m")
    if found is None:
        likely = conversion(channel, _LIKELY.get(target, target)) or _SAME
        # A fraction of 2 is a poor forecast rather than a percentage.
        found = likely if not fits(*_SAME) and fits(*likely) and (target != "1" or high > 5) else _SAME
    if check_range and not fits(*found):
        raise BadField(
            f"its values run from {low:.6g} to {high:.6g} (units: {units or 'not stated'}), but belong "
            f"between {least:.6g} and {most:.6g} (units: {target}). Check its units and its fill value."
        )
    # xarray keeps the attribute when someone divides by 100.
    if check_range and found == _PERCENT and 0 < high < 1.01 and is_global(grid):
        raise BadField(f"its units are {units}, but nowhere on Earth is it above {high:.3g}. Set them to 1.")
    if found[0] != 1:
        values *= np.float32(found[0])
    if found[1] != 0:
        values += np.float32(found[1])
    if target == "degree" and low < 0:
        values %= 360
    return holes
