import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from aurora_jax.cli import main
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.verify import comparison, significance
from aurora_jax.verify.verification import verify
from tests.verify import examples
from tests.verify.examples import HOUR, T2M, at_valid_times, hours
from tests.verify.test_scores import brute_force

KEYS = ["forecast", "metric", "variable", "level", "region", "lead_hours"]


@pytest.fixture(scope="module")
def truth():
    return examples.truth()


@pytest.fixture(scope="module")
def forecast(truth):
    return examples.forecast(truth)


def value(result, metric, side="forecast", variable=T2M, region="global", lead=24, level=0):
    table = result.scores.fillna({"level": 0}).set_index(KEYS)["value"]
    return table[side, metric, variable, level, region, lead]


@pytest.mark.parametrize(
    ("region", "box"),
    [
        ("global", {}),
        ("tropics", {"latitude": [15, 0, -15]}),
        ("west", {"latitude": [60, 45], "longitude": [330, 345, 0, 15]}),
    ],
)
def test_every_score_in_every_region_matches_brute_force(truth, forecast, region, box):
    result = verify(forecast, truth, climatology=truth, regions=["west=40,60,-30,20"])
    field = truth.temperature.sel(level=850).sel(box)
    expected = brute_force(
        forecast.temperature.sel(level=850, prediction_timedelta=hours(24)).sel(box),
        at_valid_times(field, forecast.time.values, hours(24)),
        field[::4].mean("time"),  # The mean at 00 UTC.
    )
    ranks = result.ranks.query("level == 850 and lead_hours == 24 and region == @region")
    np.testing.assert_allclose(ranks["frequency"], expected.pop("rank_histogram"), rtol=1e-5)
    for metric, number in expected.items():
        found = value(result, metric, variable="temperature", level=850, region=region)
        assert found == pytest.approx(number, rel=1e-5, abs=1e-7), metric


def test_how_work_is_divided_changes_nothing(truth, forecast, monkeypatch):
    together = verify(forecast, truth, forecast + 1).scores
    monkeypatch.setattr(comparison, "_SMALL_TASK_BYTES", 1)
    monkeypatch.setattr(comparison, "_LARGEST_READ_BYTES", 1)
    pd.testing.assert_frame_equal(verify(forecast, truth, forecast + 1).scores, together, check_exact=True)


def test_the_command_writes_the_fixed_columns_once_for_each_key(truth, forecast, tmp_path, capsys):
    forecast.isel(latitude=slice(-1)).to_zarr(tmp_path / "forecast.zarr", consolidated=False)
    other = truth.assign_coords(longitude=(truth.longitude + 180) % 360 - 180).sortby(
        ["latitude", "longitude"]
    )
    other.rename({T2M: "t2m", "temperature": "t", "time": "valid_time"}).to_netcdf(tmp_path / "era5.nc")
    out = tmp_path / "out"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    command = f"verify {tmp_path}/forecast.zarr --truth {tmp_path}/era5.nc --baseline persistence --out {out}"
    assert main([*command.split(), "--region", "-45,-10,110,180"]) == 0
    said = capsys.readouterr().err
    assert "12 × 24 grid" in said and "era5.nc" in said and "18 of 18 samples scored" in said
    table = pd.read_csv(out / "scores.csv", dtype={"level": str, "lead_hours": str}, keep_default_na=False)
    assert list(table) == [*KEYS, "value"]
    assert not table.duplicated(KEYS).any()
    assert set(table["level"]) == {"", "500", "850"} and set(table["lead_hours"]) == {"6", "24"}
    assert set(table["forecast"]) == {"forecast", "baseline"}
    assert set(table["metric"]) == {"rmse", "mae", "bias", "crps", "spread", "spread_skill"}
    clean = verify(forecast.isel(latitude=slice(-1)), truth, "persistence", regions=["-45,-10,110,180"])
    np.testing.assert_allclose(table["value"], clean.scores["value"], rtol=1e-7)

    assert main(command.split()) == 1
    assert "--overwrite" in capsys.readouterr().err
    again = command.replace("--baseline persistence", "--overwrite --variables 2t")
    assert main(again.split()) == 0
    assert (out / "notes.txt").read_text() == "mine"
    assert {path.name for path in out.iterdir()} == {
        "notes.txt",
        "report.html",
        "scores.csv",
        "samples.csv",
        "ranks.csv",
    }


