"""What `--overwrite` never replaces: the command's own inputs, and things of another kind than its output."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from aurora_jax import outputs
from aurora_jax.errors import UserError


def output_path(out: str | os.PathLike[str], overwrite: bool, suffixes: Collection[str]) -> Path:
    """A local name that is free, or that holds a Zarr store or a file that ends in one of `suffixes`."""
    if "://" in str(out):
        raise UserError(f"Cannot write to {out}. Name a place on a local disk, and copy it afterwards.")
    path = Path(out).expanduser()
    is_zarr = any((path / mark).exists() for mark in (".zgroup", "zarr.json"))
    if path.is_dir() and not is_zarr and any(path.iterdir()):
        raise UserError(f"{path} is a folder of other things, which would be lost. Name a new one in it.")
    if path.is_file() and path.suffix.lower() not in suffixes:
        raise UserError(f"{path} is a file of another kind, which would be lost. Choose another name.")
    outputs.check_free(path, overwrite)
    return path


def spare_inputs(path: Path, inputs: Iterable[object]) -> None:
    """Refuse to replace an input, a part of one, or a folder with one in it. Only paths among them count."""
    if not path.exists():
        return
    target = path.resolve()
    for source in (Path(each).expanduser() for each in inputs if isinstance(each, str | os.PathLike)):
        if source.resolve().is_relative_to(target) or target.is_relative_to(source.resolve()):
            raise UserError(f"Writing {path} would replace the input {source}. Choose another name.")
