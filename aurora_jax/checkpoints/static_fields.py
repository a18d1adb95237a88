"""The file given as `--static`: upstream's pickled dictionary of arrays, or any weather file."""

import math
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from aurora_jax.checkpoints.pickles import Call, UnreadableError, as_dictionary, printable, read_pickle
from aurora_jax.checkpoints.state_dicts import listing
from aurora_jax.checkpoints.torch_files import mapped
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid

_AXES = ("lat", "latitude", "lon", "longitude")


def read_static_fields(path: Path, names: Sequence[str]) -> tuple[dict[str, np.ndarray], Grid]:
    """Those of the named fields that the file has, as float32 [lat, lon], and their grid."""
    if not path.exists():
        raise UserError(f"There is no file {path}. Check the name given to --static.")
    if _is_pickle(path):
        fields, grid = _on_bare_grid(path, _pickled_arrays(path, [*names, *_AXES]))
    elif path.suffix.lower() == ".npz":
        fields, grid = _on_bare_grid(path, _zipped_arrays(path, [*names, *_AXES]))
    else:
        fields, grid = _weather_file(path, names)
    if grid is None:
        raise UserError(f"{path} has none of the model's static fields, which are {listing(names)}.")
    if spoilt := [name for name, field in fields.items() if not np.isfinite(field).all()]:
        raise UserError(f"{path} has NaN or infinite values in {listing(spoilt)}. Fill them as in training.")
    return fields, grid


def _is_pickle(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(1)
    return head == b"\x80" or (bool(head) and path.suffix.lower() in (".pickle", ".pkl"))


def _on_bare_grid(path: Path, arrays: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], Grid | None]:
    with np.errstate(all="ignore"):  # What overflows is refused as infinite.
        fields = {name: np.squeeze(array).astype(np.float32, order="C") for name, array in arrays.items()}
    axes = {name[:3]: fields.pop(name) for name in _AXES if name in fields}
    shapes = {field.shape: name for name, field in fields.items()}
    if not shapes:
        return {}, None
    shape = next(iter(shapes))
    if len(shapes) == 1 and [axis.shape for axis in axes.values()] == [shape[:1], shape[1:]]:
        return _by_coordinates(fields, axes["lat"], axes["lon"])
    if len(shapes) > 1 or len(shape) != 2 or not 0 < shape[0] <= shape[1] + 1:
        raise UserError(
            f"{path} has {listing(f'{name} {shape}' for shape, name in shapes.items())}. "
            "Static fields must all be [latitude, longitude], on one global grid."
        )
    return fields, Grid.regular(*shape)


def _by_coordinates(
    fields: dict[str, np.ndarray], lat: np.ndarray, lon: np.ndarray
) -> tuple[dict[str, np.ndarray], Grid]:
    from aurora_jax.data.points import Points, placement

    points = Points.of(lat, lon)
    ordered = {name: np.empty(points.grid.shape, np.float32) for name in fields}
    for name, field in fields.items():
        placement(points, points.grid)(field, ordered[name])
    return ordered, points.grid


def _zipped_arrays(path: Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return {name: arrays[name].astype(np.float32) for name in names if name in arrays}
    except (ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is not a whole .npz file of numbers ({error}). Save it again.") from None


def _pickled_arrays(path: Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    try:
        with mapped(path) as stream:
            entries = as_dictionary(read_pickle(stream))
        if entries is None:
            raise UnreadableError("does not hold a dictionary")
        return {name: _array(name, entries[name]) for name in names if name in entries}
    except UnreadableError as problem:
        raise UserError(f"{path} {problem}. Use a pickled dict of NumPy arrays, or netCDF.") from None


def _array(name: str, value: Any) -> np.ndarray:
    """The array that NumPy would rebuild: from a buffer in protocol 5, and otherwise from a state."""
    match value:
        case Call("numpy._core.numeric._frombuffer", (data, dtype, tuple(shape), "C" | "F" as order)):
            by_column = order == "F"
        case Call("numpy._core.multiarray._reconstruct", _, (1, tuple(shape), dtype, bool(by_column), data)):
            pass
        case _:
            raise UnreadableError(f"has a {printable(name)} that is not a plain NumPy array")
    match data:
        case Call("_codecs.encode", (str(text), "latin1")):  # Protocol 2 has no bytes.
            data = text.encode("latin1", "ignore")
    match dtype:
        case Call("numpy.dtype", (str(code), *_), (_, "<" | ">" | "|" | "=" as byte_order, *_)) if (
            re.fullmatch("f[248]|[iu][1248]|b1", code)
        ):
            dtype = np.dtype(byte_order + code)
        case _:
            raise UnreadableError(f"has a {printable(name)} that does not hold real numbers")
    sound = len(shape) <= 4 and all(type(size) is int and 0 < size < 2**31 for size in shape)
    if not (sound and isinstance(data, bytes | bytearray) and len(data) == math.prod(shape) * dtype.itemsize):
        raise UnreadableError(f"is damaged: {printable(name)} claims a size that the file does not hold")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if by_column else "C")


def _weather_file(path: Path, names: Sequence[str]) -> tuple[dict[str, np.ndarray], Grid | None]:
    from aurora_jax.data import open_sources  # A published model loads without the weather libraries.

    source = open_sources(path)
    present = list(source.origins([], [], statics=names))
    if not present:
        return {}, None if names else source.grid
    return dict(zip(present, source.read_static(present, blends=True), strict=True)), source.grid
