import zipfile

import numpy as np
import pytest
import xarray as xr

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.cli import main
from aurora_jax.data import BadField, open_forecast, open_sources
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from tests.data.weather import GRID, HOURS, START, TIMES, assert_close, dataset, message

# ECMWF's numbers for the parameters, from which ecCodes takes their names and units.
COLUMNS = {"tcco": 210127, "tc_no": 218027, "tcno2": 210125, "gtco3": 210206, "tcso2": 210126}
PARTICLES = {"pm1": 210072, "pm2p5": 210073, "pm10": 210074}
GASES = {"co": 210123, "no": 217027, "no2": 210121, "go3": 210203, "so2": 210122}
WAVES = {"swh": 229, "mwd": 230, "pp1d": 231, "mwp": 232, "shww": 234, "mdww": 235, "mpww": 236, "shts": 237}
WAVES |= {"mdts": 238, "mpts": 239, "swh1": 121, "mwd1": 122, "mwp1": 123, "swh2": 124, "mwd2": 125}
WAVES |= {"mwp2": 126, "wind": 245, "dwi": 249}
SWH, MWD = Channel("swh"), Channel("mwd")
FINE = Grid.regular(25, 48)


def pattern(seed, size, grid=GRID):
    return (size * np.random.default_rng(seed).uniform(0.1, 1, grid.shape)).astype("f4")


def sea_state(grid=GRID):
    """Land from 90°E to 180°, and waves that come from either side of north."""
    land = (grid.lon >= 90) & (grid.lon <= 180)
    height = np.where(land, np.nan, np.full(grid.shape, 2.0))
    bearing = np.where(land, np.nan, np.resize([350.0, 10.0], grid.shape))
    fields = {"swh": (height, "m"), "mwd": (bearing, "Degree true")}
    dims = ("valid_time", "latitude", "longitude")
    return xr.Dataset(
        {name: (dims, np.array([v] * 3, "f4"), {"units": units}) for name, (v, units) in fields.items()},
        {"valid_time": TIMES.astype("datetime64[ns]"), "latitude": grid.lat, "longitude": grid.lon},
    )


@pytest.mark.parametrize("edition", [1, 2])
def test_grib_parameters_are_read_under_auroras_names_and_waves_keep_their_nan(tmp_path, edition):
    fields, messages = {}, []
    for name, number in (COLUMNS | PARTICLES | GASES | {k: 140000 + n for k, n in WAVES.items()}).items():
        values = pattern(number, 9 if name in WAVES else 1e-6)
        if name in WAVES:
            values[3:6, 4:9] = np.nan
        keys = {"paramId": number} | ({"typeOfLevel": "isobaricInhPa", "level": 850} if name in GASES else {})
        fields[Channel(name, keys.get("level"))] = values
        messages.append(message(keys, values, edition=edition))
    (tmp_path / "mars").write_bytes(b"".join(messages))
    found = open_sources(tmp_path / "mars").read(list(fields), [START])[0]
    np.testing.assert_allclose(found, list(fields.values()), rtol=1e-3)


@pytest.mark.parametrize("leads", [[0], [0, 6]])
def test_the_atmosphere_data_stores_zip(tmp_path, leads):
    starts = (START + np.array([-6, 6]) * HOURS).astype("datetime64[ns]")
    values = 1e-7 * np.random.default_rng(0).random((len(leads), 2, 2, *GRID.shape), "f4")
    dims = ("forecast_period", "forecast_reference_time", "pressure_level", "latitude", "longitude")
    coords = {
        "forecast_period": ("forecast_period", np.array(leads, float), {"units": "hours"}),
        "forecast_reference_time": starts,
        "valid_time": (dims[1::-1], starts[:, None] + np.array(leads) * HOURS, {"standard_name": "time"}),
        "pressure_level": [1000.0, 500.0],
        "latitude": GRID.lat,
        "longitude": GRID.lon,
    }
    levels = xr.Dataset({"no2": (dims, values, {"units": "kg kg**-1"})}, coords)
    surface = levels.isel(pressure_level=0, drop=True).rename(no2="pm2p5")
    surface["pm2p5"].attrs["units"] = "kg m**-3"
    with zipfile.ZipFile(tmp_path / "cams.nc.zip", "w") as archive:
        for name, part in ("data_plev.nc", levels), ("data_sfc.nc", surface):
            part.to_netcdf(tmp_path / name)
            archive.write(tmp_path / name, name)
    channels = [Channel("pm2p5"), Channel("no2", 500)]
    np.testing.assert_array_equal(open_sources(tmp_path / "cams.nc.zip").read(channels, starts), values[0])
    found = open_forecast(tmp_path / "cams.nc.zip").read(channels, starts[1], f"{leads[-1]}h")
    np.testing.assert_array_equal(found[0], values[-1, 1])


