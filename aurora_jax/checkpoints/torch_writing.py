"""Writing PyTorch's checkpoint format without PyTorch."""

import itertools
import pickle
import struct
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from aurora_jax.checkpoints.torch_files import row_major, row_major_strides

Shapes = Mapping[str, "tuple[int, ...] | Shapes"]
"""A state dict's shapes, or those of several under their entries' names."""

_ALIGNMENT = 64
"""`torch.load(mmap=True)` uses tensors where they lie in the file."""


def write_torch_file(path: Path, shapes: Shapes, arrays: Iterable[np.ndarray]) -> None:
    """Write a float32 state dict as `torch.save` would, one array at a time in the order of `shapes`."""
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), _index(shapes))
        archive.writestr(zipfile.ZipInfo("archive/byteorder"), "little")
        archive.writestr(zipfile.ZipInfo("archive/version"), "3\n")
        for key, array in enumerate(arrays):
            member = zipfile.ZipInfo(f"archive/data/{key}")
            padding = -(file.tell() + 30 + len(member.filename) + 4) % _ALIGNMENT
            member.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            archive.writestr(member, row_major(array.astype("<f4", copy=False)).data.cast("B"))


def _index(shapes: Shapes) -> bytes:
    """The pickle, spelt out because `pickle.dumps` would import PyTorch to check the names in it."""

    def name(dotted: str) -> bytes:
        return pickle.GLOBAL + "{0}\n{2}\n".format(*dotted.rpartition(".")).encode()

    def text(value: str) -> bytes:
        return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()

    def number(value: int) -> bytes:
        return pickle.BININT + struct.pack("<i", value)

    def group(*items: bytes) -> bytes:
        return pickle.MARK + b"".join(items) + pickle.TUPLE

    def call(dotted: str, *arguments: bytes) -> bytes:
        return name(dotted) + group(*arguments) + pickle.REDUCE

    keys = itertools.count()

    def value(shape: tuple[int, ...] | Shapes) -> bytes:
        if isinstance(shape, Mapping):
            items = (text(entry) + value(inner) + pickle.SETITEM for entry, inner in shape.items())
            return pickle.EMPTY_DICT + b"".join(items)
        size = number(int(np.prod(shape)))
        storage = group(text("storage"), name("torch.FloatStorage"), text(str(next(keys))), text("cpu"), size)
        return call(
            "torch._utils._rebuild_tensor_v2",
            storage + pickle.BINPERSID,
            number(0),
            group(*map(number, shape)),
            group(*map(number, row_major_strides(shape))),
            pickle.NEWFALSE,
            call("collections.OrderedDict"),
        )

    return pickle.PROTO + b"\x02" + value(shapes) + pickle.STOP
