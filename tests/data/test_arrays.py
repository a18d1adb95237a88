"""Datasets, netCDF and Zarr, as people save them."""

import concurrent.futures
import pickle
import zipfile

import netCDF4
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from aurora_jax.channels import Channel
from aurora_jax.data import BadField, netcdf, open_forecast, open_sources
from aurora_jax.data.values import conversion
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from tests.data.weather import GRID, HOURS, START, TIMES, assert_close, dataset, expected, truth

CHANNELS = [*map(Channel, ("2t", "msl", "tcc")), *(Channel(n, p) for n in "zt" for p in (500, 850, 1000))]
CLEAN, WANTED = dataset(CHANNELS), expected(CHANNELS)
T2M, MSL = "2m_temperature", "mean_sea_level_pressure"


def converted(data, name, factor, units, offset=0):
    return data.assign({name: (data[name] * factor + offset).assign_attrs(units=units)})


SPELLINGS = {
    "short names": lambda d: d.rename(
        {T2M: "t2m", MSL: "MSL", "total_cloud_cover": "tcc", "temperature": "t"}
    ),
    "CMIP names": lambda d: d.rename({T2M: "tas", MSL: "psl", "latitude": "lat", "longitude": "lon"}),
    "CF names": lambda d: d.rename(temperature="air_temperature", **{MSL: "air_pressure_at_mean_sea_level"}),
    "CF attributes": lambda d: d.rename({MSL: "P0", "latitude": "y"}).pipe(
        lambda d: d.assign(
            P0=d.P0.assign_attrs(standard_name="air_pressure_at_mean_sea_level")
        ).assign_coords(y=d.y.assign_attrs(units="degrees_north"))
    ),
    "new CDS": lambda d: d.rename(time="valid_time", level="pressure_level").assign_coords(number=0),
    "height": lambda d: converted(d, "geopotential", 1 / 9.80665, "gpm").rename(geopotential="gh"),
    "bare height": lambda d: converted(d, "geopotential", 1 / 9.80665, "").rename(geopotential="gh"),
    "other units": lambda d: converted(
        converted(converted(d, MSL, 0.01, "hPa"), T2M, 1, "°C", -273.15), "total_cloud_cover", 100, "%"
    ),
    "unstated units": lambda d: converted(converted(d, MSL, 0.01, ""), "total_cloud_cover", 100, ""),
    "levels in Pa": lambda d: d.assign_coords(level=("level", d.level.values * 100.0, {"units": "Pa"})),
    "flat levels": lambda d: d.drop_vars("geopotential").assign(
        {f"z{p}": d.geopotential.sel(level=p, drop=True) for p in (500, 850, 1000)}
    ),
    "column at 360": lambda d: xr.concat(
        [d, d.isel(longitude=[0]).assign_coords(longitude=[360])], "longitude"
    ),
    "times as text": lambda d: d.assign_coords(time=TIMES.astype(str)),
    "mesh": lambda d: (
        d.rename(latitude="y", longitude="x")
        .drop_vars(["y", "x"])
        .assign_coords(
            lat=(("y", "x"), GRID.lat[:, None] + 0 * GRID.lon),
            lon=(("y", "x"), GRID.lon + 0 * GRID.lat[:, None]),
        )
    ),
    "CF forecast": lambda d: d.assign_coords(
        time=d.time.assign_attrs(standard_name="time"),
        forecast_period=("time", [0, 6, 12], {"standard_name": "forecast_period", "units": "hours"}),
    ),
    "dates apart": lambda d: d.assign_coords(time=TIMES - TIMES[0], datetime=("time", TIMES)),
    "NCAR names": lambda d: d.rename({T2M: "VAR_2T", MSL: "MSL"}),
    "a second name first": lambda d: xr.merge([(d[MSL] + 500).rename("slp"), d.rename({MSL: "msl"})]),
    "CDO times": lambda d: d.assign_coords(
        time=("time", 20240924 + np.arange(3) / 4, {"units": "day as %Y%m%d.%f"})
    ),
    "spare axis": lambda d: d.expand_dims("batch"),
    "expver": lambda d: xr.concat(
        [d.where(d.time < START), d.where(d.time >= START)], "expver"
    ).assign_coords(expver=[1, 5]),
    "steps of one run": lambda d: d.rename(time="step").assign_coords(step=TIMES - TIMES[0], time=TIMES[0]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_read_alike(spelling, tmp_path):
    data = SPELLINGS[spelling](CLEAN)
    data.to_netcdf(tmp_path / "weather")
    for source in map(open_sources, (data, tmp_path / "weather")):
        assert source.grid == GRID and set(source.channels) >= set(CHANNELS) and not source.members
        assert_close(source.read(CHANNELS, TIMES), WANTED, 1e-4)


@given(
    st.permutations(list(CLEAN.dims)),
    st.integers(0, 23),
    st.sets(st.sampled_from(list(CLEAN.dims))),
    st.booleans(),
)
def test_any_order_of_axes_and_origin_of_longitude(order, roll, flipped, signed):
    data = CLEAN.roll(longitude=roll, roll_coords=True).isel(dict.fromkeys(flipped, slice(None, None, -1)))
    data = data.assign_coords(longitude=(data.longitude + 180) % 360 - 180) if signed else data
    found = open_sources(data.transpose(*order)).read(CHANNELS, TIMES, grid=GRID.cropped(4))
    np.testing.assert_array_equal(found, WANTED[..., :12, :])


def packed(data):
    return {
        name: {
            "dtype": "int16",
            "scale_factor": np.ptp(v.values) / 6e4,
            "add_offset": (v.values.max() + v.values.min()) / 2,
            "_FillValue": -32767,
        }
        for name, v in data.astype(float).items()
    }


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_folders_globs_archives_and_formats(tmp_path):
    folder = tmp_path / "data [1]"
    (folder / "deep").mkdir(parents=True)
    CLEAN.isel(time=[0]).to_netcdf(folder / "old.nc", format="NETCDF3_64BIT", encoding=packed(CLEAN))
    CLEAN.isel(time=1).to_zarr(folder / "deep/scalar.zarr")
    with zipfile.ZipFile(folder / "zipped.nc", "w") as archive:
        for name in CLEAN:
            CLEAN[[name]].isel(time=[2]).to_netcdf(tmp_path / "part")
            archive.write(tmp_path / "part", f"{name}.nc")
    (folder / "README.txt").write_text("GRIB files, once")
    (folder / "loop").symlink_to(folder)
    (CLEAN * 0).to_zarr(folder / "a.zarr.partial")
    for name in (folder, f"{tmp_path}/data*"):
        source = pickle.loads(pickle.dumps(open_sources(name)))
        np.testing.assert_array_equal(source.times, TIMES)
        assert_close(source.read(CHANNELS, TIMES), WANTED)
    with pytest.raises(UserError, match="unfinished"):
        open_sources(folder / "a.zarr.partial")


@pytest.mark.parametrize("kind", ["NETCDF3_64BIT", "NETCDF4"])
@pytest.mark.parametrize("lost", [10, 3000])
def test_a_truncated_file_is_refused(tmp_path, kind, lost):
    path = tmp_path / "a.nc"
    CLEAN.to_netcdf(path, format=kind, encoding=packed(CLEAN), unlimited_dims=["time"])
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(UserError, match=r"cut short|damaged"):
        open_sources(path)


@pytest.mark.parametrize(
    ("content", "words"), [(b"", "empty"), (b"<html>", "html"), (b"PK\3\4..", "damaged ZIP")]
)
def test_foreign_files(tmp_path, content, words):
    (tmp_path / "a.nc").write_bytes(content)
    with pytest.raises(UserError, match=words):
        open_sources(tmp_path)


@pytest.mark.parametrize("shuffle", [True, False])
def test_chunks_inflated_here_equal_the_netcdf_librarys(tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr(netcdf, "LARGE", 1)
    settings = {"zlib": True, "shuffle": shuffle, "chunksizes": (2, 2, 5, 7)}
    encoding = {"temperature": settings, "geopotential": settings | packed(CLEAN)["geopotential"]}
    CLEAN.where(CLEAN.latitude != 15).to_netcdf(tmp_path / "a.nc", encoding=encoding)
    with netCDF4.Dataset(tmp_path / "a.nc", "a") as file:
        file.createVariable("half", "f4", CLEAN.temperature.dims, fill_value=-9, **settings)[0] = 1
    ours = pickle.loads(pickle.dumps(netcdf.open_netcdf(tmp_path / "a.nc")))
    copies = []
    original = netcdf._Chunks._copy
    monkeypatch.setattr(netcdf._Chunks, "_copy", lambda *given: copies.append(original(*given)))
    with xr.open_dataset(tmp_path / "a.nc") as theirs:
        for part in ({}, {"time": 2, "level": slice(1, 3), "longitude": slice(3, 20, 4)}):
            found, wanted = ours.isel(part).compute(), theirs.isel(part)
            xr.testing.assert_identical(found.drop_vars("geopotential"), wanted.drop_vars("geopotential"))
            np.testing.assert_allclose(found.geopotential, wanted.geopotential, atol=0.01)
    assert copies


@pytest.mark.parametrize(
    ("name", "spellings", "factor"),
    [
        ("10u", ["m.s-1", "m/sec", "meters per second", "metre second-1", "m s⁻¹", "m·s**-1"], 1),
        ("10u", ["km/hr", "km h-1"], 1 / 3.6),
        ("2t", ["℃", "ºC", "degrees_C"], 1),
        ("msl", ["hectopascals"], 100),
        ("tcc", ["(0 - 1)", "[0-1]", "0..1"], 1),
    ],
)
def test_spellings_of_units(name, spellings, factor):
    assert {conversion(Channel(name), units)[0] for units in spellings} == {factor}


def test_a_dataset_that_was_opened_without_decoding(tmp_path):
    wind = [Channel("10u")]
    packing = {"dtype": "int16", "scale_factor": 1e-5, "_FillValue": -32767}
    dataset(wind).to_netcdf(tmp_path / "a.nc", encoding={"10m_u_component_of_wind": packing})
    with xr.open_dataset(tmp_path / "a.nc", decode_cf=False) as raw:
        assert_close(open_sources(raw).read(wind, TIMES), expected(wind), 0.01)


@pytest.mark.parametrize(
    ("kind", "step", "names"),
    [
        ("atmosphere", "instant", ["tcc"]),
        ("lowCloudLayer", "instant", ["lcc"]),
        ("convectiveCloudLayer", "instant", []),
        ("atmosphere", "avg", []),
    ],
)
def test_only_total_cloud_is_read_as_total_cloud(kind, step, names):
    cloud = CLEAN.total_cloud_cover.assign_attrs(GRIB_typeOfLevel=kind, GRIB_stepType=step)
    assert open_sources(CLEAN[[T2M]].assign(tcc=cloud)).channels == tuple(map(Channel, ["2t", *names]))


def test_values_that_were_never_written_are_absent(tmp_path):
    CLEAN.to_netcdf(tmp_path / "a.nc", unlimited_dims="time", encoding={T2M: {"_FillValue": None}})
    with netCDF4.Dataset(tmp_path / "a.nc", "a") as file:
        file["time"][3] = 18
    found = open_sources(tmp_path / "a.nc").read(CHANNELS[:1], TIMES[1:] + 6 * HOURS, missing="nan")
    np.testing.assert_array_equal(found, [WANTED[2, :1], WANTED[2, :1] * np.nan])


def test_graphcasts_layout_opens_as_a_forecast(tmp_path):
    start = TIMES[0] - 6 * HOURS
    saved = CLEAN.expand_dims("batch").assign_coords(
        time=TIMES - start, datetime=(("batch", "time"), TIMES[None])
    )
    saved.to_netcdf(tmp_path / "a.nc")
    for source in (saved, tmp_path / "a.nc"):
        np.testing.assert_array_equal(open_forecast(source).read(CHANNELS, start, "12h"), WANTED[1:2])


def as_run(data, start):
    return data.rename(time="step").assign_coords(step=data.time.values - start, time=start)


def test_what_lies_beside_the_weather_is_not_read_for_it(tmp_path):
    folder, wrong, ours = tmp_path / "era5 [2024]", CLEAN + 0.5, {"aurora_jax_format": 1}
    folder.mkdir()
    CLEAN.to_netcdf(folder / "surface.nc")
    (folder / "README.txt").write_text("notes")
    members = as_run(wrong, START - 12 * HOURS).expand_dims(number=[0, 1])
    members.assign_attrs(ours).to_netcdf(folder / "forecast.nc")
    named = sorted(folder.iterdir())
    wrong.assign_attrs(ours).to_netcdf(folder / "copy.nc")
    as_run(wrong, START - 12 * HOURS).to_netcdf(folder / "hres.nc")
    xr.Dataset({"wind": ("storm", [1])}).to_netcdf(folder / "ibtracs.nc")
    CLEAN[[T2M]].expand_dims(layer=2).to_netcdf(folder / "layers.nc")
    (folder / "next.nc.part").write_bytes(b"CDF\1")
    for sources in (folder, str(folder / "*.nc"), named):
        source = open_sources(sources)
        assert not source.members
        np.testing.assert_array_equal(source.read(CHANNELS, TIMES), WANTED)
    assert open_sources(folder / "forecast.nc").members == (0, 1)


def test_of_neighbouring_runs_the_shortest_lead_is_read():
    earlier, later = as_run(CLEAN + 0.5, TIMES[0]), as_run(CLEAN.isel(time=[1, 2]), TIMES[1])
    found = open_sources([earlier, later]).read(CHANNELS, TIMES)
    np.testing.assert_array_equal(found, [WANTED[0] + 0.5, *WANTED[1:]])
    np.testing.assert_array_equal(open_sources([earlier, CLEAN]).read(CHANNELS, TIMES), WANTED + 0.5)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (converted(CLEAN, "total_cloud_cover", 1, "%"), "its units are %, but"),
        (CLEAN.rename({T2M: "var167"}), "It has var167"),
    ],
)
def test_stale_units_and_unknown_names_are_pointed_out(data, words):
    with pytest.raises(UserError, match=words):
        open_sources(data).read(CHANNELS, TIMES)


def test_threads_share_a_source(tmp_path):
    CLEAN.to_netcdf(tmp_path / "a.nc", encoding={name: {"zlib": True} for name in CLEAN})
    source = open_sources(tmp_path / "a.nc")
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda i: source.read(CHANNELS, TIMES[[i % 3]])[0], range(48)))
    np.testing.assert_array_equal(found, np.tile(WANTED, (16, 1, 1, 1)))