@pytest.mark.parametrize(
    ("name", "units", "stored", "wanted"),
    [
        ("PM2.5", "µg/m³", 35, 3.5e-8),
        ("pm10", "", 35, 3.5e-8),
        ("total_column_ozone", "DU", 300, 300 * 2.1415e-5),  # ECMWF's factor
        ("tcno2", "molec/cm2", 1e16, 7.64e-6),
        ("o3_500", "ppbv", 50, 8.286e-8),
        ("mwd", "degree_true", -90, 270),
        ("mwp", "seconds", 8, 8),
    ],
)
def test_units(name, units, stored, wanted):
    field = dataset([Channel("2t")])["2m_temperature"] * 0 + stored
    source = open_sources(field.assign_attrs(units=units).rename(name))
    np.testing.assert_allclose(source.read([variables.parse_channel(name)], [START]), wanted, rtol=1e-3)


def test_a_gas_without_a_level_stays_the_users_own_variable():
    field = (dataset([Channel("2t")])["2m_temperature"] * 0 + 40).assign_attrs(units="ug m-3")
    source = open_sources(field.rename("ozone"))
    assert variables.select_channels("ozone", source.channels) == [Channel("ozone")]
    assert (source.read(source.channels, [START]) == 40).all()


def test_refining_keeps_the_coast_and_averages_directions_across_north():
    height, bearing = open_sources(sea_state(), regrid="bilinear").read([SWH, MWD], [START], grid=FINE)[0]
    land = np.broadcast_to((FINE.lon >= 90) & (FINE.lon <= 180), FINE.shape)
    assert (np.isnan(height) == land).all() and (np.isnan(bearing) == land).all()
    np.testing.assert_allclose(height[~land], 2, rtol=1e-6)
    np.testing.assert_allclose(np.cos(np.deg2rad(bearing[:, 1:11:2])), 1, atol=1e-6)


def test_coarsening_keeps_the_cells_that_are_mostly_sea():
    waves = sea_state(FINE)
    waves["swh"][..., [3, 4, 5, 16, 17]] = np.nan
    waves["swh"][..., 15] = 5  # A quarter of the cell at 120°E, and of that at 105°E.
    height = open_sources(waves, regrid="conservative").read([SWH], [START], grid=GRID)[0, 0, 6]
    assert GRID.lon[np.isnan(height)].tolist() == [30, 90, 105, 120, 135, 150, 165, 180]


def test_the_winds_components_are_made_from_a_speed_and_a_direction_in_two_files():
    waves = sea_state()
    speed = (waves["swh"] * 5).assign_attrs(units="m s**-1").rename("wind").sortby("latitude")
    from_west_south_west = (waves["mwd"] * 0 + 240).rename("dwi")
    source = open_sources(open_sources([speed, from_west_south_west]))
    east, north = source.read([Channel("10u_wave"), Channel("10v_wave")], [START])[0]
    np.testing.assert_allclose(east, waves["swh"][0] / 2 * 75**0.5, rtol=1e-6)
    np.testing.assert_allclose(north, waves["swh"][0] / 2 * 5, rtol=1e-6)


def test_blank_waves_are_a_gap_on_the_globe_and_land_in_a_region():
    with pytest.raises(BadField, match="blank"):
        open_sources(sea_state() * np.nan).read([SWH], [START])
    assert np.isnan(open_sources(sea_state().sel(longitude=slice(90, 180))).read([SWH], [START])).all()


def test_waves_on_a_coarser_file_than_the_weather(tmp_path, capsys):
    sea_state().to_netcdf(tmp_path / "a_waves.nc")
    weather = dataset([Channel("2t")], grid=FINE)
    weather.to_netcdf(tmp_path / "b_weather.nc")
    assert open_sources(tmp_path).grid == FINE
    with pytest.raises(UserError, match=r"a_waves\.nc.*--regrid"):
        open_sources(tmp_path).check([SWH, Channel("2t")], [START])
    assert main(["inspect", str(tmp_path)]) == 0
    assert "13 × 24 grid" in capsys.readouterr().out
    prepare = ["prepare", "--input", str(tmp_path / "*.nc"), "--out"]
    assert main([*prepare, str(tmp_path / "both.zarr"), "--regrid", "bilinear"]) == 0
    both = open_sources(tmp_path / "both.zarr")
    assert_close(both.read([Channel("2t")], TIMES)[:, 0], weather["2m_temperature"].values)
    assert np.isnan(both.read([SWH], TIMES)).mean() == 13 / 48
    assert both.statistics["swh"][0] == pytest.approx(2)
    assert main([*prepare, str(tmp_path / "waves.zarr"), "--variables", "swh"]) == 0
    assert open_sources(tmp_path / "waves.zarr").grid == GRID
