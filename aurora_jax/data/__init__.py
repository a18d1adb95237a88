"""Files and services in, one normalised layout out: Aurora's names, physical units, north first, from 0°."""

from aurora_jax.data.forecasts import ForecastSource
from aurora_jax.data.opening import SourceLike, open_forecast, open_sources
from aurora_jax.data.source import Source
from aurora_jax.data.values import BadField

__all__ = ["BadField", "ForecastSource", "Source", "SourceLike", "open_forecast", "open_sources"]
