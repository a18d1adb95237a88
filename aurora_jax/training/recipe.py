"""From a stage and the user's options to all that a run needs: settings, model, samples and weights."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import grain
import numpy as np

from aurora_jax import mesh, variables
from aurora_jax.channels import Channel
from aurora_jax.checkpoints.folder import PARAMS, RAW, ModelDescription, StoredModel, open_model
from aurora_jax.data import Source, open_sources
from aurora_jax.errors import UserError
from aurora_jax.model import VARIANTS, Params
from aurora_jax.times import HOUR, describe_times, format_hours, parse_period
from aurora_jax.training import defaults, design, periods, simulation, statistics
from aurora_jax.training.defaults import FAMILIES
from aurora_jax.training.design import Brief, Say
from aurora_jax.training.groups import with_groups
from aurora_jax.training.optimiser import Optimiser
from aurora_jax.training.samples import Frames, Sample, Samples
from aurora_jax.training.settings import Settings
from aurora_jax.training.stages import Stage
from aurora_jax.training.step import TrainState, TrainStep
from aurora_jax.training.swift.objectives import Taught

_MOST_VALIDATION_STEPS = 4
"""For a curriculum, whose longest rollout a short validation period would not hold."""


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
    def open(cls, stage: Stage, settings: Settings, config: Any) -> "Data":
        if not settings.data:
            levels = [*dict.fromkeys(c.level for c in config.outputs if c.level)] if config else []
            return cls(
                open_sources(simulation.simulated_file(levels or simulation.LEVELS), regrid=settings.regrid),
                [],
                True,
            )
        if not stage.on_analyses:
            return cls(open_sources(settings.data, regrid=settings.regrid), [], False)
        parts = [open_sources(name) for name in settings.data]
        return cls(open_sources(parts, regrid=settings.regrid), parts, False)

    def absent(self, config: Any) -> list[Channel]:
        """The inputs that a rehearsal does without. Real data must have them all."""
        return [c for c in config.inputs if self.simulated and not len(self.source.times_of([c]))]

    def times(self, config: Any) -> np.ndarray:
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
    teacher: StoredModel | None = None
    stored_weights: tuple[float, ...] | None = None
    """The loss's, when the run resumes."""

    def __post_init__(self) -> None:
        d, settings = self.description, self.settings
        self.family, self.brief = (
            FAMILIES[d.architecture],
            Brief(self.stage, settings, self.start, self.teacher),
        )
        self.model = d.config.model(d.grid, d.statistics).for_steps(settings.rollout)
        frames = Frames(self.data.source, self.model, self.data.absent(d.config))
        self.times = periods.split(self.data.times(d.config), settings)
        favoured = {*settings.favoured_leads, *[d.config.timestep_hours] * bool(settings.favoured_leads)}
        leads = {n: settings.favour if n in favoured else 1 for n in self.family.leads(settings, d.config)}
        self._phases = {
            steps: Samples(frames, self.times.train, steps, leads) for steps, _ in settings.phases()
        }
        self.training = self._phases[settings.rollout]
        self.validation = Samples(frames, self.times.validate, _validation_steps(settings))
        self._plain = Samples(frames, self.times.train, 1)
        self._plain.require_some(f"--train {settings.train}", self.times.train)
        if settings.rollout == 1 and not len(self.training.starts):
            raise UserError(
                f"The data has {describe_times(self.times.train)}, which cannot supply --leads "
                f"{format_hours(leads)}. Choose others."
            )
        self.training.require_some(f"--train {settings.train}", self.times.train)
        self.validation.require_some(f"--validate {settings.validate}", self.times.validate)

    def samples(self) -> grain.MapDataset:
        """All the run's samples, in order."""
        s = self.settings
        drawn = {steps: each.shuffled(s.seed, s.turn, s.batch) for steps, each in self._phases.items()}
        return grain.MapDataset.range(s.samples).map(lambda n: drawn[s.rollout_at(n // s.batch)][n])

    @functools.cached_property
    def channel_weights(self) -> tuple[float, ...]:
        return self.stored_weights or self.family.loss_weights(
            self.model, lambda: self._examples, self.settings
        )

    @functools.cached_property
    def _examples(self) -> list[Sample]:
        return statistics.examples(self._plain)

    @property
    def samples_before(self) -> int:
        """Those of earlier stages. A model that does not say counts as long trained."""
        return self.description.origin.get("examples", 10**9) - self.settings.samples

    def first_state(self, step: TrainStep) -> TrainState:
        """A run that keeps an average goes on from the raw parameters of a model that has both."""
        shardings = step.shardings.params
        goes_on = self.start and self.start.has(RAW) and self.settings.ema_half_life
        return step.start(
            self.first_parameters(shardings), self.first_parameters(shardings, RAW) if goes_on else None
        )

    def first_parameters(self, shardings: Any = None, item: str = PARAMS) -> Params:
        """On the host, or with `shardings` if the starting model's are used as they are."""
        config, start = self.model.config, self.start
        if start is None:
            return self.family.first_parameters(self.model, lambda: self._examples, self.settings)
        same = start.config.parameter_shapes() == config.parameter_shapes()
        if same and not self.family.renewed(start.config, config):
            return start.load_params(shardings, item)
        known = {**start.statistics, **self.description.statistics}
        return self.family.grow(
            start.load_params(None, item), start.config, config, known, self.settings.seed
        )

    def constants(self, step: TrainStep) -> Any:
        """What every step needs besides its samples, on the mesh."""
        constants = step.place_constants(self.model.constants(self.description.static_fields))
        if self.teacher is None:
            return constants
        shardings = mesh.parameter_shardings(self.teacher.config.parameter_shapes(), step.mesh)
        return Taught(constants.static, self.teacher.load_params(shardings))

    def remarks(self) -> list[str]:
        """What the data cannot supply."""
        source, config, lines = self.data.source, self.model.config, list(self.data.source.notes)
        if left := [lead for lead in self.settings.leads if lead not in self.training.leads]:
            lines.append(
                f"The data's times cannot supply leads of {format_hours(left)}, so those are left out. "
                f"Training uses {format_hours(self.training.leads)}."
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
    defaults.check_given(stage, given)
    name = defaults.starting_point(stage, given)
    start, teacher = (open_model(each) if each else None for each in (name, given.get("teacher")))
    given, family = {**given, "from_": name}, FAMILIES[stage.architecture]
    brief = defaults.make_brief(stage, given, start, teacher, groups, not given.get("data"))
    data = Data.open(stage, brief.settings, brief.pattern and brief.pattern.config)
    config, grid = family.design(brief, data.source, say)
    times = data.times(config)
    history = len(config.model(grid, family.neutral_statistics(config)).history)
    span = (history - 1 + _validation_steps(brief.settings)) * config.timestep_hours
    settings = periods.with_periods(brief.settings, stage, times, span * HOUR)
    train = periods.split(times, settings).train
    if not len(train):
        fix = "Narrow it" if "validate" in given else f"It must hold a sample of {span:g} h: add data"
        raise UserError(f"--validate {settings.validate} leaves nothing of --train {settings.train}. {fix}.")
    brief = spelled_out(
        brief._replace(settings=defaults.for_the_record(settings, given, train, grid)), config
    )
    settings, description = brief.settings, design.describe(family, brief, config, grid, data.source, train)
    read = [name for name in config.static_vars if name in data.source.statics]
    ends = train[np.linspace(0, len(train) - 1, 8).astype(int), None]
    origin = {
        "stage": stage.name,
        "steps": settings.steps,
        "size": start.origin.get("size") if start else settings.size,
        "simulated": data.simulated or any(each.origin.get("simulated") for each in (start, teacher) if each),
        "from": start and design.lineage(name, start),
        "train": str(parse_period(str(settings.train))),
        "fields": data.source.origins(config.outputs, ends, statics=read),
    }
    if start is None or "examples" in start.origin:  # Of all the stages so far.
        origin["examples"] = settings.samples + (start.origin["examples"] if start else 0)
    if teacher:
        origin["teacher"] = design.lineage(settings.teacher, teacher) | {"checksum": teacher.checksum()}
    if start and start.origin.get("variant") in VARIANTS:
        origin["variant"] = start.origin["variant"]
    if brief.pattern and "regrid" in brief.pattern.origin:
        origin["regrid"] = brief.pattern.origin["regrid"]
    recipe = Recipe(stage, settings, description, data, start, teacher)
    if (earlier := start.leads if start else []) is not None:
        origin["leads"] = sorted({*earlier, *recipe.training.leads.tolist()})
    recipe.description = dataclasses.replace(description, origin=origin)
    return recipe


def spelled_out(brief: Brief, config: Any) -> Brief:
    """With the groups of parameters that depend on what the run adds to its model."""
    old = brief.start.config if brief.start else None
    renewed = FAMILIES[brief.stage.architecture].renewed(old, config) if old else []
    return brief._replace(settings=with_groups(brief.settings, old, config, renewed))


def _validation_steps(settings: Settings) -> int:
    return min(settings.rollout, _MOST_VALIDATION_STEPS) if settings.curriculum else settings.rollout
