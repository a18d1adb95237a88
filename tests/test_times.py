import datetime
import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aurora_jax import times
from aurora_jax.errors import UserError

SIX = np.datetime64("2024-09-04T06", "s")


@pytest.mark.parametrize(
    "typed",
    [
        *("2024-09-04T06", "2024-09-04 06:00", "2024-09-04t06z", " 2024-09-04T06:00:00.000Z ", "2024-9-4 6"),
        *("2024090406", "202409040600", "20240904T06", "2024/09/04 06:00 UTC", "2024-09-04_06"),
        *("2024-09-04T08:00+02:00", "2024-09-03T23-07"),
        datetime.datetime(2024, 9, 4, 6),
        pd.Timestamp("2024-09-04T15", tz="Asia/Tokyo"),
        np.datetime64("2024-09-04T06", "ns"),
    ],
)
def test_spellings_of_one_time(typed):
    assert times.parse_time(typed) == SIX
    assert times.parse_times(typed).tolist() == [SIX.item()]


def test_spellings_of_several_times():
    both = ["2024-09-04T06", "2024-09-04T12"]
    for typed in (
        *(" ".join(both), ", ".join(both) + ",", "2024-09-04 06:00 2024-09-04 12:00", iter(both)),
        "2024-09-04 06:00 / 2024-09-04 12:00 / 6h",
    ):
        np.testing.assert_array_equal(times.parse_times(typed), np.array(both, "datetime64[s]"))
    with pytest.raises(UserError, match="'04/09/2024' is not a time"):
        times.parse_times("04/09/2024")


def test_the_computers_time_zone_does_not_matter(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "XXX+7")
        time.tzset()
        parsed = times.parse_time("2024-09-04T06"), times.parse_time("2024-09-04T08+02")
    time.tzset()
    assert parsed == (SIX, SIX)


@pytest.mark.parametrize(
    "typed", ["04/09/2024", "2024-02-30", "", "now", "NaT", 6, None, np.datetime64("NaT", "s")]
)
def test_what_is_no_time(typed):
    with pytest.raises(UserError, match="not a time"):
        times.parse_time(typed)


@pytest.mark.parametrize(
    "typed", ["36h", "36H", "36", 36, "1d12h", "1.5 days", "P1DT12H", "2160min", "PT2160M"]
)
def test_spellings_of_one_duration(typed):
    assert times.parse_duration(typed) == np.timedelta64(36, "h")


@pytest.mark.parametrize("typed", ["-6h", "6m", "h", "", "1e99h", "9" * 20, "6h x", np.timedelta64(-1, "h")])
def test_what_is_no_duration(typed):
    with pytest.raises(UserError, match="not a length of time"):
        times.parse_duration(typed)


def test_ranges_include_their_end():
    wanted = pd.date_range("2024-02-28", "2024-03-01", freq="12h").to_numpy()
    np.testing.assert_array_equal(times.parse_times("2024-02-28/2024-03-01/12h"), wanted)
    np.testing.assert_array_equal(times.parse_times("2024/02/28/2024/03/01/12h,2024-02-29"), wanted)
    np.testing.assert_array_equal(times.parse_times(wanted), wanted)


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("2024-01-02/2024-01-01/6h", "ends before"),
        ("2024-01-01/2024-01-02", "START/END/STEP"),
        ("2024-01-01/2024-01-02/0h", "too short"),
        ("1900-01-01/2024-01-02/1s", "too short"),
    ],
)
def test_bad_ranges(typed, words):
    with pytest.raises(UserError, match=words):
        times.parse_times(typed)


@pytest.mark.parametrize(
    ("typed", "start", "end"),
    [
        ("2024-01-01/2024-02-10", "2024-01-01", "2024-02-10T23:59:59"),
        ("2024-01-01T06/2024-02-10T00", "2024-01-01T06", "2024-02-10T00"),
        ("1981/2023", "1981-01-01", "2023-12-31T23:59:59"),
        ("2024-02", "2024-02-01", "2024-02-29T23:59:59"),
        ("2024-1-1/2024-1-10", "2024-01-01", "2024-01-10T23:59:59"),
        ("20240101/20240210", "2024-01-01", "2024-02-10T23:59:59"),
    ],
)
def test_a_bare_date_in_a_period_is_the_whole_of_it(typed, start, end):
    period = times.parse_period(typed)
    assert period == (np.datetime64(start), np.datetime64(end))
    assert period.contains(period.end + np.array([0, 1], "timedelta64[s]")).tolist() == [True, False]


@given(st.integers(-2 * 10**9, 4 * 10**9), st.sampled_from([1, 60, 3600]))
def test_what_is_printed_parses_back(seconds, unit):
    instant, length = (
        np.datetime64(seconds // unit * unit, "s"),
        np.timedelta64(abs(seconds) // unit * unit, "s"),
    )
    assert times.parse_time(times.format_time(instant)) == instant
    assert times.parse_duration(times.format_duration(length)) == length
