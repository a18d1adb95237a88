"""From a PyTorch checkpoint to a model folder, a few tensors at a time."""

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from flax import traverse_util
from rich.progress import Progress

from aurora_jax import caches, console
from aurora_jax.checkpoints import folder, names, swift_converting
from aurora_jax.checkpoints.accounting import describe_faults, read_finite
from aurora_jax.checkpoints.architecture import infer_config, recognise_variant
from aurora_jax.checkpoints.arguments import Arguments, arguments_beside, read_arguments
from aurora_jax.checkpoints.published import PUBLISHED, REPOSITORY, SWIFT_REPOSITORY, published_names
from aurora_jax.checkpoints.state_dicts import find_state_dict
from aurora_jax.checkpoints.static_fields import read_static_fields
from aurora_jax.checkpoints.torch_files import Tensor, open_torch_file, row_major
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.model import VARIANTS, Config, Params, parameter_shapes
from aurora_jax.model.variants import GRID_SHAPES

PART_BYTES = 2**27
"""About how much is read before it is written out."""

PathLike = str | os.PathLike[str]
ParameterPath = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class TorchModel:
    """A PyTorch checkpoint whose every tensor is accounted for, and none of them read yet."""

    path: Path
    variant: str
    description: folder.ModelDescription
    tensors: Mapping[ParameterPath, Tensor]

    def read(self, parameter: ParameterPath) -> np.ndarray:
        """One parameter, in float32 and this project's layout."""
        array = read_finite(self.tensors[parameter], f"{names.torch_name(parameter)} in {self.path}")
        if array.ndim == 5:  # A patch embedding, [width, 1, history, patch, patch].
            missing_history = self.description.config.max_history_size - array.shape[2]
            array = np.pad(array, [(0, 0), (0, 0), (0, missing_history), (0, 0), (0, 0)])
        return row_major(names.from_torch(parameter, array))

    def load_params(self) -> Params:
        return traverse_util.unflatten_dict({parameter: self.read(parameter) for parameter in self.tensors})


