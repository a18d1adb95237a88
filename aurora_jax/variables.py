"""The one table of variables: their names, units, ranges and attributes."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from aurora_jax.channels import Channel
from aurora_jax.errors import UserError

GRAVITY = 9.80665
RUNNING = "since_start"
"""Ends the name of a total that grows from the start of a forecast, as in `tp_since_start`."""

Range = tuple[float, float]
_ANY = (-math.inf, math.inf)
_AMOUNT = (0.0, math.inf)


@dataclasses.dataclass(frozen=True)
class Variable:
    """What is known of one variable. Values are always physical, whatever `scaled_` in a name suggests."""

    name: str
    """Aurora's name."""
    long_name: str
    """ERA5's name, which saved files use."""
    units: str = ""
    plausible: Range = _ANY
    """Input beyond this is a mistake, such as other units or an undeclared fill value."""
    aliases: str = ""
    """Other names, separated by spaces."""
    standard_name: str = ""
    kind: Literal["surface", "level", "static"] = "surface"
    physical: Range = _ANY
    """What saved forecasts are held to."""
    window_hours: int | None = None
    """For an accumulation, the hours that it covers, up to its time stamp."""
    fill: float | str | None = None
    """Where NaN is expected, what replaces it: a number, `mean`, or another variable's values."""
    keeps_nan: bool = False
    """Whether NaN is a value like any other, which says that there is no such wave there."""
    molar_mass: float | None = None
    """Of a trace gas, in g mol-1, with which counts of molecules become masses."""

    @property
    def is_angle(self) -> bool:
        """Whether it is a compass direction, so that 359 lies next to 1."""
        return self.units == "degree"

    @property
    def attributes(self) -> dict[str, str]:
        """CF attributes for a saved field. The readers take an accumulation's window from them."""
        attributes = {
            "long_name": self.long_name.replace("_", " "),
            "short_name": self.name,
            "standard_name": self.standard_name,
            "units": self.units,
        }
        if self.window_hours:
            attributes |= {"cell_methods": "time: sum", "accumulation_window": f"{self.window_hours}h"}
        return {key: value for key, value in attributes.items() if value}


def _fraction(name: str, long_name: str, aliases: str = "", standard_name: str = "", **more: Any) -> Variable:
    return Variable(name, long_name, "1", (-0.5, 1.5), aliases, standard_name, physical=(0, 1), **more)


_level = functools.partial(Variable, kind="level")
_static = functools.partial(Variable, kind="static")
_amount = functools.partial(Variable, physical=_AMOUNT)
_hourly = functools.partial(Variable, physical=_AMOUNT, window_hours=1)
_WIND, _WARMTH = (-300, 300), (120, 400)


def _gas(name: str, long_name: str, aliases: str, molar_mass: float) -> Variable:
    standard_name = f"mass_fraction_of_{long_name.replace('sulphur', 'sulfur')}_in_air"
    aliases = f"{aliases} {long_name}_mass_mixing_ratio"
    return _amount(
        name, long_name, "kg kg-1", (-1e-3, 1e-2), aliases, standard_name, "level", molar_mass=molar_mass
    )


def _column(name: str, gas: str, aliases: str, molar_mass: float) -> Variable:
    standard_name = f"atmosphere_mass_content_of_{gas.replace('sulphur', 'sulfur')}"
    return _amount(
        name, f"total_column_{gas}", "kg m-2", (-0.1, 1), aliases, standard_name, molar_mass=molar_mass
    )


def _particles(name: str, size: str, aliases: str = "") -> Variable:
    standard_name = f"mass_concentration_of_{name}_ambient_aerosol_particles_in_air"
    return _amount(name, f"particulate_matter_{size}um", "kg m-3", (-1e-4, 1e-2), aliases, standard_name)


def _wave(
    units: str, plausible: Range, name: str, long_name: str, aliases: str = "", cf: str = ""
) -> Variable:
    physical = _ANY if units == "degree" else _AMOUNT
    standard_name = cf and f"sea_surface_{cf}"
    return Variable(
        name, long_name, units, plausible, aliases, standard_name, physical=physical, keeps_nan=True
    )


_height = functools.partial(_wave, "m", (-10, 50))
_period = functools.partial(_wave, "s", (-30, 100))
_direction = functools.partial(_wave, "degree", (-361, 361))
_EMISSIONS = ("ammonia", "co", "nox", "so2")

