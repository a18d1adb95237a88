import collections
import datetime

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from aurora_jax.channels import Channel
from aurora_jax.grid import Grid
from aurora_jax.verify.cyclones.best_tracks import read_best_tracks
from aurora_jax.verify.cyclones.evaluation import cyclones
from aurora_jax.verify.cyclones.tracker import Tracker
from tests.verify import examples
from tests.verify.examples import HOUR, START, haversine, low

GRID = Grid.regular(121, 240)
MSL, Z700, U, V = Channel("msl"), Channel("z", 700), Channel("10u"), Channel("10v")


def pressure(lat, lon, grid=GRID):
    return {MSL: 101000 + low(grid, lat, lon)}


def winds(lat, lon):
    """The geostrophic wind of a low, which turns the other way in the south."""
    north, east = np.gradient(low(GRID, lat, lon), GRID.lat, GRID.lon)
    turn = np.sign(lat) * 0.03
    return {U: -turn * north, V: turn * east / np.cos(np.deg2rad(lat))}


def follow(storm, leads, frame=pressure, grid=GRID, start=START):
    """The error in km at each lead at which the storm is found."""
    tracker = Tracker(grid, *map(float, storm.position(start)), velocity=storm.velocity(start))
    for lead in leads:
        tracker.step(lead, frame(*storm.position(start + lead * HOUR)))
    assert "interpolated" not in [fix.found_in for fix in tracker.fixes]
    return {
        f.hours: haversine(f.latitude, f.longitude, *storm.position(start + f.hours * HOUR))
        for f in tracker.fixes
    }


@given(
    st.floats(8, 35),
    st.sampled_from([-1, 1]),
    st.sampled_from([-3, 2, 177, 183, 260]),
    st.floats(-0.35, 0.35),
    st.sampled_from([[1, 2, 3, 4], [0, 6, 12], [12, 24, 36], [24, 48, 72], [3, 6, 18, 19, 42]]),
    st.sampled_from([pressure, winds]),
)
def test_any_hemisphere_meridian_cadence_and_field(lat, sign, lon, east, leads, frame):
    errors = follow(examples.storm(lat=sign * lat, lon=lon, north=sign * 0.1, east=east), leads, frame)
    assert list(errors) == leads
    assert max(errors.values()) < 55  # A third of a cell.


def test_a_track_ends_with_its_storm_and_stays_ended():
    random = np.random.default_rng(0)
    tracker = Tracker(GRID, 20, 300)
    for lead in range(6, 73, 6):
        gone = 24 < lead < 60
        noise = 60 * random.standard_normal(GRID.shape)
        tracker.step(lead, {MSL: 101000 + noise + low(GRID, 20, 300 - lead / 6) * (not gone)})
    assert [fix.hours for fix in tracker.fixes] == [6, 12, 18, 24]
    assert tracker.lost


def test_a_storm_that_fills_is_dropped_when_nothing_is_left():
    tracker = Tracker(GRID, 20, 300)
    for lead, depth in enumerate([3000, 1500, 700, 300, 150, 60, 30, 0], 1):
        tracker.step(6 * lead, {MSL: 101000 + low(GRID, 20, 300, depth)})
    assert len(tracker.fixes) == 5
    assert tracker.fixes[0].pressure_hpa == pytest.approx(981, abs=0.5)


def test_one_missed_frame_is_bridged_and_a_blank_one_is_skipped():
    tracker = Tracker(GRID, 21, 300)
    flat, blank = ({MSL: np.full(GRID.shape, value)} for value in (101000, np.nan))
    frames = [pressure(21, 298.5), flat, pressure(21, 295.5), blank, blank, pressure(21, 291)]
    for lead, frame in enumerate(frames, 1):
        tracker.step(6 * lead, frame)
    assert [(f.hours, f.found_in) for f in tracker.fixes] == [
        (6, "msl"),
        (12, "interpolated"),
        (18, "msl"),
        (36, "msl"),
    ]
    assert tracker.fixes[1].longitude == pytest.approx(297, abs=0.05)


