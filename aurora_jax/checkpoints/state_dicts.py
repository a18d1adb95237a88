"""Finding a model's tensors among a checkpoint's wrappers, and giving Aurora's their present names."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from aurora_jax.checkpoints.pickles import Call, as_dictionary, printable
from aurora_jax.checkpoints.torch_files import Tensor, TorchFile
from aurora_jax.errors import UserError

MAX_NESTING = 4
MAX_NAME_LENGTH = 500
MAX_ENTRIES = 200_000
MAX_TENSORS = 4_000
"""The full model has about 800."""
MAX_SHARING = 16
"""How many times over the tensors may use their file's bytes."""

SURFACE_EMBEDDING = "encoder.surf_token_embeds.weight"
ATMOSPHERIC_EMBEDDING = "encoder.atmos_token_embeds.weight"

# What DistributedDataParallel, torch.compile, FSDP and activation checkpointing put into names.
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


class Family(NamedTuple):
    """How an architecture's state dict is recognised. The pattern's group is the prefix of all its names."""

    name: str
    pattern: str
    example: str


AURORA = Family(
    "Aurora", r"(.*\.|)backbone\.(?:time_mlp|encoder_layers\.\d+\.blocks)\.\d", "backbone.time_mlp.0.weight"
)

_UNSUPPORTED = {
    r"\.lora_": "LoRA adapters (use_lora)",
    r"atmos_(token_embeds|head)[\w.]*\.layers\.": "weights for each level (level_condition)",
    r"level_decoder_(alternate|new)": "a second decoder (separate_perceiver)",
    r"heads\.\w+_mod\.": "modulation heads (modulation_heads)",
    r"weights\.(tod|dow|doy)_cos": "clock variables (dynamic_vars)",
    r"atmos_token_embeds\.weights\.static_": "static fields on levels (atmos_static_vars)",
    r"weights\.swh_density": "the wave model's density channels",
}


def find_state_dict(file: TorchFile, entry: str | None = None, family: Family = AURORA) -> dict[str, Tensor]:
    """The tensors of the one model in `file`, without the prefixes that wrappers gave their names.

    Entries beside the model's dictionary, such as an optimiser's state, are passed over. Within it every
    tensor counts, unless `entry` names the model's place (`ema`, `state_dict.model`) to exclude the rest.
    """
    places = dict(find_models(file, family))
    if not places:
        whole = isinstance(file.contents, Call) and file.contents.state and not file.contents.items
        raise UserError(
            f"{file.path} holds a whole Python object, not its weights. Save model.state_dict() instead."
            if whole
            else f"{file.path} holds no {family.name} weights: no tensor is named like {family.example}."
        )
    if entry is not None:
        chosen = [place for place in places if place == _unwrapped(entry)]
    else:  # Lightning's callbacks may keep copies of the weights, but loading uses `state_dict`.
        chosen = [place for place in places if place.partition(".")[0] == "state_dict"] or list(places)
    if len(chosen) != 1:
        raise UserError(
            f"{file.path} holds {family.name} weights under {listing(repr(place) for place in places)}. "
            "Choose one of these with --entry."
        )

    values, prefix = places[chosen[0]]
    tensors: dict[str, Tensor] = {}
    strangers = []
    for original, value in values.items():
        name = _unwrapped(original)
        # An epoch's number saved among the tensors, or the count that AveragedModel keeps.
        if not isinstance(value, Call | Tensor) or name == f"{prefix}n_averaged":
            continue
        if not name.startswith(prefix):
            strangers.append(original)
        elif (name := name.removeprefix(prefix)) in tensors:
            raise UserError(f"{file.path} holds {printable(name)} twice, under different wrappers.")
        else:
            tensors[name] = file.tensor(original, value)
    if strangers and entry is None:
        raise UserError(
            f"{file.path} has entries that are no part of {family.name}: {listing(strangers)}. If the "
            f"forecast does not depend on them, leave them out with --entry {printable(chosen[0])}."
        )
    if len(tensors) > MAX_TENSORS:
        raise UserError(
            f"{file.path} has {len(tensors):,} tensors, and at most {MAX_TENSORS:,} are supported."
        )
    claimed = sum(max(t.span, math.prod(t.shape)) * t.dtype.itemsize for t in tensors.values())
    if claimed > MAX_SHARING * file.path.stat().st_size:
        raise UserError(f"{file.path} claims {claimed:,} bytes of tensors, far more than it holds.")
    for pattern, feature in _UNSUPPORTED.items():
        if name := next(filter(re.compile(pattern).search, tensors), ""):
            raise UserError(
                f"{file.path} has {feature}, which aurora-jax does not implement: see {printable(name)}. "
                "Use a checkpoint without, or run this one with microsoft-aurora."
            )
    return tensors


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name[:MAX_NAME_LENGTH].split(".") if part not in _WRAPPERS)


