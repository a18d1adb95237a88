"""Starting or resuming one stage's run."""

import contextlib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from aurora_jax import mesh as meshes
from aurora_jax import outputs, runtime, variables
from aurora_jax.errors import UserError
from aurora_jax.kernels.compute import Compute
from aurora_jax.training import groups, run_folder
from aurora_jax.training.defaults import FAMILIES, check_given, default_folder, implied_run
from aurora_jax.training.design import Brief
from aurora_jax.training.loop import Loop, say
from aurora_jax.training.objective import Model
from aurora_jax.training.optimiser import Averaging
from aurora_jax.training.recipe import Recipe, new_recipe, optimiser_for
from aurora_jax.training.settings import MODELS, Conduct, Settings
from aurora_jax.training.stages import STAGES, Stage
from aurora_jax.training.step import TrainStep

_CPU_ELEMENTS, _GPU_ELEMENTS = 2**21, 2**26
"""The most elements in a micro-batch's tokens on one device. A sample at 0.25° has 2²⁷."""


class Outcome(NamedTuple):
    folder: Path
    signal: int = 0
    """The one that stopped the run before its last step, if any."""


def train(
    stage: Stage | str,
    out: str | os.PathLike[str] | None = None,
    mesh: Mesh | None = None,
    conduct: Conduct | None = None,
    **given: Any,
) -> Outcome:
    """Run a stage to its end, going on from the latest checkpoint in `out` if there is one.

    `given` are fields of `Settings`. Without `data`, it is a rehearsal on simulated weather.

    Example:
        train("stage2", "runs/mine", data=["era5.zarr"], size="tiny", steps=500)
    """
    stage = STAGES[stage] if isinstance(stage, str) else stage
    folder = Path(out).expanduser() if out else default_folder(stage)
    mesh, conduct, given = mesh or meshes.start(), conduct or Conduct(), with_whole_paths(given)
    check_given(stage, given)
    runtime.use_compile_cache()
    run_folder.check_usable(folder)
    needed = [*map(given.get, MODELS), implied_run(stage, given)]
    if any(
        Path(model).resolve().is_relative_to(folder.resolve())
        for model in needed
        if model and Path(model).exists()
    ):
        raise UserError(f"The run cannot go to {folder}, which it starts from. Choose another --out.")
    with outputs.exclusive(folder.resolve()) if jax.process_index() == 0 else contextlib.nullcontext():
        record = None if conduct.overwrite else run_folder.read_record(folder)
        done = run_folder.steps_done(folder) if record else 0
        if record and done:
            run_folder.check_same(folder, record, stage, given)
            if done >= record.settings.total_steps:
                say(f"{folder} is already finished, at step {done:,}. Pass --overwrite to train it again.")
                return Outcome(folder)
            recipe = run_folder.resumed_recipe(folder, record, stage)
        else:
            recipe = new_recipe(stage, given, meshes.MeshShape.of(mesh).samples, say)
        compute = runtime.default_compute(conduct.precision, mesh, training=True)  # type: ignore[arg-type]
        step = train_step(
            recipe.model, compute, recipe.brief, conduct, recipe.channel_weights, recipe.samples_before
        )
        _introduce(recipe, step, folder, done)

        _wait_for_all("read the folder")
        if not done and jax.process_index() == 0:
            run_folder.begin(folder, recipe, given)
        _wait_for_all("wrote the folder")
        loop = Loop(recipe, step, conduct, folder, done)
        stopped = loop.run()
    if stopped:
        say(f"Stopped, with {loop.saved:,} steps saved in {folder}. The same command goes on from there.")
    else:
        say(f"Finished {stage.name}. {folder} works as --model and as --from.")
    return Outcome(folder, stopped)