def test_everything_missing_is_in_one_message():
    wanted = [*CHANNELS, Channel("10u"), Channel("z", 50)]
    with pytest.raises(UserError) as caught:
        open_sources(CLEAN).check(wanted, [START, "2024-09-25"], statics=["lsm", "slt_1", "slt_2"])
    for words in ("10u; z at 50 hPa", "for 2024-09-25T00 (it has 2024-09-24T00,", "static fields lsm, slt\n"):
        assert words in str(caught.value)


def test_later_sources_fill_gaps_and_only_gaps():
    first = CLEAN.drop_vars(MSL).isel(time=[0, 1], level=[0, 1])
    source = open_sources([first, dataset(CHANNELS, member=1)])
    from_first = np.array(
        [[t < 2 and c.name != "msl" and c.level != 1000 for c in CHANNELS] for t in range(3)]
    )
    wanted = np.where(from_first[..., None, None], WANTED, expected(CHANNELS, member=1))
    np.testing.assert_array_equal(source.read(CHANNELS, TIMES), wanted)


def test_many_files_and_the_latest_start(tmp_path):
    times = START + np.arange(8) * 3 * HOURS
    for time in times:
        dataset(CHANNELS[:1], [time]).to_netcdf(tmp_path / f"{time.item():%d%H}.nc")
    source = open_sources(tmp_path)
    assert_close(source.read(CHANNELS[:1], times[::-1]), expected(CHANNELS[:1], times[::-1]))
    assert source.latest(CHANNELS[:1], np.array([-6, 0]) * HOURS) == START + 18 * HOURS


