"""Finding a model's tensors among a checkpoint's wrappers."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from aurora_jax.checkpoints.pickles import Call, as_dictionary, printable
from aurora_jax.checkpoints.torch_files import Tensor, TorchFile
from aurora_jax.errors import UserError

MAX_NESTING = 4
MAX_NAME_LENGTH = 500
MAX_ENTRIES = 200_000
MAX_TENSORS = 20_000
"""The full model has about 800, and 192 more for each LoRA adapter."""
MAX_SHARING = 16
"""How many times over the tensors may use their file's bytes."""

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


def listing(names: Iterable[str], most: int = 6) -> str:
    """The first few of `names`, and how many more there are."""
    names = list(names)
    shown = ", ".join(map(printable, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
