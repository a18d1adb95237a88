import itertools

import numpy as np
import pandas as pd
import pytest

from aurora_jax.channels import Channel
from aurora_jax.cli import main
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.verify.cyclones import ensembles
from aurora_jax.verify.cyclones.evaluation import cyclones
from aurora_jax.verify.cyclones.tracking import StormTracks
from tests.verify import examples
from tests.verify.examples import HOUR, MSL, START, haversine, hours

GRID = Grid.regular(121, 240)
KM = 6371 * np.pi / 180
STORMS = (
    examples.storm(days=2),
    examples.storm("2024245S12170", -12, 175, -0.1, 0.3, basin="SP", name="=BETA"),
)
LEADS = hours(6, 12, 18, 24, 30)
STARTS = START + hours(0, 30)


@pytest.fixture
def best_track(tmp_path):
    (tmp_path / "ibtracs.csv").write_text(examples.ibtracs_text(*STORMS))
    return tmp_path / "ibtracs.csv"


@pytest.fixture(scope="module")
def ensemble():
    return examples.storm_forecast(STORMS, GRID, STARTS, LEADS, drifts=(0, 0.4, 2))


def test_the_command_tracks_every_storm_start_member_and_lead(ensemble, best_track, tmp_path):
    ensemble.to_netcdf(tmp_path / "ours.nc")
    examples.storm_forecast(STORMS, GRID, STARTS, LEADS, drifts=(-1.6,)).to_netcdf(tmp_path / "old.nc")
    command = (
        f"cyclones {tmp_path}/ours.nc hres={tmp_path}/old.nc --best-track {best_track} --out {tmp_path}/out"
    )
    assert main(command.split()) == 0
    tracks = pd.read_csv(tmp_path / "out/tracks.csv")
    assert list(tracks)[:8] == [
        "forecast",
        "sid",
        "init",
        "member",
        "lead_hours",
        "latitude",
        "longitude",
        "error_km",
    ]
    # The first storm ends 18 h after the second start, which is therefore not eligible.
    assert tracks.groupby("forecast").size().to_dict() == {"ours": 3 * 18, "hres": 18}
    assert set(tracks.query("~eligible")["lead_hours"]) == {6, 12, 18}
    assert set(tracks["basin"]) == {"North Atlantic", "Australian"} and "'=BETA" in set(tracks["name"])
    ours = tracks.query("forecast == 'ours'")
    drift = np.array([0, 0.4, 2])[ours["member"]] * ours["lead_hours"] / 24 * KM
    np.testing.assert_allclose(ours["error_km"], drift, atol=8)
    errors = (
        pd.read_csv(tmp_path / "out/errors.csv")
        .query("basin == 'All' and lead_hours == 30")
        .set_index("track")
    )
    assert errors["cases"].tolist() == [3, 3, 3]
    np.testing.assert_allclose(errors["error_km"], np.array([0.8, 0.4, 1.6]) * 1.25 * KM, atol=8)
    np.testing.assert_allclose(errors["relative"], [-0.5, -0.75, np.nan], atol=0.03)


def test_tracking_during_a_forecast_gives_what_the_stored_one_does(ensemble, best_track, tmp_path):
    live = StormTracks(best_track, GRID, [Channel("2t"), Channel("msl"), Channel("10u")])
    assert live.channels == [Channel("msl")]
    for lead, member, start in itertools.product(LEADS, (2, 0, 1), STARTS):
        field = ensemble[MSL].sel(time=start, number=member, prediction_timedelta=lead)
        live.add(start, member, lead, {Channel("msl"): field.values})
    live.write(tmp_path / "forecast.csv")
    stored, streamed = cyclones(ensemble, best_track), cyclones(tmp_path / "forecast.csv", best_track)
    pd.testing.assert_frame_equal(streamed.tracks, stored.tracks, check_dtype=False)
    newer = (tmp_path / "forecast.csv").read_text().replace(",1\n", ",2\n")
    (tmp_path / "newer.csv").write_text(newer)
    with pytest.raises(UserError, match="Upgrade"):
        cyclones(tmp_path / "newer.csv", best_track)


def test_tracks_given_as_input_are_never_replaced(best_track, tmp_path, capsys):
    (tmp_path / "tracks.csv").write_text("the only copy")
    command = f"cyclones ours={tmp_path}/tracks.csv --best-track {best_track} --out {tmp_path} --overwrite"
    assert main(command.split()) == 1
    assert "its own input" in capsys.readouterr().err
    assert (tmp_path / "tracks.csv").read_text() == "the only copy"


def test_files_of_different_starts_are_one_forecast(ensemble, best_track):
    parts = cyclones([ensemble.isel(time=[0]), ensemble.isel(time=[1])], best_track)
    pd.testing.assert_frame_equal(parts.tracks, cyclones(ensemble, best_track).tracks)


def from_offsets(tmp_path, storms, **forecasts):
    """Score tracks given as {(storm, member, lead): (degrees north, degrees east) of the best track}."""
    (tmp_path / "best.csv").write_text(examples.ibtracs_text(*storms))
    for name, offsets in forecasts.items():
        rows = [
            (
                storms[index].sid,
                START,
                member,
                lead,
                *np.add(storms[index].position(START + lead * HOUR), offset),
            )
            for (index, member, lead), offset in offsets.items()
        ]
        table = pd.DataFrame(rows, columns=["sid", "init", "member", "lead_hours", "latitude", "longitude"])
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    return cyclones([tmp_path / f"{name}.csv" for name in forecasts], tmp_path / "best.csv")