def convert(
    source: PathLike,
    model: PathLike,
    *,
    variant: str | None = None,
    config: PathLike | None = None,
    static: PathLike | None = None,
    statistics: PathLike | None = None,
    entry: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> folder.StoredModel:
    """Convert a checkpoint, a Swift run or a published name into the folder `model`, as the command does."""
    path = Path(model).expanduser()
    folder.check_replaceable(path, overwrite)
    given: dict[str, Any] = {"variant": variant, "config": config, "static": static, "entry": entry}
    weights: TorchModel | swift_converting.SwiftWeights
    if swift_converting.is_swift(source, variant):
        swift = swift_converting.open_swift_model(source, statistics=statistics, **given)
        description, weights, raw = swift.description, swift.weights, swift.raw
    elif statistics is not None:
        raise UserError('--statistics is for Swift. Give Aurora\'s as "locations" and "scales" in --config.')
    else:
        found = open_torch_model(source, **given)
        description, weights, raw = found.description, found, None
    with console.progress_bar(disable=not progress) as bar:
        return folder.save_in_parts(
            path, description, _parts(weights, bar), overwrite, _parts(raw, bar) if raw else None
        )


def cached_conversion(name: str) -> Path:
    """The folder of a published model, converted if need be. Processes that ask together share the work."""
    repository = REPOSITORY if name in PUBLISHED else SWIFT_REPOSITORY
    revision = PUBLISHED[name].weights.revision[:12] if name in PUBLISHED else "main"
    path = caches.cache_folder("models") / f"{name}-{revision}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_name(f".{path.name}.waiting")):
            if not path.exists():
                console.say(f"First use of {name}: fetching it from {repository}, and converting to {path}.")
                convert(name, path, progress=True)
    return path


def open_torch_model(
    source: PathLike,
    *,
    variant: str | None = None,
    config: PathLike | None = None,
    static: PathLike | None = None,
    entry: str | None = None,
) -> TorchModel:
    """Work out what a checkpoint is, and refuse it unless its tensors are exactly that model's."""
    if variant is not None and (variant := variant.lower()) not in VARIANTS:
        raise UserError(f"There is no variant {variant}. Choose one of {', '.join(VARIANTS)}.")
    path = Path(source).expanduser()
    if config is None and arguments_beside(path).is_file():
        config = arguments_beside(path)
        console.say(f"Taking {config} as --config.")
    arguments = Arguments() if config is None else read_arguments(Path(config).expanduser())
    origin: dict[str, Any] = {"source": path.name}
    if isinstance(source, str) and not path.is_file() and (published := PUBLISHED.get(source.lower())):
        variant = variant or source.lower()
        static = static or published.static_fields.download()
        path = published.weights.download()
        origin = {"source": f"{REPOSITORY}/{path.name}", "revision": published.weights.revision}
    if not path.exists():
        raise UserError(
            f"There is no file {path}. Name a checkpoint, or one of {', '.join(published_names())}."
        )
    if "12h-pretrained" in path.name and "timestep_hours" not in arguments.fields:
        if variant not in (None, "12h"):
            raise UserError(
                f"{path} is named like the 12-hour model, whose tensors look like the 6-hour one's. "
                'Pass --variant 12h, or state the step in --config: {"timestep": "6h"}.'
            )
        variant = "12h"

    tensors: Mapping[str, Tensor] = find_state_dict(open_torch_file(path), entry)
    if all(".lora_" in name for name in tensors):
        raise UserError(
            f"{path} holds LoRA adapters alone. Load them into the model that they were trained on, with "
            "strict=False, and save its whole state_dict()."
        )
    variant = variant or recognise_variant(tensors, arguments.fields)
    architecture, tensors = infer_config(tensors, variant, arguments.fields)
    by_parameter = _account_for(tensors, architecture, f"{path} does not fit {variant}")

    fields: dict[str, np.ndarray] = {}
    grid = Grid.regular(*GRID_SHAPES[variant])
    if static is not None:
        fields, grid = read_static_fields(Path(static).expanduser(), architecture.static_vars)
        grid.cropped(architecture.patch_size)
        origin["static"] = Path(static).name
    statistics = arguments.statistics(architecture)
    description = folder.ModelDescription(
        architecture, statistics, grid, fields, origin | {"variant": variant}
    )
    return TorchModel(path, variant, description, by_parameter)


def _account_for(
    tensors: Mapping[str, Tensor], config: Config, complaint: str
) -> dict[ParameterPath, Tensor]:
    """Pair each parameter with its tensor. One message names those that are unknown, missing or misshapen."""
    shapes = traverse_util.flatten_dict(parameter_shapes(config))
    parameters = {names.torch_name(parameter): parameter for parameter in shapes}
    expected = {
        name: names.to_torch(parameter, np.broadcast_to(0, shapes[parameter].shape)).shape
        for name, parameter in parameters.items()
    }
    # Embeddings may all have a shorter history than the model, but not just some of them.
    histories = [
        t.shape[2] for name, t in tensors.items() if len(t.shape) == len(expected.get(name, ())) == 5
    ]
    history = min(max(histories, default=0), config.max_history_size) or config.max_history_size
    expected |= {
        name: (*shape[:2], history, *shape[3:]) for name, shape in expected.items() if len(shape) == 5
    }

    if report := describe_faults(tensors, expected):
        raise UserError(
            f"{complaint}. Tensors {report}. Check --variant, or give the arguments that the model was "
            "built with in --config."
        )
    return {parameter: tensors[name] for name, parameter in parameters.items()}


def _parts(model: TorchModel | swift_converting.SwiftWeights, bar: Progress) -> Iterator[Params]:
    sizes = {parameter: 4 * math.prod(tensor.shape) for parameter, tensor in model.tensors.items()}
    groups: dict[int, list[ParameterPath]] = {}
    total = 0
    for parameter, size in sizes.items():
        groups.setdefault(total // PART_BYTES, []).append(parameter)
        total += size
    task = bar.add_task("Converting (MB)", total=round(total / 1e6))
    for group in groups.values():
        yield traverse_util.unflatten_dict({parameter: model.read(parameter) for parameter in group})
        bar.advance(task, sum(sizes[parameter] for parameter in group) / 1e6)
    bar.update(task, completed=round(total / 1e6))
