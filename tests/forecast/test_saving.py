"""What is saved, against xarray's and NumPy's own arithmetic on the whole forecast."""

import collections
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from aurora_jax.channels import Channel
from aurora_jax.data import open_forecast
from aurora_jax.errors import UserError
from aurora_jax.forecast.options import Options
from aurora_jax.forecast.places import find_place
from aurora_jax.forecast.stores import Store
from aurora_jax.forecast.summaries import Product, Summary
from aurora_jax.grid import Grid
from tests.data.weather import GRID, HOURS
from tests.forecast.small import INIT, STARTS, T2M, run

RANGE = "2024-09-24T06/2024-09-24T12/6h"


@pytest.mark.parametrize("name", ["out.zarr", "out.nc"])
def test_files_hold_what_memory_does(folder, file, ensemble, tmp_path, name):
    out = tmp_path / name
    assert run(folder, file, out, "--members", 2, "--variables", "t2m,tp", "Z", init=RANGE) == 0
    assert list(tmp_path.iterdir()) == [out]
    with xr.open_dataset(out, engine="zarr" if out.is_dir() else "netcdf4") as saved:
        wanted = ensemble[[T2M, "total_precipitation", "geopotential"]].isel(number=[0, 1])
        xr.testing.assert_identical(saved.load().drop_attrs(deep=False), wanted.drop_attrs(deep=False))
        assert saved.aurora_jax_format == 1
    read = open_forecast(out).read([Channel("scaled_tp_1h")], STARTS[1], "12h")
    np.testing.assert_array_equal(read[:, 0], wanted.total_precipitation[1, :, 1])


def test_variables_and_levels(forecaster, analysis, ensemble):
    def saved(**options):
        found = forecaster.forecast(analysis, INIT, "6h", **options)
        xr.testing.assert_equal(found, ensemble[list(found)].sel(found.coords))
        return list(found), found.level.values.tolist() if "level" in found.dims else None

    assert saved(variables="z500,t850") == (["geopotential", "temperature"], [500, 850])
    assert saved(variables=["2t", "z"], levels="850hPa") == ([T2M, "geopotential"], [850])
    names, levels = saved(variables="surface")
    assert len(names) == 25 and levels is None


