"""Opening netCDF files so that compressed fields decode in parallel.

The netCDF library inflates under one global lock. Here HDF5 only hands over the stored chunks, and libdeflate
inflates them outside any lock. The library would also keep a cache for every variable of every open file,
which over an archive is gigabytes; here all share one.
"""

import contextlib
import itertools
import math
import threading
import uuid
import warnings
from pathlib import Path

import cachetools
import deflate
import h5py
import numpy as np
import scipy.io
import xarray as xr
from xarray.backends import BackendArray, CachingFileManager
from xarray.core import indexing

from aurora_jax.errors import UserError

LARGE = 250_000
"""Points in a field from which unpacking it here is worth while."""
_MOST_TILES = 64
"""Chunks in a field beyond which the library's loop over them beats Python's."""


_ABSENT = ("_FillValue", "missing_value")
_UNWRITTEN = 9.969209968386869e36
"""What netCDF puts where no float was written, if the file names no other value."""


_inflated: cachetools.LRUCache = cachetools.LRUCache(256 << 20, getsizeof=len)
"""Chunks of which a read took only a part, such as those that hold many times."""
_inflated_lock = threading.Lock()


class _Chunks(BackendArray):
    """A deflated variable's stored values."""

    def __init__(self, file: CachingFileManager, name: str, stored: h5py.Dataset):
        self._file, self._name, self._identity = file, name, uuid.uuid4()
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
        with _inflated_lock:
            content = _inflated.get((self._identity, corner))
        if content is None:
            content = self._inflate(corner)
            if 2 * out.nbytes <= len(content) <= _inflated.maxsize:
                with _inflated_lock:
                    _inflated[self._identity, corner] = content
        if not content:
            out[...] = self._fill
        elif self._shuffled:
            planes = np.frombuffer(content, np.uint8).reshape(self.dtype.itemsize, *self._chunks)
            for byte, plane in enumerate(planes):
                out[..., None].view(np.uint8)[..., byte] = plane[inside]
        else:
            out[...] = np.frombuffer(content, self.dtype).reshape(self._chunks)[inside]

    def _inflate(self, corner: tuple[int, ...]) -> bytes | bytearray:
        """A chunk's bytes, still shuffled; none if it was never written."""
        with self._file.acquire_context() as file:
            stored = h5py.h5d.open(file.id, self._name.encode())
            if stored.get_chunk_info_by_coord(corner).byte_offset is None:
                return b""
            skipped, packed = stored.read_direct_chunk(corner)
        # HDF5 may leave a chunk that does not shrink as it is.
        return (
            packed
            if skipped
            else deflate.zlib_decompress(packed, math.prod(self._chunks) * self.dtype.itemsize)
        )


class _Unpacked(BackendArray):
    """A variable packed in 16 bits, unpacked straight to float32. xarray's way makes three float64 copies."""

    def __init__(self, packed: xr.Variable):
        self._packed, self.shape, self.dtype = packed, packed.shape, np.dtype(np.float32)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, self._read)

    def _read(self, key: tuple[int | slice, ...]) -> np.ndarray:
        packed, stated = self._packed[key].values, self._packed.attrs
        values = np.asarray(np.multiply(packed, np.float32(stated["scale_factor"]), dtype=np.float32))
        values += np.float32(stated.get("add_offset", 0))
        for absent in {int(value) for name in _ABSENT for value in np.ravel(stated.get(name, []))}:
            values[packed == absent] = np.nan
        return values


def open_netcdf(path: Path) -> xr.Dataset:
    raw = xr.open_dataset(path, engine="netcdf4", decode_cf=False, cache=False, create_default_indexes=False)
    if not h5py.is_hdf5(path):
        _check_whole(path, raw.nbytes)
    file = CachingFileManager(h5py.File, path, mode="r", kwargs={"locking": False})
    for name in [name for name, field in raw.items() if field.ndim > 1]:
        variable = raw.variables[name]
        if variable.dtype.kind == "f" and not variable.attrs.keys() & _ABSENT:
            variable.attrs["_FillValue"] = variable.dtype.type(_UNWRITTEN)
        stored = file.acquire().get(name) if variable.encoding.get("zlib") else None
        if stored is not None and stored.shape == variable.shape and _suits(stored):
            variable = _lazy(_Chunks(file, str(name), stored), variable, variable.attrs)
        if (
            math.prod(sorted(variable.shape)[-2:]) >= LARGE
            and variable.dtype == np.int16
            and "scale_factor" in variable.attrs
            and "_Unsigned" not in variable.attrs
        ):
            rest = {
                k: v for k, v in variable.attrs.items() if k not in ("scale_factor", "add_offset", *_ABSENT)
            }
            variable = _lazy(_Unpacked(variable), variable, rest)
        raw[name] = variable
    file.close()
    return xr.decode_cf(raw, decode_timedelta=False)


def _lazy(array: BackendArray, like: xr.Variable, attributes: dict) -> xr.Variable:
    return xr.Variable(like.dims, indexing.LazilyIndexedArray(array), attributes, like.encoding)


def _suits(stored: h5py.Dataset) -> bool:
    """Whether a variable is plain numbers in chunks of a fair size, deflated and at most shuffled."""
    if not stored.chunks or math.prod(stored.shape[-2:]) > _MOST_TILES * math.prod(stored.chunks[-2:]):
        return False
    if stored.dtype.kind not in "iuf" or not stored.dtype.isnative:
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
