"""Timing `aurora-jax forecast` from files to files: a 10-day member that saves the surface variables."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import xarray as xr

from aurora_jax import cli, variables
from aurora_jax.checkpoints.folder import ModelDescription, save_model
from aurora_jax.model import Aurora, examples
from benchmarks import ours, workloads
from benchmarks.workloads import OURS, START, Figure, Workload

STEPS = 40


def plausible_input(model: Aurora) -> xr.Dataset:
    fields, _ = examples.random_inputs(model)
    normalisation = model.normalisation(model.inputs)
    fields = normalisation.denormalise(0.2 * normalisation.normalise(fields))
    arrays = {}
    for name in dict.fromkeys(channel.name for channel in model.inputs):
        indices, channels = zip(*((i, c) for i, c in enumerate(model.inputs) if c.name == name), strict=True)
        variable = variables.lookup(channels[0])
        array = xr.DataArray(
            fields[:, indices].clip(*variable.physical), dims=("time", "level", "lat", "lon")
        )
        arrays[variable.long_name] = array.squeeze("level") if channels[0].level is None else array
    grid, levels = model.grid, list(model.config.levels)
    return xr.Dataset(
        arrays, {"time": START + model.history, "level": levels, "lat": grid.lat, "lon": grid.lon}
    )


def command(workload: Workload) -> list[Figure]:
    model, figures = workload.model(), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        description = ModelDescription(
            model.config, model.statistics, model.grid, examples.random_inputs(model)[1]
        )
        save_model(folder / "model", description, examples.random_parameters(model.config))
        plausible_input(model).to_zarr(folder / "input.zarr", zarr_format=2)
        arguments = [f"--model={folder}/model", f"--input={folder}/input.zarr", f"--init={START}"]
        arguments += [f"--lead={6 * STEPS}h", "--variables=surface"]
        for run in "first", "second":
            start = time.perf_counter()
            result = subprocess.run(
                [sys.executable, "-m", __name__, "forecast", *arguments, f"--out={folder}/{run}.zarr"],
                env=os.environ | {"JAX_EXPLAIN_CACHE_MISSES": "1"},
                capture_output=True,
                text=True,
            )
            seconds = time.perf_counter() - start
            loaded = re.search(r"([\d.]+) s after the", result.stderr)
            if result.returncode or not loaded:
                raise RuntimeError(result.stderr[-3000:])
            once_loaded = float(loaded[1])
            compiled = result.stderr.count("PERSISTENT COMPILATION CACHE MISS")
            figures += [
                Figure(f"10-day member, {run} run: whole command", OURS, seconds, "s"),
                Figure(f"10-day member, {run} run: once loaded", OURS, once_loaded, "s"),
                Figure(f"10-day member, {run} run: programs compiled", OURS, compiled, ""),
                Figure(f"10-day member, {run} run: peak memory", OURS, float(result.stdout), "GiB"),
            ]
        first, second = (xr.open_zarr(folder / f"{run}.zarr", chunks=None) for run in ("first", "second"))
        if not first.isel(prediction_timedelta=-1).equals(second.isel(prediction_timedelta=-1)):
            raise ArithmeticError("The same seed gave other bits in the second run.")
    # Only now may this process use the card's memory and the cache of compiled programs.
    steps = STEPS * workloads.typical(ours.rollout_seconds(model, workload.repeats))
    return [*figures, Figure(workloads.COMMAND_OVERHEAD, OURS, once_loaded / steps, "")]


if __name__ == "__main__":  # The command itself, and then its peak memory, which only its process can tell.
    status = cli.main()
    print(ours.peak_gib())
    sys.exit(status)
