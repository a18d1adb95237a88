"""Swift's consistency model: sCM, from scratch or distilled from a diffusion model.

The result forecasts with one network evaluation a step.

    python -m experiments.swift_consistency --data my-weather.nc --size tiny
    python -m experiments.swift_consistency --data my-weather.nc --teacher runs/swift_diffusion

Without --data it is a short rehearsal on simulated weather.
"""

import sys

from aurora_jax.training.command import main
from aurora_jax.training.stages import SWIFT_CONSISTENCY

if __name__ == "__main__":
    sys.exit(main(SWIFT_CONSISTENCY, __doc__))
