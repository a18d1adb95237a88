"""A run's folder. It is a model folder from its first checkpoint on, and also holds:

run.json                  format version, the options that were given, and every setting
checkpoints/STEP/moments  the optimiser's, beside the parameters
checkpoints/STEP/raw      the parameters themselves, where `state` has their moving average
metrics.jsonl, tensorboard/, loss.png
"""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from aurora_jax import mesh, outputs
from aurora_jax.checkpoints import checksums
from aurora_jax.checkpoints import folder as models
from aurora_jax.errors import UserError
from aurora_jax.training.groups import by_path, part
from aurora_jax.training.log import LOG_FILES
from aurora_jax.training.optimiser import Moments
from aurora_jax.training.recipe import Data, Recipe
from aurora_jax.training.settings import MODELS, Settings, option
from aurora_jax.training.stages import Stage
from aurora_jax.training.step import TrainState, TrainStep

FORMAT_VERSION = 2
"""Version 1 spelled `freeze` as `frozen`, and kept both moments of every parameter."""
RECORD = "run.json"
MOMENTS = "moments"


@dataclasses.dataclass(frozen=True)
class Record:
    """What `run.json` holds."""

    stage: str
    given: dict[str, Any]
    settings: Settings
    channel_weights: tuple[float, ...]
    starts_checksum: int


def check_usable(folder: Path) -> None:
    """A run may go where there is nothing, or another run."""
    if folder.exists() and not (folder / RECORD).is_file():
        own = (".", RECORD)
        if not folder.is_dir() or any(not path.name.startswith(own) for path in folder.iterdir()):
            raise UserError(f"{folder} already exists and is not a training run. Choose another --out.")


def read_record(folder: Path) -> Record | None:
    """None if no run has begun there."""
    if not (folder / RECORD).exists():
        return None
    try:
        stored = json.loads((folder / RECORD).read_bytes())
        if (version := stored["format_version"]) <= FORMAT_VERSION:
            for values in (stored["given"], stored["settings"]) if version == 1 else ():
                values |= {"freeze": values.pop("frozen")} if "frozen" in values else {}
            settings, weights = Settings().replace(**stored["settings"]), tuple(stored["channel_weights"])
            return Record(stored["stage"], stored["given"], settings, weights, stored["starts_checksum"])
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"{folder / RECORD} is unreadable ({error}). Restore it, or choose another --out: "
            f"--from {folder} goes on from any weights that are there, and --overwrite deletes them."
        ) from None
    raise UserError(
        f"{folder} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
        "Upgrade aurora-jax."
    )


def steps_done(folder: Path) -> int:
    """Those of the latest checkpoint. A damaged one is never passed over, since the run would replace it."""
    done = models.latest_step(folder) or 0
    for path in folder.glob(f"{models.CHECKPOINTS}/*"):
        if path.name.isdecimal() and int(path.name) > done:
            raise models.damaged(path, "it has no weights")
    return done


def check_same(folder: Path, record: Record, stage: Stage, given: Mapping[str, Any]) -> None:
    """Only the same command resumes a run. Spelling out a setting that it has anyway is no change."""
    given, settled = _as_json(given), _as_json(dataclasses.asdict(record.settings))

    def shown(value: Any) -> str:
        return " ".join(map(str, value)) or "empty" if isinstance(value, list) else str(value)

    changes = [f"it is of {record.stage}"] * (record.stage != stage.name)
    for name in sorted(given.keys() | record.given.keys()):
        before = record.given.get(name, settled[name])
        if name == "data" and not before:
            changes.append("it is a rehearsal")
        elif name not in given:
            changes.append(f"it was given {option(name)} {shown(before)}")
        elif _spelled_alike(name, given[name]) != _spelled_alike(name, before):
            changes.append(f"its {option(name)} is {shown(before)}, not {shown(given[name])}")
    if changes:
        raise UserError(
            f"{folder} holds another run: {'; '.join(changes)}. Repeat its command to resume it, choose "
            f"another --out (with --from {folder} to train it further), or pass --overwrite to delete it."
        )


def _spelled_alike(name: str, value: Any) -> Any:
    """A model's name is left as it was typed if it was implied, or if the model has since been deleted."""
    return Path(value).expanduser().resolve() if name in MODELS and value else value


