"""Model folders. A converted model and a training run have the same layout:

    model.json                 format version, architecture, statistics, grid and origin
    static.npz                 the static fields that travel with the model
    checkpoints/STEP/state     the parameters, in Orbax; a run keeps more items beside them
    checkpoints/STEP/checksums one for each of those items: Orbax keeps none

Nothing in a folder is a pickle, so opening one that came from a stranger runs none of their code.
"""

import contextlib
import contextvars
import dataclasses
import inspect
import json
import logging
import os
import sys
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from aurora_jax import outputs
from aurora_jax.channels import Statistics
from aurora_jax.checkpoints import checksums
from aurora_jax.checkpoints.published import published_names
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.model import Config, Params
from aurora_jax.swift import SwiftConfig

FORMAT_VERSION = 1
DESCRIPTION = "model.json"
STATIC_FIELDS = "static.npz"
CHECKPOINTS = "checkpoints"
PARAMS = "state"
"""The parameters' item in a checkpoint. It is Orbax's default, so a plain `ocp.load` finds them."""
RAW = "raw"
"""Where the parameters are a moving average, as Swift's are: the item that training goes on from."""

ARCHITECTURES: dict[str, type[Config | SwiftConfig]] = {"aurora": Config, "swift": SwiftConfig}
AnyConfig = TypeVar("AnyConfig", Config, SwiftConfig)


