"""Fused GPU kernels, each beside its plain twin."""
