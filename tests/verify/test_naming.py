"""Several files as one forecast, as rivals, and as several baselines."""

import numpy as np
import pandas as pd
import pytest

from aurora_jax.channels import Channel
from aurora_jax.cli import main
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.verify.cyclones.evaluation import cyclones
from aurora_jax.verify.inputs import chosen_leads
from aurora_jax.verify.naming import named, one_forecast, rivals
from aurora_jax.verify.verification import verify
from tests.data import weather
from tests.verify import examples
from tests.verify.examples import HOUR, START, T2M, hours

TRUTH = examples.truth(days=6)
OURS, THEIRS = examples.forecast(TRUTH), examples.forecast(TRUTH, error=2, seed=2)


def test_files_that_disagree_are_not_merged(tmp_path):
    OURS.to_netcdf(tmp_path / "ours.nc")
    THEIRS.to_netcdf(tmp_path / "theirs.nc")
    with pytest.raises(UserError, match=r"ours.nc and .*theirs.nc give different"):
        verify(tmp_path, TRUTH)
    with pytest.raises(UserError, match="not one forecast"):
        verify(OURS, TRUTH, [OURS, THEIRS])


def test_copies_and_other_members_are_merged():
    assert len(one_forecast([OURS, OURS.isel(time=[1])]).starts) == 3
    assert len(one_forecast([OURS.isel(number=[0, 1]), THEIRS.isel(number=[2, 3])]).members) == 4


def test_only_unnamed_files_of_one_kind_are_taken_as_parts(tmp_path):
    early, late = OURS.isel(time=[0]), THEIRS.isel(time=[1, 2])
    opened, notes = rivals([early, late])
    assert len(opened["forecast"].starts) == 3 and "taken as one forecast" in notes[0]
    assert len(rivals([early, late.isel(number=[0, 1])])[0]) == 2
    early.to_netcdf(tmp_path / "a.nc")
    late.to_netcdf(tmp_path / "b.nc")
    assert list(rivals([f"ours={tmp_path}/a.nc", f"theirs={tmp_path}/b.nc"])[0]) == ["ours", "theirs"]


def test_a_file_for_each_lead_or_analysis_is_tracked_as_one(tmp_path):
    storm, leads = examples.storm(north=0.2), np.arange(0, 73, 6) * HOUR
    (best := tmp_path / "best.csv").write_text(examples.ibtracs_text(storm))
    grid = Grid.of(np.arange(50, 0, -1), np.arange(270, 320))
    whole = examples.storm_forecast([storm], grid, np.array([START]), leads, drifts=(3.0,))
    expected = cyclones(whole, best).tracks
    assert len(expected) == 13
    by_lead = [whole.isel(prediction_timedelta=[index]) for index in range(len(leads))]
    by_time = [
        part.squeeze("prediction_timedelta", drop=True).assign_coords(time=[START + lead])
        for part, lead in zip(by_lead, leads, strict=True)
    ]
    for parts in by_lead, by_time:
        pd.testing.assert_frame_equal(cyclones(parts, best).tracks, expected)
    with pytest.raises(UserError, match="No start and lead is in every forecast"):
        cyclones({"ours": by_lead[1], "theirs": by_lead[2]}, best)


def test_files_of_tracks_as_agencies_and_earlier_runs_write_them(tmp_path):
    storm = examples.storm()
    (best := tmp_path / "best.csv").write_text(examples.ibtracs_text(storm))
    header, path = "forecast,sid,init,lead_hours,latitude,longitude\n", tmp_path / "a.csv"
    path.write_text(
        f"{header}a,{storm.sid},2024090100,24,17.4N,64.8W\nb,{storm.sid},2024090100,24,18.4,-64.8\n"
        f"b,{storm.sid},01/09/2024 00:00,48,NA,NaN\n,Total,,72,135.8,"
    )
    assert cyclones(path, best).tracks["error_km"].tolist() == pytest.approx([0, 111.19], abs=0.01)
    for rows, message in ("", "no positions"), ("a,AL092024,2024090100,24,17,-64", "such as AL092024"):
        (tmp_path / "b.csv").write_text(header + rows)
        with pytest.raises(UserError, match=message):
            cyclones({"ours": path, "nhc": tmp_path / "b.csv"}, best)
    (tmp_path / "b.csv").write_text(f"{header},{storm.sid},2024090100,24,17,-64")
    with pytest.raises(UserError, match="Two forecasts are named b"):
        cyclones([path, tmp_path / "b.csv"], best)


