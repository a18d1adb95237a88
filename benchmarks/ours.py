"""Timing aurora-jax at its default settings, through the code that its commands run."""

import itertools
import resource
import time
import timeit

import jax
import numpy as np

from aurora_jax import heap, mesh, runtime
from aurora_jax.forecast import noise, stepping
from aurora_jax.forecast.preparation import Preparation
from aurora_jax.kernels.linear import Affine, linear
from aurora_jax.model import Aurora, Weights, examples
from aurora_jax.times import HOUR
from aurora_jax.training.objective import Objective, make_batch
from aurora_jax.training.optimiser import Optimiser
from aurora_jax.training.stages import STAGE_2
from aurora_jax.training.step import TrainStep
from benchmarks import workloads
from benchmarks.workloads import OURS, START, Figure, Workload


def build(workload: Workload, ensemble: bool = True, training: bool = False) -> Aurora:
    runtime.use_compile_cache()
    devices = mesh.start() if training else None
    return workload.model(ensemble).with_compute(runtime.default_compute(None, devices, training))


def peak_gib() -> float:
    statistics = jax.local_devices()[0].memory_stats()
    return statistics["peak_bytes_in_use"] / 2**30 if statistics else resource.getrusage(0).ru_maxrss / 2**20


def frame_seconds(model: Aurora, weights: Weights, fields: np.ndarray, wanted: stepping.Wanted) -> np.ndarray:
    """The time from each frame to the next, whose work is dispatched meanwhile, as in a forecast."""
    state = jax.block_until_ready(stepping.start_state(model, fields[None]))
    stamps, waiting = [time.perf_counter()], None
    frames = stepping.frames(model, weights, state, [START], wanted, noise.member_keys(0, START, [0]))
    for finite in itertools.chain(map(lambda frame: frame.finite, frames), [None]):
        if waiting is not None:
            if not np.all(np.asarray(waiting)):
                raise ArithmeticError("The forecast is not finite.")
            stamps.append(time.perf_counter())
        waiting = finite
    return np.diff(stamps)


def step_seconds(model: Aurora, weights: Weights, fields: np.ndarray, repeats: int) -> list[float]:
    """A first step, and then `repeats` of which each is fed back."""
    wanted = dict.fromkeys(np.arange(1, repeats + 3) * model.timestep, model.outputs)
    return list(frame_seconds(model, weights, fields, wanted)[:-1])


def rollout_seconds(model: Aurora, repeats: int) -> list[float]:
    runtime.use_compile_cache()
    model = model.with_compute(runtime.default_compute()).for_steps(repeats + 2)
    fields, static = examples.random_inputs(model)
    weights = Preparation(model, static)(jax.tree.leaves(examples.random_parameters(model.config)))
    return step_seconds(model, weights, fields, repeats)


def product(workload: Workload) -> list[Figure]:
    rows, inputs, outputs = workload.product_shape()
    heap.keep_freed_memory()  # Page faults in the result are no part of it.
    precision = "float32" if jax.default_backend() == "cpu" else "float16"
    x, kernel = (
        jax.random.normal(jax.random.key(0), shape, precision)
        for shape in [(rows, inputs), (inputs, outputs)]
    )
    multiply = runtime.jit(linear)
    seconds = timeit.repeat(lambda: multiply(x, Affine(kernel)).block_until_ready(), repeat=21, number=1)
    return [Figure(workloads.PRODUCT, OURS, workloads.typical(seconds), "s")]


def forecast(workload: Workload, ensemble: bool, cached: bool = False) -> list[Figure]:
    """The first call must find the cache empty, and one with `cached` must follow it."""
    plain = workload.model(ensemble)
    params = jax.tree.leaves(examples.random_parameters(plain.config))
    fields, static = examples.random_inputs(plain)
    jax.devices()
    start = time.perf_counter()
    model = build(workload, ensemble)
    weights = Preparation(model, static)(params)
    loading = time.perf_counter() - start
    first = frame_seconds(model, weights, fields, {model.timestep: model.outputs}).sum()
    figures = [
        Figure(workloads.CACHED if cached else workloads.COLD, OURS, first, "s"),
        Figure(
            f"checking kernels and preparing weights, {'cached' if cached else 'cold'}", OURS, loading, "s"
        ),
    ]
    if cached:
        return figures
    step = workloads.typical(step_seconds(model, weights, fields, workload.repeats))
    if not ensemble:
        return [Figure(workloads.DETERMINISTIC_STEP, OURS, step, "s")]
    figures += [
        Figure(workloads.ENS_STEP, OURS, step, "s"),
        Figure(workloads.FORECAST_MEMORY, OURS, peak_gib(), "GiB"),
    ]
    surface = [channel for channel in model.outputs if channel.level is None]
    for work, channels in (workloads.HOURLY, model.outputs), (f"{workloads.HOURLY}, surface only", surface):
        hours = frame_seconds(model, weights, fields, dict.fromkeys(np.arange(1, 13) * HOUR, channels))
        figures.append(Figure(work, OURS, hours[6:].sum(), "s"))
    return figures


def variant(workload: Workload, name: str) -> list[Figure]:
    seconds = rollout_seconds(workload.variant(name), workload.repeats)
    return workloads.variant_figures(name, OURS, seconds, peak_gib())


def training(workload: Workload) -> list[Figure]:
    model = runtime.fitted_to_memory(build(workload, training=True), passes=2)
    step = TrainStep(
        Objective(model, members=2),
        Optimiser(1e-7, 1000, special_rate=4e-7, special=STAGE_2.settings.special),
    )
    fields, static = examples.random_inputs(model)
    inputs = model.normalisation(model.inputs).normalise(fields)[None]
    targets = np.random.default_rng(0).standard_normal(
        (1, 1, len(model.outputs), *model.grid.shape), np.float32
    )
    batch = step.place(make_batch(model, inputs, targets, START, seeds=[0]))
    state, constants = (
        step.start(examples.random_parameters(model.config)),
        step.place_constants(model.constants(static)),
    )
    seconds = []
    for _ in range(min(workload.repeats, 5) + 1):
        start = time.perf_counter()
        state, metrics = jax.block_until_ready(step(state, constants, [batch]))
        seconds.append(time.perf_counter() - start)
        if not metrics.applied:
            raise ArithmeticError("The loss or its gradient is not finite.")
    return [
        Figure(workloads.TRAINING_STEP, OURS, workloads.typical(seconds), "s"),
        Figure(workloads.TRAINING_MEMORY, OURS, peak_gib(), "GiB"),
        Figure("first optimiser step, cold", OURS, seconds[0], "s"),
    ]
