"""Local files and folders. A file is known by its first bytes, not by its name."""

import atexit
import functools
import glob
import itertools
import os
import re
import shutil
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import xarray as xr

from aurora_jax.caches import cache_folder
from aurora_jax.console import say
from aurora_jax.data import grib, step_files
from aurora_jax.data.arrays import FORMAT_ATTRIBUTE
from aurora_jax.data.axes import NotGridded
from aurora_jax.data.batches import dataset_stores
from aurora_jax.data.store import Store
from aurora_jax.errors import UserError

WEATHER_SUFFIXES = (".nc", ".nc4", ".grib", ".grib1", ".grib2", ".grb", ".grb2")
_ZARR_MARKS = ("zarr.json", ".zgroup", ".zmetadata")
_HIDDEN = (".", "__MACOSX")
_UNFINISHED = (".partial", ".replaced", ".part", ".crdownload")


def open_path(path: Path, name: str) -> list[Store]:
    """The stores in a file or folder."""
    return _found(list(_open(path, name, named=True)), name)


def open_steps(paths: Sequence[Path]) -> list[Store]:
    """The stores in files that are named as Swift's authors name theirs, one for each time."""
    return list(_open_all([(path, str(path)) for path in paths], named=True))


def open_pattern(pattern: Path) -> list[Store] | None:
    """The stores in what a glob matches, or None if it matches nothing. Folders that exist are no pattern."""
    root = next(parent for parent in (pattern, *pattern.parents) if parent.exists())
    relative = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    matches = sorted(root / match for match in relative)
    stores = list(_open_all([(match, str(match)) for match in matches], named=False))
    return _found(stores, str(pattern)) if matches else None


def _found(stores: list[Store], where: str) -> list[Store]:
    """Nobody chose the order of these, so analyses go before forecasts, and originals before our copies."""
    if not stores:
        raise UserError(f"{where} holds no netCDF, GRIB or Zarr data.")
    return sorted(stores, key=lambda store: (store.is_forecast, FORMAT_ATTRIBUTE in store.attributes))


def _open_all(
    entries: Sequence[tuple[Path, str]], named: bool, above: tuple[Path, ...] = ()
) -> Iterator[Store]:
    """Paths with their names, in order. A folder's files of one time each are opened together."""

    def folder_of_steps(entry: tuple[Path, str]) -> str | None:
        return entry[1].removesuffix(entry[0].name) if step_files.STEP_NAME.fullmatch(entry[0].name) else None

    for folder, run in itertools.groupby(entries, folder_of_steps):
        paths, names = zip(*run, strict=True)
        if folder is not None and step_files.is_step_file(paths[0]):
            name = names[0] + f" and {len(names) - 1:,} more" * (len(names) > 1)
            parent = paths[0].parent.absolute()
            yield step_files.StepFiles([parent / path.name for path in paths], name)
        else:
            for path, name in zip(paths, names, strict=True):
                yield from _open(path, name, named, above)


def _open(path: Path, name: str, named: bool, above: tuple[Path, ...] = ()) -> Iterator[Store]:
    """Among files that were not `named` one by one, those of other kinds are passed over."""
    if path.name.endswith(_UNFINISHED):
        if named:
            raise UserError(f"{name} is unfinished output. Run the command that writes it to its end.")
    elif path.is_dir() and not any((path / mark).exists() for mark in _ZARR_MARKS):
        listed = sorted(os.listdir(path)) if path.resolve() not in above else []  # noqa: PTH208  Text sorts faster.
        entries = [(path / entry, f"{name}/{entry}") for entry in listed if not entry.startswith(_HIDDEN)]
        yield from _open_all(entries, False, (*above, path.resolve()))
    elif named or path.is_file() or path.is_dir():
        try:
            stores = _open_one(path, name, named, above)
        except NotGridded as reason:
            if named:
                raise
            say(f"Passing over a file. {reason}")
            return
        for store in stores:
            store.files = [path.absolute()]
            yield store


def _open_one(path: Path, name: str, named: bool, above: tuple[Path, ...]) -> Sequence[Store]:
    if path.is_dir():
        return dataset_stores(opened(open_zarr, path.resolve(), name), name)
    with path.open("rb") as file:
        head = file.read(1024)
    if head.startswith(b"\x89HDF") and step_files.is_step_file(path):
        return [step_files.StepFiles([path.absolute()], name)]
    if head.startswith((b"CDF\1", b"CDF\2", b"CDF\5", b"\x89HDF")):
        from aurora_jax.data.netcdf import open_netcdf

        return dataset_stores(opened(open_netcdf, path.resolve(), name), name)
    if head.startswith(b"PK\3\4"):
        # One archive is unpacked, and not those inside it.
        wanted = named or (path.suffix.lower() in (".zip", *WEATHER_SUFFIXES) and Path() not in above)
        return list(_open(_unpack(path, name), name, named, (Path(),))) if wanted else []
    if re.search(rb"GRIB...[\1\2]", head, re.DOTALL):
        return grib.grib_stores(path.resolve(), name)
    if named or path.suffix.lower() in WEATHER_SUFFIXES:
        what = f"it begins with {head[:20]!r}" if head else "it is empty"
        packed = head.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ"))
        fix = "Decompress it first." if packed else "If it is a download, fetch it again."
        raise UserError(f"{name} is not netCDF, GRIB or Zarr: {what}. {fix}")
    return []


def open_zarr(place: Any) -> xr.Dataset:
    return xr.open_dataset(
        place, engine="zarr", cache=False, decode_timedelta=False, create_default_indexes=False
    )


def opened(opener: Callable[[Any], xr.Dataset], place: Any, name: str) -> xr.Dataset:
    try:
        with warnings.catch_warnings(action="ignore"):
            return opener(place)
    except UserError as error:
        raise UserError(f"Cannot read {name}: {error}") from None
    except (ImportError, PermissionError) as error:
        raise UserError(f"Cannot read {name}: {error}") from error
    except Exception as error:  # Each backend has its own exceptions.
        raise UserError(f"Cannot read {name}: it is absent, damaged or incomplete ({error}).") from error


@functools.cache
def _scratch() -> Path:
    parent = cache_folder("unpacked")
    parent.mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp(dir=parent)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def scratch_folder() -> Path:
    """A new folder for unpacked or downloaded files, which lasts as long as the process."""
    return Path(tempfile.mkdtemp(dir=_scratch()))


def _unpack(path: Path, name: str) -> Path:
    folder = scratch_folder()
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            if size > shutil.disk_usage(folder).free / 2:
                raise UserError(
                    f"{name} unpacks to {size / 1e9:.1f} GB, too much for {folder}. Unzip it elsewhere."
                )
            archive.extractall(folder)
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise UserError(
            f"Cannot read {name}: it is a damaged ZIP archive ({error}). Fetch it again."
        ) from None
    return folder
