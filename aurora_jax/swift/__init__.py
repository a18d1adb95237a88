"""Swift, the one-step consistency model of Stock, Arcomano and Kotamarthi (2025)."""

from aurora_jax.swift.config import SwiftConfig
from aurora_jax.swift.model import Swift, residual_key

__all__ = ["Swift", "SwiftConfig", "residual_key"]
