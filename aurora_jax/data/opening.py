"""From what the user names to the stores behind it."""

import difflib
import functools
import itertools
import os
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path

import xarray as xr

from aurora_jax.console import say
from aurora_jax.data import files, grib
from aurora_jax.data.arrays import FORMAT_ATTRIBUTE, ArrayStore
from aurora_jax.data.batches import BatchStore, dataset_stores
from aurora_jax.data.forecasts import ForecastSource
from aurora_jax.data.reader import Reader
from aurora_jax.data.services import SERVICES, Service, find_service
from aurora_jax.data.source import Source
from aurora_jax.data.step_files import STEP_NAME
from aurora_jax.data.store import Store
from aurora_jax.data.wave_wind import WaveWind, with_wave_wind
from aurora_jax.errors import UserError
from aurora_jax.times import DurationLike, parse_duration

SourceLike = str | os.PathLike | xr.Dataset | xr.DataArray | Source | ForecastSource
Sources = SourceLike | Sequence[SourceLike]

REGRID_METHODS = ("conservative", "bilinear")
_ENCODINGS = {"scale_factor", "add_offset", "_FillValue", "missing_value"}
_COMPANIONS = re.compile(
    r"(\.(idx|index|txt|md|json|csv|log|py|ipynb|sh|png)|^(lat|lon)\.npy|^normalize_.*\.npz)$", re.IGNORECASE
)


def open_sources(
    sources: Sources,
    *,
    regrid: str | None = None,
    progress: bool = False,
    timeless: bool = False,
    step: DurationLike | None = None,
) -> Source:
    """Open files, folders, globs, URLs, services or datasets as one, later ones filling earlier gaps.

    Only indexes are read. `regrid`, `conservative` or `bilinear`, allows reading onto any grid. With
    `progress`, fetching shows a bar. With `timeless`, for a climatology, fields that have no time are
    valid at every time. `step` is the time between the fields of a saved `Batch`, which does not state it.
    """
    reader = _reader(sources, regrid, progress, as_forecast=False, step=step)
    if timeless:
        stores = [store.timeless() if isinstance(store, ArrayStore) else store for store in reader.stores]
        reader = Reader(stores, reader.regrid, reader.progress)
    return Source(reader)


def open_forecast(sources: Sources, *, regrid: str | None = None, progress: bool = False) -> ForecastSource:
    """Open the same kinds of source as forecasts, to be read by start, lead and member."""
    return ForecastSource(_reader(sources, regrid, progress, as_forecast=True))


def _reader(
    sources: Sources, regrid: str | None, progress: bool, as_forecast: bool, step: DurationLike | None = None
) -> Reader:
    listed = [sources] if isinstance(sources, SourceLike) else list(sources)
    listed = [source for source in listed if not _is_companion(source)] or listed
    if not listed:
        raise UserError("No source was given. Name a file, a folder, a URL or a service.")
    if regrid not in (None, *REGRID_METHODS):
        raise UserError(f"There is no regridding method {regrid!r}. Choose {' or '.join(REGRID_METHODS)}.")
    stores: list[Store] = []
    for source in _with_steps_together(listed):
        if isinstance(source, list):
            stores += files.open_steps(source)
        elif isinstance(source, Source | ForecastSource):
            stores += [store for store in source._reader.stores if not isinstance(store, WaveWind)]
            regrid, progress = regrid or source._reader.regrid, progress or source._reader.progress
        elif isinstance(source, xr.DataArray):
            stores += _open_dataset(source.to_dataset(name=source.name or "unnamed"), "the given array")
        elif isinstance(source, xr.Dataset):
            stores += _open_dataset(source, "the given dataset")
        elif isinstance(source, str) and not Path(source).exists() and (service := find_service(source)):
            stores += _open_service(*service, as_forecast)
        else:
            stores += _open_place(os.fspath(source), progress)
    if step is not None:
        stores = [s.with_step(parse_duration(step)) if isinstance(s, BatchStore) else s for s in stores]
    stores = grib.merged(stores if as_forecast else _without_own_forecasts(stores))
    return Reader(with_wave_wind(stores), regrid, progress)


def _with_steps_together(sources: Sequence[SourceLike]) -> Iterator[SourceLike | list[Path]]:
    """Sources as they are, but what a shell makes of `test/*.h5` as one list."""

    def is_step(source: SourceLike) -> bool:
        path = Path(source if isinstance(source, str | os.PathLike) else "")
        return bool(STEP_NAME.fullmatch(path.name)) and "://" not in str(source) and path.is_file()

    for steps, run in itertools.groupby(sources, is_step):
        listed = list(run)
        yield from [[Path(str(source)) for source in listed]] if steps else listed


