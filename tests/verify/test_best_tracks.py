import re

import numpy as np
import pytest

from aurora_jax.errors import UserError
from aurora_jax.verify.cyclones.best_tracks import read_best_tracks
from tests.verify import examples
from tests.verify.examples import HOUR, START

STORMS = examples.storm(), examples.storm("2024245S12170", -12, 170, -0.1, 0.3, basin="SP", name="BÉTA")
TEXT = examples.ibtracs_text(*STORMS)


def dated(pattern):
    return re.sub(r"(\d{4})-0(\d)-0(\d) (\d\d):00:00", pattern, TEXT)


def day_numbers(origin):
    def number(match):
        return f"{(np.datetime64(match[0]) - np.datetime64(origin)) / (24 * HOUR):.5f}".rstrip("0").rstrip(
            "."
        )

    return re.sub(r"\d{4}-\d\d-\d\d \d\d:00:00", number, TEXT)


def reordered(text):
    header, units, *rows = text.splitlines()
    return "\n".join(",".join(line.split(",")[::-1]) for line in (header, units, *rows[::-1]))


VARIANTS = {
    "clean": TEXT,
    "no units": TEXT.replace(TEXT.splitlines()[1] + "\n", ""),
    "windows": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "title and empty rows": "IBTrACS, September\n\n" + TEXT.replace("\n", "\n\n,,,,,,,,\n"),
    "semicolons and decimal commas": TEXT.replace(",", ";").replace(".", ","),
    "tabs": TEXT.replace(",", "\t"),
    "lower case": TEXT.lower().replace("alpha", "ALPHA").replace("béta", "BÉTA"),
    "quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in TEXT.splitlines()),
    "month first": dated(r"\2/\3/\1 \4:00"),
    "day first": dated(r"0\3.0\2.\1 \4:00"),
    "offset": dated(r"\1-0\2-0\3T\4:00:00Z"),
    "day numbers": day_numbers("1899-12-30"),
    "day numbers from 1904, with decimal commas": day_numbers("1904-01-01")
    .replace(",", ";")
    .replace(".", ","),
    "reversed": reordered(TEXT),
    "two files joined": examples.ibtracs_text(STORMS[0]) + examples.ibtracs_text(*STORMS),
    "NA lost by pandas": TEXT.replace(",NA,", ",,"),
    "wrapped at 180": re.sub(r",((?:18|19|2\d)\d\.\d\d),", lambda m: f",{float(m[1]) - 360:.2f},", TEXT),
    "with a spur": TEXT + "2024245N99999,2024,NA,SPUR,2024-09-01 00:00:00,10,10, ,PROVISIONAL_spur\n",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_csv_as_people_save_it_gives_the_same_storms(variant, tmp_path):
    (tmp_path / "tracks.csv").write_bytes(VARIANTS[variant].encode())
    storms = read_best_tracks(tmp_path / "tracks.csv")
    assert list(storms) == [storm.sid for storm in STORMS]
    for expected in STORMS:
        found = storms[expected.sid]
        assert found.name == expected.name
        np.testing.assert_array_equal(found.times, expected.times)
        np.testing.assert_allclose(
            [found.latitudes, found.longitudes], [expected.latitudes, expected.longitudes]
        )
    assert [storm.basin(START) for storm in storms.values()] == ["North Atlantic", "Australian"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header"),
        (TEXT.encode("utf-16"), "UTF-8"),
        (TEXT.replace("ISO_TIME", "WHEN").encode(), "ISO_TIME"),
        (TEXT.replace("15.60", "north").encode(), "Line 4 .* 'north' is not a number"),
        (TEXT.replace("15.60", "156.0").encode(), "latitude 156"),
        (TEXT.replace("2024-09-01 06:00:00", "morning").encode(), "Line 4 .* is not a time"),
        (TEXT.replace("ALPHA", '"ALPHA', 1).encode(), "cannot be read as CSV"),
        (TEXT.splitlines()[0].encode(), "no storm positions"),
    ],
)
def test_what_cannot_be_read_is_named(content, message, tmp_path):
    (tmp_path / "tracks.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_best_tracks(tmp_path / "tracks.csv")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"nowhere.csv.*--best-track"):
        read_best_tracks(tmp_path / "nowhere.csv")


def test_eligible_starts_are_synoptic_with_a_day_to_come():
    storm = examples.storm(days=2)
    assert [h for h in range(-6, 55) if storm.eligible(START + h * HOUR)] == [0, 6, 12, 18, 24]


def test_the_south_indian_basin_is_split_at_90_east():
    storm = examples.storm(lat=-15, lon=96, east=-0.25, basin="SI")
    assert [storm.basin(START + h * HOUR) for h in (0, 24, 30)] == ["Australian", "Australian", "Indian"]


def test_real_netcdf_keeps_north_atlantic_provisional_and_dateline_storms(shared):
    storms = read_best_tracks(shared / "cyclones/IBTrACS.last3years.v04r01.nc")
    helene, dora = storms["2024268N17278"], storms["2023213N14257"]
    landfall = np.datetime64("2024-09-27T03")
    assert (helene.name, helene.basin(landfall)) == ("HELENE", "North Atlantic")
    assert helene.position(landfall) == pytest.approx((30, -83.7), abs=0.3)
    assert np.abs(np.diff(dora.longitudes)).max() < 3 and np.ptp(dora.longitudes) > 80
    assert {dora.basin(time) for time in dora.times} == {"East Pacific", "West Pacific"}
    assert storms["2025053S15150"].name == "ALFRED"  # Provisional.
    assert all((storm.times.astype(int) % 60 == 0).all() for storm in storms.values())


def test_the_real_csv_has_its_six_provisional_storms(shared):
    storms = read_best_tracks(shared / "cyclones/ibtracs.ACTIVE.list.v04r01.csv")
    assert {s.name for s in storms.values()} == {"ALFRED", "RAE", "BIANCA", "SERU", "GARANCE", "HONDE"}
    assert sum(len(storm.times) for storm in storms.values()) == 252
