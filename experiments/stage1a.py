"""Stage 1a: two-step rollouts.

Continues stage 1 on ERA5, with the gradient of the MAE taken through both steps.

    python -m experiments.stage1a --mesh 2x4 --data arco-era5

Without --data it is a short rehearsal on simulated weather.
"""

import sys

from aurora_jax.training.command import main
from aurora_jax.training.stages import STAGE_1A

if __name__ == "__main__":
    sys.exit(main(STAGE_1A, __doc__))
