"""What a checkpoint by Swift's authors is, worked out from its tensors and the files around it."""

import dataclasses
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax import traverse_util

from aurora_jax import console
from aurora_jax.checkpoints import swift_names, swift_runs, swift_settings
from aurora_jax.checkpoints.accounting import describe_faults, read_finite
from aurora_jax.checkpoints.folder import ModelDescription
from aurora_jax.checkpoints.published import SWIFT_CHECKPOINTS
from aurora_jax.checkpoints.state_dicts import find_models, find_state_dict
from aurora_jax.checkpoints.static_fields import read_static_fields
from aurora_jax.checkpoints.swift_names import SWIFT
from aurora_jax.checkpoints.torch_files import Tensor, open_torch_file, row_major
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.swift import SwiftConfig
from aurora_jax.swift.config import SOLAR
from aurora_jax.swift.parameters import Params

PathLike = str | os.PathLike[str]
ParameterPath = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class SwiftWeights:
    """One state dict whose every tensor is accounted for, and none of them read yet."""

    path: Path
    config: SwiftConfig
    tensors: Mapping[ParameterPath, Tensor]
    north_first: bool
    """Whether it was trained on rows in the other order than the authors' own."""

    def read(self, parameter: ParameterPath) -> np.ndarray:
        """One parameter, in float32 and this project's layout."""
        array = read_finite(self.tensors[parameter], f"{swift_names.torch_name(parameter)} in {self.path}")
        array = swift_names.from_torch(parameter, array, self.config)
        return row_major(
            swift_names.turned_over(parameter, array, self.config) if self.north_first else array
        )

    def load_params(self) -> Params:
        return traverse_util.unflatten_dict({parameter: self.read(parameter) for parameter in self.tensors})


@dataclasses.dataclass(frozen=True)
class SwiftModel:
    description: ModelDescription[SwiftConfig]
    weights: SwiftWeights
    raw: SwiftWeights | None
    """The weights of which the others are the moving average. Fine-tuning starts from them."""


def is_swift(source: PathLike, variant: str | None) -> bool:
    path = Path(source).expanduser()
    if _is_published(source) or path.is_dir() or (variant or "").lower() in swift_settings.VARIANTS:
        return True
    return path.is_file() and any(find_models(open_torch_file(path), SWIFT))


def _is_published(source: PathLike) -> bool:
    """A folder by that name may well be the authors' code, or an earlier conversion."""
    if not (isinstance(source, str) and source.lower() in SWIFT_CHECKPOINTS):
        return False
    return not (Path(source).is_file() or (Path(source) / swift_runs.CONFIGURATION).exists())


def open_swift_model(
    source: PathLike,
    *,
    variant: str | None = None,
    config: PathLike | None = None,
    statistics: PathLike | None = None,
    static: PathLike | None = None,
    entry: str | None = None,
) -> SwiftModel:
    """`source` is a checkpoint, a run's folder or a published name. The arguments are those of `convert`."""
    if variant is not None and (variant := variant.lower()) not in swift_settings.VARIANTS:
        raise UserError(f"{source} is a Swift, so --variant is one of {', '.join(swift_settings.VARIANTS)}.")
    if _is_published(source):
        run = swift_runs.download_run(str(source).lower())
    else:
        run = swift_runs.find_run(Path(source).expanduser())
    file = open_torch_file(run.checkpoint)
    entries = dict(find_models(file, SWIFT))
    averaged = entry is None and "ema" in entries
    tensors = find_state_dict(file, "ema" if averaged else entry, SWIFT)

    described = swift_runs.find_configuration(Path(config).expanduser() if config else run.folder)
    if config and not described:
        raise UserError(f"There is no configuration at {config}. Check the name given to --config.")
    settings = swift_settings.read_settings(described) if described else swift_settings.Settings()
    fields = {**_sizes(tensors), **settings.fields, **swift_settings.VARIANTS.get(variant or "", {})}
    _check_told(run.checkpoint, tensors, fields, variant)
    if statistics:
        data = swift_runs.named_data(Path(statistics).expanduser())
    else:
        data = run.data(settings.root, described)
        if data != run.folder and not _is_published(source):
            console.say(f"Taking {data} as --statistics.")
    steps = swift_runs.steps_in(data, fields.get("step_hours", SwiftConfig.step_hours))
    names = fields.get("forcings", SwiftConfig.forcings)
    static_fields, grid, north_first = _world(
        data, static, [name for name in names if name != SOLAR], _global_shape(tensors, fields)
    )
    architecture = SwiftConfig(**{"timestep_hours": steps[0], **fields, "grid_shape": grid.shape})
    if north_first:
        rows, columns = architecture.shift_size
        architecture = architecture.replace(shift_size=(-rows % architecture.window_size[0], columns))

    # The authors' data are ERA5 averaged over each cell.
    origin = {**run.origin, "entry": "ema" if averaged else entry, "regrid": "conservative"}
    weights = _account_for(run.checkpoint, tensors, architecture, north_first)
    raw = None
    if averaged and "net" in entries:
        raw = _account_for(run.checkpoint, find_state_dict(file, "net", SWIFT), architecture, north_first)
    table = swift_runs.read_statistics(data, architecture)
    return SwiftModel(ModelDescription(architecture, table, grid, static_fields, origin), weights, raw)