def test_totals_sum_every_hour_whichever_are_saved(forecaster, analysis, hourly):
    def summed(hours):
        return (
            hourly.total_precipitation.rolling(prediction_timedelta=hours)
            .construct("hour")
            .sum("hour", skipna=False)
        )

    found = forecaster.forecast(analysis, INIT, "12h", members=2, variables="2t,tp_6h,tp_12h")
    assert list(found) == [T2M, "total_precipitation_6hr", "total_precipitation_12hr"]
    assert found.total_precipitation_12hr.accumulation_window == "12h"
    assert found.total_precipitation_12hr[:, :, 0].isnull().all()
    sparse = forecaster.forecast(analysis, INIT, "12h", members=2, variables="tp", totals="2h", every="12h")
    for total, hours in (found, 6), (found, 12), (sparse, 2):
        wanted = summed(hours).sel(prediction_timedelta=total.prediction_timedelta)
        xr.testing.assert_allclose(total[f"total_precipitation_{hours}hr"], wanted, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize(
    ("region", "longitudes"),
    [
        ("-30,45,-30,20", [-30, -15, 0, 15]),
        ("-30,45,330,20", [-30, -15, 0, 15]),
        ("-30,45,170,-160", [180, 195]),
    ],
)
def test_regions(folder, file, ensemble, tmp_path, region, longitudes):
    assert run(folder, file, tmp_path / "out.zarr", "--region", region, "--variables", "2t") == 0
    saved = xr.open_zarr(tmp_path / "out.zarr", chunks=None)[T2M]
    assert saved.longitude.values.tolist() == longitudes
    wanted = ensemble[T2M][:1, :1].sel(latitude=slice(45, -30), longitude=np.array(longitudes) % 360)
    np.testing.assert_array_equal(saved, wanted)


@given(st.floats(-75, 90), st.floats(-180, 360))
def test_points_are_bilinear_also_across_greenwich(lat, lon):
    from scipy.interpolate import RegularGridInterpolator

    grid = GRID.cropped(4)
    field = np.random.default_rng(0).random(grid.shape)
    closed = RegularGridInterpolator((grid.lat, [*grid.lon, 360]), np.c_[field, field[:, 0]])
    found = find_place(grid, Options(points={"here": (lat, lon)})).take(Channel("2t"), field)
    np.testing.assert_allclose(found, closed([lat, lon % 360]), atol=1e-6)


def test_points_in_a_region_across_greenwich():
    grid = Grid.of([60, 50], [0, 10, 340, 350])
    field = np.array([[0.0, 10, -20, -10]] * 2)
    points = {lon: (55, lon) for lon in (-20, -12, -3, 10)}
    np.testing.assert_allclose(
        find_place(grid, Options(points=points)).take(Channel("2t"), field), list(points), atol=1e-5
    )
    with pytest.raises(UserError, match="outside"):
        find_place(grid, Options(points="55,100"))


def test_points_go_to_csv(folder, file, ensemble, tmp_path):
    stations, out = tmp_path / "stations.csv", tmp_path / "out.csv"
    stations.write_text("My stations\n\nLon;Station;LAT\n-15,0;=Tromsø;60\n\n", encoding="utf-8-sig")
    more = ["--points", stations, "South=30°S,37.5e", "--members", 2, "--variables", "2t,z"]
    assert run(folder, file, out, *more, init=RANGE) == 0
    table = pd.read_csv(out)
    keys = ["point", "latitude", "longitude", "init", "member", "lead_hours", "valid_time"]
    assert list(table) == [*keys, T2M, "geopotential_500", "geopotential_850"] and len(table) == 2 * 2 * 2 * 2
    rows = table.query("init == '2024-09-24T12:00:00' and member == 1 and lead_hours == 12").set_index(
        "point"
    )
    assert set(rows.valid_time) == {"2024-09-25T00:00:00"}
    frame = ensemble.sel(time=STARTS[1], number=1, prediction_timedelta=12 * HOURS, level=850)
    np.testing.assert_allclose(rows.loc["'=Tromsø", T2M], frame[T2M].sel(latitude=60, longitude=345))
    between = frame.geopotential.sel(latitude=-30, longitude=[30, 45]).mean()
    np.testing.assert_allclose(rows.loc["South", "geopotential_850"], between, rtol=1e-6)


@pytest.mark.parametrize("name", ["out.zarr", "out.nc"])
def test_statistics_at_points(forecaster, analysis, ensemble, tmp_path, name):
    options = {"points": {"A": (60, 15)}, "members": 5, "statistics": "median", "variables": "2t"}
    out = forecaster.save(tmp_path / name, analysis, STARTS, "12h", **options)
    with xr.open_dataset(out, engine="zarr" if out.is_dir() else "netcdf4") as saved:
        wanted = ensemble[T2M].sel(latitude=60, longitude=15).median("number")
        np.testing.assert_array_equal(saved[f"{T2M}_q50"].sel(point="A"), wanted)


def test_statistics_in_place_of_members(folder, file, ensemble, tmp_path):
    more = ["--members", 5, "--variables", "2t,z", "--statistics", "mean,spread,q10,max"]
    more += ["--above", "2t=5C", "--below", "t850=275"]
    assert run(folder, file, tmp_path / "out.zarr", *more, init=RANGE) == 0
    saved = xr.open_zarr(tmp_path / "out.zarr", chunks=None)
    wanted = {
        f"{T2M}_above_278.15": (ensemble[T2M] > 278.15).mean("number"),
        "temperature_850_below_275": (ensemble.temperature.sel(level=850) < 275).mean("number"),
    }
    assert all(((share > 0) & (share < 1)).any() for share in wanted.values())
    for name in (T2M, "geopotential"):
        members = ensemble[name].astype(float)
        wanted |= {name: members.mean("number"), f"{name}_spread": members.std("number", ddof=1)}
        wanted |= {
            f"{name}_q10": members.quantile(0.1, "number", skipna=False),
            f"{name}_q100": members.max("number"),
        }
    assert set(saved) == set(wanted) and "number" not in saved.dims and saved.ensemble_size == 5
    for name, values in wanted.items():
        np.testing.assert_allclose(saved[name], values, rtol=1e-3 if "spread" in name else 1e-6)


@given(st.lists(st.integers(1, 4), min_size=2, max_size=5), st.integers(0, 100))
def test_statistics_do_not_depend_on_batches_or_on_repeating_one(sizes, percent):
    members = (1e5 + 100 * np.random.default_rng(0).standard_normal((sum(sizes), 4))).astype("float32")
    members[:, 0] = np.nan
    msl = Channel("msl")
    products = [Product(msl, "spread"), Product(msl, "quantile", percent), Product(msl, "below", 1e5)]
    summary = Summary(products, len(members), 1, (4,))
    store = Store(summary.shapes)
    for turn, (size, end) in enumerate(zip(sizes, np.cumsum(sizes), strict=True)):
        for _ in range(2):
            found = [
                values
                for _, values in summary.add(store, turn, end - size, 0, msl, members[end - size : end])
            ]
    exact = members.astype(float)
    wanted = exact.std(0, ddof=1), np.percentile(exact, percent, 0), (exact < 1e5).mean(0) + 0 * exact[0]
    np.testing.assert_allclose(found, wanted, atol=0.02)


def test_a_forecast_that_cannot_fit_is_refused(forecaster, analysis, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(4e6))
    # 35 fields of 12 × 24 cells, for 50 members and 2 leads.
    with pytest.raises(UserError, match=r"needs up to 4\.0 MB, but .* has 4\.0 MB free.*--variables"):
        forecaster.save(tmp_path / "out.zarr", analysis, INIT, "12h", members=50)
    assert not list(tmp_path.iterdir())


def test_a_forecast_may_lie_beside_its_input_but_not_replace_it(forecaster, analysis, ensemble, tmp_path):
    era5, out = tmp_path / "surface.nc", tmp_path / "forecast.nc"
    analysis.to_netcdf(era5)
    with xr.open_dataset(era5) as opened:
        for source in (tmp_path, str(tmp_path / "*.nc"), opened):
            with pytest.raises(UserError, match="would replace the input"):
                forecaster.save(era5, source, INIT, "6h", overwrite=True)
    for start in STARTS:
        forecaster.save(out, tmp_path, start, "12h", members=2, overwrite=True)
    xr.testing.assert_equal(xr.load_dataset(out)[T2M], ensemble[T2M][1:, :2])


def test_nothing_is_overwritten_unasked_and_some_things_never(folder, file, tmp_path, capsys):
    out, notes = tmp_path / "out.zarr", tmp_path / "notes.txt"
    notes.write_text("mine")
    assert run(folder, file, out, "--variables", "2t", lead="6h") == 0
    for target, more, words in [
        (out, [], "already exists"),
        (file, ["--overwrite"], "would replace the input"),
        (tmp_path, ["--overwrite"], "folder of other things"),
        (notes, ["--overwrite"], "file of another kind"),
        (folder / "model.json", ["--overwrite"], "file of another kind"),
        (tmp_path / "out.grib2", [], "NAME.zarr or NAME.nc"),
        (tmp_path / "out.csv", [], "Pass --points"),
    ]:
        assert run(folder, file, target, *more) == 1
        assert words in capsys.readouterr().err
    assert run(folder, file, out, "--variables", "2t", "--overwrite") == 0
    assert xr.open_zarr(out).sizes["prediction_timedelta"] == 2 and sorted(tmp_path.iterdir()) == [notes, out]
