import pickle

import h5py
import numpy as np
import pytest

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.cli import main
from aurora_jax.data import BadField, open_sources, step_files
from aurora_jax.data.services import SERVICES
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from tests.data.weather import HOURS, assert_close, dataset, expected, truth

GRID = Grid.of(np.arange(84.375, -90, -11.25), np.arange(0, 360, 11.25))
FEW = [Channel("2t"), Channel("z", 500), Channel("q", 1000)]
TIMES = np.datetime64("2019-12-31T06", "s") + np.arange(8) * 6 * HOURS
NAMES = [*(f"2019_{step}.h5" for step in (1457, 1458, 1459)), *(f"2020_{step:04}.h5" for step in range(5))]
LAND = np.broadcast_to(GRID.lat[:, None] < -60, GRID.shape).astype("f4")


def write(root, names=NAMES, times=TIMES, rows=slice(None, None, -1)):
    """As the authors do, by default with rows from the south."""
    for name, time in zip(names, times, strict=True):
        folder = root / ("val" if name.startswith("2019") else "test")
        folder.mkdir(exist_ok=True)
        fields = {
            variables.lookup(c).long_name + (f"_{c.level}" if c.level else ""): truth(c, time, grid=GRID)
            for c in (*FEW, Channel("z"))
        }
        fields |= {"land_sea_mask": LAND, "toa_incident_solar_radiation": 1e6 * LAND}
        with h5py.File(folder / name, "w", libver="latest") as file:
            file["input/time"] = str(time.astype("datetime64[ns]"))
            for key, values in fields.items():
                file["input"][key] = values[rows]
    np.savez(root / "normalize_mean.npz", land_sea_mask=[0.3])
    return root


@pytest.mark.parametrize("coordinates", [False, True])
@pytest.mark.parametrize("rows", [slice(None, None, -1), slice(None)])
def test_every_way_to_name_the_files(tmp_path, coordinates, rows):
    write(tmp_path, rows=rows)
    if coordinates:
        np.save(tmp_path / "lat.npy", GRID.lat[::-1].astype("f4"))
        np.save(tmp_path / "lon.npy", GRID.lon)
    for named in tmp_path, f"{tmp_path}/*/*.h5", sorted(tmp_path.iterdir()), sorted(tmp_path.glob("*/*.h5")):
        source = pickle.loads(pickle.dumps(open_sources(named)))
        assert source.grid.matches(GRID) and source.times.tolist() == TIMES.tolist()
        assert {*source.channels} == {*FEW, Channel("tisr")} and source.statics == ("lsm", "z")
        assert_close(source.read(FEW, TIMES), expected(FEW, TIMES, grid=GRID), 1e-6)
        np.testing.assert_array_equal(source.read_static(["lsm"])[0], LAND)


def test_stored_coordinates_go_before_the_usual_ones(tmp_path):
    np.save(write(tmp_path) / "lon.npy", GRID.lon - 180)
    found = open_sources(tmp_path / "test" / NAMES[3]).read(FEW, TIMES[3:4])
    assert_close(np.roll(found, 16, -1), expected(FEW, TIMES[3:4], grid=GRID))
    np.save(tmp_path / "lat.npy", np.arange(3.0))
    with pytest.raises(UserError, match=r"16 × 32, but .*lat.npy has the shape \(3,\)"):
        open_sources(tmp_path)


def test_opening_looks_into_few_files(tmp_path, monkeypatch):
    times = TIMES[3] + np.arange(40) * 6 * HOURS
    write(tmp_path, [f"2020_{step:04}.h5" for step in range(40)], times)
    opened, group = set(), step_files._group
    monkeypatch.setattr(step_files, "_group", lambda path: opened.add(path.name) or group(path))
    assert open_sources(tmp_path).times.tolist() == times.tolist()
    assert opened == {"2020_0000.h5", "2020_0039.h5"}


@pytest.mark.parametrize("names", [NAMES[3:6], ["a.h5", "b.hdf", "c"]])
def test_a_files_own_time_goes_before_its_name(tmp_path, names):
    daily = TIMES[3] + np.arange(3) * 24 * HOURS
    assert_close(
        open_sources(write(tmp_path, names, daily)).read(FEW, daily), expected(FEW, daily, grid=GRID)
    )


def test_a_misnamed_or_damaged_file_is_named_and_a_missing_field_is_blank(tmp_path):
    write(write(tmp_path), NAMES[4:5], TIMES[:1])
    (tmp_path / "test" / NAMES[5]).write_bytes((tmp_path / "test" / NAMES[5]).read_bytes()[:900])
    with h5py.File(tmp_path / "test" / NAMES[6], "a") as file:
        del file["input/geopotential_500"]
    source = open_sources(tmp_path)
    with pytest.raises(UserError, match=r"2020_0001.h5: it holds 2019-12-31T06.*2020-01-01T06"):
        source.read(FEW, TIMES[4:5])
    with pytest.raises(UserError, match=r"2020_0002.h5: it is absent, damaged"):
        source.read(FEW, TIMES[5:6])
    with pytest.raises(BadField, match=r"z at 500 hPa .* blank"):
        source.read(FEW, TIMES[6:7])


def test_weatherbenchs_coarse_stores_are_regridded_conservatively_to_swifts_grid(tmp_path):
    coarse = dataset(FEW[:1], TIMES[:1], grid=Grid.regular(121, 240))
    coarse["2m_temperature"] = coarse["2m_temperature"] * 0 + 250 + 30 * np.sin(np.deg2rad(coarse.latitude))
    coarse.sortby("latitude").transpose("time", "longitude", "latitude").to_zarr(
        tmp_path / "a", zarr_format=2
    )
    source = f"wb2-era5-240x121@{tmp_path}/a"
    assert main(f"prepare --input {source} --resolution 1.40625 --out {tmp_path}/b.zarr".split()) == 0
    copy = open_sources(tmp_path / "b.zarr")
    assert copy.grid.matches(Grid.of(89.296875 - 1.40625 * np.arange(128), 1.40625 * np.arange(256)))
    edges = np.sin(np.deg2rad(np.linspace(90, -90, 129)))
    means = 250 + 15 * (edges[1:] + edges[:-1])
    np.testing.assert_allclose(copy.read(FEW[:1], TIMES[:1])[0, 0, :, 7], means, atol=0.11)
    assert SERVICES["weatherbench2-era5-240x121"].address.endswith(
        "era5/1959-2023_01_10-6h-240x121_equiangular_with_poles_conservative.zarr"
    )
    assert SERVICES["weatherbench2-hres-64x32"].address.endswith(
        "hres/2016-2022-0012-64x32_equiangular_conservative.zarr"
    )
