"""The solar forcing against closed forms, and against dinosaur's instantaneous flux."""

import datetime

import numpy as np
import pytest
from dinosaur import radiation

from aurora_jax.grid import Grid
from aurora_jax.swift import solar

GRID = Grid.regular(91, 180)


def field(time, grid=GRID):
    return np.asarray(solar.sunlight(np.asarray(time, "datetime64[s]"), grid).field())


@pytest.mark.parametrize(("time", "distance"), [("2020-01-05T08", 0.98324), ("2020-07-04T12", 1.01669)])
def test_the_globe_gets_a_quarter_of_the_solar_constant_at_perihelion_and_aphelion(time, distance):
    mean = (field(time) * GRID.area_weights[:, None]).mean()
    assert mean == pytest.approx(1361 / 4 / distance**2 * 3600, rel=5e-4)


def test_a_pole_in_summer_gets_the_same_at_every_hour_and_longitude():
    solstice = field(np.arange("2021-06-20T15", "2021-06-21T15", dtype="datetime64[h]"))
    np.testing.assert_allclose(
        solstice[:, 0], 1361 * 3600 * np.sin(np.deg2rad(23.437)) / 1.0162**2, rtol=5e-4
    )
    assert not solstice[:, -1].any()


@pytest.mark.parametrize(("day", "minutes_fast"), [("2020-11-03", 16.4), ("2020-02-11", -14.2)])
def test_the_brightest_hour_is_centred_on_true_noon(day, minutes_fast):
    equator = Grid.of([0], np.arange(0, 360, 0.25))
    energy = field(f"{day}T12:30", equator)[0]
    brightest = np.angle((energy * np.exp(1j * np.deg2rad(equator.lon))).sum(), deg=True)
    assert brightest == pytest.approx(-minutes_fast / 4, abs=0.05)


@pytest.mark.parametrize("time", ["1985-03-01T00", "2020-08-22T06", "2026-12-31T18"])
def test_it_is_the_hours_sum_of_another_librarys_flux(time):
    end, (lon, lat) = datetime.datetime.fromisoformat(time), np.deg2rad(np.meshgrid(GRID.lon, GRID.lat))
    minutes = [end - datetime.timedelta(minutes=2.5 + 5 * n) for n in range(12)]
    flux = [
        radiation.get_radiation_flux(radiation.datetime_to_orbital_time(t), lon, lat, 1361, 47)
        for t in minutes
    ]
    # Its orbit is a circle, which puts the sun up to 2° off.
    np.testing.assert_allclose(field(time), np.mean(flux, 0) * 3600, atol=0.035 * 1361 * 3600)