@dataclasses.dataclass(frozen=True, eq=False)
class ModelDescription(Generic[AnyConfig]):
    """Everything that a forecast needs besides the parameters and the weather."""

    config: AnyConfig
    statistics: Statistics
    grid: Grid
    """The grid of the data that the model was trained on, before any row is cropped."""
    static_fields: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """[lat, lon] on `grid`, in physical units. Those that are absent must come with a forecast's input."""
    origin: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Where the parameters came from, as JSON values."""

    def __post_init__(self) -> None:
        for name, field in self.static_fields.items():
            if field.shape != self.grid.shape:
                raise UserError(f"The static field {name} has shape {field.shape}, but is for {self.grid}.")

    @property
    def architecture(self) -> str:
        return next(name for name, kind in ARCHITECTURES.items() if isinstance(self.config, kind))

    @property
    def leads(self) -> list[float] | None:
        """The hours that one prediction has learnt to reach. None is any, as for the published Aurora 1.5."""
        if isinstance(self.config, SwiftConfig):
            return [*self.config.step_hours]
        return self.origin.get("leads") if self.config.variable_lead_time else [self.config.timestep_hours]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class StoredModel(ModelDescription[AnyConfig]):
    """A model folder at one of its checkpoints. No parameter is read before `load_params`."""

    path: Path
    step: int

    @property
    def checkpoint(self) -> Path:
        return (self.path / CHECKPOINTS / str(self.step)).resolve()

    def has(self, item: str) -> bool:
        return (self.checkpoint / item).is_dir()

    def checksum(self) -> int | None:
        """What tells its parameters from others without reading them, if the checkpoint has it."""
        with reading(self.checkpoint):
            sums = checksums.stated(self.checkpoint, [PARAMS])
        return sums[PARAMS] if sums else None

    def load_params(self, shardings: Any = None, item: str = PARAMS) -> Params:
        """The tree of `config.parameter_shapes()`, as NumPy arrays.

        Given a `jax.sharding.Sharding`, or a tree of them, it is made of JAX arrays instead, and each
        process reads only its own shards.
        """
        from orbax.checkpoint import v1 as ocp  # Orbax takes seconds to import, and opening must be quick.

        shapes = self.config.parameter_shapes()
        if shardings is None:
            wanted = jax.tree.map(lambda leaf: np.broadcast_to(np.float32(0), leaf.shape), shapes)
        else:
            wanted = jax.tree.map(
                lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
                shapes,
                jax.tree.broadcast(shardings, shapes),
            )
        with reading(self.checkpoint):
            params = ocp.load_checkpointables(self.checkpoint, {item: wanted})[item]
            _check_shapes(params, self.config)
            checksums.verify(self.checkpoint, {item: params})
        return params


@contextlib.contextmanager
def reading(checkpoint: Path) -> Iterator[None]:
    """Whatever goes wrong with loading it becomes one line that names it and the fix."""
    try:
        with abandoned_work_silenced():
            yield
    except (MemoryError, jax.errors.JaxRuntimeError, TimeoutError):  # The last: another process has ended.
        raise
    except Exception as error:  # Orbax and TensorStore report damage under many types, some bare.
        warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # The reads that it gave up.
        raise damaged(checkpoint, _first_cause(error)) from error


def _first_cause(error: BaseException) -> str:
    if earlier := error.__cause__ or error.__context__:
        return _first_cause(earlier)
    return " ".join(str(error).split())[:200]


def damaged(checkpoint: Path, reason: str) -> UserError:
    fix = "Convert or copy the model again"
    if checkpoint.name != "0":
        fix = "Restore it from a copy, or delete it to go back to the one before"
    return UserError(
        f"The checkpoint {checkpoint} is damaged or gone, or its weights are not those of its {DESCRIPTION} "
        f"({reason}). {fix}."
    )


@contextlib.contextmanager
def abandoned_work_silenced() -> Iterator[None]:
    """Orbax gives up at the first read or write that fails, and each of the others then prints a traceback.

    They do so in their own time, so the filters are taken away only after a success.
    """
    report, loggers = sys.unraisablehook, [logging.getLogger(name) for name in ("asyncio", "absl")]

    def is_news(record: logging.LogRecord) -> bool:
        return not (record.exc_info or "was never retrieved" in record.getMessage())

    def hook(event: "sys.UnraisableHookArgs") -> None:
        if not (inspect.iscoroutine(event.object) or "loop is closed" in str(event.exc_value)):
            report(event)

    sys.unraisablehook = hook
    for logger in loggers:
        logger.addFilter(is_news)
    yield
    for logger in loggers:
        logger.removeFilter(is_news)
    sys.unraisablehook = report


def open_model(model: str | os.PathLike[str]) -> StoredModel:
    """Open a converted folder, a run at its latest complete checkpoint, or `RUN/checkpoints/STEP`.

    A published name, such as `v1.5-ens`, is downloaded and converted the first time, and cached.
    """
    path = Path(model).expanduser()
    if isinstance(model, str) and model.lower() in published_names() and not (path / DESCRIPTION).exists():
        from aurora_jax.checkpoints.converting import cached_conversion  # It writes with this module.

        path = cached_conversion(model.lower())
    if path.is_file() and path.name != DESCRIPTION:
        raise UserError(f"{path} is a file, not a model folder. Run: aurora-jax convert {path} MODEL")
    if not path.exists():
        names = ", ".join(published_names())
        raise UserError(f"There is no model {path}. Name a model's folder, or one of {names}.")

    step = None
    if path.is_file():
        path = path.parent
    elif path.resolve().parent.name == CHECKPOINTS and _is_step(path.resolve()):
        path, step = path.resolve().parents[1], int(path.resolve().name)
    description = read_description(path)
    step = latest_step(path) if step is None else step
    if step is None:
        raise UserError(f"{path} has no complete checkpoint. If it is a training run, wait for its first.")
    return StoredModel(**vars(description), path=path, step=step)


def latest_step(folder: Path) -> int | None:
    return max((int(path.name) for path in folder.glob(f"{CHECKPOINTS}/*") if _is_step(path)), default=None)


def _is_step(path: Path) -> bool:
    """Orbax writes under a longer name, and renames a checkpoint to its bare step once it is whole."""
    return path.name.isdecimal() and (path / PARAMS).is_dir()


def read_description(folder: Path) -> ModelDescription:
    if not (folder / DESCRIPTION).is_file():
        raise UserError(
            f"{folder} is not a finished model folder: it has no {DESCRIPTION}. "
            "Make one with aurora-jax convert, or name a training run's folder."
        )
    try:
        record = json.loads((folder / DESCRIPTION).read_bytes())
        version, architecture = record["format_version"], record.get("architecture", "aurora")
        if version <= FORMAT_VERSION and architecture in ARCHITECTURES:
            with np.load(folder / STATIC_FIELDS, allow_pickle=False) as static_fields:
                return ModelDescription(
                    ARCHITECTURES[architecture].from_dict(record["config"]),
                    {key: (float(pair[0]), float(pair[1])) for key, pair in record["statistics"].items()},
                    Grid.of(record["latitudes"], record["longitudes"]),
                    dict(static_fields),
                    record["origin"],
                )
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OSError,
        EOFError,
        zipfile.BadZipFile,
    ) as error:
        raise UserError(
            f"The {DESCRIPTION} or {STATIC_FIELDS} in {folder} is unreadable ({type(error).__name__}: "
            f"{error}). Convert or copy the model again."
        ) from error
    if version <= FORMAT_VERSION:
        raise UserError(
            f"This release lacks the architecture of {folder}, {architecture!r}. Upgrade aurora-jax."
        )
    raise UserError(
        f"{folder} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
        "Upgrade aurora-jax."
    )


def write_description(folder: Path, description: ModelDescription) -> None:
    """Write all but the checkpoints. Each file appears whole or not at all, and `model.json` comes last."""
    fields: dict[str, Any] = {k: np.asarray(v, np.float32) for k, v in description.static_fields.items()}
    with outputs.staged(folder / STATIC_FIELDS, overwrite=True) as partial, partial.open("wb") as file:
        np.savez(file, **fields)
    record = {
        "format_version": FORMAT_VERSION,
        "architecture": description.architecture,
        "origin": dict(description.origin),
        "config": dataclasses.asdict(description.config),
        "statistics": {key: list(map(float, pair)) for key, pair in description.statistics.items()},
        "latitudes": description.grid.latitudes,
        "longitudes": description.grid.longitudes,
    }
    with outputs.staged(folder / DESCRIPTION, overwrite=True) as partial:
        partial.write_text(json.dumps(record, indent=1) + "\n")


def save_model(
    path: str | os.PathLike[str], description: ModelDescription, params: Params, overwrite: bool = False
) -> StoredModel:
    """Write a model folder, from one process. `params` is the tree of `config.parameter_shapes()`."""
    _check_shapes(params, description.config)
    return save_in_parts(Path(path), description, [params], overwrite)


def save_in_parts(
    path: Path,
    description: ModelDescription,
    parts: Iterable[Params],
    overwrite: bool = False,
    raw: Iterable[Params] | None = None,
) -> StoredModel:
    """As `save_model`, from disjoint parts of the tree, of which only one need be in memory at a time."""
    check_replaceable(path, overwrite)
    with outputs.staged(path, overwrite) as partial:
        checkpoint = partial / CHECKPOINTS / "0"
        checkpoint.parent.mkdir(parents=True)
        sums = {PARAMS: _write_checkpoint(checkpoint, parts)}
        if raw is not None:
            sums[RAW] = _write_checkpoint(partial / RAW, raw)
        _write_checksums(partial / checksums.ITEM, sums)
        for item in {*sums, checksums.ITEM} - {PARAMS}:  # Orbax writes in parts only to its default item.
            (partial / item / PARAMS).rename(checkpoint / item)
            outputs.remove(partial / item)
        write_description(partial, description)
    return open_model(path)


def _write_checkpoint(checkpoint: Path, parts: Iterable[Params]) -> int:
    """Gives the parameters' checksum."""
    from orbax.checkpoint import v1 as ocp

    context = ocp.Context()
    context.array.saving.use_compression = False  # Trained weights barely compress.
    context.memory.deepcopy_host_arrays = False
    total = 0
    # Orbax is called from a thread, so that Ctrl-C lets it finish its part before the folder is cleared away.
    with context, abandoned_work_silenced(), ThreadPoolExecutor(1) as saving:
        for part in parts:
            part = jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), part)
            saved = saving.submit(contextvars.copy_context().run, ocp.partial.save, checkpoint, part)
            total += checksums.checksum(part)
            saved.result()
            del part
        saving.submit(contextvars.copy_context().run, ocp.partial.finalize, checkpoint).result()
    return total % 2**32