# fmt: off
_TABLE = (
    _level("z", "geopotential", "m2 s-2", (-2e4, 1e6), "gh hgt zg geopotential_height", "geopotential"),
    _level("u", "u_component_of_wind", "m s-1", _WIND, "ua ugrd uwnd", "eastward_wind"),
    _level("v", "v_component_of_wind", "m s-1", _WIND, "va vgrd vwnd", "northward_wind"),
    _level("t", "temperature", "K", _WARMTH, "ta tmp air", "air_temperature"),
    _level("q", "specific_humidity", "kg kg-1", (-0.03, 0.1), "hus spfh shum", "specific_humidity",
           physical=_AMOUNT),
    _level("w", "vertical_velocity", "Pa s-1", (-200, 200), "wap omega",
           "lagrangian_tendency_of_air_pressure"),
    _level("r", "relative_humidity", "%", (-50, 250), "hur rh rhum", "relative_humidity", physical=_AMOUNT),
    _level("vo", "vorticity", "s-1", (-0.1, 0.1), "relative_vorticity", "atmosphere_relative_vorticity"),
    Variable("2t", "2m_temperature", "K", _WARMTH, "t2m tas tmp2m temperature_2m", "air_temperature"),
    Variable("2d", "2m_dewpoint_temperature", "K", _WARMTH,
             "d2m tdps 2m_dew_point_temperature dew_point_temperature_2m", "dew_point_temperature"),
    Variable("10u", "10m_u_component_of_wind", "m s-1", _WIND, "u10 u10m uas wind_u_10m", "eastward_wind"),
    Variable("10v", "10m_v_component_of_wind", "m s-1", _WIND, "v10 v10m vas wind_v_10m", "northward_wind"),
    Variable("100u", "100m_u_component_of_wind", "m s-1", _WIND, "u100 u100m", "eastward_wind"),
    Variable("100v", "100m_v_component_of_wind", "m s-1", _WIND, "v100 v100m", "northward_wind"),
    Variable("msl", "mean_sea_level_pressure", "Pa", (7e4, 1.3e5),
             "mslp prmsl psl slp sea_level_pressure air_pressure_at_sea_level",
             "air_pressure_at_mean_sea_level"),
    Variable("sp", "surface_pressure", "Pa", (2e4, 1.5e5), "ps psfc", "surface_air_pressure"),
    _amount("tcwv", "total_column_water_vapour", "kg m-2", (-60, 250), "pwat prw total_column_water_vapor",
            "atmosphere_mass_content_of_water_vapor"),
    _fraction("tcc", "total_cloud_cover", "tcdc clt", "cloud_area_fraction"),
    _fraction("lcc", "low_cloud_cover", "lcdc", "low_type_cloud_area_fraction"),
    _fraction("mcc", "medium_cloud_cover", "mcdc", "medium_type_cloud_area_fraction"),
    _fraction("hcc", "high_cloud_cover", "hcdc", "high_type_cloud_area_fraction"),
    Variable("skt", "skin_temperature", "K", _WARMTH, "ts", "surface_temperature"),
    Variable("sst", "sea_surface_temperature", "K", _WARMTH, "tos", "sea_surface_temperature", fill="mean"),
    # At sea, where others leave gaps, ERA5's soil is dry and as warm as the surface.
    Variable("stl1", "soil_temperature_level_1", "K", _WARMTH, "", "soil_temperature", fill="skt"),
    Variable("swvl1", "volumetric_soil_water_layer_1", "m3 m-3", (-0.6, 1.5), "",
             "volume_fraction_of_condensed_water_in_soil", physical=(0, 1), fill=0.0),
    _fraction("ci", "sea_ice_cover", "siconc sic icec", "sea_ice_area_fraction", fill=0.0),
    _amount("scaled_sd", "snow_depth", "m", (-1, 1000), "sd sdwe weasd",
            "lwe_thickness_of_surface_snow_amount", fill=0.0),
    _amount("i10fg", "instantaneous_10m_wind_gust", "m s-1", _WIND, "gust", "wind_speed_of_gust"),
    _amount("blh", "boundary_layer_height", "m", (-2e3, 2e4), "hpbl", "atmosphere_boundary_layer_thickness"),
    _hourly("uvb_1h", "downward_uv_radiation_at_the_surface", "J m-2", (-5e5, 2e6)),
    _hourly("ssrd_1h", "surface_solar_radiation_downwards", "J m-2", (-4e6, 1e7), "",
            "integral_wrt_time_of_surface_downwelling_shortwave_flux_in_air"),
    _hourly("ttr_1h", "top_net_thermal_radiation", "J m-2", (-4e6, 1e6), physical=_ANY),
    _hourly("scaled_tp_1h", "total_precipitation", "m", (-0.01, 1), "",
            "lwe_thickness_of_precipitation_amount"),
    _hourly("scaled_sf_1h", "snowfall", "m", (-0.01, 1), "", "lwe_thickness_of_snowfall_amount"),
    _hourly("tisr", "toa_incident_solar_radiation", "J m-2", (-5e5, 6e6)),
    # Air pollution, as in CAMS.
    _gas("co", "carbon_monoxide", "", 28.010),
    _gas("no", "nitrogen_monoxide", "", 30.006),
    _gas("no2", "nitrogen_dioxide", "", 46.006),
    _gas("go3", "ozone", "o3", 47.998),
    _gas("so2", "sulphur_dioxide", "sulfur_dioxide", 64.066),
    _column("tcco", "carbon_monoxide", "tc_co", 28.010),
    _column("tc_no", "nitrogen_monoxide", "tcno", 30.006),
    _column("tcno2", "nitrogen_dioxide", "tc_no2", 46.006),
    _column("gtco3", "ozone", "tco3 tc_o3", 47.998),
    _column("tcso2", "sulphur_dioxide", "tc_so2 total_column_sulfur_dioxide", 64.066),
    _particles("pm1", "1"),
    _particles("pm2p5", "2.5", "pm2.5 particulate_matter_2p5um"),
    _particles("pm10", "10"),
    *(_static(name, name) for gas in _EMISSIONS for name in (f"static_{gas}", f"static_{gas}_log")),
    # Ocean waves, as in ECMWF's wave model. Older files from the Climate Data Store number the partitions.
    _height("swh", "significant_height_of_combined_wind_waves_and_swell", "htsgw vhm0",
            "wave_significant_height"),
    _direction("mwd", "mean_wave_direction", "vmdr", "wave_from_direction"),
    _period("mwp", "mean_wave_period", "vtm10",
            "wave_mean_period_from_variance_spectral_density_inverse_frequency_moment"),
    _period("pp1d", "peak_wave_period", "vtpk", "wave_period_at_variance_spectral_density_maximum"),
    _height("shww", "significant_height_of_wind_waves", "", "wind_wave_significant_height"),
    _direction("mdww", "mean_direction_of_wind_waves", "", "wind_wave_from_direction"),
    _period("mpww", "mean_period_of_wind_waves", "", "wind_wave_mean_period"),
    _height("shts", "significant_height_of_total_swell", "", "swell_wave_significant_height"),
    _direction("mdts", "mean_direction_of_total_swell", "", "swell_wave_from_direction"),
    _period("mpts", "mean_period_of_total_swell", "", "swell_wave_mean_period"),
    _height("swh1", "significant_wave_height_of_first_swell_partition", "p140121",
            "primary_swell_wave_significant_height"),
    _direction("mwd1", "mean_wave_direction_of_first_swell_partition", "p140122",
               "primary_swell_wave_from_direction"),
    _period("mwp1", "mean_wave_period_of_first_swell_partition", "p140123", "primary_swell_wave_mean_period"),
    _height("swh2", "significant_wave_height_of_second_swell_partition", "p140124",
            "secondary_swell_wave_significant_height"),
    _direction("mwd2", "mean_wave_direction_of_second_swell_partition", "p140125",
               "secondary_swell_wave_from_direction"),
    _period("mwp2", "mean_wave_period_of_second_swell_partition", "p140126",
            "secondary_swell_wave_mean_period"),
    _wave("m s-1", _WIND, "wind", "ocean_surface_stress_equivalent_10m_neutral_wind_speed"),
    _direction("dwi", "ocean_surface_stress_equivalent_10m_neutral_wind_direction"),
    Variable("10u_wave", "10m_u_component_of_wind_over_waves", "m s-1", _WIND, keeps_nan=True),
    Variable("10v_wave", "10m_v_component_of_wind_over_waves", "m s-1", _WIND, keeps_nan=True),
    _static("wmb", "model_bathymetry", "m", fill=0.0),
    _static("lat_mask", "lat_mask"),
    _fraction("lsm", "land_sea_mask", "land sftlf", "land_area_fraction", kind="static"),
    _static("anor", "angle_of_sub_gridscale_orography", "radians"),
    _static("isor", "anisotropy_of_sub_gridscale_orography", "1"),
    _static("slor", "slope_of_sub_gridscale_orography", "1"),
    _static("sdor", "standard_deviation_of_orography", "m"),
    _static("sdfor", "standard_deviation_of_filtered_subgrid_orography", "m"),
    _fraction("cvh", "high_vegetation_cover", kind="static"),
    _fraction("cvl", "low_vegetation_cover", kind="static"),
    _fraction("cl", "lake_cover", kind="static"),
    _static("dl", "lake_depth", "m"),
    _static("slt", "soil_type", "", (-0.5, 7.5)),
    _static("tvh", "type_of_high_vegetation", "", (-0.5, 20.5)),
    _static("tvl", "type_of_low_vegetation", "", (-0.5, 20.5)),
)
# fmt: on

