"""From a model folder back to a file that PyTorch loads, written without PyTorch."""

import json
import os
import pickle
import shutil
import struct
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from flax import traverse_util

from aurora_jax import console, outputs, replacing
from aurora_jax.checkpoints import folder, names
from aurora_jax.checkpoints.arguments import arguments_beside, as_arguments
from aurora_jax.checkpoints.torch_files import row_major, row_major_strides
from aurora_jax.errors import UserError
from aurora_jax.model import Params

_ALIGNMENT = 64
"""`torch.load(mmap=True)` uses tensors where they lie in the file."""


def export(
    model: str | os.PathLike[str],
    file: str | os.PathLike[str],
    overwrite: bool = False,
    progress: bool = False,
) -> Path:
    """Write upstream's state dict to `file`, as safetensors if its name says so.

    Returns the path of a second file, `FILE.json`, which describes the model in the form of `--config`.
    """
    path = Path(file).expanduser()
    arguments = arguments_beside(path)
    for target in (path, arguments):
        if target.is_dir():
            raise UserError(f"{target} is a folder. Name the file to write, such as model.ckpt.")
        outputs.check_free(target, overwrite)
    stored = folder.open_model(model)
    own = (folder.DESCRIPTION, folder.STATIC_FIELDS, folder.CHECKPOINTS)
    for target in (path, arguments):
        replacing.spare_inputs(target, [stored.path / name for name in own])
    config, params = stored.config, stored.load_params()
    if not config.static_vars:  # Upstream cannot run without one, so it gets one that changes nothing.
        config, size = config.replace(static_vars=("lsm",)), config.patch_size
        shape = config.max_history_size, size, size, config.embed_dim
        params["encoder"]["surf_token_embeds"]["kernel_lsm"] = np.zeros(shape, np.float32)
    tensors = state_dict(params)
    with (
        outputs.staged(path, overwrite) as partial,
        outputs.staged(arguments, overwrite) as partial_arguments,
    ):
        partial_arguments.write_text(json.dumps(as_arguments(config, stored.statistics)) + "\n")
        if path.suffix.lower() == ".safetensors":
            for name, array in tensors.items():
                tensors[name] = row_major(array)
            safetensors.numpy.save_file(tensors, partial, metadata={"format": "pt"})
            shutil.copymode(partial_arguments, partial)  # The library leaves it readable by its owner alone.
        else:
            with console.progress_bar(disable=not progress) as bar:
                shapes = {name: array.shape for name, array in tensors.items()}
                write_torch_file(partial, shapes, bar.track(tensors.values(), description="Writing tensors"))
    return arguments


def state_dict(params: Params) -> dict[str, np.ndarray]:
    """Parameters under upstream's names and in its layout."""
    return {
        names.torch_name(parameter): names.to_torch(parameter, np.asarray(array))
        for parameter, array in traverse_util.flatten_dict(params).items()
    }


def write_torch_file(path: Path, shapes: Mapping[str, tuple[int, ...]], arrays: Iterable[np.ndarray]) -> None:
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


def _index(shapes: Mapping[str, tuple[int, ...]]) -> bytes:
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

    entries = []
    for key, (tensor_name, shape) in enumerate(shapes.items()):
        size = number(int(np.prod(shape)))
        storage = group(text("storage"), name("torch.FloatStorage"), text(str(key)), text("cpu"), size)
        tensor = call(
            "torch._utils._rebuild_tensor_v2",
            storage + pickle.BINPERSID,
            number(0),
            group(*map(number, shape)),
            group(*map(number, row_major_strides(shape))),
            pickle.NEWFALSE,
            call("collections.OrderedDict"),
        )
        entries.append(text(tensor_name) + tensor + pickle.SETITEM)
    return pickle.PROTO + b"\x02" + pickle.EMPTY_DICT + b"".join(entries) + pickle.STOP
