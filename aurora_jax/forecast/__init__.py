"""Forecasting. `rollout`, `stepping` and `noise` need only JAX; `forecaster` adds files and xarray."""