OROGRAPHY = _static(
    "z", "geopotential_at_surface", "m2 s-2", (-2e4, 9e4), "orog orography z_sfc", "surface_geopotential"
)
"""`Channel("z")`: the one name that means another thing without a level."""

CLASSES = {"slt": tuple(range(8)), "tvh": (0, 3, 4, 5, 6, 18, 19), "tvl": (0, 1, 2, 7, 9, 10, 11, 13, 16, 17)}
"""Fields of classes, from which the masks `slt_0`, `tvh_18` and so on are made."""

SOIL = {"sot": "stl1", "st": "stl1", "vsw": "swvl1", "soilw": "swvl1"}
"""Variables with several layers of soil, and the name of the top one."""

_ACCUMULATIONS = {v.name.removeprefix("scaled_").removesuffix("_1h"): v for v in _TABLE if v.window_hours}
_STEMS = {name: stem for stem, v in _ACCUMULATIONS.items() for name in (stem, v.long_name)}
_BY_NAME = {n: v for v in (OROGRAPHY, *_TABLE) for n in (v.name, v.long_name, *v.aliases.split())}
_BY_NAME |= {stem: variable for stem, variable in _ACCUMULATIONS.items()}
# Several variables share a CF name; alone it means the first, which is the one on levels.
_BY_NAME = {v.standard_name: v for v in (OROGRAPHY, *reversed(_TABLE)) if v.standard_name} | _BY_NAME


