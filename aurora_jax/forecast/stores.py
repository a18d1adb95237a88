"""Named float32 arrays that many threads fill at once: in memory, in mapped files, or in Zarr."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

Shapes = Mapping[str, tuple[int, ...]]
Index = tuple[int | slice, ...]


class Store:
    """Arrays in memory."""

    def __init__(self, shapes: Shapes) -> None:
        self.arrays: dict[str, Any] = {name: np.empty(shape, np.float32) for name, shape in shapes.items()}

    def read(self, name: str, index: Index) -> np.ndarray:
        return self.arrays[name][index]

    def write(self, name: str, index: Index, values: np.ndarray) -> None:
        self.arrays[name][index] = values


class MappedStore(Store):
    """A file for each array. It suits series at points, where a chunk for each field would be a few bytes."""

    def __init__(self, shapes: Shapes, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.arrays = {}
        for number, (name, shape) in enumerate(shapes.items()):
            file = folder / f"{number}.float32"
            if (
                not file.exists()
            ):  # Its room is taken now: a full disk under a mapping would kill the process.
                file.write_bytes(bytes(4 * math.prod(shape)))
            self.arrays[name] = np.memmap(file, np.float32, "r+", shape=shape)


class ZarrStore(Store):
    """Zarr 2 arrays with a chunk for each field, as yet with no group around them that would open.

    TensorStore compresses and writes without Python's lock, which the thread that feeds the device needs.
    """

    def __init__(self, shapes: Shapes, folder: Path) -> None:
        context = tensorstore.Context({"file_io_sync": False})
        opening = {
            name: tensorstore.open(
                {
                    "driver": "zarr",
                    "kvstore": {"driver": "file", "path": str(folder.resolve() / name)},
                    "metadata": {
                        "shape": shape,
                        "chunks": (*[1] * (len(shape) - 2), *shape[-2:]),
                        "dtype": "<f4",
                        "fill_value": "NaN",
                        "compressor": {"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 1},
                    },
                },
                create=True,
                open=True,
                context=context,
            )
            for name, shape in shapes.items()
        }
        self.arrays = {name: future.result() for name, future in opening.items()}

    def read(self, name: str, index: Index) -> np.ndarray:
        return self.arrays[name][index].read().result()

    def write(self, name: str, index: Index, values: np.ndarray) -> None:
        self.arrays[name][index].write(values, can_reference_source_data_indefinitely=True).result()