def test_the_tiny_model_reproduces_its_recorded_scores_through_the_commands(shared, tmp_path):
    tiny, era5 = shared / "reference/era5_tiny", shared / "timeseries/era5_*.nc"
    model, forecast, out = (tmp_path / name for name in ("model", "forecast.zarr", "out"))
    starts = "2026-02-11T06/2026-02-25T18/6h"
    for command in (
        f"convert {tiny}.ckpt {model} --variant v1.5 --config {tiny}.json --static {tiny}_static.pickle",
        f"forecast --model {model} --input {era5} --init {starts} --lead 72h --variables msl --out "
        f"{forecast}",
        f"verify {forecast} --truth {era5} --baseline persistence --leads 6h,24h,72h --out {out}",
    ):
        assert main(command.split()) == 0
    found = (
        pd.read_csv(out / "scores.csv").query("region == 'global'").groupby(["forecast", "metric"])["value"]
    )
    for key, expected in {
        ("forecast", "rmse"): [123.4, 451.2, 843.4],
        ("forecast", "mae"): [83.8, 287.3, 544.2],
        ("baseline", "rmse"): [268.3, 631.4, 944.9],
    }.items():
        assert found.get_group(key).tolist() == pytest.approx(expected, abs=0.1)


def test_ecmwf_grib_is_scored_with_its_control_and_members(shared):
    path = shared / "ensembles/ifs_ens_51_members_20131025.grib"
    control, members = (
        xr.load_dataset(
            path, engine="cfgrib", indexpath="", filter_by_keys={"shortName": "z", "dataType": kind}
        ).z
        for kind in ("cf", "pf")
    )
    observed = control.reset_coords(drop=True).roll(longitude=1)
    truth = observed.expand_dims(time=[control.valid_time.values], level=[850]).to_dataset(name="z")
    ensemble = xr.concat([control, members], "number", coords="minimal", compat="override")
    expected = brute_force(ensemble, observed, 0)
    result = verify(path, truth)
    for metric in ("rmse", "crps", "spread_skill"):
        found = value(result, metric, variable="geopotential", level=850, lead=78)
        assert found == pytest.approx(expected[metric], rel=1e-5)


def test_both_sides_are_scored_on_what_both_have_and_the_rest_is_counted(truth):
    starts = truth.time.values[4:28:4]
    ours = examples.forecast(truth, starts, hours(24))[[T2M]]
    theirs = examples.forecast(truth, starts[1:], hours(24), members=3, seed=2)[[T2M]]
    ours[T2M][1, 2] = np.nan
    theirs[T2M][3, 0, 0, 5, :4] = np.nan
    result = verify(ours, truth.drop_sel(time=starts[2] + 24 * HOUR), theirs)
    counts = result.samples.iloc[0][["scored", "no_truth", "no_forecast", "no_baseline", "points_missing"]]
    assert counts.tolist() == [3, 1, 1, 1, 4]
    assert "3 of 6 samples scored, 3 missing" in result.missing()
    both = {"time": starts[3:]}
    observed = at_valid_times(truth[T2M], starts[3:], hours(24)).where(
        theirs[T2M].sel(both).notnull().all("number")
    )
    for side, source in (("forecast", ours), ("baseline", theirs)):
        expected = brute_force(source[T2M].sel(both), observed, 0)["crps"]
        assert value(result, "crps", side) == pytest.approx(expected, rel=1e-5)


def test_what_the_baseline_never_has_is_scored_alone(truth, forecast):
    result = verify(forecast, truth, forecast[[T2M]].isel(prediction_timedelta=[1]))
    assert set(result.scorecard["variable"]) == {T2M} and set(result.scorecard["lead_hours"]) == {24}
    assert value(result, "rmse", lead=6) == value(verify(forecast, truth), "rmse", lead=6)
    assert "t at 500, 850 hPa" in result.notes[0] and "6h" in result.notes[1]


def test_the_scorecard_tells_a_real_gain_from_chance(truth):
    starts = truth.time.values[:72:4]
    ours, theirs = (examples.forecast(truth, starts, hours(6, 12, 18, 24), seed=seed) for seed in (1, 2))
    theirs[T2M] += 1
    ours["temperature"].loc[{"level": 500}] += 1
    result = verify(ours, truth, theirs)
    card = result.scorecard.query("metric == 'crps'").fillna({"level": 0})
    better, worse, same = (card[card["level"] == level] for level in (0, 500, 850))
    assert (better["high"] < 0).all() and (worse["low"] > 0).all() and better["significant"].all()
    assert same["significant"].mean() < 0.2
    assert ((card["low"] < card["relative"]) & (card["relative"] < card["high"])).all()
    ratio = value(result, "crps") / value(result, "crps", "baseline")
    assert better.query("region == 'global' and lead_hours == 24")["relative"].item() == pytest.approx(
        ratio - 1
    )
    assert result.share_won() == (4 + (same.query("region == 'global'")["relative"] < 0).sum()) / 12


