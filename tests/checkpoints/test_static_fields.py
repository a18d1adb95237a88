import os
import pickle
import random

import numpy as np
import pytest
import xarray as xr

from aurora_jax.checkpoints.static_fields import read_static_fields
from aurora_jax.errors import UserError
from tests.checkpoints.files import mutated
from tests.checkpoints.test_torch_files import Payload

FIELD = np.arange(40.0).reshape(5, 8)


def read(tmp_path, data, names=("z", "lsm")):
    (tmp_path / "static.pickle").write_bytes(data)
    return read_static_fields(tmp_path / "static.pickle", names)


@pytest.mark.parametrize("protocol", [0, 2, 3, 4, 5])
@pytest.mark.parametrize(
    "array", [FIELD.astype("f4"), np.asfortranarray(FIELD), FIELD.astype(">f4"), FIELD[None].astype("u1")]
)
def test_pickled_arrays_have_their_values(tmp_path, array, protocol):
    data = pickle.dumps({"z": array, "note": "unused"}, protocol)
    # Below protocol 4 names are plain lines, so NumPy 1's spelling is a replacement away.
    for spelling in [data, data.replace(b"numpy._core", b"numpy.core")][: 2 if protocol < 4 else 1]:
        fields, grid = read(tmp_path, spelling)
        assert fields.keys() == {"z"}
        np.testing.assert_array_equal(fields["z"], FIELD.astype("f4"), strict=True)
        assert grid.latitudes == (90, 45, 0, -45, -90) and grid.longitudes[:2] == (0, 45)


def test_arrays_are_put_in_order_by_the_coordinates_beside_them(tmp_path):
    turned = np.roll(FIELD[::-1], 4, axis=1)
    np.savez(
        tmp_path / "static.npz", z=turned, lat=np.arange(-90, 91, 45), longitude=np.arange(-180, 180, 45)
    )
    fields, grid = read_static_fields(tmp_path / "static.npz", ["z"])
    np.testing.assert_equal(fields, {"z": FIELD})
    assert grid.latitudes[0] == 90 and grid.longitudes[0] == 0


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ([FIELD], "does not hold a dictionary"),
        ({"other": FIELD}, "none of the model's static fields"),
        ({"z": FIELD, "lsm": FIELD[1:]}, r"z \(5, 8\), lsm \(4, 8\)"),
        ({"z": FIELD.T}, "latitude, longitude"),
        ({"z": FIELD * np.nan}, "NaN or infinite values in z"),
        ({"z": FIELD.astype(object)}, "real numbers"),
        ({"z": [1.0]}, "not a plain NumPy array"),
        ({"z": FIELD, "other": Payload(os.getcwd)}, "carries code"),
    ],
)
def test_bad_pickles_are_refused(tmp_path, contents, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, pickle.dumps(contents))


@pytest.mark.parametrize("rounds", [300, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_fuzzed_pickles_are_read_or_refused(tmp_path, protocol, rounds):
    data, rng = (
        pickle.dumps({"z": FIELD[:2, :4], "lsm": np.eye(2, 4, dtype=bool)}, protocol),
        random.Random(0),
    )
    outcomes = set()
    for _ in range(rounds):
        try:
            outcomes.add(read(tmp_path, mutated(data, rng))[1].shape)
        except UserError as error:
            outcomes.add(str(error))
    assert (2, 4) in outcomes and len(outcomes) > 3


def test_npz_and_netcdf_give_the_same_fields(tmp_path):
    np.savez(tmp_path / "static.npz", z=FIELD, slt_3=FIELD % 8 == 3)
    turned = np.roll(FIELD[::-1], 4, 1)
    xr.Dataset(
        {"geopotential_at_surface": (("lat", "lon"), turned), "soil_type": (("lat", "lon"), turned % 8)},
        {"lat": np.linspace(-90, 90, 5), "lon": np.arange(-180, 180, 45.0)},
    ).to_netcdf(tmp_path / "static.nc")
    (bare, bare_grid), (labelled, grid) = (
        read_static_fields(tmp_path / f"static.{suffix}", ["lsm", "z", "slt_3"]) for suffix in ("npz", "nc")
    )
    np.testing.assert_equal(labelled, bare)
    np.testing.assert_array_equal(bare["z"], FIELD)
    assert grid == bare_grid


def test_interpolated_soil_types_stay_as_they_are_in_the_pickle(tmp_path):
    soil = np.resize([0, 2.5, 2.9999, 6.25], (5, 8))
    coordinates = {"lat": np.linspace(90, -90, 5), "lon": np.arange(0, 360, 45.0)}
    xr.Dataset({"slt": (("lat", "lon"), soil)}, coordinates).to_netcdf(tmp_path / "static.nc")
    fields, _ = read_static_fields(tmp_path / "static.nc", ["slt"])
    assert fields["slt"][0, :4].tolist() == [0, 2.5, 3, 6.25]


def test_real_era5_static_fields(shared):
    path = shared / "static" / "era5_static_0.25deg.nc"
    fields, grid = read_static_fields(path, ["lsm", "z", "slt_1", "mine"])
    assert fields.keys() == {"lsm", "z", "slt_1"} and grid.shape == (721, 1440)
    tibet = grid.latitudes.index(33), grid.longitudes.index(88)
    assert 4500 < fields["z"][tibet] / 9.81 < 5500
