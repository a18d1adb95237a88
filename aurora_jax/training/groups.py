"""Named groups of parameters, and choosing parameters by their paths."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from aurora_jax.errors import UserError
from aurora_jax.model import Params
from aurora_jax.training.settings import Settings, option

_NORMS = r"(.*/)?(norm\w*|surf_norm|ln_\w+)/.*"

GROUPS = {
    "encoder": r"encoder/.*",
    "backbone": r"backbone/(?!.*lora_).*",
    "decoder": r"decoder/.*",
    "lora": r".*lora_.*",
    # Note a of the paper's Table 2. The modulations are all the weights that an adaptive norm has.
    "surface": r"encoder/surf_token_embeds/.*|decoder/surf_heads_.*",
    "time": r"encoder/(lead|absolute)_time_embed/.*|backbone/time_mlp_.*",
    "norms": _NORMS,
    # Note b, and the merges that take the noise to the coarser scales.
    "noise": r"backbone/(noise_mlp|context_down_layers)_.*",
    "backbone-norms": f"backbone/{_NORMS}",
    # For training from scratch: what is fitted before the first step, and what could tell samples apart.
    "fitted": r"(encoder|decoder)/(?!.*mlp).*",
    "modulations": r"backbone/.*/blocks_\d+/norm\d/kernel",
    "calendar": r"encoder/absolute_time_embed/.*",
    "area": r"encoder/scale_embed/.*",
    # Swift's.
    "blocks": r"blocks_\d+/(?!lora_).*",
    "position": r"pos_embed",
}
"""Regular expressions for parameters' whole paths, joined by `/`."""
_OPTIONAL = ("lora", "noise")
"""The groups that a model may be without."""

HIDDEN = (
    r"(?!.*lora_)(backbone/(?!time_mlp|.*/norm\d/).*/kernel|.*mlp\w*/fc\d/kernel"
    r"|blocks_\d+/(\w+/kernel|logit_scale))"
)
"""What Muon moves: Aurora's matrices but embeddings, heads and modulations, and all in Swift's blocks."""

NEW, BASE, NONE = "new", "base", "none"
"""What a run adds to its model; all the rest but the adapters; and no parameter."""


def selects(groups: Sequence[str], path: str) -> bool:
    """Whether a parameter is in any of these groups, each a name in `GROUPS` or a pattern like theirs."""
    return any(re.fullmatch(GROUPS.get(group, group), path) for group in groups)


def by_path(tree: Params) -> dict[str, Any]:
    return flatten_dict(tree, sep="/")


def count(tree: Params) -> int:
    """Of the numbers in a tree of arrays, or of their shapes."""
    return sum(leaf.size for leaf in by_path(tree).values())


def part(tree: Params, wanted: Callable[[str], object]) -> Params:
    """The tree with only the leaves whose paths are wanted."""
    return unflatten_dict({path: leaf for path, leaf in by_path(tree).items() if wanted(path)}, sep="/")


def overlaid(tree: Params, changes: Params) -> Params:
    """The tree with the leaves of a part of it replaced."""
    return unflatten_dict(by_path(tree) | by_path(changes), sep="/")


def with_groups(settings: Settings, old: Any, new: Any, renewed: Sequence[str] = ()) -> Settings:
    """Spell out the groups that depend on the run, and refuse a pattern that selects nothing.

    Args:
        old, new: the configurations of the model to start from, if any, and of the one to train.
        renewed: the paths that count as new although both have them.
    """
    paths = [*by_path(new.parameter_shapes())]
    before = by_path(old.parameter_shapes()) if old else paths
    added = [path for path in paths if path not in before or path in renewed]
    for name in "special", "freeze", "undecayed":
        groups = getattr(settings, name)
        spelled = [group for group in groups if group not in (NEW, BASE, NONE)]
        for pattern in (group for group in spelled if group not in _OPTIONAL):
            try:
                found = any(selects([pattern], path) for path in paths)
            except re.error:
                found = False
            if not found:
                named = [group for group in GROUPS if any(selects([group], path) for path in paths)]
                raise UserError(
                    f"{option(name)} {pattern} matches no parameter. Use {', '.join(named)}, {NEW}, {BASE}, "
                    f"or a regular expression for whole paths such as {paths[0]}."
                )
        if BASE in groups:
            others = [GROUPS["lora"], *(re.escape(path) for path in added if not selects(["lora"], path))]
            spelled.append(f"(?!({'|'.join(others)})$).*")
        if NEW in groups:
            spelled += [re.escape(path) for path in added if not selects(spelled, path)]
        settings = settings.replace(**{name: spelled})
    if all(selects(settings.freeze, path) for path in paths):
        raise UserError(
            "--freeze leaves no parameter to train. Add adapters with --lora 8, or name what to freeze, "
            "as in --freeze backbone."
        )
    return settings
