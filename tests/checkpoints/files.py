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


WEATHER = ["2t", "10u", "10v", "msl"], ["lsm", "z", "slt"], ["z", "u", "v", "t", "q"]


def published_layout(tensors, variant):
    """A state dict of a 1.0 model as upstream's loader expects its published file to be."""
    if variant == "air-pollution":
        return _extended(tensors)
    return {
        name.replace(".ln_k.", ".k_ln.").replace(".ln_q.", ".q_ln."): array
        for name, array in packed(tensors, *WEATHER).items()
    }


def _extended(tensors):
    """Packed tensors for the weather, for the pollutants and for modulation, some of them never used.

    They cannot hold all that the present layout can, so they get values of their own.
    """
    random = np.random.default_rng(0)
    width, _, *patch = tensors["encoder.surf_token_embeds.weights.2t"].shape
    cells, embeds = patch[1] * patch[2], "encoder.atmos_token_embeds"
    channels = {"encoder.surf_token_embeds.weight": 7, "encoder.surf_token_embeds.weight_new": 22}
    channels |= {f"{embeds}.weight": 5, f"{embeds}.weight_new": 5, f"{embeds}.weight_new2": 17}
    heads = {"surf_head": 4, "surf_head_new": 8, "surf_head_mod": 12}
    shapes = {"encoder.surf_token_embeds.bias": (width,), f"{embeds}.bias": (width,)}
    for level in (50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000):
        own = f"{embeds}_new.layers.{level}"
        channels |= {f"{own}.weight": 5, f"{own}.weight_new": 5, f"{own}.weight_new2": 17}
        heads |= {f"atmos_head{kind}.layers.{level}": 5 for kind in ("", "_new", "_mod", "_mod_new")}
        shapes[f"{own}.bias"] = (width,)
    shapes |= {name: (width, count, *patch) for name, count in channels.items()}
    for name, count in heads.items():
        shapes |= {
            f"decoder.{name}.weight": (count * cells, 2 * width),
            f"decoder.{name}.bias": (count * cells,),
        }
    for name in [
        *(f"surf_feature_combiner.{v}" for v in WEATHER[0]),
        *(f"atmos_feature_combiner.{v}" for v in WEATHER[2]),
    ]:
        shapes |= {f"{name}.weight": (1, 2), f"{name}.bias": (1,)}
    kept = {
        name.replace("level_decoder_alternate", "level_decoder_new"): array
        for name, array in tensors.items()
        if "_token_embeds." not in name and "_heads." not in name
    }
    own_values = {name: random.uniform(-0.1, 0.1, shape).astype("float32") for name, shape in shapes.items()}
    return {f"net.{name}": array for name, array in (kept | own_values).items()}