def test_mean_and_median_cross_180_and_leave_outliers_out(tmp_path):
    storm = examples.storm(lat=10, lon=179, north=0, east=0)
    offsets = [(0, 0), (1, 2), (5, 7), (0, 30), (-18, 1)]
    result = from_offsets(tmp_path, [storm], ens={(0, m, 30): offset for m, offset in enumerate(offsets)})
    assert result.tracks["outlier"].tolist() == [False, False, False, True, True]
    positions = result.central_tracks.set_index("track")[["latitude", "longitude"]]
    np.testing.assert_allclose(positions.loc[["mean", "median"]], [[12, -178], [11, -179]], atol=0.01)
    assert result.errors["error_km"].iloc[1] == pytest.approx(haversine(11, -179, 10, 179))


def test_samples_are_matched_and_a_mean_needs_half_of_the_members(tmp_path):
    ens = {(s, m, lead): (1, 0) for s in (0, 1) for m in range(4) for lead in (30, 54, 78)}
    for key in [(0, 0, 54), (0, 1, 54), (0, 0, 78), (0, 1, 78), (0, 2, 78)]:
        del ens[key]
    single = {(s, 0, lead): (2 + s, 0) for s in (0, 1) for lead in (30, 54, 78) if (s, lead) != (1, 30)}
    storms = [examples.storm(), STORMS[1]]
    errors = from_offsets(tmp_path, storms, ens=ens, single=single).errors.query("basin == 'All'")
    assert errors.query("track == 'mean'")["cases"].tolist() == [1, 2, 1]
    np.testing.assert_allclose(errors.query("track == 'single'")["error_km"], np.array([2, 2.5, 3]) * KM)


def test_the_bootstrap_resamples_storms_within_basins(tmp_path):
    storms = [
        examples.storm(f"2024245N{index:05}", basin="NA" if index < 10 else "WP") for index in range(20)
    ]
    random = np.random.default_rng(0)
    keys = [(index, 0, 30) for index in range(20)]
    result = from_offsets(
        tmp_path,
        storms,
        by_basin={key: (1 if key[0] < 10 else 2.6, 0) for key in keys},
        noisy={key: (2 + 0.5 * (-1) ** key[0] + 0.1 * random.standard_normal(), 0) for key in keys},
        reference=dict.fromkeys(keys, (2, 0)),
    )
    errors = result.errors.query("basin == 'All'").set_index("forecast")
    # Storms of a basin are alike here, so only mixing the basins could widen the interval.
    np.testing.assert_allclose(errors.loc["by_basin", ["relative", "low", "high"]].astype(float), -0.1)
    assert errors.loc["by_basin", "significant"] and not errors.loc["noisy", "significant"]
    assert errors.loc["noisy", "high"] - errors.loc["noisy", "low"] == pytest.approx(
        4.2 * 0.25 / 20**0.5, rel=0.2
    )


def cloud(cases, members, spread, seed=0):
    random = np.random.default_rng(seed)
    lat, lon = np.array([20, 180])[:, None, None] + spread * random.standard_normal((2, cases, members))
    truth = np.array([20, 180])[:, None] + random.standard_normal((2, cases))
    return lat, (lon + 180) % 360 - 180, tuple(truth), np.ones(lat.shape, bool)


def test_radial_ranks_match_brute_force():
    lat, lon, truth, used = cloud(200, 9, 1)
    centre = lat.mean(1), np.angle(np.exp(1j * np.deg2rad(lon)).mean(1), deg=True)
    ranks = (haversine(lat.T, lon.T, *centre) < haversine(*truth, *centre)).sum(0)
    np.testing.assert_allclose(ensembles.radial_ranks(lat, lon, truth, used), np.bincount(ranks), atol=1e-9)


def test_radial_ranks_are_flat_only_when_calibrated():
    flat, narrow = (ensembles.radial_ranks(*cloud(10000, 32, spread)) / 1000 for spread in (1, 0.4))
    assert np.abs(flat - 1).max() < 0.25
    assert narrow[-1] > 5


def test_subsampling_averages_over_subsets(tmp_path):
    lat, lon, truth, used = cloud(20, 6, 1)
    subsets = [list(subset) for subset in itertools.combinations(range(6), 4)]
    exact = np.mean(
        [ensembles.radial_ranks(lat[:, s], lon[:, s], truth, used[:, s]) for s in subsets], axis=0
    )
    np.testing.assert_allclose(ensembles.subsampled_ranks(lat, lon, truth, used, 4), exact, atol=0.08)
    big, small = ({(0, m, 30): (m - 0.7, 0) for m in range(size)} for size in (5, 3))
    ranks = from_offsets(tmp_path, STORMS, big=big, small=small).ranks
    totals = ranks.groupby(["forecast", "members"])["frequency"].sum().to_dict()
    assert totals == pytest.approx({("big", 5): 1, ("big", 3): 1, ("small", 3): 1})


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda f: f.assign_coords(time=f.time + 9000 * HOUR), {}, "No storm is active"),
        (lambda f: f.rename({MSL: "sp"}), {}, "Tracking needs msl"),
        (lambda f: 0 * f + 101000, {}, "No storm of the best tracks was found"),
        (lambda f: f, {"storms": ["omega"]}, "no storm OMEGA"),
        (lambda f: f, {"subsample": 1}, "2 members or more"),
    ],
)
def test_mistakes_are_named(ensemble, best_track, change, options, message):
    with pytest.raises(UserError, match=message):
        cyclones(change(ensemble), best_track, **options)
