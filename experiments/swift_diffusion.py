"""Swift's diffusion baseline: TrigFlow, from scratch.

The result forecasts with 39 network evaluations a step, and can teach a consistency model.

    python -m experiments.swift_diffusion --data my-weather.nc --size tiny

Without --data it is a short rehearsal on simulated weather.
"""

import sys

from aurora_jax.training.command import main
from aurora_jax.training.stages import SWIFT_DIFFUSION

if __name__ == "__main__":
    sys.exit(main(SWIFT_DIFFUSION, __doc__))
