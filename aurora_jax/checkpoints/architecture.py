"""Working out a checkpoint's `Config` from its tensors, a variant and the user's arguments.

Tensors tell the sizes and, unless packed, the variables. Head counts, the window, levels and the handling of
lead times leave no trace in them, and come from the arguments or else the variant. A size is taken from the
majority of the tensors that show it, so that one misshapen tensor is blamed and not all the others.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from aurora_jax.checkpoints.state_dicts import SURFACE_EMBEDDING, is_packed, unpack
from aurora_jax.checkpoints.torch_files import Tensor
from aurora_jax.errors import UserError
from aurora_jax.model.config import INSOLATION, Config
from aurora_jax.model.variants import PRETRAINED, SMALL, V1_5, VARIANTS

MAX_HISTORY = 64

Tensors = Mapping[str, Tensor]

_HEAD_COUNTS = ("num_heads", "encoder_num_heads", "decoder_num_heads")
_VARIABLE_LISTS = ("surf_vars", "static_vars", "atmos_vars")
_EMBEDDINGS = r"encoder\.\w+_token_embeds\.weight.*"


def recognise_variant(tensors: Tensors, given: Mapping[str, Any]) -> str:
    """The variant that the checkpoint descends from, where its tensors leave no doubt."""
    surface = set(given.get("surf_vars") or _captures(tensors, r"decoder\.surf_heads\.([^.]+)\.\w+"))
    if is_packed(tensors) and not surface:
        for config in (V1_5, PRETRAINED):
            if _size(tensors, SURFACE_EMBEDDING, 1) == len(config.surf_vars + config.static_vars):
                surface = set(config.surf_vars)
    if _noise_tensors(tensors):
        return "v1.5-ens"
    if "use_updated_lead_time_embedding" in given:
        return "v1.5" if given["use_updated_lead_time_embedding"] else "pretrained"
    if INSOLATION in surface:
        return "v1.5"
    if surface & set(V1_5.surf_vars) == set(PRETRAINED.surf_vars):
        return "small" if _width(tensors) == SMALL.embed_dim else "pretrained"
    raise UserError(
        "The tensors do not show which of upstream's classes the checkpoint was trained with. "
        f"Pass --variant, one of {', '.join(VARIANTS)}."
    )


def infer_config(tensors: Tensors, variant: str, given: Mapping[str, Any]) -> tuple[Config, Tensors]:
    """The architecture, and the tensors with any packed ones split by variable."""
    base = VARIANTS[variant]
    tensors = unpack(tensors, *(given.get(name, getattr(base, name)) for name in _VARIABLE_LISTS))
    if (noise := _noise_tensors(tensors)) and not given.get("stochastic", base.stochastic):
        raise UserError(
            f"The checkpoint takes noise ({noise[0]}), which {variant} does not. Pass --variant v1.5-ens, "
            'and do not set "stochastic" to false.'
        )

    told = _sizes(tensors, base, given)
    for name, value in told.items():
        # As upstream does, a longer history is filled with zero weights.
        longer = name == "max_history_size" and value < given.get(name, 0) <= MAX_HISTORY
        if given.get(name, value) != value and not longer:
            raise UserError(f"--config sets {name} to {given[name]}, but the tensors have {value}.")
    fields = _variables(tensors, base) | told | dict(given)
    other = PRETRAINED if base.variable_lead_time else V1_5
    if "surf_vars" not in given and set(fields["surf_vars"]) == set(other.surf_vars):
        raise UserError(
            f"The checkpoint has the variables of {'v1.5' if other is V1_5 else 'pretrained'}, not those of "
            f"{variant}. Leave out --variant, or list surf_vars in --config if this is meant."
        )

    # With another width or number of scales, the variant's head counts would be a guess. Arguments that
    # state the width are the constructor's own, and there those left out do take the variant's values.
    width, scales = fields.get("embed_dim", base.embed_dim), len(fields.get("encoder_depths", ()))
    if (width != base.embed_dim and "embed_dim" not in given) or scales not in (0, len(base.encoder_depths)):
        needed = _HEAD_COUNTS[1:] if "embed_dim" in given or width == base.embed_dim else _HEAD_COUNTS
        if unknown := [name for name in needed if name not in given]:
            raise UserError(
                f"The checkpoint has width {width} and {scales} scales, unlike {variant}, and tensors do "
                f"not show head counts. Give {', '.join(unknown)} in --config, or pass the right --variant."
            )

    surface, atmospheric = fields["surf_vars"], fields["atmos_vars"]
    fields.setdefault("output_only_surf_vars", tuple(v for v in base.output_only_surf_vars if v in surface))
    scaled = tuple(v for v in surface if v.startswith("scaled_"))
    fields.setdefault("log_scaled_vars", scaled if base.log_scaled_vars else ())
    clipping = {
        row[0]: row for row in (*base.rollout_input_clipping, *given.get("rollout_input_clipping", ()))
    }
    fields["rollout_input_clipping"] = tuple(row for v, row in clipping.items() if v in surface + atmospheric)
    return base.replace(**fields), tensors


def _noise_tensors(tensors: Tensors) -> list[str]:
    return _captures(tensors, r"(backbone\.noise_mlp\.\d\.(?:weight|bias))")


def _variables(tensors: Tensors, base: Config) -> dict[str, Any]:
    """A surface field is static if no head predicts it."""
    embedded = _captures(tensors, re.escape(SURFACE_EMBEDDING) + r"s\.([^.]+)")
    predicted = _captures(tensors, r"decoder\.surf_heads\.([^.]+)\.(?:weight|bias)")
    surface = _in_order([*predicted, *(v for v in embedded if v in base.surf_vars)], base.surf_vars)
    static = _in_order([v for v in embedded if v not in surface], base.static_vars)
    atmospheric = _in_order(
        _captures(tensors, r"encoder\.atmos_token_embeds\.weights\.([^.]+)")
        + _captures(tensors, r"decoder\.atmos_heads\.([^.]+)\.(?:weight|bias)"),
        base.atmos_vars,
    )
    # A static field has a single tensor. If only such tensors are absent, they may well have been lost.
    if (surface, atmospheric) == (base.surf_vars, base.atmos_vars) and set(static) < set(base.static_vars):
        static = base.static_vars
    return dict(zip(_VARIABLE_LISTS, (surface, static, atmospheric), strict=True))


def _in_order(names: Sequence[str], usual: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*(name for name in usual if name in names), *names]))


def _sizes(tensors: Tensors, base: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every field of `Config` that the tensors' names and shapes decide."""
    latents = _size(tensors, r"encoder\.atmos_latents", 0)
    sizes: dict[str, Any] = {
        "embed_dim": _width(tensors),
        "patch_size": _size(tensors, _EMBEDDINGS, 3, 4),
        "max_history_size": _size(tensors, _EMBEDDINGS, 2),
        "latent_levels": latents and latents + 1,
        "enc_depth": len(_captures(tensors, r"encoder\.level_agg\.layers\.(\d+)\..*")),
        "dec_depth": len(_captures(tensors, r"decoder\.level_decoder\.layers\.(\d+)\..*")),
        "encoder_depths": _depths(tensors, "encoder"),
        "decoder_depths": _depths(tensors, "decoder"),
        "stabilise_level_agg": bool(_captures(tensors, r"(encoder\.level_agg\..*\.ln_[kq])\.\w+")),
    }
    if width := sizes["embed_dim"]:
        # Hidden widths are rounded down, so the widest layer pins a ratio best.
        last = len(_depths(tensors, "encoder")) - 1
        for name, inputs, layers in [
            ("mlp_ratio", width << max(last, 0), rf"backbone\.encoder_layers\.{last}\.blocks\.\d+\.mlp\.fc"),
            ("dec_mlp_ratio", 2 * width, r"decoder\.level_decoder\.layers\.\d+\.1\.net\."),
        ]:
            first = layers + ("1" if name == "mlp_ratio" else "0")
            votes = _lengths(tensors, first + r"\.\w+", 0) + _lengths(tensors, layers + r"2\.weight", 1)
            hidden, stated = _majority(votes), given.get(name, getattr(base, name))
            ratio = hidden / inputs
            ratio = ratio if int(inputs * ratio) == hidden else math.nextafter(ratio, math.inf)
            sizes[name] = stated if hidden <= inputs * stated < hidden + 1 else ratio
    return {name: value for name, value in sizes.items() if value}