@pytest.mark.parametrize(
    ("value", "words"),
    [(np.nan, "1 of its 312 values are NaN.*latitude 60, longitude 45"), (-999, "-999"), (np.inf, "inf")],
)
def test_bad_values_name_the_field_and_time(value, words):
    data = CLEAN.copy(deep=True)
    data.temperature[1, 0, 2, 3] = value
    with pytest.raises(BadField, match=f"t at 500 hPa for 2024-09-24T06 .*{words}"):
        open_sources(data).read(CHANNELS, TIMES)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (converted(CLEAN, "geopotential", 1 / 9.8, "m2 s-2"), "z at 500 hPa.*Check its units"),
        (converted(CLEAN, MSL, 1, "psi"), "'psi'"),
        (
            CLEAN.assign_coords(level=CLEAN.level.assign_attrs(long_name="model_level_number")),
            "not pressures",
        ),
        (CLEAN.assign_coords(level=np.arange(CLEAN.sizes["level"])), "not pressures.*label them in hPa"),
        (CLEAN.isel(time=0, drop=True), "Missing"),
        (CLEAN.assign_coords(time=[0, 1, 2]), "not dates"),
        (CLEAN.drop_vars("latitude"), "no latitude"),
        (CLEAN.assign_attrs(aurora_jax_format=2), "Upgrade"),
        (CLEAN.expand_dims(quantile=2), "dimension quantile"),
    ],
)
def test_refusals_name_the_cause(data, words):
    with pytest.raises(UserError, match=words):
        open_sources(data).read(CHANNELS, TIMES)


