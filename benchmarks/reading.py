"""Time reading one start of Aurora 1.5 from local files, beside xarray with cfgrib or netCDF4.

    python -m benchmarks.reading [--resolution 0.25] [--repeats 3]

A start is 83 fields at two times. Each contender opens the files, brings the fields to Aurora's units and
orientation, drops the south pole, checks for NaN and absurd values, and gives one float32 array. The files
are written first, in the layouts of ECMWF's open data and of the new and old Climate Data Store.
"""

import argparse
import functools
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import eccodes
import numpy as np
import xarray as xr
from scipy import ndimage

from aurora_jax import variables
from aurora_jax.channels import Channel, published_statistics
from aurora_jax.data import messages, open_sources
from aurora_jax.grid import Grid
from aurora_jax.model.variants import V1_5

CHANNELS = V1_5.inputs
TIMES = np.array(["2024-09-24T00", "2024-09-24T06"], "datetime64[s]")
_CDS_NAMES = {"2t": "t2m", "2d": "d2m", "10u": "u10", "10v": "v10", "100u": "u100", "100v": "v100"}
_CDS_NAMES |= {"ci": "siconc", "scaled_sd": "sd"}
_PARAMETERS = {
    "tcc": 164,
    "lcc": 186,
    "mcc": 187,
    "hcc": 188,
    "stl1": 139,
    "swvl1": 39,
    "ci": 31,
    "scaled_sd": 141,
}


def weather(grid: Grid) -> np.ndarray:
    """Fields of [time, channel, lat, lon] with detail at every scale, which pack to about a byte a value."""
    random = np.random.default_rng(0)
    layers = [(4 * size**0.5, size) for size in (1, 4, 16)] + [(200.0, 64)]
    pattern = sum(
        weight * size * ndimage.gaussian_filter(random.standard_normal(grid.shape), 1.5 * size, mode="wrap")
        for weight, size in layers
    )
    pattern = np.round((pattern - np.min(pattern)) / np.ptp(pattern) * 65535) / 65535 - 0.5
    fields = np.empty((len(TIMES), len(CHANNELS), *grid.shape), np.float32)
    for step, position in np.ndindex(fields.shape[:2]):
        location, scale = published_statistics()[CHANNELS[position].key]
        scale = scale if location < 0 else min(scale, location)
        fields[step, position] = location + scale * np.roll(pattern, 7 * position + step, axis=1)
    return fields


def write_grib(folder: Path, fields: np.ndarray, grid: Grid) -> None:
    """A file a time: GRIB 2 with CCSDS packing, from 180°, with height for geopotential."""
    step = 360 / grid.shape[1]
    for when, state in zip(TIMES.tolist(), fields, strict=True):
        with (folder / f"{when:%H}.grib2").open("wb") as file:
            for (name, level), values in zip(CHANNELS, state, strict=True):
                handle = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2")
                keys = {
                    **{"Nj": grid.shape[0], "Ni": grid.shape[1]},
                    **{"latitudeOfFirstGridPointInDegrees": 90, "latitudeOfLastGridPointInDegrees": -90},
                    **{
                        "longitudeOfFirstGridPointInDegrees": 180,
                        "longitudeOfLastGridPointInDegrees": 180 - step,
                    },
                    **{"iDirectionIncrementInDegrees": step, "jDirectionIncrementInDegrees": step},
                    **{"dataDate": int(f"{when:%Y%m%d}"), "dataTime": when.hour * 100},
                    **({"typeOfLevel": "isobaricInhPa", "level": level} if level else {}),
                    **({"paramId": _PARAMETERS[name]} if name in _PARAMETERS else {"shortName": name}),
                    **({"shortName": "gh"} if name == "z" else {}),
                    **{"bitsPerValue": 16, "packingType": "grid_ccsds"},
                }
                for key, value in keys.items():
                    eccodes.codes_set(handle, key, value)
                stored = np.roll(values, grid.shape[1] // 2, axis=1) / (
                    variables.GRAVITY if name == "z" else 1
                )
                eccodes.codes_set_values(handle, stored.ravel().astype(float))
                eccodes.codes_write(handle, file)
                eccodes.codes_release(handle)


