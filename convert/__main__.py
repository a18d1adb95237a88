"""`python -m convert` is `aurora-jax convert`."""

import sys

from aurora_jax.cli import main

sys.exit(main(["convert", *sys.argv[1:]]))
