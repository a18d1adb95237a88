"""From a stage and the user's options to every setting, and to the models that a run starts from."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from aurora_jax.checkpoints.folder import ModelDescription, latest_step, open_model
from aurora_jax.data.points import wraps
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.times import HOUR
from aurora_jax.training.aurora import family as aurora
from aurora_jax.training.design import Brief, Family
from aurora_jax.training.groups import BASE, NEW
from aurora_jax.training.settings import SIZES, Settings, applies, option
from aurora_jax.training.stages import STAGES, Stage
from aurora_jax.training.swift import family as swift

FAMILIES: dict[str, Family] = {"aurora": aurora, "swift": swift}

REHEARSAL = {"steps": 50, "warmup": 5, "batch": 4}
_REHEARSED_VARIABLES = ("msl", "t", "u", "v")
_NEW_RATE = 2e-4
"""What the paper's stages 1 and 2 give new parameters."""
_LONG_YEARS = 3
"""With less data than this, the date identifies a sample rather than a season."""


def default_folder(stage: Stage) -> Path:
    return Path("runs") / stage.name


def check_given(stage: Stage, given: Mapping[str, Any]) -> None:
    """Refuse a bad value before anything is read or downloaded."""
    known = {field.name for field in dataclasses.fields(Settings) if applies(field, stage.objective)}
    if unknown := [option(name) for name in given if name not in known]:
        raise UserError(f"{stage.name} has no {', '.join(unknown)}. Its --help lists the options.")
    if "rollout" in given and given.get("curriculum"):
        raise UserError("--curriculum is a series of values for --rollout. Give only one of them.")
    if stage.objective == "crps" and given.get("members") == 1:
        raise UserError("The CRPS needs at least two members: one would learn to ignore its noise.")
    if given.get("teacher") and given.get("variables"):
        raise UserError("A student has its teacher's fields. Leave out --variables.")
    Settings().replace(**given)


def starting_point(stage: Stage, given: Mapping[str, Any]) -> str | None:
    """`--from`, the teacher, or what the stage follows. None means from scratch, as rehearsals are."""
    if given.get("from_") or given.get("size"):
        return given.get("from_")
    if (folder := implied_run(stage, given)) is None:
        return given.get("teacher") or (stage.follows if given.get("data") else None)
    if not is_finished(folder):
        raise UserError(
            f"{stage.name} continues {stage.follows}, and {folder} is not a finished run on real data. "
            f"Name a model with --from, such as {published_start(stage)}, or train from scratch with --size."
        )
    return str(folder)


def implied_run(stage: Stage, given: Mapping[str, Any]) -> Path | None:
    """The folder of the stage before, if the command starts from it without naming it."""
    named = any(given.get(name) for name in ("from_", "size", "teacher"))
    if named or not given.get("data") or stage.follows not in STAGES:
        return None
    return default_folder(STAGES[stage.follows])


def is_finished(folder: Path) -> bool:
    """A rehearsal does not count."""
    origin = open_model(folder).origin if latest_step(folder) is not None else {}
    return not origin.get("simulated") and origin.get("steps") == (latest_step(folder) or -1)


def published_start(stage: Stage) -> str:
    """The published model that is like what the stage before this one gives."""
    return "swift-b" if stage.architecture == "swift" else "pretrained" if stage.adds_variables else "v1.5"


def make_brief(
    stage: Stage,
    given: Mapping[str, Any],
    start: ModelDescription | None,
    teacher: ModelDescription | None,
    groups: int,
    rehearsal: bool,
) -> Brief:
    for name, model in ("teacher", teacher), ("from_", start):
        if model and model.architecture != stage.architecture:
            others = [each.name for each in STAGES.values() if each.architecture == model.architecture]
            raise UserError(
                f"{option(name)} names a model of {model.architecture.title()}, and {stage.name} trains "
                f"{stage.architecture.title()}. Its stages are {', '.join(others)}."
            )
    if stage.objective == "consistency" and start and start.config.objective == "consistency":
        given = {"tangent_warmup": 0, **given}  # Its tangent has come in already.
    settings = choose_settings(stage, given, start.origin if start else None, groups, rehearsal)
    return Brief(stage, settings, start, teacher)