def _is_companion(source: SourceLike) -> bool:
    """Whether it is a file that lies beside weather, and that a shell's `*` names with it."""
    path = Path(source if isinstance(source, str | os.PathLike) else "")
    return bool(_COMPANIONS.search(path.name)) and path.is_file()


def _without_own_forecasts(stores: list[Store]) -> list[Store]:
    """A forecast that was saved beside its input must not become the next one's input, or its own truth."""
    own = {s for s in stores if s.files and FORMAT_ATTRIBUTE in s.attributes and s.is_forecast}
    others = (holding for store in stores if store not in own for holding in store.holdings.values())
    if not own or all(holding.static for holding in others):
        return stores
    names = sorted({store.name for store in own})
    more = f" and {len(names) - 1} more" if names[1:] else ""
    say(f"Passing over {names[0]}{more}: a forecast by aurora-jax counts as weather only when it is alone.")
    return [store for store in stores if store not in own]


def _open_dataset(dataset: xr.Dataset, name: str) -> Sequence[ArrayStore]:
    """Values and times that were opened without decoding are decoded here."""
    stated = [variable.attrs for variable in dataset.variables.values()]
    if any(attrs.keys() & _ENCODINGS or " since " in str(attrs.get("units")) for attrs in stated):
        dataset = files.opened(functools.partial(xr.decode_cf, decode_timedelta=False), dataset, name)
    stores = dataset_stores(dataset, name)
    for store in stores if "source" in dataset.encoding else ():
        store.files = [Path(str(dataset.encoding["source"]))]
    return stores


def _open_place(text: str, progress: bool) -> list[Store]:
    if "://" in text:
        return _open_url(text, progress)
    path = Path(text).expanduser()
    if text and path.exists():
        return files.open_path(path, str(path))
    if text and (stores := files.open_pattern(path)):
        return stores
    near = difflib.get_close_matches(text.lower(), SERVICES, n=1, cutoff=0.5) if not path.suffix else []
    hint = f"Did you mean the service {near[0]}?" if near else "Check the path."
    raise UserError(f"There is no file, folder or service {text!r}. {hint}")


def _open_service(name: str, service: Service, as_forecast: bool) -> list[Store]:
    if service.kind == "gfs":
        from aurora_jax.data.gfs import Gfs

        return [Gfs(name, service.address, as_forecast)]
    if service.kind != "zarr":
        from aurora_jax.data.ecmwf import open_data

        return open_data(name, service.address, as_forecast, ensemble=service.kind == "ens")
    if "://" not in service.address:
        return files.open_path(Path(service.address).expanduser(), name)
    return _open_remote_zarr(service.address, name, cached=True)


def _open_remote_zarr(url: str, name: str, cached: bool) -> list[Store]:
    from aurora_jax.data.remote_zarr import HttpStore, RemoteArrayStore

    if not url.startswith(("http://", "https://")):
        return list(RemoteArrayStore.of(files.opened(files.open_zarr, url, name), name))
    store = HttpStore(url)
    dataset = files.opened(files.open_zarr, store, name)
    if cached:
        # Final ERA5 replaces preliminary ERA5 under the same keys, and moves this date when it does.
        store.edition = str(dataset.attrs.get("valid_time_stop", ""))
    return list(RemoteArrayStore.of(dataset, name))


def _open_url(url: str, progress: bool) -> list[Store]:
    import fsspec

    from aurora_jax.data import fetching

    name, parts = fetching.shown(url), urllib.parse.urlsplit(url)
    if parts.scheme == "file":
        return _open_place(urllib.parse.unquote(parts.path), progress)
    if (".zarr" in Path(parts.path).name and not parts.path.endswith(".zip")) or parts.path.endswith("/"):
        return _open_remote_zarr(url, name, cached=False)
    path = files.scratch_folder() / "download"
    if parts.scheme in ("http", "https"):
        if not fetching.download(url, path, progress):
            raise UserError(
                f"There is nothing at {name} (404). Check the address; end it with / if it is Zarr."
            )
    else:
        try:
            system, remote = fsspec.url_to_fs(url)
            system.get(remote, str(path), recursive=True)
        except (ImportError, ValueError, OSError) as error:
            raise UserError(f"Cannot fetch {name}: {type(error).__name__}: {error}") from error
    return files.open_path(path, name)