def _check_told(
    path: Path, tensors: Mapping[str, Tensor], fields: Mapping[str, Any], variant: str | None
) -> None:
    """A guessed window would fit every tensor and forecast nonsense, so only --variant stands in for one."""
    ends = "model.patch_embed.emb.weight", "model.head.head.0.weight", "model.pos_embed"
    published = swift_names.torch_shapes(SwiftConfig())
    like_published = all(name in tensors and tensors[name].shape == published[name] for name in ends)
    untold = [key for key, field in swift_settings.UNTOLD.items() if field not in fields]
    if untold and not (variant and like_published):
        raise UserError(
            f"The tensors in {path} do not tell its {', '.join(untold)}. Pass the run's .hydra/config.yaml "
            f"as --config, or a file such as {swift_settings.EXAMPLE}. The loss is scm, crps or trigflow. "
            + (
                f"For the published architecture, --variant will do: {', '.join(swift_settings.VARIANTS)}."
                if like_published
                else "They are not of the published size, so --variant is not enough."
            )
        )


def _sizes(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """What the tensors tell. If they are misshapen, the defaults stand, and the accounting says so."""
    sizes: dict[str, Any] = {"learned_weighting": "model.logvar_embed.weight" in tensors}
    sizes["depth"] = max(sum(name.endswith(".to_qkv.weight") for name in tensors), 1)
    first = "model.transformer.layers.0"
    for field, name, axis in (
        ("embed_dim", "model.latent_embed.l1.weight", 0),
        ("num_heads", f"{first}.0.scale", 1),
        ("mlp_dim", f"{first}.1.w2.weight", 1),
    ):
        if name in tensors and axis < len(tensors[name].shape):
            sizes[field] = tensors[name].shape[axis]
    return sizes


def _global_shape(tensors: Mapping[str, Tensor], fields: Mapping[str, Any]) -> tuple[int, int]:
    """That of a grid twice as wide as it is high, with as many patches as the position table has rows."""
    table = tensors.get("model.pos_embed")
    rows = math.isqrt(math.prod(table.shape[:-1]) // 2) if table else 0
    rows = rows * fields.get("patch_size", SwiftConfig.patch_size) or SwiftConfig.grid_shape[0]
    return rows, 2 * rows


def _world(
    data: Path, static: PathLike | None, names: list[str], shape: tuple[int, int]
) -> tuple[dict[str, np.ndarray], Grid, bool]:
    """The static fields, north first; their grid; and whether the model was trained north first."""
    from aurora_jax.data.points import between_poles  # A converted model loads without the weather libraries.
    from aurora_jax.data.step_files import StepFiles

    given = Path(static).expanduser() if static else next(data.glob("static.npz"), None)
    state = given if given and given.suffix.lower() == ".h5" else swift_runs.find_state(data)
    coordinates, north_first = swift_runs.read_coordinates(data), False
    if state:  # lat.npy is sorted, so only a state's land tells the order of the rows.
        points = StepFiles([state], str(state)).points
        coordinates, north_first = (points.lat, points.lon), bool(points.lat[0] > points.lat[-1])
    grid = Grid.of(np.sort(coordinates[0])[::-1], coordinates[1]) if coordinates else between_poles(*shape)
    if not (names and (given := given or state)):
        return {}, grid, north_first
    fields, own = read_static_fields(given, names)
    if not (own.matches(grid) or (own.shape == grid.shape and not coordinates)):
        raise UserError(
            f"{given} is on {own}, but the weights are tied to {grid}. Leave out --static: forecasts then "
            "regrid the static fields of their input."
        )
    return fields, own, north_first


def _account_for(
    path: Path, tensors: Mapping[str, Tensor], config: SwiftConfig, north_first: bool
) -> SwiftWeights:
    if report := describe_faults(tensors, swift_names.torch_shapes(config)):
        raise UserError(
            f"{path} does not fit its configuration and a grid of {config.grid_shape[0]} × "
            f"{config.grid_shape[1]}. Tensors {report}. Check that --config and --statistics are this run's."
        )
    parameters = traverse_util.flatten_dict(config.parameter_shapes())
    by_parameter = {parameter: tensors[swift_names.torch_name(parameter)] for parameter in parameters}
    return SwiftWeights(path, config, by_parameter, north_first)
