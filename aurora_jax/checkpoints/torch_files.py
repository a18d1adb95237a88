"""PyTorch's checkpoint files and safetensors, without PyTorch.

Opening a file reads only its index. Each tensor is then checked against the bytes that the file really has,
and read on its own, so memory does not grow with the file.
"""

import contextlib
import dataclasses
import io
import json
import math
import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from aurora_jax.checkpoints.pickles import Call, Name, Reference, UnreadableError, printable, read_pickle
from aurora_jax.errors import UserError

MAX_INDEX_BYTES = 2**28
MAX_DIMENSIONS = 8

_TYPES = (  # PyTorch's storage class, safetensors' name, and the type
    ("FloatStorage", "F32", np.float32),
    ("HalfStorage", "F16", np.float16),
    ("BFloat16Storage", "BF16", ml_dtypes.bfloat16),
    ("DoubleStorage", "F64", np.float64),
    ("LongStorage", "I64", np.int64),
    ("IntStorage", "I32", np.int32),
    ("ShortStorage", "I16", np.int16),
    ("CharStorage", "I8", np.int8),
    ("ByteStorage", "U8", np.uint8),
    ("BoolStorage", "BOOL", np.bool_),
)
_DTYPES: dict[str, np.dtype] = {name: np.dtype(dtype) for *names, dtype in _TYPES for name in names}

_OLD_FORMAT_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


@dataclasses.dataclass(eq=False)
class Storage:
    """A run of bytes in a file, which several tensors may share. `checksum` is a CRC-32 yet to be checked."""

    path: Path
    start: int
    size: int
    checksum: int | None = None

    def read(self, offset: int, size: int) -> np.ndarray:
        data = np.fromfile(self.path, np.uint8, size, offset=self.start + offset)
        if data.size != size:
            raise UserError(f"{self.path} changed while it was being read. Let it be written, then retry.")
        return data

    def verified_read(self, offset: int, size: int) -> np.ndarray:
        data = self.read(offset, size)
        if self.checksum:  # PyTorch can be told to write zeros in place of checksums.
            piece = 2**24
            pieces = (self.read(at, min(piece, self.size - at)) for at in range(0, self.size, piece))
            checksum = 0
            for part in [data] if size == self.size else pieces:
                checksum = zlib.crc32(part.data, checksum)
            if checksum != self.checksum:
                raise UserError(f"{self.path} is damaged: its bytes fail their checksum. Fetch it again.")
            self.checksum = None
        return data


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor that is still in its file. The offset and strides count elements."""

    storage: Storage
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        """Elements from the first to the last."""
        steps = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in steps) if all(self.shape) else 0

    def read(self) -> np.ndarray:
        width = self.dtype.itemsize
        data = self.storage.verified_read(self.offset * width, self.span * width)
        strides = [stride * width for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, data.data, strides=strides)


@dataclasses.dataclass(frozen=True)
class TorchFile:
    """`contents` is what was saved, as `read_pickle` gives it; `tensor` makes sense of its leaves."""

    path: Path
    contents: Any
    storages: Mapping[str, Storage]

    def tensor(self, name: str, value: Any) -> Tensor:
        """The tensor that `value` stands for, refused if it is none or claims bytes that the file lacks."""
        for _ in range(2):  # A parameter wraps a tensor, and so does a subclass of either.
            match value:
                case Call(callee=callee, arguments=(inner, *_)) if "._rebuild_parameter" in callee:
                    value = inner
                case Call("torch._tensor._rebuild_from_type_v2", (Name(dotted=callee), _, arguments, _)):
                    value = Call(callee, arguments)
        match value:
            case Call(
                "torch._utils._rebuild_tensor_v2" | "torch._utils._rebuild_tensor",
                (Reference(("storage", Name(kind), str(key), *_)), offset, tuple(shape), tuple(strides), *_),
            ) if (dtype := _DTYPES.get(kind.rpartition(".")[2])) is not None and key in self.storages:
                value = Tensor(self.storages[key], dtype, offset, shape, strides)
        if not isinstance(value, Tensor):
            raise UserError(
                f"{printable(name)} in {self.path} is not a dense tensor with its data in the file. "
                "Save the model's full state_dict() in float32, float16 or bfloat16."
            )
        if not _fits(value):
            raise UserError(
                f"{self.path} is cut short or damaged: {printable(name)} claims a size that the file "
                "does not hold. Fetch or save it again."
            )
        return value


def open_torch_file(path: Path) -> TorchFile:
    """Open what `torch.save` or safetensors wrote, whatever the file is called."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Name one .ckpt, .pt or .safetensors file.")
    with path.open("rb") as file:
        head = file.read(32)
    try:
        if head.startswith(b"PK\x03\x04"):
            return _open_archive(path)
        if _OLD_FORMAT_MAGIC in head:
            return _open_old_format(path)
        if head[8:9] == b"{":
            return _open_safetensors(path)
        if head.startswith(b"version https://git-lfs"):
            raise UnreadableError("is only a Git LFS pointer (`git lfs pull` fetches the file)")
        if head.startswith(b"\x80"):
            with mapped(path) as stream:
                read_pickle(stream)  # If it carries code, that is the thing to say.
        raise UnreadableError("is not a PyTorch checkpoint or a safetensors file")
    except UnreadableError as problem:
        raise UserError(
            f"{path} {problem}. Use a whole file written by torch.save(model.state_dict(), ...)."
        ) from None


