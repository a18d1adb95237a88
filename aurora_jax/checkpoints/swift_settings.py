"""The Hydra configuration of a run by Swift's authors, or a short form of it, to and from `SwiftConfig`."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.checkpoints.state_dicts import listing
from aurora_jax.checkpoints.swift_runs import field_name
from aurora_jax.errors import UserError
from aurora_jax.swift import SwiftConfig
from aurora_jax.swift.config import SOLAR

_CONSISTENCY = {"objective": "consistency", "sampler_steps": 1}
_DIFFUSION = {"objective": "trigflow", "sampler_steps": 20}
VARIANTS = {"swift": _CONSISTENCY, "swift-b": _CONSISTENCY, "swift-diffusion": _DIFFUSION}
"""How each is sampled. All have the default architecture."""
_LOSSES = {"scm": _CONSISTENCY, "crps": _CONSISTENCY, "trigflow": _DIFFUSION}

_NETWORK, _WRAPPER = "swift.models.swinv2.SwinV2", "swift.models.precond.PassPrecond"
_REQUIRED = {
    "model._target_": _NETWORK,
    "precond._target_": _WRAPPER,
    "precond.sigma_data": 1,
    "loss.sigma_data": 1,
    "data.dataset.residual": True,
}
_SIZES = {"dim": "embed_dim", "depth": "depth", "heads": "num_heads", "logvar": "learned_weighting"}
_SHAPES = ("patch_size", "window_size", "shift_size")
_SECTIONS = {
    "model": (*_SHAPES, *_SIZES, "timestep_weight"),
    "dataset": ("variables", "forcings", "intervals", "root", "residual"),
}
UNTOLD = {"variables": "channels", **{name: name for name in _SHAPES}, "loss": "objective"}
"""The settings that leave no trace in the tensors, with their fields of `SwiftConfig`."""
EXAMPLE = (
    '{"variables": ["2m_temperature", "geopotential_500"], "forcings": ["land_sea_mask"], "patch_size": 2, '
    '"window_size": 16, "shift_size": 8, "loss": "scm"}'
)
_OWN = "aurora_jax"
"""A section for what the authors' code does not know."""
_OWN_FIELDS = ("condition_dropout", "sampler_steps", "guidance", "timestep_hours")


@dataclasses.dataclass(frozen=True)
class Settings:
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Those of `SwiftConfig` that are stated."""
    root: Path | None = None
    """The folder of the training data."""


def read_settings(path: Path) -> Settings:
    try:
        given = (json.loads if path.suffix.lower() == ".json" else yaml.safe_load)(path.read_bytes())
        if not isinstance(given, dict):
            raise ValueError("it holds no named settings")
        given = _in_sections(given, path)
        for key, value in _REQUIRED.items():
            if (stated := _at(given, key)) not in (None, value):
                raise UserError(
                    f"{path} sets {key} to {stated}, and only {value} is implemented, as in the published "
                    "models. Run this one with its authors' code."
                )
        root = _at(given, "data.dataset.root")
        return Settings(_fields(given, path), path.parent / Path(root).expanduser() if root else None)
    except UserError:
        raise
    except (yaml.YAMLError, RuntimeError, ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is not the configuration of a Swift run ({' '.join(str(error).split())[:200]}). Pass "
            f"the run's .hydra/config.yaml as --config, or a file such as {EXAMPLE}"
        ) from None


def _in_sections(given: dict[str, Any], path: Path) -> dict[str, Any]:
    """Hydra's layout, also of a file that names the same settings outside its sections."""
    loose = {
        section: {key: given[key] for key in keys if key in given} for section, keys in _SECTIONS.items()
    }
    known = [*_SECTIONS["model"], *_SECTIONS["dataset"], "loss"]
    if "model" not in given and (unknown := sorted(map(str, given.keys() - {*known, "data"}))):
        raise UserError(f"{path} sets {listing(unknown)}, but a Swift's settings are {', '.join(known)}.")
    loss = given.get("loss")
    return given | {
        "model": loose["model"] | given.get("model", {}),
        "data": {"dataset": loose["dataset"] | (_at(given, "data.dataset") or {})},
        "loss": {"_target_": loss} if isinstance(loss, str) else loss,
    }