@pytest.mark.parametrize("groups", [6, 100])
def test_bootstrap_intervals_cover_the_true_ratio_95_times_in_100(groups):
    above, below = np.random.default_rng(0).gamma(20, size=(2, groups, 2000))
    low, high = significance.ratio_interval(above, below, significance.resample_counts(np.zeros(groups)))
    assert np.mean((low < 1) & (high > 1)) == pytest.approx(0.95, abs=0.02)


def test_neighbouring_starts_are_not_taken_for_independent_evidence(truth):
    result = verify(examples.forecast(truth, truth.time.values[:12], members=1), truth, "persistence")
    assert result.share_won() == 1
    assert result.scorecard["low"].isna().all() and not result.scorecard["significant"].any()
    assert significance.blocks_of(examples.START + np.arange(5000) * 24 * HOUR).max() == 127


def test_climatology_as_baseline_from_a_record_a_calendar_or_a_mean(truth, forecast):
    observed = at_valid_times(truth[T2M], forecast.time.values, hours(6))
    past = examples.truth(seed=3)[[T2M]]
    by_hour = past.groupby("time.hour").mean()
    calendar = by_hour.expand_dims(dayofyear=np.arange(1, 367))
    normals = [(past, by_hour.sel(hour=6)), (calendar, by_hour.sel(hour=6)), (past.mean("time"),) * 2]
    for climatology, normal in normals:
        result = verify(forecast, truth, "climatology", climatology=climatology, variables="2t")
        expected = ((normal[T2M] - observed) ** 2).weighted(np.cos(np.deg2rad(truth.latitude))).mean() ** 0.5
        assert value(result, "rmse", "baseline", lead=6) == pytest.approx(expected.item(), rel=1e-5)


def test_a_long_record_gives_a_seasonal_climatology():
    grid = Grid.regular(3, 4)
    record = examples.truth(days=730, grid=grid)[[T2M]]
    record[T2M] = 0 * record[T2M] + 280 + 10 * np.sin(2 * np.pi * record.time.dt.dayofyear / 365)
    forecast = examples.forecast(record, record.time.values[100:1500:90], hours(24), members=1)
    assert value(verify(forecast, record, "climatology"), "rmse", "baseline") < 0.3


def rain(dataset, name, **attributes):
    return (abs(dataset[T2M] - 280) * 1e-4).assign_attrs(units="m", **attributes).to_dataset(name=name)


def test_totals_over_different_windows_are_never_compared(truth, forecast):
    hourly = rain(forecast, "total_precipitation", accumulation_window="1h")
    assert set(verify(hourly, rain(truth, "tp")).scores["variable"]) == {"total_precipitation"}
    with pytest.raises(UserError, match="over 1 h and the truth's over 6 h"):
        verify(hourly, rain(truth, "total_precipitation_6hr"))
    with pytest.raises(UserError, match="over 6 h and the truth's over 1 h"):
        verify(rain(forecast, "total_precipitation_6hr"), rain(truth, "tp"))
    running = rain(examples.forecast(truth, members=1), "tp")
    with pytest.raises(UserError, match="since its own start"):
        verify(running, running)
    mixed = verify(forecast.merge(hourly), truth.merge(rain(truth, "total_precipitation_6hr")))
    assert set(mixed.scores["variable"]) == {T2M, "temperature"}
    assert "total_precipitation is not scored" in mixed.notes[0]


