"""Stage 2b: four-step ensemble rollouts on IFS analyses. The result is Aurora 1.5 ENS.

The public analyses lack most of the surface variables, so a second source fills those in.

    python -m experiments.stage2b --mesh 6x4 --data weatherbench2-hres-t0 arco-era5

Without --data it is a short rehearsal on simulated weather.
"""

import sys

from aurora_jax.training.command import main
from aurora_jax.training.stages import STAGE_2B

if __name__ == "__main__":
    sys.exit(main(STAGE_2B, __doc__))
