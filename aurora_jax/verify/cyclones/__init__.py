"""Tropical cyclones: best tracks, the tracker, and the track scores of Weyn et al. (2026), section 7.2."""
