"""A loaded model that forecasts: weather in, an xarray dataset or a file out."""

import contextlib
import dataclasses
import importlib
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, get_args

import jax
import numpy as np
import xarray as xr
from jax.sharding import Mesh

from aurora_jax import console, outputs, replacing, runtime
from aurora_jax.checkpoints.folder import ModelDescription, StoredModel, open_model
from aurora_jax.data.arrays import FORMAT, FORMAT_ATTRIBUTE
from aurora_jax.data.opening import Sources
from aurora_jax.errors import UserError
from aurora_jax.forecast import destinations, pipeline, stepping
from aurora_jax.forecast.journal import Journal, checksum
from aurora_jax.forecast.options import Options
from aurora_jax.forecast.plan import Plan
from aurora_jax.forecast.preparation import Preparation
from aurora_jax.forecast.starts import find_starts, open_input
from aurora_jax.forecast.stores import Store
from aurora_jax.kernels.compute import Precision
from aurora_jax.mesh import MeshShape
from aurora_jax.mesh import start as start_mesh
from aurora_jax.model import Aurora, Params
from aurora_jax.swift import Swift, SwiftConfig
from aurora_jax.times import DurationLike, TimeLike, describe_times, format_duration
from aurora_jax.verify.tables import write_table

Init = TimeLike | Iterable[TimeLike]


def load(
    model: str | os.PathLike[str], *, precision: Precision | None = None, mesh: str | Mesh | None = None
) -> "Forecaster":
    """Open a converted folder, a training run, or a published name such as `v1.5-ens` or `swift`.

    The weights are read by the first forecast, once its input has been checked, and kept for later ones.

    Args:
        precision: of matrix products; by default float32 on a CPU, and on a GPU float16 (Swift: bfloat16).
        mesh: such as `4` for four members at once, or `2x1x2` to split each one's longitudes in two as well.
    """
    return Forecaster(open_model(model), precision=precision, mesh=mesh)


