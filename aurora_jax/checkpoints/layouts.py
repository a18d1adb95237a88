"""The older layouts in which Aurora's checkpoints were published, brought to upstream's present one.

No tensor is read here: each result is a view of the file.
"""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from aurora_jax.checkpoints.state_dicts import listing
from aurora_jax.checkpoints.torch_files import Tensor
from aurora_jax.errors import UserError
from aurora_jax.model.config import CALENDAR
from aurora_jax.model.variants import AIR_POLLUTION, PRETRAINED

SURFACE_EMBEDDING = "encoder.surf_token_embeds.weight"
ATMOSPHERIC_EMBEDDING = "encoder.atmos_token_embeds.weight"

_RENAMES = {".k_ln.": ".ln_k.", ".q_ln.": ".ln_q.", ".level_decoder_new.": ".level_decoder_alternate."}

# What the air-pollution model was saved with and never used.
_UNUSED = re.compile(
    r"encoder\.atmos_token_embeds\.weight_new|encoder\.atmos_token_embeds_new\.layers\.\d+\.weight(_new2)?"
    r"|decoder\.atmos_head_mod\.layers\.\d+\.(weight|bias)"
    r"|decoder\.surf_heads\.(2t|10u|10v|msl)_mod\.(weight|bias)"
    r"|(surf_feature_combiner\.(2t|10u|10v|msl)|atmos_feature_combiner\.[zuvtq])\.(weight|bias)"
)


@dataclasses.dataclass(frozen=True)
class Sum(Tensor):
    """A tensor plus another of its shape."""

    other: Tensor

    def read(self) -> np.ndarray:
        return np.add(super().read(), self.other.read(), dtype=np.float32)


def is_packed(tensors: Mapping[str, Tensor]) -> bool:
    """Whether these have one embedding and one head for all variables."""
    return SURFACE_EMBEDDING in tensors


def is_extended(tensors: Mapping[str, Tensor]) -> bool:
    """Whether these have the air-pollution model's layout: the weather's tensors, and `_new` ones beside."""
    return (
        f"{SURFACE_EMBEDDING}_new" in tensors or "encoder.atmos_token_embeds_new.layers.50.weight" in tensors
    )


def modernised(
    tensors: Mapping[str, Tensor], surface: Sequence[str], static: Sequence[str], atmospheric: Sequence[str]
) -> dict[str, Tensor]:
    """The tensors in the present layout. The variables are those of any packed ones."""
    result: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        for old, new in _RENAMES.items():
            name = name.replace(old, new)
        _add(result, name, tensor, "under its older name")
    _split_embedding(result, SURFACE_EMBEDDING, SURFACE_EMBEDDING, (*surface, *static))
    _split_embedding(result, ATMOSPHERIC_EMBEDDING, ATMOSPHERIC_EMBEDDING, atmospheric)
    _split_head(result, "decoder.surf_head", "decoder.surf_heads.{}", surface)
    _split_head(result, "decoder.atmos_head", "decoder.atmos_heads.{}", atmospheric)
    return _with_pollutants(result) if is_extended(tensors) else result


def _with_pollutants(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    air, weather = AIR_POLLUTION, PRETRAINED
    pollutants, gases = air.positive_surf_vars, air.positive_atmos_vars
    emissions = air.static_vars[len(weather.static_vars) :]
    _split_embedding(
        tensors, f"{SURFACE_EMBEDDING}_new", SURFACE_EMBEDDING, pollutants + emissions + CALENDAR
    )
    _split_head(tensors, "decoder.surf_head_new", "decoder.surf_heads.{}", pollutants)
    _split_head(tensors, "decoder.surf_head_mod", "decoder.surf_heads.{}_mod", air.surf_vars)

    # All levels shared the embeddings of the weather and the static fields, and the first of two biases.
    embeds, statics = "encoder.atmos_token_embeds", [f"static_{name}" for name in air.static_vars + CALENDAR]
    _split_embedding(tensors, f"{ATMOSPHERIC_EMBEDDING}_new2", ATMOSPHERIC_EMBEDDING, statics)
    leaves = ["bias", *(f"weights.{name}" for name in (*weather.atmos_vars, *statics))]
    shared = {leaf: tensors.pop(f"{embeds}.{leaf}") for leaf in leaves if f"{embeds}.{leaf}" in tensors}
    if "weights.static_z" in shared:  # The indexing bug: both names led to one kernel.
        shared["weights.z"] = shared["weights.static_z"]

    for level in air.level_condition:
        own, new = f"{embeds}.layers.{level}", f"{embeds}_new.layers.{level}"
        _split_embedding(tensors, f"{new}.weight_new", f"{own}.weight", gases)
        for leaf, tensor in shared.items():
            _add(tensors, f"{own}.{leaf}", tensor, f"for all levels in {embeds}.{leaf}")
        first, second = tensors.get(f"{own}.bias"), tensors.get(f"{new}.bias")
        if first and second and first.shape == second.shape:
            tensors[f"{own}.bias"] = Sum(**vars(first), other=tensors.pop(f"{new}.bias"))
        heads = {"": (weather.atmos_vars, ""), "_new": (gases, ""), "_mod_new": (gases, "_mod")}
        for kind, (variables, suffix) in heads.items():
            packed = f"decoder.atmos_head{kind}.layers.{level}"
            _split_head(tensors, packed, f"decoder.atmos_heads.{{}}{suffix}.layers.{level}", variables)
    return {name: tensor for name, tensor in tensors.items() if not _UNUSED.fullmatch(name)}


def _split_embedding(tensors: dict[str, Tensor], name: str, stem: str, variables: Sequence[str]) -> None:
    _split(tensors, name, stem + "s.{}", variables, axis=1)


def _split_head(tensors: dict[str, Tensor], name: str, template: str, variables: Sequence[str]) -> None:
    for leaf in ("weight", "bias"):
        _split(tensors, f"{name}.{leaf}", f"{template}.{leaf}", variables, axis=0)


def _split(tensors: dict[str, Tensor], name: str, template: str, variables: Sequence[str], axis: int) -> None:
    """Replace a tensor, if it is there, by a view for each of the variables that take turns along an axis."""
    if (tensor := tensors.pop(name, None)) is None:
        return
    count, length = len(variables), tensor.shape[axis] if len(tensor.shape) > axis else -1
    each = length // max(count, 1)  # One channel of an embedding, or a square patch of a head.
    if each < 1 or length != count * (1 if axis else math.isqrt(each) ** 2):
        raise UserError(
            f"{name} has shape {tensor.shape}, which does not pack the {count} variables "
            f"{listing(variables)}. Packed tensors do not name their variables: pass the right "
            "--variant, or list surf_vars, static_vars and atmos_vars in --config."
        )
    shape, strides = list(tensor.shape), list(tensor.strides)
    shape[axis], strides[axis] = each, strides[axis] * count
    for index, variable in enumerate(variables):
        offset = tensor.offset + index * tensor.strides[axis]
        view = dataclasses.replace(tensor, offset=offset, shape=tuple(shape), strides=tuple(strides))
        _add(tensors, template.format(variable), view, f"packed in {name}")


def _add(tensors: dict[str, Tensor], name: str, tensor: Tensor, source: str) -> None:
    if name in tensors:
        raise UserError(f"The checkpoint holds {listing([name])} twice: by that name, and {source}.")
    tensors[name] = tensor
