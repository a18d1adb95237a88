"""Scoring speed beside `scores` and `xskillscore`, and the memory that `verify` takes as starts grow.

    python benchmarks/scoring.py speed      # CRPS, RMSE, spread and ranks of 50 members at 0.25°
    python benchmarks/scoring.py memory     # the `verify` command on 3 and on 30 starts

Install `scores`, `xskillscore` and `numba`, which both use where they can. Exits 1 if a target is missed.
"""

import argparse
import importlib.metadata
import importlib.util
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import xarray as xr

from aurora_jax.grid import Grid
from aurora_jax.verify.scores import all_scores

SPEED_TARGET = 3.0
MEMORY_TARGET = 1.1
SPACE = ["latitude", "longitude"]

Scores = dict[str, xr.DataArray]


def example(members: int, rows: int) -> tuple[xr.DataArray, xr.DataArray]:
    grid = Grid.regular(rows, 2 * (rows - 1))
    values = 280 + np.random.default_rng(0).standard_normal((members + 1, *grid.shape), "float32")
    fields = xr.DataArray(values, {"latitude": grid.lat, "longitude": grid.lon}, ["number", *SPACE])
    return fields[1:].assign_coords(number=np.arange(members)), fields[0]


def ours(members: xr.DataArray, truth: xr.DataArray) -> Scores:
    return {str(name): score for name, score in all_scores(members, truth).items()}


def weights_of(truth: xr.DataArray) -> xr.DataArray:
    return xr.ufuncs.cos(xr.ufuncs.deg2rad(truth["latitude"])).broadcast_like(truth)


def spread_of(members: xr.DataArray, weights: xr.DataArray) -> xr.DataArray:
    """Neither library has it, so their users write this."""
    return members.var("number", ddof=1).weighted(weights).mean() ** 0.5


def with_scores(members: xr.DataArray, truth: xr.DataArray) -> Scores:
    import scores

    weights = weights_of(truth)
    return {
        "crps": scores.probability.crps_for_ensemble(
            members, truth, "number", method="fair", weights=weights
        ),
        "rmse": scores.continuous.rmse(members.mean("number"), truth, weights=weights),
        "spread": spread_of(members, weights),
        "rank_histogram": scores.probability.rank_histogram(members, truth, "number", weights=weights),
    }


def with_xskillscore(members: xr.DataArray, truth: xr.DataArray) -> Scores:
    """Its CRPS is not the fair one and its ranks have no weights, so only the others are checked."""
    import xskillscore

    weights = weights_of(truth)
    return {
        "plain_crps": xskillscore.crps_ensemble(truth, members, member_dim="number", weights=weights),
        "rmse": xskillscore.rmse(members.mean("number"), truth, weights=weights),
        "spread": spread_of(members, weights),
        "rank_counts": xskillscore.rank_histogram(truth, members, member_dim="number"),
    }


def speed(members: int, rows: int, repeats: int) -> bool:
    if not importlib.util.find_spec("numba"):
        sys.exit("Install numba: without it xskillscore holds every pair of members, and is not at its best.")
    contenders: dict[str, Callable[[xr.DataArray, xr.DataArray], Scores]] = {
        "aurora-jax": ours,
        f"scores {importlib.metadata.version('scores')}": with_scores,
        f"xskillscore {importlib.metadata.version('xskillscore')}": with_xskillscore,
    }
    for score in contenders.values():
        score(*example(members, 9))  # Imports and compilation are not timed.
    fields = example(members, rows)
    expected = ours(*fields)
    best = {name: np.full(2, np.inf) for name in contenders}
    for _ in range(repeats):
        for name, score in contenders.items():
            before = np.array([time.perf_counter(), time.process_time()])
            found = score(*fields)
            best[name] = np.minimum(best[name], np.array([time.perf_counter(), time.process_time()]) - before)
            for metric in found.keys() & expected.keys():
                np.testing.assert_allclose(
                    found[metric], expected[metric], rtol=1e-4, err_msg=f"{name} {metric}"
                )
    own, *peers = best.values()
    print(f"{members} members on {rows} × {2 * (rows - 1)} points, best of {repeats}")
    for name, (wall, cpu) in best.items():
        print(
            f"{name:22} {wall:7.3f} s ({wall / own[0]:5.1f} ×)   {cpu:7.3f} s of CPU ({cpu / own[1]:5.1f} ×)"
        )
    return min(peer[0] for peer in peers) >= SPEED_TARGET * own[0]


def memory(members: int, rows: int, starts: int) -> bool:
    ensemble, truth = example(members, rows)
    lead = np.array([24], "timedelta64[h]").astype("timedelta64[s]")
    times = np.datetime64("2024-01-01", "s") + np.arange(10 * starts + 1) * lead
    peaks = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        truth.expand_dims(time=times).to_dataset(name="2m_temperature").to_netcdf(folder / "truth.nc")
        forecast = ensemble.expand_dims(time=times[:-1], prediction_timedelta=lead).to_dataset(
            name="2m_temperature"
        )
        chunks = {"2m_temperature": {"chunks": (1, 1, 1, *truth.shape)}}
        for count in (starts, 10 * starts):
            path = folder / f"{count}.zarr"
            forecast.isel(time=slice(1)).to_zarr(path, encoding=chunks, consolidated=False)
            for index in range(1, count):
                forecast.isel(time=[index]).to_zarr(path, append_dim="time", consolidated=False)
            arguments = [
                path,
                "--truth",
                folder / "truth.nc",
                "--baseline",
                "persistence",
                "--out",
                folder / str(count),
            ]
            began = time.perf_counter()
            peaks.append(peak_megabytes([sys.executable, "-m", "aurora_jax", "verify", *map(str, arguments)]))
            size, seconds = count * ensemble.nbytes / 1e9, time.perf_counter() - began
            print(f"{count:4} starts, {size:5.1f} GB: {peaks[-1]:5.0f} MB at most, {seconds:5.1f} s")
    return peaks[1] <= MEMORY_TARGET * peaks[0]


def peak_megabytes(command: list[str]) -> float:
    """The most that a command held in memory, sampled from outside."""
    peak = 0
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.005)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed.")
    return peak / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--members", type=int, default=50)
    parser.add_argument("--rows", type=int, default=721)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--starts", type=int, default=3, help="the smaller number of starts")
    options = parser.parse_args()
    measure, count = (speed, options.repeats) if options.what == "speed" else (memory, options.starts)
    sys.exit(not measure(options.members, options.rows, count))
