"""The Hydra configuration of a run by Swift's authors, to and from `SwiftConfig`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.checkpoints.swift_runs import field_name
from aurora_jax.errors import UserError
from aurora_jax.swift import SwiftConfig
from aurora_jax.swift.config import SOLAR

_CONSISTENCY = {"objective": "consistency", "sampler_steps": 1}
_DIFFUSION = {"objective": "trigflow", "sampler_steps": 20}
VARIANTS = {"swift": _CONSISTENCY, "swift-b": _CONSISTENCY, "swift-diffusion": _DIFFUSION}
"""How each is sampled. All have the default architecture."""
_LOSSES = {"SCMLoss": _CONSISTENCY, "CRPSLoss": _CONSISTENCY, "TrigFlowLoss": _DIFFUSION}

_NETWORK, _WRAPPER = "swift.models.swinv2.SwinV2", "swift.models.precond.PassPrecond"
_REQUIRED = {
    "model._target_": _NETWORK,
    "precond._target_": _WRAPPER,
    "precond.sigma_data": 1,
    "loss.sigma_data": 1,
    "data.dataset.residual": True,
}
_SIZES = {"dim": "embed_dim", "depth": "depth", "heads": "num_heads", "logvar": "learned_weighting"}
_OWN = "aurora_jax"
"""A section for what the authors' code does not know."""
_OWN_FIELDS = ("condition_dropout", "sampler_steps", "guidance", "timestep_hours")


@dataclasses.dataclass(frozen=True)
class Settings:
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Those of `SwiftConfig` that are stated."""
    root: str | None = None
    """The folder of the training data."""


def read_settings(path: Path) -> Settings:
    try:
        given = yaml.safe_load(path.read_bytes())
        if not isinstance(given, dict) or "model" not in given:
            raise ValueError("it has no section `model`")
        for key, value in _REQUIRED.items():
            if (stated := _at(given, key)) not in (None, value):
                raise UserError(
                    f"{path} sets {key} to {stated}, and only {value} is implemented, as in the published "
                    "models. Run this one with its authors' code."
                )
        root = _at(given, "data.dataset.root")
        return Settings(_fields(given, path), root if isinstance(root, str) else None)
    except UserError:
        raise
    except (yaml.YAMLError, RecursionError, ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is not the configuration of a Swift run ({' '.join(str(error).split())[:200]}). Pass "
            "the run's .hydra/config.yaml as --config."
        ) from None


def _at(settings: Any, key: str) -> Any:
    for part in key.split("."):
        settings = (settings or {}).get(part)
    return settings


def _fields(given: Mapping[str, Any], path: Path) -> dict[str, Any]:
    model, data = given["model"], _at(given, "data.dataset") or {}
    fields = {ours: model[theirs] for theirs, ours in _SIZES.items() if theirs in model}
    fields["time_scale"] = float(model.get("timestep_weight", 1))
    for name in {"patch_size", "window_size", "shift_size"} & model.keys():
        rows, columns = model[name] if isinstance(model[name], list) else [model[name]] * 2
        if name == "patch_size" and rows != columns:
            raise UserError(
                f"{path} has patches of {rows} × {columns}, and only square ones are implemented."
            )
        fields[name] = rows if name == "patch_size" else (rows, columns)
    if "intervals" in data:
        fields["step_hours"] = tuple(sorted(map(float, data["intervals"])))
    if "variables" in data:
        fields["channels"] = tuple(map(variables.parse_channel, data["variables"]))
        fields["forcings"] = tuple(_forcing(name, path) for name in data.get("forcings") or ())
        if Channel("sst") in fields["channels"] and _OWN not in given:
            raise UserError(
                f"{path} predicts sea_surface_temperature, which the authors' code zeroes in some steps. "
                "That is not implemented: run this model with their code."
            )
    if loss := _at(given, "loss._target_"):
        if loss.rpartition(".")[2] not in _LOSSES:
            raise UserError(f"{path} was trained with {loss}. Only {', '.join(_LOSSES)} have a sampler here.")
        fields |= _LOSSES[loss.rpartition(".")[2]]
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
        _OWN: {name: getattr(config, name) for name in _OWN_FIELDS},
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump(settings, sort_keys=False))