def write_netcdf(folder: Path, fields: np.ndarray, grid: Grid, old: bool) -> None:
    """Surface and level files: the new store's deflated float32, or the old one's packed int16."""
    clock, vertical = ("time", "level") if old else ("valid_time", "pressure_level")
    coords = {clock: TIMES, "latitude": grid.lat, "longitude": grid.lon}
    surface, upper = xr.Dataset(coords=coords), xr.Dataset(coords=coords | {vertical: list(V1_5.levels)})
    for name in dict.fromkeys(channel.name for channel in CHANNELS):
        values = fields[:, [position for position, channel in enumerate(CHANNELS) if channel.name == name]]
        units = {"units": variables.lookup(name).units}
        if name in V1_5.atmos_vars:
            upper[name] = (clock, vertical, "latitude", "longitude"), values, units
        else:
            surface[_CDS_NAMES.get(name, name)] = (clock, "latitude", "longitude"), values[:, 0], units
    for name, data in ("surface", surface), ("levels", upper):
        for field in data.values():
            low, high = float(field.min()), float(field.max())
            halves = tuple(-(-size // 2) for size in field.shape)
            field.encoding = (
                {
                    "dtype": "int16",
                    "scale_factor": (high - low) / 65e3,
                    "add_offset": (high + low) / 2,
                    "_FillValue": -32767,
                }
                if old
                else {
                    "zlib": True,
                    "complevel": 1,
                    "shuffle": True,
                    "chunksizes": halves if field.ndim == 4 else (1, *grid.shape),
                }
            )
        data.to_netcdf(folder / f"{name}.nc", format="NETCDF3_64BIT" if old else "NETCDF4")


def ours(folder: Path, grid: Grid) -> np.ndarray:
    messages._describe.cache_clear()  # As in a new process.
    return open_sources(folder).read(CHANNELS, TIMES, grid=grid)


def _normalise(out: np.ndarray, channel: Channel, field: xr.DataArray) -> None:
    out[...] = field.values[..., : out.shape[-2], :]
    low, high = variables.plausible_range(channel)
    if not low <= out.min() <= out.max() <= high:
        raise ValueError(f"Bad values in {channel}")


def _copy_into(out: np.ndarray, datasets: Sequence[xr.Dataset]) -> None:
    """Load each variable once, reorder it, and hand out its levels."""
    arrays = {str(name): array for dataset in datasets for name, array in dataset.items()}
    for name in dict.fromkeys(channel.name for channel in CHANNELS):
        field = (
            arrays["gh"] * variables.GRAVITY
            if name == "z" and "gh" in arrays
            else arrays[_CDS_NAMES.get(name, name)]
        )
        field = field.compute()
        if field.longitude[0] < 0:
            field = field.roll(longitude=field.longitude.size // 2, roll_coords=True)
        for position, channel in enumerate(CHANNELS):
            if channel.name == name:
                layer = field.sel({field.dims[-3]: channel.level}) if channel.level else field
                _normalise(out[..., position, :, :], channel, layer)


def with_cfgrib(folder: Path, grid: Grid, indexes: Path | None = None) -> np.ndarray:
    """With `indexes`, cfgrib finds there the index files of an earlier reading."""
    out = np.empty((len(TIMES), len(CHANNELS), *grid.shape), np.float32)
    filters: list[dict] = [{"typeOfLevel": kind} for kind in ("isobaricInhPa", "meanSea")]
    filters += [{"paramId": list(_PARAMETERS.values())}, {"shortName": ["sp", "skt", "tcwv"]}]
    filters += [{"typeOfLevel": "heightAboveGround", "level": height} for height in (2, 10, 100)]
    with tempfile.TemporaryDirectory() as fresh:
        for state, path in zip(out, sorted(folder.iterdir()), strict=True):
            index = f"{indexes or fresh}/{path.name}.{{short_hash}}.idx"
            options = ({"indexpath": index, "filter_by_keys": keys} for keys in filters)
            _copy_into(state, [xr.open_dataset(path, engine="cfgrib", backend_kwargs=o) for o in options])
    return out


def with_netcdf4(folder: Path, grid: Grid) -> np.ndarray:
    out = np.empty((len(TIMES), len(CHANNELS), *grid.shape), np.float32)
    with xr.open_dataset(folder / "surface.nc") as surface, xr.open_dataset(folder / "levels.nc") as levels:
        _copy_into(out, [surface, levels])
    return out


def _clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def race(title: str, folder: Path, grid: Grid, peers: dict[str, Callable], repeats: int) -> None:
    """Alternate the contenders, keep each one's best time, and insist that they agree."""
    contenders: dict[str, Callable] = {"aurora-jax": ours, **peers}
    best = {name: np.full(2, np.inf) for name in contenders}
    sample = None
    for _ in range(repeats):
        for name, read in contenders.items():
            began = _clocks()
            fields = read(folder, grid)
            best[name] = np.minimum(best[name], _clocks() - began)
            sample = fields[..., ::7, ::7].copy() if sample is None else sample
            size = np.abs(sample).max(axis=(-2, -1), keepdims=True)
            # Unpacking rounds at the size of a whole variable, which dwarfs that of its lowest level.
            np.testing.assert_allclose(fields[..., ::7, ::7] / size, sample / size, atol=5e-4)
            del fields
    print(f"{title}, {sum(path.stat().st_size for path in folder.iterdir()) / 1e6:.0f} MB")
    for name, taken in best.items():
        ratio = taken / best["aurora-jax"]
        print(f"  {name:32}{taken[0]:6.2f} s {ratio[0]:4.1f} ×    CPU{taken[1]:6.2f} s {ratio[1]:4.1f} ×")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--resolution", type=float, default=0.25, help="in degrees")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args(argv)
    rows = round(180 / arguments.resolution)
    stored, grid = Grid.regular(rows + 1, 2 * rows), Grid.regular(rows, 2 * rows)
    fields = weather(stored)
    print(f"One start on {stored}, {os.cpu_count()} cores, best of {arguments.repeats}")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as indexes:
        write_grib(Path(folder), fields, stored)
        again = functools.partial(with_cfgrib, indexes=Path(indexes))
        peers: dict[str, Callable] = {"xarray, cfgrib": with_cfgrib, "xarray, cfgrib, indexed before": again}
        race("GRIB 2, CCSDS", Path(folder), grid, peers, arguments.repeats)
    for title, old in ("netCDF-4, deflated", False), ("netCDF-3, packed", True):
        with tempfile.TemporaryDirectory() as folder:
            write_netcdf(Path(folder), fields, stored, old)
            race(title, Path(folder), grid, {"xarray, netCDF4": with_netcdf4}, arguments.repeats)


if __name__ == "__main__":
    main()