def accumulation(name: str, hours: int | None) -> Variable:
    """An accumulation's total over `hours`, or since the start: `tp_6h`, `tp_since_start`."""
    stem, _ = split_accumulation(name) or (name, None)
    hourly = _ACCUMULATIONS[stem]
    if hours == 1:
        return hourly
    low, high = hourly.plausible
    return dataclasses.replace(
        hourly,
        name=f"{stem}_{hours}h" if hours else f"{stem}_{RUNNING}",
        long_name=f"{hourly.long_name}_{hours}hr" if hours else f"{hourly.long_name}_{RUNNING}",
        plausible=(low * hours, high * hours) if hours else _ANY,
        window_hours=hours,
    )


@functools.lru_cache(maxsize=4096)
def split_accumulation(name: str) -> tuple[str, int | None] | None:
    """`("tp", 6)` for `tp_6h` or `total_precipitation_6hr`; no hours for a running total; else None."""
    match = re.fullmatch(rf"(?:scaled_)?(.+?)_?(?:([1-9]\d{{0,4}})hr?|{RUNNING})", name)
    if not match or match[1] not in _STEMS:
        return None
    return _STEMS[match[1]], int(match[2]) if match[2] else None


def split_mask(name: str) -> tuple[str, int] | None:
    """`("slt", 3)` for `slt_3`, and None for what is not the mask of a class."""
    field, _, number = name.partition("_")
    return (field, int(number)) if field in CLASSES and number.isdecimal() else None


