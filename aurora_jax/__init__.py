"""Aurora 1.5 in JAX. `load` gives a model that forecasts; `aurora_jax.model` has the pure functions."""

import importlib.metadata
import os
from typing import Any

# On a CPU, jaxlib 0.10 computes `(a[None] * b).sum(-1) * 0.25` wrongly when it fuses the reduction.
if importlib.metadata.version("jaxlib").startswith("0.10.") and "ynn_fusion" not in os.getenv(
    "XLA_FLAGS", ""
):
    os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} --xla_cpu_experimental_ynn_fusion_type=-reduce"


def __getattr__(name: str) -> Any:
    """Import on first use, so that `aurora-jax --help` does not wait for JAX."""
    if name == "load":
        return importlib.import_module("aurora_jax.forecast.forecaster").load
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
