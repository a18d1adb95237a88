"""Stage 2: noise, and the CRPS.

Gives a stage 1 model its noise, and minimises the fair CRPS of two members on hourly ERA5.

    python -m experiments.stage2 --mesh 8x4 --data arco-era5

Without --data it is a short rehearsal on simulated weather.
"""

import sys

from aurora_jax.training.command import main
from aurora_jax.training.stages import STAGE_2

if __name__ == "__main__":
    sys.exit(main(STAGE_2, __doc__))
