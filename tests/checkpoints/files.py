"""The recorded files, and ways to make others from them."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import safetensors.numpy

DATA = Path(__file__).parent / "data"
ARGUMENTS = DATA / "arguments.json"
WEIGHTS = DATA / "weights.safetensors"
LIGHTNING = DATA / "lightning.ckpt"


def weights():
    """The state dict of a tiny `AuroraV1p5Ensemble`, as PyTorch saved it and safetensors reads it."""
    return safetensors.numpy.load_file(WEIGHTS)


def saved(folder, tensors):
    path = folder / "weights.safetensors"
    safetensors.numpy.save_file({name: array.copy() for name, array in tensors.items()}, path)
    return path


def arguments(folder, **changes):
    """The tiny model's --config with some changes. None removes an argument."""
    given = json.loads(ARGUMENTS.read_text()) | changes
    path = folder / "arguments.json"
    path.write_text(json.dumps({name: value for name, value in given.items() if value is not None}))
    return path


def index_of(path):
    with zipfile.ZipFile(path) as archive:
        return archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))


def with_index(path, index):
    """The bytes of a checkpoint with another pickle in it, under a correct checksum."""
    result = io.BytesIO()
    with zipfile.ZipFile(path) as original, zipfile.ZipFile(result, "w") as archive:
        for name in original.namelist():
            archive.writestr(name, index if name.endswith("/data.pkl") else original.read(name))
    return result.getvalue()


def mutated(data, rng):
    """`data` with a few bytes changed, cut out or repeated."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, length = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 4, 8, 40])
        source = rng.randrange(len(data) + 1)
        data[at : at + length] = rng.choice(
            [rng.randbytes(length), b"\xff" * length, bytes(length), data[source : source + length], b""]
        )
    return bytes(data)


def packed(tensors, surface, static, atmospheric):
    """The older layout: one embedding and one head for all variables, and a prefix."""
    result = dict(tensors)
    for kind, inputs, outputs in [("surf", surface + static, surface), ("atmos", atmospheric, atmospheric)]:
        parts = [result.pop(f"encoder.{kind}_token_embeds.weights.{name}") for name in inputs]
        result[f"encoder.{kind}_token_embeds.weight"] = np.concatenate(parts, 1)
        for leaf in ("weight", "bias"):
            parts = [result.pop(f"decoder.{kind}_heads.{name}.{leaf}") for name in outputs]
            result[f"decoder.{kind}_head.{leaf}"] = np.stack(parts, 1).reshape(-1, *parts[0].shape[1:])
    return {f"net.{name}": array for name, array in result.items()}