@contextlib.contextmanager
def mapped(path: Path) -> Iterator[Any]:
    """A file that is not empty, as a stream fit for `read_pickle`."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream:
        yield stream


def _are_counts(values: Any) -> bool:
    return all(type(value) is int and 0 <= value < 2**40 for value in values)


def _fits(tensor: Tensor) -> bool:
    if not len(tensor.shape) == len(tensor.strides) <= MAX_DIMENSIONS:
        return False
    if not _are_counts((tensor.offset, *tensor.shape, *tensor.strides)):
        return False
    # A stride of zero could otherwise make four bytes into terabytes.
    elements = math.prod(tensor.shape)
    if not elements:
        return _are_counts([math.prod(filter(None, tensor.shape))])
    return max(tensor.offset + tensor.span, elements) * tensor.dtype.itemsize <= tensor.storage.size


def _open_archive(path: Path) -> TorchFile:
    """PyTorch's format since 1.6: a ZIP of NAME/data.pkl and one uncompressed NAME/data/KEY per storage."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        raise UnreadableError("is cut short or damaged: its ZIP index is unreadable") from None
    if "data.pkl" not in members:
        raise UnreadableError("is a ZIP archive but not a PyTorch checkpoint (unpack it, if it holds one)")
    if "constants.pkl" in members:
        raise UnreadableError("carries code: it is a TorchScript program. Nothing was run")

    storages = {}
    size = path.stat().st_size
    with path.open("rb") as file:
        for name, member in members.items():
            if not (name in ("data.pkl", "byteorder") or name.startswith("data/")):
                continue
            if member.compress_type != zipfile.ZIP_STORED:
                raise UnreadableError("has been repacked with compression, which PyTorch never uses")
            start = member.header_offset + 30  # A local header ends with the lengths of two more fields.
            if 30 <= start <= size:
                file.seek(start - 4)
                start += sum(struct.unpack("<HH", file.read(4)))
            if not 30 <= start <= size - member.file_size:
                raise UnreadableError(f"is cut short or damaged: {printable(name)} lies beyond its end")
            storages[name.removeprefix("data/")] = Storage(path, start, member.file_size, member.CRC)

    if sum(storage.size for storage in storages.values()) > size:
        raise UnreadableError("is damaged: its parts claim more bytes than it has")
    if "byteorder" in storages and _index_bytes(storages["byteorder"]) != b"little":
        raise UnreadableError("was saved on a big-endian computer")
    return TorchFile(path, read_pickle(io.BytesIO(_index_bytes(storages["data.pkl"]))), storages)


def _index_bytes(storage: Storage) -> bytes:
    if storage.size > MAX_INDEX_BYTES:
        raise UnreadableError(f"holds more than {MAX_INDEX_BYTES >> 20} MiB besides its tensors")
    return storage.verified_read(0, storage.size).tobytes()


def _open_old_format(path: Path) -> TorchFile:
    """Five pickles, of which the last lists the storages; then each storage's length and elements."""
    with mapped(path) as stream:
        for _ in ("magic number", "version", "facts about the computer"):
            read_pickle(stream)
        references: list[Reference] = []
        contents, keys = read_pickle(stream, references), read_pickle(stream)
        dtypes = {}
        for reference in references:
            match reference.identifier:
                case ("storage", Name(kind), str(key), *_):
                    dtypes[key] = _DTYPES.get(kind.rpartition(".")[2])

        storages = {}
        start = stream.tell()
        if not (isinstance(keys, list) and all(isinstance(key, str) for key in keys)):
            raise UnreadableError("is damaged: it does not list its tensors")
        for key in keys:
            if (dtype := dtypes.get(key)) is None:
                raise UnreadableError("is damaged, or holds tensors of an unusual type")
            size = int.from_bytes(stream[start : start + 8], "little") * dtype.itemsize
            storages[key] = Storage(path, start + 8, size)
            start += 8 + size
            if start > len(stream):
                raise UnreadableError("is cut short or damaged: its tensors end beyond its end")
    return TorchFile(path, contents, storages)


def _open_safetensors(path: Path) -> TorchFile:
    """The length of a JSON index, the index, and the tensors' bytes."""
    size = path.stat().st_size
    start = 8 + int.from_bytes(Storage(path, 0, 8).read(0, 8).tobytes(), "little")
    if start > size:
        raise UnreadableError("is cut short, or is not a checkpoint")
    try:
        index = json.loads(_index_bytes(Storage(path, 8, start - 8)))
    except (ValueError, RecursionError):
        raise UnreadableError("is damaged, or is not a checkpoint") from None
    index.pop("__metadata__", None)

    tensors = {}
    for name, entry in index.items():
        match entry:
            case {"dtype": str(kind), "shape": list(shape), "data_offsets": [first, last]} if (
                kind in _DTYPES and len(shape) <= MAX_DIMENSIONS and _are_counts((*shape, first, last))
            ):
                if start + last > size or last - first != math.prod(shape) * _DTYPES[kind].itemsize:
                    raise UnreadableError(f"is cut short or damaged: it lacks the bytes of {printable(name)}")
                storage = Storage(path, start + first, last - first)
                tensors[name] = Tensor(storage, _DTYPES[kind], 0, tuple(shape), row_major_strides(shape))
            case _:
                raise UnreadableError(f"gives {printable(name)} an unusual type or an impossible size")
    return TorchFile(path, tensors, {})


def row_major_strides(shape: Any) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def row_major(array: np.ndarray) -> np.ndarray:
    """`np.ascontiguousarray`, but four times as fast on a transposed matrix: strips stay in the cache."""
    if array.ndim != 2 or array.flags.c_contiguous:
        return np.ascontiguousarray(array)
    result = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[1], 32):
        result[:, start : start + 32] = array[:, start : start + 32]
    return result