def find_models(file: TorchFile, family: Family) -> Iterator[tuple[str, tuple[dict[str, Any], str]]]:
    """For each model: its dotted place in the file, its dictionary, and the prefix of its names there."""
    level, budget = [("", file.contents)], MAX_ENTRIES
    seen: dict[int, object] = {}
    for _ in range(MAX_NESTING):
        below = []
        for place, value in level:
            values = as_dictionary(value)
            if not place and isinstance(value, list | tuple):  # torch.save((weights, optimizer, epoch), ...)
                values = {str(index): item for index, item in enumerate(value)}
            if values is None or id(values) in seen:
                continue
            if (budget := budget - len(values)) < 0:
                raise UserError(f"{file.path} has more than {MAX_ENTRIES:,} entries. Save the weights alone.")
            seen[id(values)] = values  # Pickles can hold cycles.
            names = [_unwrapped(name) for name, item in values.items() if isinstance(item, Call | Tensor)]
            for prefix in sorted(
                {found[1] for found in map(re.compile(family.pattern).match, names) if found}
            ):
                yield _unwrapped(place + prefix).strip("."), (values, prefix)
            below += [(f"{place}{name[:MAX_NAME_LENGTH]}.", item) for name, item in values.items()]
        level = below


def is_packed(tensors: Mapping[str, Tensor]) -> bool:
    """Whether these are in the older layout, which has one embedding and one head for all variables."""
    return SURFACE_EMBEDDING in tensors


def unpack(
    tensors: Mapping[str, Tensor], surface: Sequence[str], static: Sequence[str], atmospheric: Sequence[str]
) -> dict[str, Tensor]:
    """Split each packed tensor into a view for each variable. Others pass unchanged."""
    packed = {  # name: (the name of each part, the variables, the axis along which they take turns)
        SURFACE_EMBEDDING: (SURFACE_EMBEDDING + "s.{}", (*surface, *static), 1),
        ATMOSPHERIC_EMBEDDING: (ATMOSPHERIC_EMBEDDING + "s.{}", atmospheric, 1),
    }
    for kind, variables in (("surf", surface), ("atmos", atmospheric)):
        for leaf in ("weight", "bias"):
            packed[f"decoder.{kind}_head.{leaf}"] = (f"decoder.{kind}_heads.{{}}.{leaf}", variables, 0)

    result = {name: tensor for name, tensor in tensors.items() if name not in packed}
    for name in (name for name in packed if name in tensors):
        template, variables, axis = packed[name]
        tensor, count = tensors[name], len(variables)
        length = tensor.shape[axis] if len(tensor.shape) > axis else -1
        each = length // max(count, 1)  # One channel of an embedding, or a square patch of a head.
        if each < 1 or length != count * (1 if axis else math.isqrt(each) ** 2):
            raise UserError(
                f"{name} has shape {tensor.shape}, which does not pack the {count} variables "
                f"{listing(variables)}. Packed tensors do not name their variables: pass the right "
                "--variant, or list surf_vars, static_vars and atmos_vars in --config."
            )
        for index, variable in enumerate(variables):
            if (part := template.format(variable)) in result:
                raise UserError(f"The checkpoint holds {part} twice: by that name, and packed in {name}.")
            result[part] = _every_nth(tensor, axis, index, count)
    return result


def _every_nth(tensor: Tensor, axis: int, first: int, step: int) -> Tensor:
    shape, strides = list(tensor.shape), list(tensor.strides)
    offset = tensor.offset + first * strides[axis]
    shape[axis] //= step
    strides[axis] *= step
    return dataclasses.replace(tensor, offset=offset, shape=tuple(shape), strides=tuple(strides))


def listing(names: Iterable[str], most: int = 6) -> str:
    """The first few of `names`, and how many more there are."""
    names = list(names)
    shown = ", ".join(map(printable, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