def _width(tensors: Tensors) -> int:
    return _size(tensors, r"(encoder\.\w+_embed|backbone\.time_mlp\.\d)\.\w+", 0)


def _depths(tensors: Tensors, side: str) -> tuple[int, ...]:
    """The blocks at each scale, counted so that a stray or absurd index cannot enlarge the model."""
    blocks = Counter(
        found[1]
        for name in tensors
        if (found := re.match(rf"backbone\.{side}_layers\.(\d\.blocks\.\d+)\.", name))
    )
    depths = Counter(block[0] for block, count in blocks.items() if count >= 6)  # A block has 12 tensors.
    return tuple(depths[scale] for scale in sorted(depths))


def _captures(tensors: Tensors, pattern: str) -> list[str]:
    return list(dict.fromkeys(found[1] for found in map(re.compile(pattern).fullmatch, tensors) if found))


def _lengths(tensors: Tensors, pattern: str, *axes: int) -> list[int]:
    shapes = [tensors[name].shape for name in filter(re.compile(pattern).fullmatch, tensors)]
    return [shape[axis] for shape in shapes for axis in axes if axis < len(shape)]


def _majority(votes: Sequence[int]) -> int:
    return Counter(votes).most_common(1)[0][0] if votes else 0


def _size(tensors: Tensors, pattern: str, *axes: int) -> int:
    """The usual length of these axes among the tensors whose names match, or 0 if there are none."""
    return _majority(_lengths(tensors, pattern, *axes))