def _write_checksums(checkpoint: Path, sums: Mapping[str, int]) -> None:
    from orbax.checkpoint import v1 as ocp

    with abandoned_work_silenced(), ThreadPoolExecutor(1) as saving:
        saving.submit(ocp.save, checkpoint, sums).result()


def check_replaceable(path: Path, overwrite: bool) -> None:
    """`--overwrite` replaces a converted model, and never a run or a folder of something else."""
    outputs.check_free(path, overwrite)
    if path.is_file():
        raise UserError(f"{path} is a file, and a model is a folder. Choose another name.")
    own = (DESCRIPTION, STATIC_FIELDS, CHECKPOINTS, f"{CHECKPOINTS}/0", ".DS_Store")
    for inside in sorted([*path.glob("*"), *path.glob(f"{CHECKPOINTS}/*")]):
        if inside.relative_to(path).as_posix() not in own:
            raise UserError(
                f"Replacing {path} would delete {inside}, which is no part of a converted model. "
                "Choose another name, or remove the folder yourself."
            )


def _check_shapes(params: Params, config: Config | SwiftConfig) -> None:
    def shapes(tree: Params) -> dict[str, tuple[int, ...]]:
        leaves = jax.tree.leaves_with_path(tree)
        return {jax.tree_util.keystr(key, simple=True, separator="/"): leaf.shape for key, leaf in leaves}

    found, expected = shapes(params), shapes(config.parameter_shapes())
    for name in sorted(found.keys() | expected.keys()):
        if found.get(name) != expected.get(name):
            raise UserError(
                f"The parameter {name} is {found.get(name, 'missing')}, "
                f"where the configuration has {expected.get(name, 'none')}."
            )
