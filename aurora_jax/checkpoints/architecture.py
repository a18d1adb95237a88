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

from aurora_jax.checkpoints.layouts import SURFACE_EMBEDDING, is_extended, is_packed, modernised
from aurora_jax.checkpoints.torch_files import Tensor
from aurora_jax.errors import UserError
from aurora_jax.model.config import CALENDAR, INSOLATION, Config
from aurora_jax.model.variants import HIGHRES, PRETRAINED, SMALL, V1_5, VARIANTS

MAX_HISTORY = 64

Tensors = Mapping[str, Tensor]

_HEAD_COUNTS = ("num_heads", "encoder_num_heads", "decoder_num_heads")
_VARIABLE_LISTS = ("surf_vars", "static_vars", "atmos_vars")
_EMBEDDINGS = r"encoder\.\w+_token_embeds\.weight.*"
_ADAPTERS = r"backbone\..*\.attn\.lora_(?:qkv|proj)\.loras\.(\d+)\.lora_"
_LEVEL = r"(?:\.layers\.[\d_]+)?"


def recognise_variant(tensors: Tensors, given: Mapping[str, Any]) -> str:
    """The variant that the checkpoint descends from, where its tensors leave no doubt."""
    surface = set(given.get("surf_vars") or _captures(tensors, r"decoder\.surf_heads\.([^.]+)\.\w+"))
    if is_packed(tensors) and not surface:
        for config in (V1_5, PRETRAINED):
            if _size(tensors, SURFACE_EMBEDDING, 1) == len(config.surf_vars + config.static_vars):
                surface = set(config.surf_vars)
    if is_extended(tensors) or _captures(tensors, r"(surf|atmos)_feature_combiner\..*"):
        return "air-pollution"
    if "swh_density" in _captures(tensors, r"decoder\.surf_heads\.([^.]+)\.\w+"):
        return "wave"
    if _noise_tensors(tensors):
        return "v1.5-ens"
    updated = given.get("use_updated_lead_time_embedding")
    if updated or (updated is None and INSOLATION in surface):
        return "v1.5"
    if updated is not None or surface & set(V1_5.surf_vars) == set(PRETRAINED.surf_vars):
        if _width(tensors) == SMALL.embed_dim and updated is None:
            return "small"
        if _size(tensors, _EMBEDDINGS, 3, 4) == HIGHRES.patch_size:
            return "highres"
        return "finetuned" if _captures(tensors, _ADAPTERS + "[AB]") else "pretrained"
    raise UserError(
        "The tensors do not show which of upstream's classes the checkpoint was trained with. "
        f"Pass --variant, one of {', '.join(VARIANTS)}."
    )