def test_expected_holes_are_filled_or_kept():
    data = dataset([Channel("ci")])
    source, wanted = open_sources(data.where(data.latitude > 0)), expected([Channel("ci")])
    for missing, hole in (("refuse", 0), ("nan", np.nan)):
        wanted[..., 6:, :] = hole
        np.testing.assert_array_equal(source.read([Channel("ci")], TIMES, missing=missing), wanted)
    assert not source.read([Channel("ci")], TIMES, grid=Grid.of([-15, -30], [0, 15])).any()
    assert np.isnan(source.read([Channel("ci"), Channel("2t")], ["2000-01-01"], missing="nan")).all()


def test_own_variables_static_fields_and_masks():
    classes = np.arange(312).reshape(13, 24) % 8
    plane = ("latitude", "longitude")
    data = CLEAN.assign(
        Tracer=CLEAN.temperature * 1e9,
        slope=(plane, classes * 1.5),
        soil_type=(plane, classes - 1e-4),
        z=(plane, truth(Channel("z"))),
    )
    source = open_sources(data)
    assert source.statics == ("slope", "slt", "z")
    assert_close(source.read([Channel("Tracer", 850)], TIMES), expected([Channel("t", 850)]) * 1e9)
    assert_close(source.read([Channel("t2m")], TIMES), WANTED[:, :1])
    found = source.read_static(["slt_3", "slt", "slope", "z"])
    np.testing.assert_array_equal(found, [classes == 3, classes, classes * 1.5, truth(Channel("z"))])
    with pytest.raises(BadField, match="sea level"):
        open_sources(CLEAN.geopotential.sel(level=500, drop=True)).read_static(["z"])