def resumed_recipe(folder: Path, record: Record, stage: Stage) -> Recipe:
    description = models.read_description(folder)
    data = Data.open(stage, record.settings, description.config)
    taught = description.origin.get("teacher")
    teacher = _teacher(taught) if taught else None
    recipe = Recipe(stage, record.settings, description, data, None, teacher, record.channel_weights)
    if _checksum(recipe) != record.starts_checksum:
        raise UserError(
            f"The data's times have changed since {folder} began, so it cannot go on as it would have. "
            f"Restore the data, or start a new run with --from {folder} and another --out."
        )
    return recipe


def _teacher(lineage: Mapping[str, Any]) -> models.StoredModel:
    """At the checkpoint that the run began with, though it may have gone on since."""
    teacher = dataclasses.replace(models.open_model(lineage["model"]), step=lineage["step"])
    if not teacher.has(models.PARAMS):
        raise UserError(
            f"The teacher's checkpoint {teacher.checkpoint} is gone. Restore it to resume this run."
        )
    if lineage.get("checksum") not in (None, teacher.checksum()):
        raise UserError(
            f"The teacher's checkpoint {teacher.checkpoint} has other weights than when this run began. "
            "Restore it, or pass --overwrite to start again under the new teacher."
        )
    return teacher


def begin(folder: Path, recipe: Recipe, given: Mapping[str, Any]) -> None:
    """Clear away any earlier run, and write all that comes before the first checkpoint."""
    discarded = folder / f".{models.CHECKPOINTS}.discarded"
    outputs.remove(discarded)
    if (folder / models.CHECKPOINTS).exists():  # In one move, so that a kill leaves no half of the old run.
        (folder / models.CHECKPOINTS).rename(discarded)
    for path in discarded, *(folder / name for name in LOG_FILES):
        outputs.remove(path)
    record = Record(
        recipe.stage.name, dict(given), recipe.settings, recipe.channel_weights, _checksum(recipe)
    )
    with outputs.staged(folder / RECORD, overwrite=True) as partial:
        partial.write_text(
            json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(record)}, indent=1)
        )
    models.write_description(folder, recipe.description)


def _checksum(recipe: Recipe) -> int:
    return zlib.crc32(recipe.training.starts.astype("<i8").tobytes())


def _as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(dict(values)))


def _items(state: TrainState) -> dict[str, Any]:
    moments = {"first": state.optimiser.first, "second": state.optimiser.second}
    raw = {models.RAW: state.params} if state.average else {}
    return {models.PARAMS: state.for_forecasts, MOMENTS: moments, **raw}


class Checkpoints:
    """Saves in the background. A checkpoint gets its name only once it is whole."""

    def __init__(self, folder: Path, keep: int):
        self._folder, context = folder, ocp.Context()
        context.array.saving.use_compression = False  # Trained weights barely compress.
        context.array.saving.use_replica_parallel = False  # It would cut small arrays into tiny files.
        self._checkpointer = ocp.training.Checkpointer(
            (folder / models.CHECKPOINTS).resolve(),
            context=context,
            preservation_policy=ocp.training.preservation_policies.LatestN(keep),
            cleanup_tmp_directories=True,
            lightweight_initialize=True,
        )

    def save(self, step: int, state: TrainState) -> None:
        items = _items(state)
        items[checksums.ITEM] = {name: checksums.checksum(tree) for name, tree in items.items()}
        self._checkpointer.save_checkpointables_async(step, items, force=True)

    def load(self, step: int, train_step: TrainStep) -> TrainState:
        """Straight onto the step's mesh, whichever mesh saved it."""
        wanted, context = train_step.abstract_state(), ocp.Context()
        context.pytree.loading.partial_load = True
        path = self._folder / models.CHECKPOINTS / str(step)
        with models.reading(path):
            with context:
                items = ocp.load_checkpointables(path.resolve(), _items(wanted))
            checksums.verify(path, items)
        count = mesh.place_whole(
            np.array(step, np.int32), jax.NamedSharding(train_step.mesh, mesh.REPLICATED)
        )
        average = part(items[models.PARAMS], by_path(wanted.average).__contains__) if wanted.average else None
        return TrainState(
            items.get(models.RAW, items[models.PARAMS]), Moments(count, **items[MOMENTS]), average
        )

    def close(self) -> None:
        """Wait for the last save, and raise what went wrong with it."""
        self._checkpointer.close()
