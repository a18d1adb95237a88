"""Made-up weather in which every value tells its variable, level, place, time and member."""

import eccodes
import numpy as np
import xarray as xr

from aurora_jax import variables
from aurora_jax.channels import Channel, published_statistics
from aurora_jax.grid import Grid

GRID = Grid.regular(13, 24)
HOURS = np.timedelta64(1, "h")
START = np.datetime64("2024-09-24T06", "s")
TIMES = START + np.array([-6, 0, 6]) * HOURS

_TYPICAL = {"scaled_sd": 0.4, "scaled_tp_1h": 0.002, "scaled_sf_1h": 0.001, "swvl1": 0.3, "sithick": 0.45}
_TYPICAL |= {"z": 3000.0, "lsm": 0.5, "ci": 0.4, "sst": 290.0}


def truth(channel, time=START, member=0, grid=GRID):
    """A field in the table's units, with no symmetry that could hide a flip or a shift."""
    location, scale = published_statistics().get(channel.key, (5.0, 1.0))
    location = _TYPICAL.get(channel.key, location)
    scale = min(scale, abs(location) / 3) if channel.name not in ("u", "v") else scale
    lat, lon = np.deg2rad(grid.lat)[:, None], np.deg2rad(grid.lon)
    phase = (np.datetime64(time, "s") - START) / HOURS / 7.3 + member
    pattern = 0.4 * np.sin(lat) + 0.3 * np.cos(lat) * np.sin(lon + 0.3 + phase) + 0.2 * np.sin(phase / 3)
    return (location + scale * pattern).astype("float32")


def expected(channels, times=TIMES, member=0, grid=GRID):
    return np.array([[truth(channel, time, member, grid) for channel in channels] for time in times])


def assert_close(found, wanted, tolerance=2e-3):
    """Equal to within a share of each field's own range, which allows for 16-bit packing."""
    assert found.shape == wanted.shape
    assert found.dtype == np.float32
    spread = np.ptp(wanted, axis=(-2, -1), keepdims=True)
    np.testing.assert_array_less(np.abs(found - wanted) / spread, tolerance)


def dataset(channels, times=TIMES, member=0, grid=GRID):
    """The fields in WeatherBench's layout."""
    levels = sorted({channel.level for channel in channels if channel.level})
    fields = {}
    for channel in channels:
        variable = variables.lookup(channel)
        layers = [Channel(channel.name, level) for level in levels] if channel.level else [channel]
        if variable.long_name not in fields:
            values = expected(layers, times, member, grid)
            dims = ("time", *["level"] * bool(channel.level), "latitude", "longitude")
            fields[variable.long_name] = (
                dims,
                values if channel.level else values[:, 0],
                {"units": variable.units},
            )
    coords = {"time": np.asarray(times, "datetime64[ns]"), "latitude": grid.lat, "longitude": grid.lon}
    return xr.Dataset(fields, coords | ({"level": levels} if levels else {}))


def message(keys, values, run=START, lead=0, member=None, west=0, edition=2, grid=GRID):
    """Real GRIB bytes for a field on `grid`, stored from longitude `west`. NaN goes in a bitmap."""
    handle = eccodes.codes_grib_new_from_samples(f"regular_ll_sfc_grib{edition}")
    start, step = np.datetime64(run, "s").item(), 360 / grid.shape[1]
    settings = {
        "Ni": grid.shape[1],
        "Nj": grid.shape[0],
        "latitudeOfFirstGridPointInDegrees": grid.latitudes[0],
        "latitudeOfLastGridPointInDegrees": grid.latitudes[-1],
        "longitudeOfFirstGridPointInDegrees": float(west),
        "longitudeOfLastGridPointInDegrees": (west - step) % 360,
        "iDirectionIncrementInDegrees": step,
        "jDirectionIncrementInDegrees": grid.latitudes[0] - grid.latitudes[1],
        "dataDate": int(f"{start:%Y%m%d}"),
        "dataTime": start.hour * 100,
    }
    if member is not None:
        settings |= {"productDefinitionTemplateNumber": 1} if edition == 2 else {}
        settings |= {"number": member}
    settings |= {"step": lead} | keys | {"bitsPerValue": 16}
    if edition == 2:
        settings["packingType"] = "grid_ccsds"
    if np.isnan(values).any():
        settings |= {"bitmapPresent": 1, "missingValue": 1e20}
    for key, value in settings.items():
        eccodes.codes_set(handle, key, value)
    stored = np.roll(np.nan_to_num(values.astype(float), nan=1e20), -round(west / step), axis=1)
    eccodes.codes_set_values(handle, stored.ravel())
    content = eccodes.codes_get_message(handle)
    eccodes.codes_release(handle)
    return content


def ecmwf_message(channel, run=START, lead=0, member=None, **more):
    """A variable that ecCodes knows under Aurora's name."""
    keys = {"typeOfLevel": "isobaricInhPa", "level": channel.level} if channel.level else {}
    values = truth(channel, run + lead * HOURS, member or 0, more.get("grid", GRID))
    return message(keys | {"shortName": channel.name}, values, run, lead, member, **more)