def find(name: str) -> Variable | None:
    """The table's variable for any of its names, in any letter case."""
    name = re.sub(r"[\s-]+", "_", name.strip().lower()).removeprefix("var_")  # NCAR's ERA5 has VAR_2T.
    if name in _BY_NAME:
        return _BY_NAME[name]
    if total := split_accumulation(name):
        return accumulation(*total)
    return _fraction(name, name, kind="static") if split_mask(name) else None


@functools.lru_cache(maxsize=4096)
def lookup(channel: Channel | str) -> Variable:
    """What is known of a channel or name. One outside the table keeps its name and has no limits.

    So does a trace gas without a level, which is someone's own concentration at the ground.
    """
    if channel == Channel("z"):
        return OROGRAPHY
    name, level = (channel, None) if isinstance(channel, str) else channel
    known = find(name)
    if known and not (known.molar_mass and known.kind == "level" and channel == Channel(name)):
        return known
    return Variable(name, name, kind="surface" if level is None else "level")


def plausible_range(channel: Channel) -> Range:
    """The table's range, narrowed by level for geopotential so that a height in metres cannot pass for it."""
    if channel.name != "z" or not channel.level:
        return lookup(channel).plausible
    height = 7200 * math.log(1013.25 / channel.level)
    margin = 1500 + 0.2 * abs(height)
    return GRAVITY * (height - margin), GRAVITY * (height + margin)


def parse_channel(text: str) -> Channel:
    """The channel for `2t`, `t2m`, `z500`, `z_500` or `temperature_850hPa`. Other names stay as they are.

    `u10` and `u100` are the winds at 10 and 100 m, as in ERA5's files; the level is `u_100` or `u100hPa`.
    """
    if variable := find(text):
        return Channel(variable.name)
    name, level = _split_level(text)
    variable = find(name)
    return Channel(variable.name, level) if variable and variable.kind == "level" else Channel(text.strip())


def _split_level(text: str) -> tuple[str, float | None]:
    # A formula's own digit, as in `no2_500`, is no part of the level.
    stem = r"((?:no2|so2|g?o3)(?=[_@: ]|\d{3})|.*?[a-z])"
    match = re.fullmatch(rf"{stem}(?:[_@: ]| at )?(\d{{1,4}}(?:[._]\d+)?) ?(?:hpa|mb)?", text.strip(), re.I)
    return (match[1], float(match[2].replace("_", "."))) if match else (text, None)


def select_channels(names: str | Iterable[str], available: Sequence[Channel]) -> list[Channel]:
    """The channels that a list such as `2t,msl,z500` names. A bare `z` means all its levels."""
    chosen: dict[Channel, None] = {}
    unknown = []
    listed = [names] if isinstance(names, str) else names
    for text in (part.strip() for entry in listed for part in entry.split(",") if part.strip()):
        named, (stem, level) = parse_channel(text), _split_level(text)
        whole = [
            c
            for c in available
            if named.name.lower() in (c.name.lower(), lookup(c.name).name) and named.level in (None, c.level)
        ]
        if find(text) is OROGRAPHY:
            whole = [channel for channel in whole if channel.level is None]
        spellings = (stem.lower(), lookup(stem).name)
        on_level = [c for c in available if level and c.level == level and c.name.lower() in spellings]
        if whole and on_level and whole != on_level:
            raise UserError(
                f"{text} could mean {whole[0]} or {on_level[0]}. Write {whole[0].key} or {on_level[0].key}."
            )
        chosen |= dict.fromkeys(whole or on_level)
        unknown += [] if whole or on_level else [text]
    if unknown or not chosen:
        wanted = ", ".join(unknown) or "in that list"
        raise UserError(f"There is no variable {wanted}. Choose from: {describe_channels(available)}.")
    return list(chosen)


def describe_channels(channels: Iterable[Channel]) -> str:
    """Channels in a few words: `2t, msl; z, t at 500, 850 hPa`."""
    levels: dict[str, set[float]] = {}
    groups: dict[tuple[float, ...], list[str]] = {(): []}
    for name, level in dict.fromkeys(channels):
        if level is None:
            groups[()].append(name)
        else:
            levels.setdefault(name, set()).add(level)
    for name, found in levels.items():
        groups.setdefault(tuple(sorted(found)), []).append(name)
    phrases = (
        ", ".join(names) + (f" at {', '.join(f'{level:g}' for level in shared)} hPa" if shared else "")
        for shared, names in groups.items()
        if names
    )
    return "; ".join(phrases) or "nothing"