def test_a_deeper_neighbour_does_not_steal_the_track():
    def frame(lat, lon):
        return {MSL: 101000 + low(GRID, lat, lon, 1500, 150) + low(GRID, lat + 7, lon, 6000, 150)}

    assert max(follow(examples.storm(), [12, 24, 36, 48], frame).values()) < 40


@pytest.mark.parametrize("step", [6, 12, 24])
def test_a_neighbour_is_not_taken_for_a_storm_that_is_gone(step):
    tracker = Tracker(GRID, 35, 300, velocity=(0.1, 0.1))
    for lead in range(step, 97, step):
        lows = low(GRID, 44, 310, 2000) + low(GRID, 35 + lead / 10, 300 + lead / 10) * (lead <= 48)
        tracker.step(lead, {MSL: 101000 + lows, Z700: 30000 + lows / 2})
    assert tracker.lost and tracker.fixes[-1].hours == 48


def test_daily_output_follows_a_turn_past_a_weaker_low_and_a_landfall():
    tracker = Tracker(GRID, 24, 288, velocity=(0.1, -0.15))
    path = [(26.4, 284.4, 4000), (32, 285, 4000), (37, 286, 600)]
    for day, (lat, lon, depth) in enumerate(path, 1):
        decoy = low(GRID, 27, 278, 400, 120) * (day == 2)  # Nearer to where a straight line leads.
        tracker.step(24 * day, {MSL: 101000 + low(GRID, lat, lon, depth, 150) + decoy})
    np.testing.assert_allclose([fix[1:3] for fix in tracker.fixes], np.array(path)[:, :2], atol=0.3)


