"""Stage 1: more variables, and lead times of 0 to 12 h.

Starts from the pretrained Aurora, adds the variables, static fields and lead-time embedding of version 1.5,
and minimises the MAE on hourly ERA5.

    python -m experiments.stage1 --mesh 8x4 --data arco-era5

Without --data it is a short rehearsal on simulated weather.
"""

import sys

from aurora_jax.training.command import main
from aurora_jax.training.stages import STAGE_1

if __name__ == "__main__":
    sys.exit(main(STAGE_1, __doc__))
