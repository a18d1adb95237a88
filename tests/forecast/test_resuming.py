"""Forecasts that are killed, interrupted or stopped by their input."""

import signal
import subprocess
import sys
import types

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from aurora_jax.data import open_forecast
from aurora_jax.errors import UserError
from aurora_jax.forecast import journal, stepping
from aurora_jax.forecast.forecaster import Forecaster
from aurora_jax.verify.cyclones import tracker, tracking
from tests.forecast.small import INIT, STARTS, T2M, command, describe, describe_swift

# Zarr in and Zarr out must need neither GRIB's library nor netCDF's.
KILLED_IN_A_MEMBER = """
import os, signal, sys
sys.modules["eccodes"] = sys.modules["netCDF4"] = sys.modules["h5py"] = None
from aurora_jax.cli import main
from aurora_jax.forecast.stores import ZarrStore
import jax
jax.monitoring.register_event_listener(lambda event, **_: print(event, flush=True))
write = ZarrStore.write
def fatal(self, name, index, values):
    write(self, name, index, values)
    if index[1].start == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)
ZarrStore.write = fatal
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture
def made(monkeypatch):
    """An entry for each member that is computed."""
    calls, frames = [], stepping.frames
    monkeypatch.setattr(stepping, "frames", lambda *given, **more: calls.append(1) or frames(*given, **more))
    return calls


def interrupt(forecaster, out, source, after, **options):
    """Stop when the next member is written, but not yet recorded."""
    add = journal.Journal.add

    def stop(self, entry):
        if self.finished == after:
            raise KeyboardInterrupt
        add(self, entry)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(journal.Journal, "add", stop)
        forecaster.save(out, source, STARTS, "12h", **options)


def test_a_killed_forecast_opens_nowhere_and_resumes_without_compiling(folder, file, ensemble, tmp_path):
    out = tmp_path / "out.zarr"

    def forecast(fatal_member):
        words = command(folder, file, out, "--members", 4, "--variables", "2t")
        arguments = [sys.executable, "-c", KILLED_IN_A_MEMBER, str(fatal_member), *words]
        return subprocess.run(arguments, capture_output=True, text=True, timeout=300)

    assert forecast(2).returncode == -signal.SIGKILL
    (work,) = tmp_path.glob("out*")
    assert not out.exists()
    for place in (work, work / "fields"):
        with pytest.raises(FileNotFoundError):
            xr.open_zarr(place)
        with pytest.raises(UserError):
            open_forecast(place)
    resumed = forecast(0)  # It survives only if the first member is not made again.
    assert resumed.returncode == 0 and "2 of 4 members" in resumed.stderr
    assert "cache_hits" in resumed.stdout and "cache_misses" not in resumed.stdout
    assert list(tmp_path.iterdir()) == [out]
    xr.testing.assert_equal(xr.open_zarr(out, chunks=None)[T2M], ensemble[T2M][:1, :4])


@pytest.mark.parametrize(
    "more", [{}, {"statistics": "mean,spread,q25"}, {"statistics": "spread,q25", "points": "A=10,20"}]
)
@pytest.mark.parametrize("changed", [False, True])
def test_resumed_equals_uninterrupted(forecaster, analysis, tmp_path, made, more, changed):
    out, options = tmp_path / "out.zarr", {"members": 3, "variables": "2t", **more}
    interrupt(forecaster, out, analysis, 4, **options)
    if changed:  # Only the second start reads the last time.
        analysis = analysis.assign({T2M: analysis[T2M] + (analysis.time == STARTS[1]).astype("float32")})
    made.clear()
    forecaster.save(out, analysis, STARTS, "12h", **options)
    assert len(made) == (3 if changed else 2)
    xr.testing.assert_equal(
        xr.open_zarr(out, chunks=None), forecaster.forecast(analysis, STARTS, "12h", **options)
    )


def test_other_settings_never_mix_with_unfinished_work(forecaster, analysis, ensemble, tmp_path):
    out = tmp_path / "out.zarr"
    interrupt(forecaster, out, analysis, 1, seed=1, variables="2t")
    with pytest.raises(UserError, match="differs in its seed"):
        forecaster.save(out, analysis, STARTS, "12h", variables="2t")
    assert (tmp_path / "out.zarr.work.partial/journal.jsonl").read_text().count("\n") == 2
    forecaster.save(out, analysis, STARTS, "12h", variables="2t", overwrite=True)
    xr.testing.assert_equal(xr.open_zarr(out, chunks=None)[T2M], ensemble[T2M][:, :1])


def test_a_bad_start_costs_none_of_the_members_before_it(forecaster, analysis, ensemble, tmp_path, made):
    out, options = tmp_path / "out.zarr", {"members": 2, "variables": "2t"}
    holed = analysis.assign({T2M: analysis[T2M].where(analysis.time != STARTS[1])})
    with pytest.raises(UserError, match="2024-09-24T12"):
        forecaster.save(out, holed, STARTS, "12h", **options)
    forecaster.save(out, [holed, analysis], STARTS, "12h", **options)
    assert len(made) == 4
    xr.testing.assert_equal(xr.open_zarr(out, chunks=None)[T2M], ensemble[T2M][:, :2])


def test_storms_are_tracked_in_fields_that_are_not_saved(
    forecaster, analysis, ensemble, tmp_path, monkeypatch
):
    """Random weights make no storms, so a stand-in for the tracker reports the lowest pressure anywhere."""

    def step(self, hours, frame):
        self.fixes.append(tracker.Fix(hours, 15, 300, "msl", float(frame["msl", None].min()) / 100, np.nan))

    monkeypatch.setattr(tracker.Tracker, "step", step)
    best, out = tmp_path / "ibtracs.csv", tmp_path / "out.zarr"
    times = pd.date_range(INIT, periods=5, freq="6h")
    best.write_text(
        "SID,NAME,BASIN,ISO_TIME,LAT,LON\n" + "".join(f"X1,A,NA,{time},15,-60\n" for time in times)
    )
    options = {"members": 2, "variables": "2t", "region": "europe", "best_track": best}
    interrupt(forecaster, out, analysis, 3, **options)
    forecaster.save(out, analysis, STARTS, "12h", **options)
    tracks = tracking.read_tracks(tmp_path / "out.tracks.csv").query("lead_hours > 0")
    lowest = ensemble.mean_sea_level_pressure[:, :2].min(["latitude", "longitude"])
    np.testing.assert_allclose(tracks.pressure_hpa, lowest.values.ravel() / 100, atol=0.01)
    assert tracks.member.tolist() == [0, 0, 1, 1] * 2 and set(tracks.members) == {2}
    assert set(tracks.init) == set(pd.to_datetime(STARTS))


@pytest.mark.parametrize(("described", "recorded"), [(describe, 1287927067), (describe_swift, 3225366686)])
def test_a_model_is_known_to_the_journals_of_earlier_releases(described, recorded):
    """Those of 0.2.0 hold these checksums. So a config's new field must stay out of them at its default."""
    forecaster = Forecaster(described(), {})
    assert forecaster._identity(types.SimpleNamespace(model=forecaster.model), {})[1] == recorded