def test_daily_output_among_real_lows(shared):
    """Vortices of 20 hPa on the last ten days of real tracks, added to ERA5 and then taken away."""
    grid = Grid.regular(181, 360)
    with xr.open_dataset(shared / "timeseries/era5_msl_vo850_2.5deg_6h_2025-12_2026-02.nc") as era5:
        places = np.meshgrid(np.arange(181) / 2.5, np.arange(360) / 2.5, indexing="ij")
        weather = [ndimage.map_coordinates(f, places, mode="grid-wrap") for f in era5["msl"][:60:4].values]
    outcomes = collections.Counter()
    for storm in read_best_tracks(shared / "cyclones/IBTrACS.last3years.v04r01.nc").values():
        start = max(storm.times[0], storm.times[-1] - 240 * HOUR)
        if (days := int((storm.times[-1] - start) / HOUR // 24)) < 2:
            continue
        tracker = Tracker(grid, *map(float, storm.position(start)), velocity=storm.velocity(start))
        path = np.array(storm.position(start + np.arange(1, days + 1) * 24 * HOUR))
        for day in range(1, days + 3):
            field = weather[day].copy()
            if day <= days:
                rows = np.abs(grid.lat - path[0, day - 1]) < 9
                field[rows] += low(Grid.of(grid.lat[rows], grid.lon), *path[:, day - 1], 2000)
            tracker.step(24 * day, {MSL: field, Z700: 0.5 * field})
        found = np.array([fix[1:3] for fix in tracker.fixes[:days]]).reshape(-1, 2).T
        worst = haversine(*found, *path[:, : found.shape[1]]).max(initial=0)
        outcomes.update(
            storms=1,
            followed=int(found.shape[1] == days and worst < 150),
            strayed=int(worst > 300),
            outlived=int(len(tracker.fixes) == days + 2),
        )
    assert outcomes["storms"] == 287 and outcomes["followed"] >= 268
    assert outcomes["strayed"] <= 3 and outcomes["outlived"] <= 7


@pytest.mark.parametrize(
    ("others", "found_in"),
    [
        ({MSL: np.full(GRID.shape, 101000.0), Z700: 30000 + low(GRID, 21, 300) / 2}, "z700"),
        ({MSL: np.full(GRID.shape, np.nan)}, "vorticity10m"),
        ({Channel("vo", 850): -1e-7 * low(GRID, 21, 300)}, "vorticity850"),
        (pressure(21, 300), "msl"),
    ],
)
def test_other_fields_stand_in_for_pressure(others, found_in):
    tracker = Tracker(GRID, 20, 299)
    tracker.step(6, winds(21, 300) | others)
    (fix,) = tracker.fixes
    assert fix.found_in == found_in
    assert haversine(fix.latitude, fix.longitude, 21, 300) < 10


def test_an_anticyclone_is_no_storm():
    tracker = Tracker(GRID, 21, 300)
    tracker.step(1, {channel: -field for channel, field in winds(21, 300).items()})
    assert not tracker.fixes


def test_a_regional_grid_across_0_and_a_storm_that_leaves_it():
    grid = Grid.of(np.arange(60, 29, -1), np.r_[0:11, 340:360])
    storm = examples.storm(lat=45, lon=-9, north=0, east=0.5)
    errors = follow(storm, range(6, 97, 6), lambda lat, lon: pressure(lat, lon, grid), grid)
    assert list(errors) == [6, 12, 18, 24, 30, 36]
    assert max(errors.values()) < 10


def test_michael_is_followed_on_real_gfs_winds(shared):
    folder = shared / "cyclones"
    tracks = cyclones(
        folder / "gfs_michael_2018", folder / "IBTrACS.NA.v04r00.nc", storms=["2018280N18273"]
    ).tracks
    assert tracks["lead_hours"].tolist() == [*range(0, 85, 6), 96]
    assert tracks["error_km"].max() < 150


@pytest.mark.parametrize(
    ("file", "sid", "meridian"),
    [("IBTrACS.NA.v04r00.nc", "2017280N32321", 0), ("IBTrACS.last3years.v04r01.nc", "2023213N14257", 180)],
)
def test_vortices_on_the_real_tracks_of_ophelia_and_dora(shared, file, sid, meridian):
    storm = read_best_tracks(shared / "cyclones" / file)[sid]
    assert np.ptp((storm.longitudes - meridian) // 360) == 1
    leads = list(range(6, int((storm.times[-1] - storm.times[0]) / HOUR) + 1, 6))
    for frame in (pressure, winds):
        errors = follow(storm, leads, frame, start=storm.times[0])
        assert list(errors) == leads
        assert max(errors.values()) < 40


@pytest.mark.upstream
@pytest.mark.parametrize(("lat", "lon", "north", "east"), [(15, 300, 0.12, -0.2), (-12, 175, -0.1, 0.15)])
def test_it_follows_upstreams_tracker(lat, lon, north, east):
    import aurora
    import torch

    grid, init = Grid.regular(721, 1440), datetime.datetime(2024, 9, 1)
    random = np.random.default_rng(0)
    ours, theirs = Tracker(grid, lat, lon), aurora.Tracker(lat, lon, init)
    for lead in range(6, 73, 6):
        centre = lat + north * lead + 0.5 * np.sin(lead / 9), lon + east * lead + 1e-3 * lead**2
        msl = (
            101000
            + low(grid, *centre, radius_km=120)
            + 15 * grid.lat[:, None]
            + 20 * random.standard_normal(grid.shape)
        )
        ours.step(lead, {MSL: msl})
        field = torch.tensor(msl)[None, None]
        metadata = aurora.Metadata(
            torch.tensor(grid.lat), torch.tensor(grid.lon), (init + datetime.timedelta(hours=lead),), (700,)
        )
        surface = dict.fromkeys(("msl", "10u", "10v"), field)
        theirs.step(aurora.Batch(surface, {"lsm": 0 * field[0, 0]}, {"z": field[None]}, metadata))
    expected = theirs.results()[1:]
    found = np.array([(fix.latitude, fix.longitude % 360, 100 * fix.pressure_hpa) for fix in ours.fixes])
    # Upstream's positions are grid points, and ours lie between them.
    np.testing.assert_allclose(found[:, :2], expected[["lat", "lon"]].to_numpy(float), atol=0.13)
    np.testing.assert_allclose(found[:, 2], expected["msl"].to_numpy(float))
