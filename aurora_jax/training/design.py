"""The model that a run trains: its architecture, grid, static fields and normalisation."""

import ast
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel, Statistics
from aurora_jax.checkpoints.folder import ModelDescription, StoredModel
from aurora_jax.data import Source
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.model import Params
from aurora_jax.times import HOUR
from aurora_jax.training import statistics
from aurora_jax.training.objective import Objective
from aurora_jax.training.samples import Sample, duration
from aurora_jax.training.settings import Settings, assignments
from aurora_jax.training.stages import Stage

Say = Callable[[str], None]
ENDLESS = 10**6
"""More steps than any forecast takes."""


class Brief(NamedTuple):
    """What a run's model is made from."""

    stage: Stage
    settings: Settings
    start: ModelDescription | None = None
    teacher: ModelDescription | None = None

    @property
    def pattern(self) -> ModelDescription | None:
        """The model whose fields, grid and statistics are kept."""
        return self.start or self.teacher


class Family(Protocol):
    """All that training does differently for Aurora and for Swift: a module in each one's folder."""

    def suited_settings(self, size: str, stage: Stage, fresh: bool, steps: int | None) -> dict[str, Any]:
        """What replaces the paper's settings, for a `fresh` model or one that a stage made from scratch."""

    def design(self, brief: Brief, source: Source, say: Say) -> tuple[Any, Grid]:
        """The configuration to train, and its grid."""

    def design_without_data(self, brief: Brief) -> tuple[Any, Grid]:
        """The same for a plan, with the paper's variables and grid unless the starting model has others."""

    def statistics_of(
        self, brief: Brief, config: Any, known: Statistics, grid: Grid, source: Source, times: np.ndarray
    ) -> Statistics:
        """All that the model needs, of which some are `known`. The rest are measured at the `times`."""

    def fixed_statistics(self, brief: Brief, config: Any) -> Statistics:
        """Those that are not to be measured even where the starting model lacks them."""

    def neutral_statistics(self, config: Any) -> Statistics:
        """Location 0 and scale 1 under every key that the model needs."""

    def leads(self, settings: Settings, config: Any) -> list[float]:
        """The lead times to draw from, in hours."""

    def first_parameters(
        self, model: Any, examples: Callable[[], list[Sample]], settings: Settings
    ) -> Params:
        """For training from scratch."""

    def grow(self, params: Params, old: Any, new: Any, statistics: Statistics, seed: int) -> Params:
        """Parameters for `new` that forecast as `params` did."""

    def renewed(self, old: Any, new: Any) -> list[str]:
        """The paths of the parameters that `grow` starts afresh, although both models have them."""

    def loss_weights(
        self, model: Any, examples: Callable[[], list[Sample]], settings: Settings
    ) -> tuple[float, ...]:
        """One for each channel that is scored."""

    def objective(self, model: Any, brief: Brief, weights: tuple[float, ...] | None) -> Objective: ...


def chosen_channels(source: Source, settings: Settings) -> list[Channel]:
    """For `--size`: all the data's fields that vary in time, or those of `--variables`."""
    channels = list(source.channels)
    if settings.variables:
        named = named_channels([*settings.variables, *settings.add_variables], source)
        channels = [channel for channel in channels if channel in named]
    if not channels:
        raise UserError(f"No field to train on varies in time. Check {source.name} and --variables.")
    return channels


def named_channels(typed: Sequence[str], source: Source) -> list[Channel]:
    """Among the data's fields, static ones included."""
    available = [*source.channels, *map(Channel, source.statics)]
    return variables.select_channels(typed, available) if typed else []


def architecture_changes(settings: Settings, known: Collection[str]) -> dict[str, Any]:
    changes = {}
    for name, text in assignments(settings.architecture, "architecture").items():
        if name not in known:
            raise UserError(f"--architecture cannot set {name}. It takes {', '.join(known)}.")
        try:
            changes[name] = ast.literal_eval(text.capitalize())
        except (ValueError, SyntaxError):
            raise UserError(
                f"--architecture {name}={text} is not a number, or numbers with commas."
            ) from None
    return changes


def changed(config: Any, changes: Mapping[str, Any]) -> Any:
    try:
        return config.from_dict(dataclasses.asdict(config) | dict(changes))
    except TypeError as error:
        raise UserError(f"--architecture has a value of the wrong kind ({error}).") from None


def covering_patch(grid: Grid, sizes: Sequence[int]) -> int:
    """The first of these sizes whose patches cover the grid, but for one row."""
    rows, columns = grid.shape
    return next((n for n in sizes if rows >= n and rows % n <= 1 and columns % n == 0), 1)


def timestep_hours(times: np.ndarray) -> float:
    """6 h if the data's usual spacing allows it, or else that spacing."""
    gaps, counts = np.unique(np.diff(times) / HOUR, return_counts=True)
    usual = float(gaps[counts.argmax()]) if len(gaps) else 6
    return usual if duration(6) % duration(usual) else 6


def training_grid(pattern: ModelDescription | None, source: Source, settings: Settings) -> Grid:
    """The data's, unless it is to be regridded to the model's."""
    if pattern is None:
        return source.grid
    return pattern.grid if settings.regrid else shared_grid(pattern, source) or source.grid


def shared_grid(start: ModelDescription, source: Source) -> Grid | None:
    """The model's grid or the data's, whichever lacks the southernmost row, if that is all they differ by."""
    rows = start.grid.cropped(start.config.patch_size).shape[0]
    ours, theirs = (Grid(grid.latitudes[:rows], grid.longitudes) for grid in (start.grid, source.grid))
    if source.grid.shape[0] > rows + 1 or not ours.matches(theirs):
        return None
    return min(start.grid, source.grid, key=lambda grid: grid.shape)


def describe(
    family: Family, brief: Brief, config: Any, grid: Grid, source: Source, times: np.ndarray
) -> ModelDescription:
    """Gather the static fields and the statistics. What the starting model has, it keeps."""
    pattern, settings = brief.pattern, brief.settings
    known, held = dict(family.fixed_statistics(brief, config)), {}
    if pattern:
        own = family.neutral_statistics(pattern.config)
        known |= {key: pair for key, pair in pattern.statistics.items() if key in own}
        if settings.regrid or shared_grid(pattern, source):
            held = {name: field[: grid.shape[0]] for name, field in pattern.static_fields.items()}
    fields = {}
    for name in config.static_vars:
        if name in held:
            fields[name] = held[name]
        elif (mask := variables.split_mask(name)) and mask[0] in held:
            fields[name] = (np.rint(held[mask[0]]) == mask[1]).astype(np.float32)
        elif not settings.data:  # The simulated planet is the same everywhere.
            fields[name] = np.full(grid.shape, known[name][0], np.float32)
    if wanted := [name for name in config.static_vars if name not in fields]:
        fields |= dict(zip(wanted, source.read_static(wanted, grid=grid), strict=True))

    known |= statistics.of_static_fields({name: field for name, field in fields.items() if name not in known})
    return ModelDescription(
        config, family.statistics_of(brief, config, known, grid, source, times), grid, fields
    )


def lineage(name: str | None, model: StoredModel) -> dict[str, Any]:
    """How a run's origin records a model that it was made from."""
    return {"model": name, "step": model.step, "origin": dict(model.origin)}
