import pickle

import eccodes
import numpy as np
import pytest
import xarray as xr

from aurora_jax.channels import Channel
from aurora_jax.data import open_forecast, open_sources
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from tests.data.weather import HOURS, START, TIMES, assert_close, ecmwf_message, expected, message, truth

FEW = [Channel("2t"), Channel("z", 500), Channel("u", 850)]


def write(path, messages):
    path.write_bytes(b"".join(messages))
    return path


@pytest.mark.parametrize("edition", [1, 2])
@pytest.mark.parametrize("west", [0, 180])
def test_both_editions_and_origins_directly_and_through_cfgrib(tmp_path, edition, west):
    messages = [ecmwf_message(c, t, west=west, edition=edition) + bytes(7) for t in TIMES for c in FEW]
    path = write(tmp_path / "no_suffix", [b"TTAA00 ECMF\r\r\n", *messages])
    assert_close(pickle.loads(pickle.dumps(open_sources(path))).read(FEW, TIMES), expected(FEW))
    assert list(tmp_path.iterdir()) == [path]
    options = [{"indexpath": "", "filter_by_keys": {"shortName": channel.name}} for channel in FEW]
    datasets = [xr.open_dataset(path, engine="cfgrib", backend_kwargs=option) for option in options]
    assert_close(open_sources(datasets).read(FEW, TIMES), expected(FEW))


@pytest.mark.parametrize("key", ["iScansNegatively", "jScansPositively", "jPointsAreConsecutive"])
def test_scanning_orders_agree_with_eccodes_own_coordinates(tmp_path, key):
    handle = eccodes.codes_new_from_message(ecmwf_message(FEW[0]))
    eccodes.codes_set(handle, key, 1)
    ends = {"iScansNegatively": ("longitude", 345, 0), "jScansPositively": ("latitude", -90, 90)}
    for end, value in zip(("First", "Last"), ends.get(key, ())[1:], strict=False):
        eccodes.codes_set(handle, f"{ends[key][0]}Of{end}GridPointInDegrees", value)
    lat, lon, values = (
        eccodes.codes_get_array(handle, name) for name in ("latitudes", "longitudes", "values")
    )
    found = open_sources(write(tmp_path / "a", [eccodes.codes_get_message(handle)])).read(FEW[:1], [START])
    rows, columns = np.rint((90 - lat) / 15).astype(int), np.rint(lon % 360 / 15).astype(int)
    np.testing.assert_allclose(found[0, 0, rows, columns], values, rtol=1e-6)


def test_two_fields_in_one_message(tmp_path):
    winds = [Channel("u", 500), Channel("v", 500)]
    first, second = map(ecmwf_message, winds)
    position = 16
    while second[position + 4] != 4:
        position += int.from_bytes(second[position : position + 4])
    body = first[16:-4] + second[position:]
    path = write(tmp_path / "a", [first[:8], (16 + len(body)).to_bytes(8), body])
    assert_close(open_sources(path).read(winds, [START]), expected(winds, [START]))


def test_an_analysis_beats_an_earlier_forecast_and_grids_may_differ(tmp_path):
    stale = message({"shortName": "2t"}, truth(FEW[0]) + 5, TIMES[0], 6)
    write(tmp_path / "a", [stale, ecmwf_message(Channel("lsm"), grid=Grid.regular(25, 48))])
    write(tmp_path / "b", [ecmwf_message(FEW[0])])
    source = open_sources(tmp_path)
    assert_close(source.read(FEW[:1], [START]), expected(FEW[:1], [START]))
    assert_close(source.read_static(["lsm"]), expected([Channel("lsm")], [START])[0])
    assert source.origins(FEW[:1], [START]) == {"2t": [f"{tmp_path}/b"]}


def test_members_start_from_hours_0_and_6_of_one_run(tmp_path):
    steps = [ecmwf_message(FEW[0], TIMES[0], lead, member) for lead in (0, 6) for member in (0, 1, 2)]
    next_run = [message({"shortName": "2t"}, truth(FEW[0]) + 5, START, 0, member) for member in (0, 1, 2)]
    shared = [ecmwf_message(FEW[1], time) for time in TIMES]
    source = open_sources(write(tmp_path / "a", next_run + steps + shared))
    assert source.members == (0, 1, 2)
    wanted = np.concatenate([expected(FEW[:1], TIMES[:2], 2), expected(FEW[1:2], TIMES[:2])], axis=1)
    assert_close(source.read(FEW[:2], TIMES[:2], 2), wanted)
    only = open_sources(write(tmp_path / "b", steps))
    assert only.latest(FEW[:1], np.array([-6, 0]) * HOURS) == START


@pytest.mark.parametrize(
    ("steps", "names"),
    [("5-6", {"scaled_tp_1h"}), ("0-6", {"tp_6h", "tp_since_start"}), ("0-48", {"tp_since_start"})],
)
@pytest.mark.parametrize("edition", [1, 2])
def test_a_totals_window_is_in_its_name(tmp_path, steps, names, edition):
    keys = {"paramId": 228, "stepType": "accum", "stepRange": steps}
    path = write(tmp_path / "a", [message(keys, truth(Channel("scaled_tp_1h")), edition=edition)])
    assert {channel.name for channel in open_forecast(path).channels} == names


@pytest.mark.parametrize("edition", [1, 2])
def test_a_truncated_file_is_refused(tmp_path, edition):
    content = b"".join(ecmwf_message(channel, edition=edition) for channel in FEW)
    for lost in (1, 100, len(ecmwf_message(FEW[2], edition=edition)) - 6):
        with pytest.raises(UserError, match="cut short"):
            open_sources(write(tmp_path / "a", [content[:-lost]]))


def test_an_ensemble_mean_is_read_alone_but_is_no_member(tmp_path):
    mean = write(
        tmp_path / "mean", [message({"marsType": "em", "shortName": "2t"}, truth(FEW[0]), edition=1)]
    )
    assert_close(open_forecast(mean).read(FEW[:1], START, "0h"), expected(FEW[:1], [START]))
    write(tmp_path / "members", [ecmwf_message(FEW[0], member=member) for member in (1, 2)])
    assert open_forecast(tmp_path).members == (1, 2)
