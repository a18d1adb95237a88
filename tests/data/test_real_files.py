"""Real files, against what xarray and cfgrib make of them."""

import zipfile

import numpy as np
import pytest
import xarray as xr

from aurora_jax.channels import Channel
from aurora_jax.data import open_forecast, open_sources
from aurora_jax.errors import UserError

GFS = "snapshots/gfs_2.5deg_2011011012_f120.grib2"
LEVELS = {"typeOfLevel": "isobaricInhPa"}

# The file, our channel, the other reader's name, its GRIB filter, and the factor between the units.
CASES = [
    ("timeseries/era5_msl_vo850_2.5deg_6h_2025-12_2026-02.nc", ("vo", 850), "vo", None, 1),
    ("timeseries/gfs_z500_1deg_6h_2021-02_2021-05.nc", ("z", 500), "z500", None, 1),
    ("timeseries/gfs_t2m_1deg_6h_2021-02_2021-03.nc", ("2t",), "t2m", None, 1),
    ("snapshots/era5_tl31_19590102T00.nc", ("q", 700), "specific_humidity", None, 1),
    ("snapshots/era5_tl31_19590102T00.nc", ("ci",), "sea_ice_cover", None, 1),
    ("static/era5_static_0.25deg.nc", ("z",), "z", None, 1),
    ("layouts/cds_new_pressure_levels_37.nc", ("z", 1), "z", None, 1),
    ("layouts/cds_new_single_levels.nc", ("10v",), "v10", None, 1),
    ("layouts/cds_new_zip_named_nc.nc", ("2t",), "t2m", None, 1),
    ("layouts/cds_old_pressure_levels.nc", ("t", 925), "t", None, 1),
    ("layouts/cds_old_expver_dim.nc", ("100u",), "u100", None, 1),
    ("layouts/era5_regional_2t.grib", ("2t",), "t2m", {}, 1),
    ("layouts/ifs_opendata_0.4deg_gh_r.grib2", ("z", 700), "gh", {"shortName": "gh"}, 9.80665),
    ("layouts/ifs_opendata_0.4deg_gh_r.grib2", ("stl1",), "st", {"shortName": "st"}, 1),
    ("layouts/ifs_opendata_0.25deg_2t_msl.grib2", ("2t",), "t2m", {"shortName": "2t"}, 1),
    ("layouts/aifs_opendata_0.25deg_t500.grib2", ("t", 500), "t", {}, 1),
    ("layouts/ifs_south_to_north.grib", ("skt",), "skt", {}, 1),
    ("cyclones/gfs_michael_2018/gfs_1deg_uv10_2018100912.grib2", ("10v",), "v10", {}, 1),
    (GFS, ("v", 250), "v", LEVELS | {"shortName": "v"}, 1),
    (GFS, ("scaled_sd",), "sdwe", {"shortName": "sdwe"}, 1e-3),
    (GFS, ("z",), "orog", {"shortName": "orog"}, 9.80665),
]


def in_our_order(field):
    field = field.assign_coords(longitude=(field.longitude % 360).round(4) % 360)
    return (
        field.sortby("longitude").sortby("latitude", ascending=False).transpose(..., "latitude", "longitude")
    )


def through_cfgrib(path, keys):
    return xr.open_dataset(path, engine="cfgrib", backend_kwargs={"indexpath": "", "filter_by_keys": keys})


@pytest.mark.parametrize(("file", "channel", "name", "keys", "factor"), CASES)
def test_values_times_and_coordinates(shared, tmp_path, file, channel, name, keys, factor):
    path, channel = shared / file, Channel(*channel)
    source = open_sources(path)
    if zipfile.is_zipfile(path):
        path = zipfile.ZipFile(path).extract("data_stream-oper_stepType-instant.nc", tmp_path)
    field = (xr.open_dataset(path) if keys is None else through_cfgrib(path, keys))[name]
    field = field.max("expver") if "expver" in field.dims else field
    field = field.sel(
        {dim: channel.level for dim in ("level", "pressure_level", "isobaricInhPa") if dim in field.dims}
    )
    times = np.atleast_1d(field["valid_time" if "valid_time" in field.coords else "time"])
    field = in_our_order(field)
    found = source.read([channel], times, missing="nan")
    np.testing.assert_allclose(found.reshape(field.shape), field * factor, rtol=3e-7)
    np.testing.assert_allclose(source.grid.lat, field.latitude, atol=1e-4)
    np.testing.assert_allclose(source.grid.lon, field.longitude, atol=1e-4)
    source.read(source.channels, times[-1:], missing="nan")  # No real value may be taken for absurd.


def test_the_control_and_the_members_open_together(shared):
    path = shared / "ensembles/ifs_ens_51_members_20131025.grib"
    parts = [
        in_our_order(through_cfgrib(path, {"shortName": "z", "dataType": kind}).z) for kind in ("cf", "pf")
    ]
    forecast = open_forecast(path)
    assert forecast.members == tuple(range(51))
    np.testing.assert_array_equal(
        forecast.read([Channel("z", 850)], "2013-10-25", "78h")[:, 0], np.concatenate([[parts[0]], parts[1]])
    )


def test_mean_cloud_is_not_taken_for_the_cloud_of_an_instant(shared):
    with pytest.raises(UserError, match="tcc; q at 500 hPa"):
        open_sources(shared / GFS).check([Channel("tcc"), Channel("q", 500)], ["2011-01-15T12"])


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("layouts/ifs_reduced_gaussian.grib", "reduced Gaussian"),
        ("cyclones/IBTrACS.last3years.v04r01.nc", "latitude"),
        ("cyclones/ibtracs.ACTIVE.list.v04r01.csv", "not netCDF, GRIB or Zarr"),
    ],
)
def test_refusals(shared, file, words):
    with pytest.raises(UserError, match=words):
        open_sources(shared / file)