def test_an_inherited_standard_name_does_not_displace_the_real_variable():
    anomaly = (CLEAN[MSL] + 500).assign_attrs(standard_name="air_pressure_at_mean_sea_level").rename("mine")
    source = open_sources([anomaly, CLEAN])
    found = source.read([Channel("msl"), Channel("mine")], TIMES)
    np.testing.assert_array_equal(found, WANTED[:, [1, 1]] + np.float32([0, 500])[:, None, None])


def test_a_grid_that_is_not_there_is_refused():
    with pytest.raises(UserError, match="--regrid"):
        open_sources(CLEAN).check(CHANNELS, TIMES, grid=Grid.regular(19, 36))


def test_forecasts_by_start_lead_and_member(tmp_path):
    channels, leads = [Channel("z", 500), Channel("scaled_tp_1h")], np.array([6, 12]) * HOURS
    members = [
        xr.concat(
            [dataset(channels, TIMES + lead, m).assign_coords(time=TIMES) for lead in leads],
            "prediction_timedelta",
        )
        for m in (1, 5)
    ]
    data = xr.concat(members, "number").assign_coords(number=[1, 5], prediction_timedelta=leads)
    assert Channel("tp_since_start") in open_forecast(data).channels
    data.total_precipitation.attrs["accumulation_window"] = "1h"
    data.to_zarr(tmp_path / "f.zarr", zarr_format=2)
    forecast = open_forecast(tmp_path / "f.zarr")
    assert forecast.members == (1, 5) and set(forecast.channels) == set(channels)
    assert forecast.starts.tolist() == TIMES.tolist() and forecast.leads.tolist() == leads.tolist()
    wanted = np.concatenate([expected(channels, [START + 12 * HOURS], member) for member in (1, 5)])
    np.testing.assert_array_equal(forecast.read(channels, START, "12h"), wanted)
    assert (
        not forecast.has(channels[0], START, "18h") and np.isnan(forecast.read(channels, START, "18h")).all()
    )
    with pytest.raises(UserError, match="choose among 1, 5"):
        open_sources(data).read(channels, [START])


