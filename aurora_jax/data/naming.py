"""Which channels a variable of a dataset holds, from its name, its attributes and its vertical axis."""

from collections.abc import Hashable, Mapping

import numpy as np
import xarray as xr

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.data.axes import Axes, dimension, pressures
from aurora_jax.errors import UserError
from aurora_jax.times import HOUR, parse_duration

Layers = dict[Channel, dict[Hashable, int]]
"""Channels, each with its index along the variable's vertical dimension if it has one."""

Runs = tuple[np.ndarray, np.ndarray]
"""The start and the lead of each field of a forecast, in seconds."""

ON_LEVELS = "_on_levels"
"""Ends the stored name of a variable on levels whose own name a surface field has taken."""

# GRIB's kinds of level, which netCDF made from GRIB keeps in an attribute.
CLOUD_LAYERS = {"lowCloudLayer": "lcc", "middleCloudLayer": "mcc", "highCloudLayer": "hcc"}
SOIL_LEVELS = ("depthBelowLandLayer", "soilLayer")
NEAR_SURFACE = (
    *("surface", "meanSea", "heightAboveGround", "entireAtmosphere", "atmosphere", "atmosphereSingleLayer"),
    *("nominalTop", "entireLake", "mostUnstableParcel", "snowLayer", "mediumCloudLayer", *CLOUD_LAYERS),
    "heightAboveSea",
)

_HEIGHT_NAMES = ("gh", "hgt", "zg", "geopotential_height", "orog")


def labels(fields: Mapping[Hashable, xr.Variable]) -> dict[Hashable, str]:
    """The name to read each variable under. Beside `u10m` or `u100m`, `u100` is the wind at 100 hPa."""
    names = {str(key).lower() for key in fields}
    winds = ("u10", "v10", "u100", "v100") if names & {"u10m", "u100m"} else ()
    ordered = sorted(fields, key=lambda key: _precedence(str(key)))
    return {key: f"{key}hPa" if str(key).lower() in winds else str(key) for key in ordered}


def _precedence(name: str) -> int:
    """Where a file has a variable under two names, such as `slp` and `msl`, the table's first is read."""
    variable = variables.find(name)
    aliases = variable.aliases.split() if variable else []
    return aliases.index(name.lower()) if name.lower() in aliases else -1


def standard_labels(fields: Mapping[Hashable, xr.Variable]) -> dict[Hashable, str]:
    """The CF standard names that alone identify a variable: its own name is unknown, and no other shares it.

    Parameters from ECMWF's tables are known by name, and share standard names loosely: a day's highest
    temperature is `air_temperature` too.
    """
    stated = [str(data.attrs.get("standard_name")) for data in fields.values()]
    return {
        key: label
        for (key, data), label in zip(fields.items(), stated, strict=True)
        if variables.find(label)
        and not variables.find(variables.parse_channel(str(key)).name)
        and not {"GRIB_paramId", "short_name"} & data.attrs.keys()
        and not any(word in str(data.attrs.get("cell_methods")) for word in ("max", "min"))
        and sum(
            other.attrs.get("standard_name") == label and other.dims == data.dims for other in fields.values()
        )
        == 1
    }


def stated_units(label: str, data: xr.Variable) -> str:
    height = label.lower().startswith(_HEIGHT_NAMES) and variables.parse_channel(label).name == "z"
    return str(data.attrs.get("units") or ("m" if height else ""))


def layers(label: str, data: xr.Variable, axes: Axes, runs: Runs | None) -> Layers:
    """The channels in a variable of analyses, or of these `runs`. A `UserError` says why it has none."""
    channel, known = variables.parse_channel(label), variables.find(label)
    if known and known.window_hours and not variables.split_accumulation(label.lower()):
        channel = Channel(variables.accumulation(known.name, _window(data, runs)).name)
    if top := variables.SOIL.get(soil := label.lower()):
        numbered = soil in ("sot", "vsw")  # IFS counts layers from 1, and others give depths from 0.
        if numbered and "soil" not in axes:
            return {Channel(top): {}}
    if top and "soil" in axes:
        depths, dim = np.atleast_1d(axes["soil"].values), dimension(axes, "soil", data)
        if depths.min() == int(numbered):
            return {Channel(top): {dim: int(depths.argmin())} if dim else {}}
    levels = pressures(axes["level"]) if "level" in axes else None
    if dim := dimension(axes, "level", data):
        if known and known.kind != "level" and data.sizes[dim] == 1:
            return {channel: {dim: 0}}
        if levels is None:
            raise UserError("its levels are not pressures. Interpolate to such, or label them in hPa")
        present = np.atleast_1d(data.attrs.get("levels_present", levels)).tolist()
        name = channel.name.removesuffix(ON_LEVELS)
        return {Channel(name, level): {dim: i} for i, level in enumerate(levels) if level in present}
    kind = str(data.attrs.get("GRIB_typeOfLevel", ""))
    one_level = levels[0] if levels and not axes["level"].dims else None
    if known and known.kind == "level":
        if one_level and (not kind or kind.startswith("isobaric")):
            return {Channel(channel.name, one_level): {}}
        if found := _at_heights(known.name, data, axes):
            return found
        if known.name == "t" and kind == "surface":
            return {Channel("skt"): {}}
        if known.name == "z" and kind not in ("", "surface"):
            raise UserError("its pressure level is not stated")
        if known.molar_mass:
            return {Channel(label): {}}
    elif one_level and kind.startswith("isobaric"):
        return {Channel(channel.name, one_level): {}}
    elif channel.name == "tcc" and kind not in ("", "unknown"):  # NCEP gives every layer's cloud this name.
        if kind not in NEAR_SURFACE:
            raise UserError(f"it is the cloud of one layer, {kind}")
        if data.attrs.get("GRIB_stepType") == "avg":
            raise UserError("it is a mean over time")
        return {Channel(CLOUD_LAYERS.get(kind, "tcc")): {}}
    return {channel: {}}


def _at_heights(name: str, data: xr.Variable, axes: Axes) -> Layers:
    """`t` at a height of 2 m is `2t`, and `u` at 10 m is `10u`."""
    dim = dimension(axes, "height", data)
    if "height" not in axes or (axes["height"].dims and not dim) or axes["height"].dtype.kind not in "iuf":
        return {}
    found = (variables.find(f"{height:g}{name}") for height in np.atleast_1d(axes["height"].values))
    return {Channel(variable.name): {dim: i} if dim else {} for i, variable in enumerate(found) if variable}


def _window(data: xr.Variable, runs: Runs | None) -> int | None:
    """An accumulation's hours: as stated, else ERA5's one, or in a forecast all since its start."""
    if stated := data.attrs.get("accumulation_window"):
        return int(parse_duration(stated) // HOUR)
    if str(data.attrs.get("GRIB_stepType", "accum")).startswith("avg"):
        raise UserError("it is a mean of totals, not one total")
    if runs is None:
        return 1
    # cfgrib drops the hour at which a total begins. ECMWF's run from the start, except in ERA5, which comes
    # from short runs at 06 and 18 UTC; other centres empty the bucket now and then.
    starts, leads = runs
    like_era5 = (starts % 43200 == 21600).all() and 3600 < leads.max() <= 18 * 3600
    if data.attrs.get("GRIB_stepType") == "accum" and (
        like_era5 or data.attrs.get("GRIB_centre", "ecmf") != "ecmf"
    ):
        raise UserError(
            "cfgrib has not kept the hours that it adds up. Give the GRIB file itself, or set the "
            "attribute accumulation_window, as in '1h' for ERA5"
        )
    return None
