"""From a stage and the user's options to all that a run needs: settings, model, samples and weights."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.checkpoints.folder import ModelDescription, StoredModel, latest_step, open_model
from aurora_jax.data import Source, open_sources
from aurora_jax.data.points import wraps
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.model import VARIANTS, Aurora, Config, Params
from aurora_jax.times import HOUR, parse_period
from aurora_jax.training import design, growing, periods, scratch, simulation, sizes, statistics
from aurora_jax.training.design import Say
from aurora_jax.training.groups import with_groups
from aurora_jax.training.optimiser import Optimiser
from aurora_jax.training.samples import Frames, Sample, Samples
from aurora_jax.training.settings import Settings
from aurora_jax.training.stages import STAGES, Stage

REHEARSAL = {"steps": 50, "warmup": 5, "batch": 4, "validation_samples": 32, "muon": False}
_REHEARSED_VARIABLES = ("msl", "t", "u", "v")
_LONG_YEARS = 3
"""With less data than this, the date identifies a sample rather than a season."""


def default_folder(stage: Stage) -> Path:
    return Path("runs") / stage.name


def starting_point(stage: Stage, given: Mapping[str, Any]) -> str | None:
    """`--from`, or what the stage follows. None means from scratch, which a rehearsal is by default."""
    if given.get("from_") or given.get("size") or not given.get("data"):
        return given.get("from_")
    if stage.follows not in STAGES:
        return stage.follows
    folder = default_folder(STAGES[stage.follows])
    origin = open_model(folder).origin if latest_step(folder) is not None else {}
    if origin.get("simulated") or origin.get("steps") != (latest_step(folder) or -1):
        raise UserError(
            f"{stage.name} continues {stage.follows}, and {folder} is not a finished run on real data. "
            "Name a model with --from, such as v1.5, or train from scratch with --size."
        )
    return str(folder)


def choose_settings(
    stage: Stage, given: Mapping[str, Any], origin: Mapping[str, Any] | None, groups: int, rehearsal: bool
) -> Settings:
    """The paper's, then those for a model made from scratch, then a rehearsal's, then the user's.

    Args:
        origin: of the model to start from, if any.
        groups: the devices that a batch is spread over.
    """
    size = given.get("size", "tiny") if origin is None else origin.get("size")
    steps = given.get("steps", REHEARSAL["steps"] if rehearsal else None)
    defaults = sizes.suited_settings(size, stage, origin is None, steps) if size in sizes.SIZES else {}
    if rehearsal:
        defaults |= REHEARSAL | ({"size": size, "variables": _REHEARSED_VARIABLES} if origin is None else {})
    settings = stage.settings.replace(**defaults)
    settings = settings.replace(batch=settings.batch + -settings.batch % groups)
    if "samples" in given:
        settings = settings.replace(steps=None)
    if given.get("rollout", 1) > 1:
        settings = settings.replace(leads=())
    if "rate" in given and settings.special_rate:
        settings = settings.replace(special_rate=settings.special_rate * abs(given["rate"]) / settings.rate)
    settings = settings.replace(**given)
    if not settings.special and "special_rate" not in given:
        settings = settings.replace(special_rate=None)
    if bool(settings.special) != (settings.special_rate is not None):
        raise UserError("This stage has no special rate. Give --special and --special-rate together.")
    steps = settings.total_steps
    warmup = min(1000, steps // 10) if settings.warmup is None else settings.warmup
    return settings.replace(steps=steps, samples=steps * settings.batch, warmup=warmup)


def optimiser_for(settings: Settings) -> Optimiser:
    return Optimiser(**{field.name: getattr(settings, field.name) for field in dataclasses.fields(Optimiser)})


@dataclasses.dataclass
class Data:
    """A run's sources, opened."""

    source: Source
    analyses: list[Source]
    """Each source by itself, in a stage whose times are those of the first."""
    simulated: bool

    @classmethod
    def open(cls, stage: Stage, settings: Settings, config: Config | None) -> "Data":
        if not settings.data:
            levels = config.levels if config and config.atmos_vars else simulation.LEVELS
            return cls(open_sources(simulation.simulated_file(levels), regrid=settings.regrid), [], True)
        if not stage.on_analyses:
            return cls(open_sources(settings.data, regrid=settings.regrid), [], False)
        parts = [open_sources(name) for name in settings.data]
        return cls(open_sources(parts, regrid=settings.regrid), parts, False)

    def absent(self, config: Config) -> list[Channel]:
        """The inputs that a rehearsal does without. Real data must have them all."""
        return [c for c in config.inputs if self.simulated and not len(self.source.times_of([c]))]

    def times(self, config: Config) -> np.ndarray:
        absent = self.absent(config)
        inputs = [channel for channel in config.inputs if channel not in absent]
        self.source.check([c for c in inputs if not len(self.source.times_of([c]))], self.source.times[:1])
        return periods.usable_times(self.source, self.analyses, inputs)


