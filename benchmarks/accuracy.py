"""How far our default precision and upstream's are from its float32, on the same weights and noise."""

import collections
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import aurora
import jax
import numpy as np
import torch

from aurora_jax import runtime
from aurora_jax.model import Aurora, Params, examples
from benchmarks import peer
from benchmarks.workloads import ERROR_RATIO, OURS, SHIPPED, START, Figure, Workload
from convert import layers

STEPS = (1, 8)
GAINS = {"ordinary weights": 1.0, "large logits and activations": 1.2, "very large": 1.4}
"""At the last, full size is nearly chaotic within a step. That shows an overflow, but hides a lost bit."""


def upstream_rollout(
    model: Aurora, params: Params, inputs: tuple, noises: list, half: bool
) -> list[np.ndarray]:
    """Its normalised predictions at `STEPS`."""
    upstream: Any = layers.upstream_model(model.config, params, autocast=half).to(peer.DEVICE)
    predictions: list[Any] = []

    def keep(module: Any, arguments: Any, output: Any) -> None:
        wanted = len(predictions) + 1 in STEPS
        predictions.append(layers.upstream_fields(model, output).float().cpu().numpy() if wanted else None)

    upstream.decoder.register_forward_hook(keep)
    with layers.same_conditions(model, noises), torch.no_grad():
        collections.deque(
            aurora.rollout(upstream, layers.upstream_batch(model, inputs[0], inputs[1], START), max(STEPS)), 0
        )
    return [predictions[step - 1] for step in STEPS]


def our_rollout(
    model: Aurora, programs: tuple, params: Params, inputs: tuple, noises: list
) -> list[np.ndarray]:
    prepare, take_step, advance = programs
    weights = prepare(params, model.constants(inputs[1]))
    state, predictions = model.normalisation(model.inputs).normalise(inputs[0])[None], []
    for step, noise in enumerate(noises):
        prediction = take_step(weights, state, model.clock(START + step * model.timestep), noise)
        if step == 0 and not np.array_equal(prediction, take_step(weights, state, model.clock(START), noise)):
            raise ArithmeticError("The same step gave other bits the second time.")
        state = advance(state, prediction)
        if step + 1 in STEPS:
            predictions.append(jax.device_get(prediction))
    return predictions


def distances(model: Aurora, prediction: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """The root mean square difference of each variable, over its levels, in units of its scale."""
    squares = np.square(prediction - reference).mean((0, 2, 3), np.float64)
    names = np.array([channel.name for channel in model.outputs])
    return np.sqrt([squares[names == name].mean() for name in dict.fromkeys(names)])


def accuracy(workload: Workload) -> list[Figure]:
    """A CPU emulates float16 for both."""
    torch.backends.cudnn.allow_tf32 = False
    model = workload.model().with_compute(runtime.default_compute("float16"))
    programs = runtime.jit(model.prepare), runtime.jit(model.step), runtime.jit(model.advance)
    inputs, figures = examples.random_inputs(model), []

    def draw(step: int) -> np.ndarray:
        return np.random.default_rng(step).standard_normal((1, *model.token_shape), np.float32)

    with ThreadPoolExecutor() as pool:
        noises = list(pool.map(draw, range(max(STEPS))))
    for label, gain in GAINS.items():
        params = examples.random_parameters(model.config, gain=gain)
        exact, shipped = (upstream_rollout(model, params, inputs, noises, half) for half in (False, True))
        torch.cuda.empty_cache()
        ours = our_rollout(model, programs, params, inputs, noises)
        for step, reference, *predictions in zip(STEPS, exact, shipped, ours, strict=True):
            theirs, mine = (distances(model, prediction, reference) for prediction in predictions)
            work = f"{label}, step {step}"
            figures += [
                Figure(f"{work}: largest distance", SHIPPED, theirs.max(), ""),
                Figure(f"{work}: largest distance", OURS, mine.max(), ""),
                Figure(f"{work}: {ERROR_RATIO}", OURS, (mine / theirs).max(), ""),
            ]
    return figures