def train_step(
    model: Model,
    compute: Compute,
    brief: Brief,
    conduct: Conduct,
    channel_weights: tuple[float, ...] | None = None,
    seen: int = 0,
    free_bytes: int | None = None,
) -> TrainStep:
    """The step for these settings on `compute.mesh`, in as few micro-batches as there is room for.

    Args:
        seen: the samples of earlier stages.
    """
    settings, shape = brief.settings, meshes.MeshShape.of(compute.mesh)
    if settings.batch % shape.samples:
        raise UserError(
            f"A batch of {settings.batch} does not spread evenly over the mesh {shape}. "
            f"D × F, here {shape.samples}, must divide the batch."
        )
    share = settings.batch // shape.samples
    if conduct.micro_batch and share % conduct.micro_batch:
        raise UserError(
            f"--micro-batch {conduct.micro_batch} does not divide a device's {share} samples a step."
        )
    steps = 1 if settings.stop_gradient else max(settings.rollout - settings.detached_steps, 1)
    kept = (
        settings.members * steps * (2 if brief.stage.objective == "consistency" else 1)
    )  # With its tangent.
    elements = math.prod(model.token_shape) * kept // shape.space
    room = (_GPU_ELEMENTS if compute.remat else _CPU_ELEMENTS) // elements
    at_once = conduct.micro_batch or max(
        n for n in range(1, share + 1) if share % n == 0 and n <= max(room, 1)
    )
    fitted: Any = model.with_compute(compute)
    fitted = runtime.fitted_to_memory(fitted, at_once * kept, free_bytes)
    objective = FAMILIES[brief.stage.architecture].objective(fitted, brief, channel_weights)
    averaging = Averaging(settings.ema_half_life, settings.batch, seen) if settings.ema_half_life else None
    return TrainStep(objective, optimiser_for(settings), share // at_once, averaging)


def with_whole_paths(given: Mapping[str, Any]) -> dict[str, Any]:
    """Local files under their absolute names, so that a run resumes from any working folder.

    A single value stands for a list of one.
    """

    def whole(name: str | os.PathLike[str]) -> str:
        path = Path(name).expanduser()
        local = os.fspath(name) and (path.exists() or ("://" not in str(name) and "*" in str(name)))
        return str(path.resolve()) if local else os.fspath(name)

    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        if isinstance(getattr(Settings, name, None), tuple) and isinstance(
            value, str | os.PathLike | int | float
        ):
            given[name] = [value]
    if data := given.get("data"):
        given["data"] = [*map(whole, data)]
    return given | {name: whole(given[name]) for name in MODELS if name in given}


def _introduce(recipe: Recipe, step: TrainStep, folder: Path, done: int) -> None:
    settings, config, device = recipe.settings, recipe.model.config, step.mesh.devices.flat[0]
    count, trained = map(groups.count, (step.shapes.params, step.shapes.optimiser.first))
    source = f"from {settings.from_}" if settings.from_ else f"{settings.size}, from scratch"
    source += f", taught by {settings.teacher}" * bool(settings.teacher) + f"; {trained:,} train" * (
        trained < count
    )
    say(f"Model: {count:,} parameters ({source}), for {variables.describe_channels(config.outputs)}.")
    say(
        f"Data: {len(recipe.training.starts):,} starts to train on in {settings.train} and "
        f"{len(recipe.validation.starts):,} to validate on in {settings.validate}, on {recipe.model.grid}."
    )
    if len(settings.data) > 1:
        supplied: dict[str, list[str]] = {}
        for key, origins in recipe.description.origin["fields"].items():
            supplied.setdefault(origins[0], []).append(key)
        for origin, keys in supplied.items():
            say(f"From {origin}: {', '.join(keys) if len(keys) <= 30 else f'{len(keys)} fields'}.")
    for line in recipe.remarks():
        say(line)
    parts = f", in {step.micro_batches} micro-batches" * (step.micro_batches > 1)
    rates = {
        optimiser_for(settings).highest_rate(path) for path in groups.by_path(step.shapes.optimiser.first)
    }
    rate = " and ".join(f"{rate:.3g}" for rate in sorted(rates))
    say(
        f"Steps: {settings.total_steps:,} of {settings.batch} samples{parts}, at rate {rate},"
        f" on the mesh {meshes.MeshShape.of(step.mesh)} ({step.mesh.size} × {device.device_kind})."
    )
    if done:
        say(f"Resuming {folder} from step {done:,}.")


def _wait_for_all(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)
