"""Training. `losses`, `objective`, `optimiser` and `step` are pure, and import no file reader."""