def infer_config(tensors: Tensors, variant: str, given: Mapping[str, Any]) -> tuple[Config, Tensors]:
    """The architecture, and the tensors in upstream's present layout."""
    base = VARIANTS[variant]
    # The air-pollution and wave models kept their weather's packed tensors as they were.
    inherited = variant in ("air-pollution", "wave")
    packed = vars(PRETRAINED) if inherited else vars(base) | dict(given)
    tensors = modernised(tensors, *(packed[name] for name in _VARIABLE_LISTS))
    if given.get("use_lora") is False:  # Upstream's way to run a fine-tuned model without its adapters.
        tensors = {name: tensor for name, tensor in tensors.items() if not re.match(_ADAPTERS, name)}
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
    fields = _variables(tensors, base) | _options(tensors, base) | told | dict(given)
    alike = [name for name, other in VARIANTS.items() if set(other.surf_vars) == set(fields["surf_vars"])]
    if "surf_vars" not in given and alike and variant not in alike:
        raise UserError(
            f"The checkpoint has the variables of {alike[0]}, not those of {variant}. "
            "Leave out --variant, or list surf_vars in --config if this is meant."
        )
    if fields["separate_perceiver"] is None:
        raise UserError(
            "The checkpoint has a second decoder of levels, and tensors do not show which variables use it. "
            "Give separate_perceiver in --config."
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
    for name in ("density_channel_surf_vars", "angle_surf_vars"):
        fields[name] = tuple(v for v in fields[name] if v in surface)
    changing = set(surface + atmospheric) & set(fields["modulation_heads"])
    fields.setdefault("predict_difference", tuple(p for p in base.predict_difference if p[0] in changing))
    fields.setdefault("cap_so2", base.cap_so2 and fields["use_lora"])
    fields.setdefault("simulate_indexing_bug", base.simulate_indexing_bug and fields["atmos_static_vars"])
    return base.replace(**fields), tensors


def _noise_tensors(tensors: Tensors) -> list[str]:
    return _captures(tensors, r"(backbone\.noise_mlp\.\d\.(?:weight|bias))")


def _variables(tensors: Tensors, base: Config) -> dict[str, Any]:
    """A surface field is static if no head predicts it."""
    embedded = _captures(tensors, re.escape(SURFACE_EMBEDDING) + r"s\.([^.]+)")
    parts = _heads(tensors, "surf")[0] + [v for v in embedded if v in base.network_surf_vars]
    densities = [v.removesuffix("_density") for v in parts if v.endswith("_density")]
    angles = [v.removesuffix("_sin") for v in parts if v.endswith("_sin") and f"{v[:-4]}_cos" in parts]
    if not set(densities) & set(VARIANTS["wave"].surf_vars):  # Elsewhere these are names like any other.
        densities, angles = [], []
    densities = [v for v in densities if v in parts + angles]
    whole = {f"{v}_density": v for v in densities} | {f"{v}_{f}": v for v in angles for f in ("sin", "cos")}
    surface = _in_order([whole.get(v, v) for v in parts], base.surf_vars)
    static = _in_order([v for v in embedded if v not in (*parts, *CALENDAR)], base.static_vars)
    aloft = _captures(tensors, rf"encoder\.atmos_token_embeds{_LEVEL}\.weights\.([^.]+)")
    repeated = [f"static_{v}" for v in (*static, *base.static_vars, *CALENDAR)]
    atmospheric = _in_order(
        [v for v in aloft if v not in repeated] + _heads(tensors, "atmos")[0], base.atmos_vars
    )
    # A static field has a single tensor. If only such tensors are absent, they may well have been lost.
    if (surface, atmospheric) == (base.surf_vars, base.atmos_vars) and set(static) < set(base.static_vars):
        static = base.static_vars
    return dict(zip(_VARIABLE_LISTS, (surface, static, atmospheric), strict=True)) | {
        "density_channel_surf_vars": _in_order(densities, base.surf_vars),
        "angle_surf_vars": _in_order(angles, base.surf_vars),
        "dynamic_vars": bool(set(embedded) & set(CALENDAR)),
        "atmos_static_vars": bool(set(aloft) & set(repeated)),
    }


def _heads(tensors: Tensors, kind: str) -> tuple[list[str], list[str]]:
    """The fields that have a head, and those of them that also have a modulation head."""
    names = _captures(tensors, rf"decoder\.{kind}_heads\.([^.]+){_LEVEL}\.(?:weight|bias)")
    modulated = [name for name in names if f"{name}_mod" in names]
    return [name for name in names if not (name.endswith("_mod") and name[:-4] in modulated)], modulated


def _options(tensors: Tensors, base: Config) -> dict[str, Any]:
    """The optional layers that are there. If the user says otherwise, their tensors will be named."""
    adapters = len(_captures(tensors, _ADAPTERS + "[AB]"))
    levels = _captures(tensors, r"encoder\.atmos_token_embeds\.layers\.(\d{1,4}(?:_\d{1,3})?)\..*")
    modulated = _heads(tensors, "surf")[1] + _heads(tensors, "atmos")[1]
    second_decoder = _captures(tensors, r"decoder\.(level_decoder_alternate)\..*")
    options: dict[str, Any] = {
        "use_lora": adapters > 0,
        "lora_r": _size(tensors, _ADAPTERS + "A", 0) or base.lora_r,
        "level_condition": tuple(sorted(float(v.replace("_", ".")) if "_" in v else int(v) for v in levels)),
        "separate_perceiver": (base.separate_perceiver or None) if second_decoder else (),
        "modulation_heads": _in_order(modulated, base.modulation_heads),
    }
    if adapters > 1:
        options |= {"lora_mode": "all", "lora_steps": adapters}
    if options["level_condition"] and not set(base.levels) <= set(options["level_condition"]):
        options["levels"] = options["level_condition"]
    positive = {
        f"positive_{kind}_vars": _captures(tensors, rf"{kind}_feature_combiner\.([^.]+)\.\w+")
        for kind in ("surf", "atmos")
    }
    if any(positive.values()):
        options |= {name: _in_order(found, getattr(base, name)) for name, found in positive.items()}
        options["feature_combiners"] = True
    return options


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
