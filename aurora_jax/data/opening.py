"""From what the user names to the stores behind it. A file is known by its first bytes, not by its name."""

import atexit
import functools
import glob
import os
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import xarray as xr

from aurora_jax.caches import cache_folder
from aurora_jax.data import grib
from aurora_jax.data.arrays import ArrayStore
from aurora_jax.data.forecasts import ForecastSource
from aurora_jax.data.reader import Reader
from aurora_jax.data.source import Source
from aurora_jax.data.store import Store
from aurora_jax.errors import UserError

SourceLike = str | os.PathLike | xr.Dataset | xr.DataArray | Source | ForecastSource

_ZARR_MARKS = ("zarr.json", ".zgroup", ".zmetadata")
_WEATHER_SUFFIXES = (".nc", ".nc4", ".grib", ".grib1", ".grib2", ".grb", ".grb2")
_UNFINISHED = (".partial", ".replaced")


def open_sources(sources: SourceLike | Sequence[SourceLike], *, regrid: str | None = None) -> Source:
    """Open files, folders, globs, URLs, services or datasets as one. Later ones fill the gaps of earlier ones.

    Only indexes are read. `regrid`, `conservative` or `bilinear`, allows reading onto any grid.
    """
    return Source(_reader(sources, regrid))


def open_forecast(sources: SourceLike | Sequence[SourceLike], *, regrid: str | None = None) -> ForecastSource:
    """Open the same kinds of source as forecasts, to be read by start, lead and member."""
    return ForecastSource(_reader(sources, regrid))


def _reader(sources: SourceLike | Sequence[SourceLike], regrid: str | None) -> Reader:
    listed = [sources] if isinstance(sources, SourceLike) else list(sources)
    if not listed:
        raise UserError("No source was given. Name a file, a folder, a URL or a service.")
    stores: list[Store] = []
    for source in listed:
        if isinstance(source, Source | ForecastSource):
            stores += source._reader.stores
            regrid = regrid or source._reader.regrid
        elif isinstance(source, xr.DataArray):
            stores += array_stores(source.to_dataset(name=source.name or "unnamed"), "the given array")
        elif isinstance(source, xr.Dataset):
            stores += array_stores(source, "the given dataset")
        else:
            stores += _open_paths(os.fspath(source))
    return Reader(grib.merged(stores), regrid)


def array_stores(dataset: xr.Dataset, name: str, remote: bool = False) -> list[Store]:
    try:
        store = ArrayStore(dataset, name, remote)
        if not store.holdings:
            raise UserError(
                "; ".join(["it has no field on its latitudes and longitudes", *store.notes[:3]]) + "."
            )
        if not any("standard_name" in dataset.variables[key].attrs for key in store.own_names):
            return [store]
        return [store, ArrayStore(dataset, name, remote, by_standard_name=True)]
    except UserError as error:
        raise UserError(f"Cannot read {name}: {error}") from None


def _open_paths(text: str) -> list[Store]:
    path = Path(text).expanduser()
    if path.exists():
        return list(_open(path, str(path), named=True))
    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if not matches:
        raise UserError(f"There is no file or folder {text}. Check the path.")
    return _some([store for match in matches for store in _open(match, str(match), named=False)], text)


def _some(stores: list[Store], where: str) -> list[Store]:
    if not stores:
        raise UserError(f"{where} holds no netCDF, GRIB or Zarr data.")
    return stores


def _open(path: Path, name: str, named: bool, in_archive: bool = False) -> Iterator[Store]:
    """The stores in a file or folder. Among files that were not `named` one by one, others are passed over."""
    if path.name.endswith(_UNFINISHED):
        if named:
            raise UserError(f"{name} is unfinished output. Run the command that writes it to its end.")
    elif any((path / mark).exists() for mark in _ZARR_MARKS):
        yield from array_stores(open_dataset(path.resolve(), name, "zarr"), name)
    elif path.is_dir():
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith((".", "__MACOSX")))
        stores = [s for entry in entries for s in _open(entry, f"{name}/{entry.name}", False, in_archive)]
        yield from _some(stores, name) if named else stores
    else:
        with path.open("rb") as file:
            head = file.read(1024)
        if head.startswith((b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF")):
            yield from array_stores(open_dataset(path.resolve(), name, "netcdf4"), name)
        elif head.startswith(b"PK\x03\x04") and not in_archive and (named or path.suffix in (".zip", ".nc")):
            yield from _open(_unpack(path, name), name, named, in_archive=True)
        elif any(
            b"GRIB" == head[i : i + 4] and head[i + 7 : i + 8] in (b"\1", b"\2") for i in range(len(head))
        ):
            yield from grib.grib_stores(path.resolve(), name)
        elif named or path.suffix.lower() in _WEATHER_SUFFIXES:
            what = f"it begins with {head[:20]!r}" if head else "it is empty"
            raise UserError(
                f"{name} is not netCDF, GRIB or Zarr: {what}. If it is a download, fetch it again."
            )


def open_dataset(place: Any, name: str, engine: str) -> xr.Dataset:
    try:
        with warnings.catch_warnings(action="ignore"):
            return xr.open_dataset(
                place, engine=engine, cache=False, decode_timedelta=False, create_default_indexes=False
            )
    except UserError:
        raise
    except Exception as error:  # Each backend has its own exceptions.
        raise UserError(f"Cannot read {name}: it is damaged or incomplete ({error}).") from error


@functools.cache
def _scratch() -> Path:
    """A folder for unpacked and downloaded files, which lasts as long as the process."""
    parent = cache_folder("unpacked")
    parent.mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp(dir=parent)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _unpack(path: Path, name: str) -> Path:
    folder = Path(tempfile.mkdtemp(dir=_scratch()))
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            if size > shutil.disk_usage(folder).free / 2:
                raise UserError(
                    f"{name} unpacks to {size / 1e9:.1f} GB, too much for {folder}. Unzip it elsewhere."
                )
            archive.extractall(folder)
    except (zipfile.BadZipFile, RuntimeError, EOFError) as error:
        raise UserError(
            f"Cannot read {name}: it is a damaged ZIP archive ({error}). Fetch it again."
        ) from None
    return folder
