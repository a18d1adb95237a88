"""Aurora 1.5 in JAX."""