class Forecaster:
    """Made by `aurora_jax.load`, or from a description and parameters that are in memory."""

    def __init__(
        self,
        description: ModelDescription,
        params: Params | None = None,
        *,
        precision: Precision | None = None,
        mesh: str | Mesh | None = None,
    ) -> None:
        if precision not in (None, *get_args(Precision)):
            raise UserError(
                f"The precision must be one of {', '.join(get_args(Precision))}, not {precision!r}."
            )
        if params is None and not isinstance(description, StoredModel):
            raise UserError("This description has no folder to read parameters from. Pass them as `params`.")
        runtime.use_compile_cache()
        devices = mesh if mesh is None or isinstance(mesh, Mesh) else start_mesh(MeshShape.parse(str(mesh)))
        if devices is not None and devices.is_multi_process:
            raise UserError("A forecast runs in one process. Give each host a job with its own --member-ids.")
        self.description, self._params = description, params
        self._compute = runtime.default_compute(precision, devices, half=description.config.half_precision)
        self._prepared: dict[tuple[Aurora | Swift, int], Any] = {}

    @property
    def model(self) -> Aurora | Swift:
        """The architecture on its own grid, whose methods are pure functions."""
        stored = self.description
        return stored.config.model(stored.grid, stored.statistics, self._compute)

    def load_params(self) -> Params:
        """The float32 parameters, as a tree of arrays."""
        if self._params is not None:
            return self._params
        assert isinstance(self.description, StoredModel)
        return self.description.load_params()

    def forecast(
        self, source: Sources, init: Init, lead: DurationLike, *, progress: bool = False, **options: Any
    ) -> xr.Dataset:
        """A forecast in memory, in WeatherBench's layout and physical units.

        Args:
            source: datasets, files, folders, globs, URLs or services. Later ones fill gaps.
            init: a time, a list of them, `START/END/STEP`, or `latest`.
            lead: how far to forecast, such as `120h`.
            options: `every`, `members`, `seed`, `variables` and the others in `Options`.
        """
        plan = self._plan(source, init, lead, Options.of(options), progress)
        tracks = self._tracks_path(plan, None, False)
        stores, journal = destinations.in_memory(plan), Journal()
        self._run(plan, plan.starts.read_static(), stores, journal, progress)
        _write_tracks(plan, journal, tracks, False)
        return plan.layout.dataset(stores[0], self._attributes(plan))

    def save(
        self,
        out: str | os.PathLike[str],
        source: Sources,
        init: Init,
        lead: DurationLike,
        *,
        overwrite: bool = False,
        progress: bool = False,
        **options: Any,
    ) -> Path:
        """Stream a forecast to Zarr, or to a name ending in `.nc` or `.csv`. The arguments are `forecast`'s.

        If it is interrupted, the same call goes on from the last finished member.
        """
        path = destinations.check_path(out, overwrite)
        plan = self._plan(source, init, lead, Options.of(options), progress)
        replacing.spare_inputs(path, plan.inputs)
        tracks, static = self._tracks_path(plan, path, overwrite), plan.starts.read_static()
        destination = destinations.Destination(
            path, plan, {"model": self._identity(plan, static)} | plan.settings()
        )
        with destination.writing(overwrite) as partial:
            if progress:
                console.say(f"{_describe(plan)}: up to {destinations.describe_size(destination.size)}.")
            stores = destination.stores()
            began = self._run(plan, static, stores, destination.journal, progress)
            _write_tracks(plan, destination.journal, tracks, overwrite)
            destination.finish(stores[0], self._attributes(plan), partial)
        if progress:
            written = f"{path} and {tracks}" if tracks else path
            console.say(f"Wrote {written}, {time.perf_counter() - began:.2f} s after the model was loaded.")
        return path

    def _plan(
        self, source: Sources, init: Init, lead: DurationLike, options: Options, progress: bool
    ) -> Plan:
        opened = open_input(self.description, source, options.regrid, progress)
        return Plan(find_starts(self.description, self._compute, opened, init, options), lead, options)

    def _run(
        self,
        plan: Plan,
        static: Mapping[str, np.ndarray],
        stores: tuple[Store, Store],
        journal: Journal,
        progress: bool,
    ) -> float:
        """Fill the stores, and give the time at which the model was ready."""
        reader, leads = pipeline.StartReader(plan), len(plan.contents.leads)
        pipeline.confirm(plan, reader, journal)
        if progress and journal.finished:
            console.say(f"Resuming: {journal.finished} of {plan.run_count} members are already finished.")
        if journal.finished == plan.run_count:
            return time.perf_counter()
        # A start with bad values is refused before anything is loaded or compiled.
        first, _ = reader.read(plan.batches(journal.finished)[0])
        with _task("Loading and compiling the model", None, progress):
            weights = self._weights(plan, static, first)
        began = time.perf_counter()
        with _task("Forecasting", plan.run_count * leads, progress, journal.finished * leads) as advance:
            pipeline.run(plan, weights, reader, stores, journal, advance)
        return began

    def _weights(self, plan: Plan, static: Mapping[str, np.ndarray], batch: pipeline.Batch) -> Any:
        """The prepared weights. The programs are traced and compiled while the parameters are being read."""
        model = plan.model
        # Swift's weights serve every step and sampler.
        key = self.model if isinstance(model, Swift) else model, checksum(*static.values())
        if key in self._prepared:
            return self._prepared[key]
        self._prepared.clear()
        if self._params is None:
            # Here, since two threads must not import parts of JAX at once.
            importlib.import_module("orbax.checkpoint")
        with ThreadPoolExecutor(1) as loading:
            reading = [loading.submit(self.load_params)]
            prepare = Preparation(model, static)
            if reading[0].done():
                reading[0].result()  # Damaged weights fail at once, and need not wait for the long compile.
            times, noise = plan.times(batch.padded), plan.noise(batch.padded)
            stepping.precompile(
                model, prepare.out_info, times, plan.contents.wanted, noise, raw=plan.options.raw
            )
        # Nothing else may refer to the parameters, or they could not go as they are used.
        self._prepared[key] = prepare(jax.tree.leaves(reading.pop().result()))
        return self._prepared[key]

    def _identity(self, plan: Plan, static: Mapping[str, np.ndarray]) -> list[Any]:
        """What tells these weights, on this grid, from others."""
        stored, model = self.description, plan.model
        if self._params is None and isinstance(stored, StoredModel):
            params: Any = [str(stored.checkpoint), stored.checkpoint.stat().st_mtime_ns]
        else:
            params = checksum(*jax.tree.leaves(self._params))
        described = repr((stored.config, dataclasses.astuple(model.grid), dict(stored.statistics)))
        return [params, checksum(described), checksum(*static.values())]

    def _tracks_path(self, plan: Plan, out: Path | None, overwrite: bool) -> Path | None:
        options = plan.options
        if not plan.storms:
            return None
        named = options.tracks or (out and out.with_suffix(".tracks.csv"))
        if named is None:
            raise UserError("Name the CSV file for the storms' tracks with `tracks`.")
        path = destinations.check_path(named, overwrite)
        replacing.spare_inputs(path, plan.inputs)
        if path.is_dir() or (out and path.resolve().is_relative_to(out.resolve())):
            raise UserError(f"The tracks need a file of their own, not {path}. Choose another --tracks.")
        with outputs.exclusive(path):  # A place that cannot be written is refused now, not at the end.
            return path

    def _attributes(self, plan: Plan) -> dict[str, Any]:
        stored, options = self.description, plan.options
        place = (
            {"folder": stored.path.resolve().name, "step": stored.step}
            if isinstance(stored, StoredModel)
            else {}
        )
        attributes = {
            "Conventions": "CF-1.8",
            FORMAT_ATTRIBUTE: FORMAT,
            "source": "aurora-jax",
            "model": json.dumps({**stored.origin, **place}),
            "precision": plan.model.compute.precision,
            "input_origins": json.dumps(plan.starts.origins()),
            "values": "raw" if options.raw else "fractions and amounts are held to their physical range",
        }
        attributes |= {"step_hours": plan.model.config.timestep_hours, "network_evaluations": 1}
        if isinstance(config := plan.model.config, SwiftConfig):
            attributes |= {
                "network_evaluations": config.network_evaluations,
                "sampler": "heun" if config.objective == "trigflow" else "consistency",
                "sampler_steps": config.sampler_steps,
                "guidance": config.guidance,
            }
        if plan.starts.source.regrid:
            attributes["input_regridding"] = plan.starts.source.regrid
        if plan.model.noise_shape is not None:
            attributes["seed"] = str(options.seed) if options.noise is None else "none: the noise was given"
        if plan.summary:
            attributes["ensemble_size"] = len(plan.starts.members)
        return attributes

    def __repr__(self) -> str:
        model = self.model
        kind = "deterministic" if model.noise_shape is None else "ensemble"
        return (
            f"Forecaster({kind} {type(model).__name__}, {len(model.outputs)} fields on {model.grid}, "
            f"{model.compute.precision})"
        )


def _describe(plan: Plan) -> str:
    count, leads = len(plan.starts.members), plan.contents.leads
    return (
        f"{count} member{'s' * (count > 1)} from {describe_times(plan.starts.times)}, "
        f"to {format_duration(leads[-1])} every {format_duration(leads[0])}"
        + (f", regridded ({method}) to {plan.model.grid}" if (method := plan.starts.source.regrid) else "")
    )


@contextlib.contextmanager
def _task(name: str, total: int | None, shown: bool, completed: int = 0) -> Iterator[Any]:
    with console.progress_bar(disable=not shown) as bar:
        task = bar.add_task(name, total=total, completed=completed)
        yield lambda count: bar.advance(task, count)
        if total is None:
            bar.update(task, total=1, completed=1)


def _write_tracks(plan: Plan, journal: Journal, path: Path | None, overwrite: bool) -> None:
    if path is not None:
        from aurora_jax.verify.cyclones import tracking

        with outputs.staged(path, overwrite) as partial:
            write_table(pipeline.all_tracks(plan, journal).assign(format=tracking.FORMAT), partial)