def test_several_baselines_are_scored_on_the_samples_that_all_have(tmp_path, monkeypatch):
    """The paper's Figure 1, in which one baseline lacks some variables."""
    monkeypatch.setattr("aurora_jax.verify.report._embedded", lambda figure: "")  # Rendering is slow.
    for name, data in {
        "ours": OURS,
        "ifs": THEIRS,
        "old": THEIRS[[T2M]][{"time": [0, 2]}] + 1,
        "era5": TRUTH,
    }.items():
        data.to_netcdf(tmp_path / f"{name}.nc")
    command = "verify @ours.nc --truth @era5.nc --baseline @ifs.nc --baseline aurora=@old.nc"
    assert main(f"{command} --baseline persistence --out @out".replace("@", f"{tmp_path}/").split()) == 0
    table = pd.read_csv(tmp_path / "out/scores.csv").query("metric == 'bias' and region == 'global'")
    bias = table.query("lead_hours == 24").groupby(["variable", "forecast"])["value"].mean()
    observed = examples.at_valid_times(TRUTH, OURS.time.values, hours(24))
    for side, data, offset in ("forecast", OURS, 0), ("baseline", THEIRS, 0), ("aurora", THEIRS, 1):
        error = (data - observed).weighted(np.cos(np.deg2rad(TRUTH.latitude)))
        error = error.mean(["latitude", "longitude"])
        assert bias[T2M, side] == pytest.approx(float(error[T2M][{"time": [0, 2]}].mean()) + offset, abs=1e-5)
        if not offset:
            assert bias["temperature", side] == pytest.approx(float(error["temperature"].mean()), abs=1e-5)
    assert set(bias["temperature"].index) == {"forecast", "baseline", "persistence"}
    assert "of targets beat ifs" in (tmp_path / "out/report.html").read_text()


def test_a_pattern_is_named_after_its_folder():
    assert list(named(["runs/ifs/*.grib2", "runs/ours.zarr", "old=a.nc"])) == ["ifs", "ours", "old"]


def test_leads_can_have_a_step():
    np.testing.assert_array_equal(chosen_leads(np.arange(0, 99, 6) * HOUR, "6h/60h/24h"), hours(6, 30, 54))


def test_totals_of_each_step_do_not_pass_for_running_ones():
    rain = (TRUTH[T2M] - 250) / 1e4
    ours = examples.at_valid_times(rain, OURS.time.values, hours(6, 12, 18)).rename("total_precipitation")
    truth = rain.rename("total_precipitation_6hr")
    with pytest.raises(UserError, match=r"no running total.*total_precipitation_6hr"):
        verify(ours, truth)
    assert verify(ours.cumsum("prediction_timedelta"), truth).scores["value"].abs().max() < 1e-8


def test_places_that_do_not_meet_are_not_sent_to_regrid():
    with pytest.raises(UserError, match="do not overlap"):
        verify(OURS.isel(latitude=slice(3)), TRUTH.isel(latitude=slice(7, 12)))


@pytest.mark.parametrize(
    "options", ["--at 10,10 --out @a.png", "--kind hovmoller --out @a.png", "--out @a.gif"]
)
def test_a_blank_forecast_is_not_drawn(options, tmp_path, capsys):
    (OURS * np.nan).to_netcdf(tmp_path / "blank.nc")
    assert main(f"plot @blank.nc --variable 2t {options}".replace("@", f"{tmp_path}/").split()) == 1
    assert "is blank" in capsys.readouterr().err and not list(tmp_path.glob("a.*"))


def test_rival_grib_forecasts_in_one_folder_or_file_are_not_merged(tmp_path):
    def run(offset=0.0, name="z"):
        keys = {"typeOfLevel": "isobaricInhPa", "level": 500, "shortName": name}
        values = weather.truth(Channel("z", 500)) / (1 if name == "z" else 9.8)
        return b"".join(weather.message(keys, values + offset * lead, lead=lead) for lead in (0, 6))

    (tmp_path / "ifs.grib").write_bytes(run() + run(name="gh"))
    (tmp_path / "ifs copy.grib").write_bytes(run())
    assert len(one_forecast(tmp_path).leads) == 2
    (tmp_path / "rival.grib").write_bytes(run(5))
    for named_as in tmp_path, f"{tmp_path}/*.grib", sorted(tmp_path.iterdir()):
        with pytest.raises(UserError, match=r"ifs.*grib and .*rival.grib give different z at 500 hPa"):
            one_forecast(named_as)
    (tmp_path / "rival.grib").write_bytes(run() + run(5))
    with pytest.raises(UserError, match=r"Two messages of .*rival.grib"):
        one_forecast(tmp_path / "rival.grib")