def choose_settings(
    stage: Stage, given: Mapping[str, Any], origin: Mapping[str, Any] | None, groups: int, rehearsal: bool
) -> Settings:
    """The paper's, then those for a model made from scratch, then a rehearsal's, then the user's.

    Args:
        origin: of the model to start from, if any.
        groups: the devices that a batch is spread over.
    """
    fresh, paper = origin is None, stage.settings
    size = given.get("size", "tiny" if rehearsal else "full") if origin is None else origin.get("size")
    steps = given.get("steps", REHEARSAL["steps"] if rehearsal else None)
    suited = FAMILIES[stage.architecture].suited_settings(size, stage, fresh, steps) if size in SIZES else {}
    defaults = suited | ({"size": size} if fresh else {"freeze": [BASE]} if given.get("lora") else {})
    if rehearsal:
        defaults |= REHEARSAL | {"validation_samples": 4 if stage.objective == "trigflow" else 32}
        defaults |= {"muon": False} if stage.architecture == "aurora" else {}
        defaults |= {"variables": _REHEARSED_VARIABLES} if fresh else {}
    settings = paper.replace(**defaults)
    settings = settings.replace(batch=settings.batch + -settings.batch % groups)
    if "samples" in given:
        settings = settings.replace(steps=None)
    if "rollout" in given:
        settings = settings.replace(curriculum=())
    if given.get("rollout", 1) > 1 and stage.architecture == "aurora":
        settings = settings.replace(leads=())
    for name in "special_rate", "muon_rate":
        if "rate" in given and (rate := getattr(settings, name)):
            settings = settings.replace(**{name: rate * abs(given["rate"]) / settings.rate})
    if not suited and not fresh and not given.keys() & {"special", "special_rate"}:
        settings = _with_rate_for_additions(settings, given)
    settings = settings.replace(**given)
    if not settings.special and "special_rate" not in given:
        settings = settings.replace(special_rate=None)
    if bool(settings.special) != (settings.special_rate is not None):
        raise UserError("This stage has no special rate. Give --special and --special-rate together.")
    if "muon_rate" in given and not settings.muon:
        raise UserError("--muon-rate is for Muon, which is off. Pass --muon too.")
    return _with_schedules(settings, stage, given)


def _with_rate_for_additions(settings: Settings, given: Mapping[str, Any]) -> Settings:
    """Adapters and new variables start from nothing, and would hardly move at a late stage's rate."""
    if given.get("lora") and "rate" in given:  # It can only be meant for them.
        return settings.replace(special=())
    if not (given.get("lora") or given.get("add_variables")) or settings.rate >= _NEW_RATE:
        return settings
    groups = dict.fromkeys([*settings.special, NEW, *["lora"] * bool(given.get("lora"))])
    return settings.replace(
        special=[*groups], special_rate=settings.special_rate or max(_NEW_RATE, given.get("rate", 0))
    )


def _with_schedules(settings: Settings, stage: Stage, given: Mapping[str, Any]) -> Settings:
    """What counts samples keeps its share of the run, so that a shorter one goes through the same course."""
    steps = settings.total_steps
    share, warmup = steps * settings.batch / stage.settings.samples, min(1000, steps // 10)
    if stage.warmup_share is not None:
        warmup = round(steps * stage.warmup_share)
    scaled = {
        name: max(round(value * share), 1)
        for name in ("ema_half_life", "tangent_warmup")
        if (value := getattr(settings, name)) and name not in given
    }
    return settings.replace(
        steps=steps,
        samples=steps * settings.batch,
        warmup=warmup if settings.warmup is None else settings.warmup,
        rollout=max(rollout for rollout, _ in settings.phases()),
        **scaled,
    )


def for_the_record(settings: Settings, given: Mapping[str, Any], train: np.ndarray, grid: Grid) -> Settings:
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