@dataclasses.dataclass
class Recipe:
    """A run whose every choice is made."""

    stage: Stage
    settings: Settings
    description: ModelDescription
    data: Data
    start: StoredModel | None = None
    stored_weights: tuple[float, ...] | None = None
    """The loss's, when the run resumes."""

    def __post_init__(self) -> None:
        d, settings = self.description, self.settings
        self.model = Aurora(d.config, d.grid, d.statistics)
        self._frames = Frames(self.data.source, self.model, self.data.absent(d.config))
        self.times = periods.split(self.data.times(d.config), settings)
        favoured = {*settings.favoured_leads, *[d.config.timestep_hours] * bool(settings.favoured_leads)}
        leads = {lead: settings.favour if lead in favoured else 1 for lead in _leads(settings, d.config)}
        self.training = Samples(self._frames, self.times.train, settings.rollout, leads)
        self.validation = Samples(self._frames, self.times.validate, settings.rollout)
        self._plain = Samples(self._frames, self.times.train, 1)
        for samples in self._plain, self.training:
            samples.require_some(f"--train {settings.train}", self.times.train)
        self.validation.require_some(f"--validate {settings.validate}", self.times.validate)

    @functools.cached_property
    def channel_weights(self) -> tuple[float, ...]:
        if self.stored_weights is not None:
            return self.stored_weights
        return statistics.loss_weights(
            self.model, self.settings, self._examples if self.settings.balance else []
        )

    @functools.cached_property
    def _examples(self) -> list[Sample]:
        return statistics.examples(self._plain)

    def first_parameters(self, shardings: Any = None) -> Params:
        """On the host, or with `shardings` if the starting model's are used as they are."""
        config, seed = self.model.config, self.settings.seed
        if self.start is None:
            return scratch.first_parameters(self.model, self._examples, seed)
        if self.start.config.replace(drop_path=config.drop_path) == config:
            return self.start.load_params(shardings)
        known = {**self.start.statistics, **self.description.statistics}
        return growing.grow(self.start.load_params(), self.start.config, config, known, seed)

    def remarks(self) -> list[str]:
        """What the data cannot supply."""
        source, config, lines = self.data.source, self.model.config, list(self.data.source.notes)
        if left := [lead for lead in self.settings.leads if lead not in self.training.leads]:
            lines.append(
                f"The data's times cannot supply leads of {_listed(left)} h, so those are left out. "
                f"Training uses {_listed(self.training.leads)} h."
            )
        if absent := self.data.absent(config):
            lines.append(
                f"The simulation lacks {variables.describe_channels(absent)}: they stay at their mean."
            )
        unread = [channel for channel in config.outputs if channel not in config.inputs]
        if unseen := [channel for channel in unread if not len(source.times_of([channel]))]:
            lines.append(f"The data lacks {variables.describe_channels(unseen)}, which the loss leaves out.")
        return lines


def new_recipe(stage: Stage, given: Mapping[str, Any], groups: int, say: Say) -> Recipe:
    """Make every choice. `given` has the user's settings, and `groups` is the mesh's D × F."""
    Settings().replace(**given)  # A bad value is refused before anything is downloaded.
    name = starting_point(stage, given)
    start = open_model(name) if name else None
    given = {**given, "from_": name}
    settings = choose_settings(stage, given, start.origin if start else None, groups, not given.get("data"))
    data = Data.open(stage, settings, start.config if start else None)
    config = architecture(stage, settings, start, data, say)
    times = data.times(config)
    span = (config.max_history_size - 1 + settings.rollout) * config.timestep_hours
    settings = periods.with_periods(settings, stage, times, span * HOUR)
    train = periods.split(times, settings).train
    if not len(train):
        raise UserError(
            f"--validate {settings.validate} leaves nothing of --train {settings.train}. Narrow it."
        )
    grid = design.training_grid(start, data.source, settings)
    settings = with_groups(
        _for_the_record(settings, given, train, grid), start.config if start else None, config
    )
    description = design.describe(config, grid, start, data.source, train, settings)
    read = [name for name in config.static_vars if name in data.source.statics]
    ends = train[np.linspace(0, len(train) - 1, 8).astype(int), None]
    origin = {
        "stage": stage.name,
        "steps": settings.steps,
        "size": start.origin.get("size") if start else settings.size,
        "simulated": data.simulated or bool(start and start.origin.get("simulated")),
        "from": start and {"model": name, "step": start.step, "origin": dict(start.origin)},
        "train": str(parse_period(str(settings.train))),
        "fields": data.source.origins(config.outputs, ends, statics=read),
    }
    if start and start.origin.get("variant") in VARIANTS:
        origin["variant"] = start.origin["variant"]
    return Recipe(stage, settings, dataclasses.replace(description, origin=origin), data, start)


def _for_the_record(settings: Settings, given: Mapping[str, Any], train: np.ndarray, grid: Grid) -> Settings:
    """A long record needs no guard against memorising, and only a grid that circles the globe can turn."""
    long = np.ptp(train) >= _LONG_YEARS * 365 * 24 * HOUR
    if given.get("turn") and not wraps(grid):
        raise UserError(f"--turn needs longitudes all round the globe, and the data is on {grid}.")
    if "turn" not in given and (long or not wraps(grid)):
        settings = settings.replace(turn=0.0)
    if "spread_weight" not in given and long:
        settings = settings.replace(spread_weight=1.0)
    if "freeze" not in given and long:
        settings = settings.replace(freeze=[group for group in settings.freeze if group != "calendar"])
    return settings


def architecture(
    stage: Stage, settings: Settings, start: ModelDescription | None, data: Data, say: Say
) -> Config:
    if start is None:
        return design.new_architecture(data.source, settings)
    return design.grown_architecture(start, data.source, stage, settings, say)


def _leads(settings: Settings, config: Config) -> list[float]:
    """A stage's range of leads always reaches the model's own step, which may be longer than the paper's."""
    reach = [config.timestep_hours] * (
        not settings.leads or config.timestep_hours > max(settings.leads) >= 12
    )
    return [*settings.leads, *reach]


def _listed(numbers: Any) -> str:
    return ", ".join(f"{number:g}" for number in numbers)
