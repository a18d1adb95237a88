"""Time Swift at its default settings, through the code that `aurora-jax forecast` runs.

python -m benchmarks.swift                  # the full-size network, 12 members at once
python -m benchmarks.swift --members 1      # what two CPU cores can do, in about 7 minutes
"""

import argparse
import statistics
import time
from typing import Any

import jax
import numpy as np

from aurora_jax import runtime
from aurora_jax.forecast import noise, stepping
from aurora_jax.forecast.preparation import Preparation
from aurora_jax.swift import Swift, SwiftConfig, examples
from aurora_jax.swift.model import Weights
from benchmarks.speed import device_name
from benchmarks.workloads import START

SAMPLERS: dict[str, dict[str, Any]] = {
    "consistency, 1 step": {},
    "consistency, 2 steps": {"sampler_steps": 2},
    "diffusion, 20 Heun steps": {"objective": "trigflow", "sampler_steps": 20},
}


def step_seconds(model: Swift, weights: Weights, members: int, steps: int) -> float:
    """The median time of a whole step for all members, once it is compiled."""
    starts, keys = np.full(members, START), noise.member_keys(0, START, np.arange(members))
    wanted = dict.fromkeys(np.arange(1, steps + 1) * model.timestep, model.outputs)
    stepping.precompile(model, weights, starts, wanted, keys)
    shape = members, 1, len(model.inputs), *model.grid.shape
    state = stepping.start_state(model, np.random.default_rng(0).standard_normal(shape, np.float32))
    jax.block_until_ready(state)
    stamps = [time.perf_counter()]
    for frame in stepping.frames(model, weights, state, starts, wanted, keys):
        if not np.all(np.asarray(frame.finite)):
            raise ArithmeticError("The forecast is not finite.")
        stamps.append(time.perf_counter())
    return statistics.median(np.diff(stamps))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--members", type=int, default=12)
    parser.add_argument("--grid", default="128x256", help="rows x columns, each a multiple of 32")
    parser.add_argument(
        "--evaluations", type=int, help="to time for each sampler, at least (3 on a CPU, else 120)"
    )
    arguments = parser.parse_args()
    rows, columns = map(int, arguments.grid.split("x"))

    runtime.use_compile_cache()
    full = SwiftConfig(grid_shape=(rows, columns))
    compute, params = runtime.default_compute(half=full.half_precision), examples.random_parameters(full)
    count = sum(leaf.size for leaf in jax.tree.leaves(params))
    print(f"{count:,} parameters on {arguments.grid}, {arguments.members} at once, {compute.precision}")
    print(device_name())
    model = examples.example_model(full).with_compute(compute)
    static = dict.fromkeys(full.static_vars, np.ones((rows, columns)))
    weights = Preparation(model, static)(jax.tree.leaves(params))
    evaluations = arguments.evaluations or (3 if jax.default_backend() == "cpu" else 120)

    print("\n| Sampler | Evaluations | A member and step | TFLOP/s | Against 1 step |\n|---|---|---|---|---|")
    times = []
    for name, changes in SAMPLERS.items():
        config = full.replace(**changes)
        steps = -(-evaluations // config.network_evaluations)
        model = examples.example_model(config).with_compute(compute)
        times.append(step_seconds(model, weights, arguments.members, steps) / arguments.members)
        rate = config.network_evaluations * config.flops / times[-1] / 1e12
        cells = (
            name,
            config.network_evaluations,
            f"{1e3 * times[-1]:,.1f} ms",
            f"{rate:.3g}",
            f"{times[-1] / times[0]:.1f}",
        )
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