def test_climatologies_answer_for_any_time():
    field = CLEAN[[T2M]].isel(time=0, drop=True)
    days, hours = xr.DataArray(np.arange(1, 367), dims="dayofyear"), xr.DataArray([0, 6], dims="hour")
    source = open_sources((field + days / 10 + hours).assign_coords(dayofyear=days, hour=hours))
    np.testing.assert_allclose(source.read(CHANNELS[:1], ["1999-02-01T06"]), WANTED[:1, :1] + 9.2, rtol=1e-6)
    assert not source.has(CHANNELS[0], "1999-02-01T12")
    mean = open_sources(CLEAN.isel(time=0, drop=True), timeless=True)
    assert set(mean.channels) == set(CHANNELS)
    np.testing.assert_array_equal(mean.read(CHANNELS, ["1999-02-01"]), WANTED[:1])


@pytest.mark.parametrize("factor", [1, 9.80665])
def test_the_earths_surface_without_units_is_known_by_the_height_of_tibet(factor):
    height = np.zeros(GRID.shape, "f4")
    height[4, 6], height[8, 19] = 5200, 3900
    surface = xr.DataArray(height * factor, {"lat": GRID.lat, "lon": GRID.lon}, name="z")
    np.testing.assert_allclose(open_sources(surface).read_static(["z"])[0], 9.80665 * height, rtol=1e-6)


@pytest.mark.parametrize(
    ("centre", "hour", "read"), [("ecmf", 0, True), ("ecmf", 6, False), ("kwbc", 0, False)]
)
def test_totals_whose_window_cfgrib_has_lost_are_not_taken_for_running_ones(centre, hour, read):
    start = np.datetime64("2024-09-24T00", "ns") + hour * HOURS
    fields = (
        CLEAN["2m_temperature"].rename(time="step").assign_coords(step=np.arange(1, 4) * HOURS, time=start)
    )
    rain = (fields * 0).assign_attrs(units="m", GRIB_stepType="accum")
    source = open_sources(xr.Dataset({"t2m": fields, "tp": rain}, attrs={"GRIB_centre": centre}))
    assert (Channel("tp_since_start") in source.channels) == read
    assert read or "Give the GRIB file itself" in source.notes[0]


@pytest.mark.parametrize("step, west", [(0.1, 0), (0.1, -180), (0.4, -180), (0.0703125, 0), (1 / 3, 0)])
def test_single_precision_coordinates_are_those_meant(step, west):
    meant = Grid.regular(round(180 / step) + 1, round(360 / step))
    lat, lon = meant.lat.astype("f4"), (meant.lon + west).astype("f4")
    if step in (0.1, 0.4):
        lat, lon = np.arange(90, -90.01, -step, "f4"), np.arange(west, west + 359.99, step, "f4")
    land = np.broadcast_to(np.float32(0), meant.shape)
    assert open_sources(xr.Dataset({"lsm": (("lat", "lon"), land)}, {"lat": lat, "lon": lon})).grid.matches(
        meant
    )
