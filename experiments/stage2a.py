"""Stage 2a: four-step ensemble rollouts.

Continues stage 2 over 24 h, with the gradient stopped between the steps.

    python -m experiments.stage2a --mesh 8x4 --data arco-era5

Without --data it is a short rehearsal on simulated weather.
"""

import sys

from aurora_jax.training.command import main
from aurora_jax.training.stages import STAGE_2A

if __name__ == "__main__":
    sys.exit(main(STAGE_2A, __doc__))
