"""Opening netCDF files so that large compressed fields decode in parallel.

The netCDF library inflates under one global lock. Here HDF5 only hands over the stored chunks, and libdeflate
inflates them outside any lock. xarray still applies the CF conventions.
"""

import contextlib
import itertools
import math
import warnings
from pathlib import Path

import deflate
import h5py
import numpy as np
import scipy.io
import xarray as xr
from xarray.backends import BackendArray, CachingFileManager
from xarray.core import indexing

from aurora_jax.errors import UserError

LARGE = 250_000
"""Points in a field from which this is quicker than the library with its cache of chunks."""


class _Chunks(BackendArray):
    """A deflated variable's stored values."""

    def __init__(self, file: CachingFileManager, name: str, stored: h5py.Dataset):
        self._file, self._name = file, name
        self.shape, self.dtype = stored.shape, stored.dtype
        self._chunks, self._shuffled, self._fill = stored.chunks, stored.shuffle, stored.fillvalue

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, self._read)

    def _read(self, key: tuple[int | slice, ...]) -> np.ndarray:
        picks = [
            range(size)[k] if isinstance(k, slice) else range(k, k + 1)
            for k, size in zip(key, self.shape, strict=True)
        ]
        box = [range(pick.start, pick.stop) for pick in picks]
        out = np.empty([len(span) for span in box], self.dtype)
        corners = (
            range(s.start // size * size, s.stop, size) for s, size in zip(box, self._chunks, strict=True)
        )
        for corner in itertools.product(*corners):
            shared = [
                (max(span.start, at), min(span.stop, at + size))
                for span, at, size in zip(box, corner, self._chunks, strict=True)
            ]
            inside = tuple(slice(a - at, b - at) for (a, b), at in zip(shared, corner, strict=True))
            target = tuple(slice(a - s.start, b - s.start) for (a, b), s in zip(shared, box, strict=True))
            self._copy(corner, inside, out[target])
        return out[tuple(slice(None, None, k.step) if isinstance(k, slice) else 0 for k in key)]

    def _copy(self, corner: tuple[int, ...], inside: tuple[slice, ...], out: np.ndarray) -> None:
        with self._file.acquire_context() as file:
            stored = file[self._name]
            if stored.id.get_chunk_info_by_coord(corner).byte_offset is None:
                out[...] = self._fill
                return
            skipped, packed = stored.id.read_direct_chunk(corner)
        width = self.dtype.itemsize
        if not skipped & (2 if self._shuffled else 1):
            packed = deflate.zlib_decompress(packed, math.prod(self._chunks) * width)
        if self._shuffled and not skipped & 1:
            planes = np.frombuffer(packed, np.uint8).reshape(width, *self._chunks)
            for byte, plane in enumerate(planes):
                out[..., None].view(np.uint8)[..., byte] = plane[inside]
        else:
            out[...] = np.frombuffer(packed, self.dtype).reshape(self._chunks)[inside]


def open_netcdf(path: Path) -> xr.Dataset:
    raw = xr.open_dataset(path, engine="netcdf4", decode_cf=False, cache=False, create_default_indexes=False)
    large = {
        str(name): variable
        for name, variable in raw.variables.items()
        if variable.encoding.get("zlib")
        and variable.ndim > 1
        and math.prod(sorted(variable.shape)[-2:]) >= LARGE
    }
    if large:
        file = CachingFileManager(h5py.File, path, mode="r", kwargs={"locking": False})
        with file.acquire_context() as opened:
            for name, variable in large.items():
                if _only_deflated(stored := opened.get(name)) and stored.shape == variable.shape:
                    lazy = indexing.LazilyIndexedArray(_Chunks(file, name, stored))
                    raw[name] = xr.Variable(variable.dims, lazy, variable.attrs, variable.encoding)
        file.close()
    elif not h5py.is_hdf5(path):
        _check_whole(path, raw.nbytes)
    return xr.decode_cf(raw, decode_timedelta=False)


def _only_deflated(stored: object) -> bool:
    if not isinstance(stored, h5py.Dataset) or stored.dtype.kind not in "iuf" or not stored.dtype.isnative:
        return False
    settings = stored.id.get_create_plist()
    filters = [settings.get_filter(i)[0] for i in range(settings.get_nfilters())]
    return filters in ([h5py.h5z.FILTER_DEFLATE], [h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE])


def _check_whole(path: Path, least: int) -> None:
    """The netCDF library reads zeros past the end of a classic file, and packed zeros look like weather."""
    size = path.stat().st_size
    with (
        path.open("rb") as file,
        warnings.catch_warnings(action="ignore"),
        contextlib.suppress(ValueError, TypeError),
    ):
        # SciPy's reader knows the exact length, but neither the 64-bit data format nor very long records.
        if size >= least and (size < 2**31 and file.read(4) != b"CDF\5"):
            scipy.io.netcdf_file(path, mmap=True).close()
        if size >= least:
            return
    raise UserError(f"it is cut short at {size:,} bytes. Fetch it again.")
