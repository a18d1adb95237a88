"""Files that upstream's `Batch.to_netcdf` writes."""

import pickle

import numpy as np
import pytest
import xarray as xr

from aurora_jax.channels import Channel
from aurora_jax.data import open_sources
from aurora_jax.errors import UserError
from tests.data.weather import GRID

NOON, HOUR = np.datetime64("2022-05-11T12", "ns"), np.timedelta64(1, "h")
CHANNELS = [Channel("2t"), Channel("z", 500)]


def batch(*times):
    """Each value tells its sample, in tens, and its place in the history."""
    code = (
        10 * np.arange(len(times))[:, None, None, None] + np.arange(2)[:, None, None] + np.zeros(GRID.shape)
    )
    plane = ("latitude", "longitude")
    return xr.Dataset(
        {
            "surf_2t": (("batch", "history", *plane), 250 + code),
            "static_z": (plane, np.full(GRID.shape, 3.0)),
            "static_static_co": (plane, np.full(GRID.shape, 0.5)),
            "atmos_z": (("batch", "history", "level", *plane), 55000 + code[:, :, None]),
        },
        {"latitude": GRID.lat, "longitude": GRID.lon, "time": list(times), "level": [500], "rollout_step": 0},
    )


def codes(source, times, member=None):
    return (source.read(CHANNELS, times, member)[:, :, 0, 0] - [250, 55000]).T.tolist()


@pytest.mark.parametrize("hours", [6, 12])
def test_the_history_lies_a_step_apart_in_each_sample(tmp_path, hours):
    later = NOON + 48 * HOUR
    batch(NOON, later).to_netcdf(tmp_path / "batch.nc")
    source = pickle.loads(pickle.dumps(open_sources(open_sources(tmp_path), step=f"{hours}h")))
    assert codes(source, [NOON - hours * HOUR, NOON, later - hours * HOUR, later]) == [[0, 1, 10, 11]] * 2
    assert source.read_static(["z", "static_co"])[:, 0, 0].tolist() == [3, 0.5]
    assert not source.members and set(source.files) == {tmp_path / "batch.nc"}


def test_samples_of_one_time_are_members():
    source = open_sources(batch(NOON, NOON, NOON), step="6h")
    assert source.members == (0, 1, 2)
    assert codes(source, [NOON - 6 * HOUR, NOON], 2) == [[20, 21]] * 2


def test_without_a_step_no_time_is_guessed():
    source = open_sources(batch(NOON).isel(batch=0))
    assert codes(source, [NOON]) == [[1]] * 2
    with pytest.raises(UserError, match="does not date its earlier fields"):
        codes(source, [NOON - 6 * HOUR])
