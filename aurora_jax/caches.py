"""Where downloads, converted models and compiled programs are kept."""

import os
from pathlib import Path

import platformdirs


def cache_folder(kind: str) -> Path:
    """The folder for one kind of thing, under `AURORA_JAX_CACHE` or the user's cache folder."""
    return Path(os.environ.get("AURORA_JAX_CACHE") or platformdirs.user_cache_dir("aurora-jax")) / kind