@pytest.mark.parametrize(
    ("ours", "theirs"), [("hourly", "six"), ("running", "six"), ("six", "hourly"), ("running", "hourly")]
)
def test_totals_are_brought_to_one_window_where_that_is_exact(ours, theirs):
    hourly = rain(examples.truth(12), "tp")
    hourly["time"] = examples.START + np.arange(48) * HOUR
    six = hourly.rolling(time=6).sum().rename(tp="total_precipitation_6hr")
    starts, leads = hourly.time.values[[6, 12]], np.arange(1, 19) * HOUR
    wetter = at_valid_times(hourly, starts, leads) + 1e-4
    forecasts = {
        "hourly": wetter.rename(tp="tp_1h"),
        "running": wetter.cumsum("prediction_timedelta")
        .assign_coords(wetter.coords)
        .sel(prediction_timedelta=leads[5::6]),
        "six": at_valid_times(six, starts, leads[5::6]) + 6e-4,
    }
    truths = {"hourly": hourly, "six": six.isel(time=slice(6, None, 6))}
    result = verify(forecasts[ours], truths[theirs], forecasts["running"])
    errors = result.scores.query("metric in ('rmse', 'bias') and region == 'global'")
    assert set(errors["variable"]) == {"total_precipitation_6hr"}
    assert errors["lead_hours"].tolist() == [6, 12, 18] * 4
    np.testing.assert_allclose(errors["value"], 6e-4, rtol=1e-4)


def test_other_grids_are_scored_only_when_asked_to_regrid():
    def smooth(grid):
        truth = examples.truth(4, grid)[[T2M]]
        return 0 * truth + 250 + 30 * np.cos(np.deg2rad(truth.latitude))

    forecast = (
        examples.forecast(smooth(Grid.regular(19, 36)), examples.START + hours(0), members=1, error=0) + 2
    )
    with pytest.raises(UserError, match="--regrid"):
        verify(forecast, smooth(Grid.regular(46, 90)))
    result = verify(forecast, smooth(Grid.regular(46, 90)), regrid="bilinear")
    assert result.comparison.grid.shape == (19, 36)
    assert (
        "27.8% as many points"
        in verify(forecast, smooth(Grid.regular(19, 36)).isel(longitude=slice(10))).notes[0]
    )
    assert value(result, "bias") == pytest.approx(2, abs=0.02)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f, t: {"truth": t.isel(time=slice(40, None))}, "Give a truth that covers"),
        (lambda f, t: {"truth": t[["temperature"]], "variables": "2t,t500"}, "truth lacks them: 2t"),
        (lambda f, t: {"variables": "msl"}, "no variable msl"),
        (lambda f, t: {"forecast": t}, "no lead times"),
        (lambda f, t: {"forecast": f * np.nan}, "Nothing could be scored"),
        (lambda f, t: {"baseline": f.assign_coords(time=f.time + HOUR)}, "shares no sample"),
        (lambda f, t: {"truth": t.isel(time=[5]), "baseline": "persistence"}, "truth at the starts"),
        (lambda f, t: {"regions": ["atlantis"]}, "not a region"),
        (lambda f, t: {"regions": ["1,2,3,4"]}, "has no point"),
        (lambda f, t: {"leads": "48h"}, "no lead 48h"),
        (lambda f, t: {"init": "2020-01-01"}, "No forecast starts"),
        (lambda f, t: {"climatology": t, "climatology_period": "1991/2020"}, "has nothing in"),
    ],
)
def test_mistakes_are_named(truth, forecast, change, message):
    with pytest.raises(UserError, match=message):
        verify(**{"forecast": forecast, "truth": truth} | change(forecast, truth))


def test_ten_times_the_starts_take_no_more_memory(tmp_path):
    truth = examples.truth(12, Grid.regular(91, 180))[[T2M]]
    truth.to_netcdf(tmp_path / "truth.nc")
    peaks = []
    for count in (4, 40):
        forecast = examples.forecast(truth, truth.time.values[:count], hours(6, 12), members=10)
        forecast.to_netcdf(tmp_path / f"{count}.nc")
        tracemalloc.start()
        verify(tmp_path / f"{count}.nc", tmp_path / "truth.nc", "persistence")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < forecast.nbytes / 2
    assert peaks[1] - peaks[0] < forecast.nbytes / 5


def test_a_bucket_that_is_emptied_every_six_hours_is_no_running_total(truth):
    leads = hours(3, 6, 9, 12)
    fields = examples.forecast(truth, leads=hours(6, 12, 18, 24), members=1)[T2M] * 0
    bucket = (fields + xr.DataArray([1e-3, 2e-3] * 2, dims="prediction_timedelta")).rename("tp")
    observed = (truth[T2M] * 0 + 2e-3).rename("total_precipitation_6hr")
    with pytest.raises(UserError, match="falls between leads"):
        verify(bucket.assign_coords(prediction_timedelta=leads), observed)