def _at(settings: Any, key: str) -> Any:
    for part in key.split("."):
        settings = (settings or {}).get(part)
    return settings


def _fields(given: Mapping[str, Any], path: Path) -> dict[str, Any]:
    model, data = given["model"], _at(given, "data.dataset") or {}
    fields = {ours: model[theirs] for theirs, ours in _SIZES.items() if theirs in model}
    fields["time_scale"] = float(model.get("timestep_weight", 1))
    for name in model.keys() & _SHAPES:
        rows, columns = model[name] if isinstance(model[name], list) else [model[name]] * 2
        if name == "patch_size" and rows != columns:
            raise UserError(
                f"{path} has patches of {rows} × {columns}, and only square ones are implemented."
            )
        fields[name] = rows if name == "patch_size" else (rows, columns)
    if "intervals" in data:
        fields["step_hours"] = tuple(sorted(map(float, data["intervals"])))
    if "variables" in data:
        told = _at(given, f"{_OWN}.channels") or {}
        fields["channels"] = tuple(
            Channel(*told[name]) if name in told else variables.parse_channel(name)
            for name in data["variables"]
        )
        fields["forcings"] = tuple(_forcing(name, path) for name in data.get("forcings") or ())
        if Channel("sst") in fields["channels"] and _OWN not in given:
            raise UserError(
                f"{path} predicts sea_surface_temperature, which the authors' code zeroes in some steps. "
                "That is not implemented: run this model with their code."
            )
    if loss := _at(given, "loss._target_"):
        if (kind := loss.rpartition(".")[2].lower().removesuffix("loss")) not in _LOSSES:
            raise UserError(f"{path} was trained with {loss}. Only {', '.join(_LOSSES)} have a sampler here.")
        fields |= _LOSSES[kind]
    return fields | {name: value for name, value in given.get(_OWN, {}).items() if name in _OWN_FIELDS}


def _forcing(name: str, path: Path) -> str:
    known = variables.find(name)
    if known and known.kind != "static" and known.name != SOLAR:
        raise UserError(
            f"{path} has the forcing {name}, which a forecast cannot know. Only static fields and "
            "toa_incident_solar_radiation are implemented."
        )
    return variables.parse_channel(name).name


def is_exported(path: Path) -> bool:
    return path.is_file() and f"\n{_OWN}:".encode() in path.read_bytes()


def write_settings(path: Path, config: SwiftConfig, root: Path) -> None:
    """All that the authors' `swift.generate` reads."""
    loss = "TrigFlowLoss" if config.objective == "trigflow" else "SCMLoss"
    settings = {
        "model": {
            "_target_": _NETWORK,
            "window_size": list(config.window_size),
            "shift_size": list(config.shift_size),
            "patch_size": [config.patch_size] * 2,
            **{theirs: getattr(config, ours) for theirs, ours in _SIZES.items()},
            "timestep_weight": config.time_scale,
        },
        "precond": {"_target_": _WRAPPER, "sigma_min": 0, "sigma_data": 1.0, "auxiliary_dim": 1},
        "loss": {"_target_": f"swift.training.loss.{loss}", "sigma_data": 1.0},
        "data": {
            "data_workers": 0,
            "dataset": {
                "_target_": "swift.data.era5.ERA5Dataset",
                "root": str(root),
                "variables": [field_name(channel) for channel in config.channels],
                "forcings": [field_name(Channel(name)) for name in config.forcings],
                "intervals": [int(hours) if hours == int(hours) else hours for hours in config.step_hours],
                "residual": True,
            },
        },
        "seed": 0,
        "system": {"torch": {"backend": "ddp"}},
        _OWN: {
            **{name: getattr(config, name) for name in _OWN_FIELDS},
            # `dust_500` alone does not say whether it is a level.
            "channels": {
                field_name(c): list(c) for c in config.channels if variables.parse_channel(field_name(c)) != c
            },
        },
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump(settings, sort_keys=False))
