"""Swift's fine-tuning: the CRPS after rollouts of 1 to 8 steps, back-propagated through time.

Continues a consistency model. The result is Swift.

    python -m experiments.swift_finetune --data my-weather.nc

Without --data it is a short rehearsal on simulated weather.
"""

import sys

from aurora_jax.training.command import main
from aurora_jax.training.stages import SWIFT_FINETUNE

if __name__ == "__main__":
    sys.exit(main(SWIFT_FINETUNE, __doc__))
