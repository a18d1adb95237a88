"""Every setting that changes what a run computes. Each is an option of the stages' commands."""

import dataclasses
import itertools
import math
from typing import Any, Self

from aurora_jax.errors import UserError

SIZES = ("tiny", "small", "full")
MODELS = ("from_", "teacher")
"""The settings that name a model."""

# The objectives of the stages that a setting is for.
_AURORA, _SWIFT, _ROLLOUTS = ("aurora",), ("trigflow", "consistency", "crps"), ("aurora", "crps")


def _setting(
    default: Any, meaning: str, *, least: float | None = None, among: tuple = (), only: tuple = ()
) -> Any:
    metadata = {"help": meaning, "least": least, "among": among, "only": only}
    return dataclasses.field(default=default, metadata=metadata)


def applies(field: dataclasses.Field, objective: str) -> bool:
    return objective in (field.metadata["only"] or [objective])


def _check(values: Any) -> None:
    for field in dataclasses.fields(values):
        value, least, among = getattr(values, field.name), field.metadata["least"], field.metadata["among"]
        for each in () if value is None else value if isinstance(value, tuple) else (value,):
            if least is not None and not least <= each < math.inf:
                raise UserError(f"{option(field.name)} is {each}. It must be at least {least}.")
            if among and each not in among:
                raise UserError(f"{option(field.name)} is {each!r}. Choose from {', '.join(among)}.")


def whole_number(text: str) -> int:
    """Also as the papers write them: 376K, 1.9M."""
    try:
        return int(text)
    except ValueError:
        scaled = float(text.lower().replace(",", "").replace("k", "e3").replace("m", "e6"))
    if not scaled.is_integer():
        raise ValueError(f"{text!r} is not a whole number")
    return int(scaled)


def option(name: str) -> str:
    """How a setting is spelled on the command line."""
    return "--" + name.rstrip("_").replace("_", "-")


@dataclasses.dataclass(frozen=True)
class Settings:
    """`stages.py` has each stage's values. None means that the value follows from the data or the others."""

    # The data.
    data: tuple[str, ...] = _setting((), "files, folders, URLs or services; later ones fill gaps")
    train: str | None = _setting(None, "START/END of the training period")
    validate: str | None = _setting(None, "START/END of the validation period, which training leaves out")
    validation_samples: int = _setting(64, "the most starts that a validation scores", least=1)
    turn: float = _setting(
        0.0,
        "the share of steps whose world is turned about its axis, against memorising little data",
        least=0,
    )
    regrid: str | None = _setting(
        None, "read all sources onto the grid of the first", among=("conservative", "bilinear")
    )

    # The model.
    from_: str | None = _setting(None, "a converted model, a run, or a published name to start from")
    size: str | None = _setting(None, "train from scratch", among=SIZES)
    variables: tuple[str, ...] = _setting((), "with --size, train on these only, such as msl,z500")
    add_variables: tuple[str, ...] = _setting((), "surface, level or static fields of the data to add")
    output_only: tuple[str, ...] = _setting((), "new variables to predict but never to read", only=_AURORA)
    architecture: tuple[str, ...] = _setting((), "with --size, NAME=VALUE changes, such as embed_dim=128")
    drop_path: float = _setting(
        0.0, "the rate of stochastic depth in the deepest blocks", least=0, only=_AURORA
    )
    lora: int = _setting(0, "train LoRA adapters of this rank, and freeze what the model had", least=0)
    condition_dropout: float | None = _setting(
        None, "the share of samples whose state is hidden, to allow guidance", least=0, only=_SWIFT
    )
    state_noise: float = _setting(
        0.0,
        "the most white noise, in residuals, added to a state for the model to remove",
        least=0,
        only=_SWIFT,
    )
    teacher: str | None = _setting(
        None, "a diffusion model to distil; also the start, without --from or --size", only=("consistency",)
    )

    # The objective.
    members: int = _setting(
        1, "1 for the MAE; more for the fair CRPS of a model with noise", least=1, only=_ROLLOUTS
    )
    spread_weight: float = _setting(
        1.0, "on the spread in the training CRPS; over 1 widens the ensemble", least=0, only=_ROLLOUTS
    )
    rollout: int = _setting(1, "autoregressive steps", least=1, only=_ROLLOUTS)
    curriculum: tuple[str, ...] = _setting(
        (), "ROLLOUT=SAMPLES phases in place of --rollout, scaled to the run's length", only=("crps",)
    )
    stop_gradient: bool = _setting(False, "stop the gradient between the steps of a rollout", only=_ROLLOUTS)
    detached_steps: int = _setting(0, "a rollout's first steps that get no gradient", least=0, only=("crps",))
    scored: str = _setting(
        "increment", "what is scored of the last step", among=("increment", "state"), only=("crps",)
    )
    tangent_warmup: int | None = _setting(
        None, "samples over which the tangent comes in; scaled to the run", least=0, only=("consistency",)
    )
    leads: tuple[float, ...] = _setting((), "lead times in hours; none means the model's own step", least=0)
    favoured_leads: tuple[float, ...] = _setting((6, 12), "the leads that are drawn more often", least=0)
    favour: float = _setting(4.0, "how many times as often", least=1)
    variable_weights: tuple[str, ...] = _setting((), "NAME=WEIGHT changes to the loss, such as 2t=3")
    surface_weight: float = _setting(
        0.25, "the factor on surface variables in the loss", least=0, only=_AURORA
    )
    balance: bool = _setting(
        False, "weigh each field by 1 / its persistence error, not as the paper does", only=_AURORA
    )
    area_weighted: bool = _setting(False, "weigh cells by their area in the loss")

    # The optimiser.
    samples: int = _setting(32, "samples in all, from which the steps follow", least=1)
    steps: int | None = _setting(None, "optimiser steps, in place of --samples", least=1)
    batch: int = _setting(32, "samples in a step, over all devices", least=1)
    seed: int = _setting(0, "of new weights, the order of samples and the noise", least=0)
    rate: float = _setting(5e-5, "the highest learning rate", least=0)
    schedule: str = _setting("constant", "after the warm-up", among=("cosine", "constant"))
    warmup: int | None = _setting(None, "steps; by default 1,000, or a tenth of a shorter run", least=0)
    rate_floor: float = _setting(
        0.0, "the share of the rate at which warm-up begins and cosine ends", least=0
    )
    special: tuple[str, ...] = _setting((), "groups or path patterns of the parameters with the special rate")
    special_rate: float | None = _setting(None, "their highest learning rate", least=0)
    freeze: tuple[str, ...] = _setting(
        (), "groups or path patterns of the parameters to keep as they are; alone, all but new ones and LoRA"
    )
    muon: bool = _setting(False, "move the hidden matrices by Muon, and only the rest by AdamW")
    muon_rate: float | None = _setting(
        None, "Muon's own highest rate; else it moves as far as AdamW", least=0
    )
    betas: tuple[float, ...] = _setting((), "AdamW's two; else 0.9,0.999, or 0.95,0.99 with Muon", least=0)
    epsilon: float = _setting(1e-8, "AdamW's", least=1e-30)
    weight_decay: float = _setting(5e-6, "decoupled, as in AdamW", least=0)
    undecayed: tuple[str, ...] = _setting((), "groups or path patterns of the parameters with no decay")
    clip_norm: float = _setting(0.0, "the most that the gradient's norm may be; 0 for no limit", least=0)
    ema_half_life: int = _setting(
        0, "samples; forecasts then use this moving average of the weights; scaled to the run", least=0
    )

    def __post_init__(self) -> None:
        _check(self)
        if self.spread_weight > 1.4:
            raise UserError(
                f"--spread-weight is {self.spread_weight}. Above 1.4 the spread grows without end."
            )
        if self.betas and (len(self.betas) != 2 or max(self.betas) >= 1):
            raise UserError("--betas takes two numbers below 1, such as 0.9,0.95.")
        if self.size and self.from_:
            raise UserError("--size trains from scratch, and --from starts from a model. Give only one.")
        if self.from_ and (self.variables or self.architecture):
            raise UserError(
                "--variables and --architecture are for --size. With --from, use --add-variables."
            )
        if self.turn > 1 or self.rate_floor > 1:
            raise UserError("--turn and --rate-floor are shares, so they must be at most 1.")
        self.phases()

    def phases(self) -> list[tuple[int, int]]:
        """Each length of rollout in turn, with the step at which it ends."""
        try:
            table = [[*map(whole_number, entry.split("="))] for entry in self.curriculum] or [
                [self.rollout, 1]
            ]
            rollouts, shares = zip(*table, strict=True)
        except ValueError:
            rollouts = shares = (0,)
        if min(*rollouts, *shares) < 1:
            raise UserError(
                "--curriculum takes ROLLOUT=SAMPLES with numbers above 0, such as 1=3M 2=2M 4=1M."
            )
        ends = (round(self.total_steps * done / sum(shares)) for done in itertools.accumulate(shares))
        return list(zip(rollouts, ends, strict=True))

    def rollout_at(self, step: int) -> int:
        """Counting from 0."""
        return next(rollout for rollout, end in self.phases() if step < end)

    @property
    def total_steps(self) -> int:
        return self.steps or math.ceil(self.samples / self.batch)

    def replace(self, **changes: Any) -> Self:
        """Lists, such as JSON's, become tuples."""
        changes |= {name: tuple(value) for name, value in changes.items() if isinstance(value, list)}
        return dataclasses.replace(self, **changes)


def assignments(entries: tuple[str, ...], name: str) -> dict[str, str]:
    """The NAME=VALUE entries of the setting `name`."""
    if unfit := [entry for entry in entries if "=" not in entry]:
        raise UserError(f"{option(name)} takes NAME=VALUE, not {unfit[0]!r}.")
    return {key.strip(): value.strip() for key, _, value in (entry.partition("=") for entry in entries)}


@dataclasses.dataclass(frozen=True)
class Conduct:
    """How a run is carried out. These may change when it resumes."""

    micro_batch: int | None = _setting(
        None, "samples that a device takes at once; the rest accumulate", least=1
    )
    precision: str | None = _setting(None, "of matrix products", among=("float32", "bfloat16"))
    checkpoint_every: int | None = _setting(None, "steps between validations and checkpoints", least=1)
    keep: int = _setting(2, "how many of the latest checkpoints to keep", least=1)
    readers: int = _setting(4, "threads that read samples ahead, in each process", least=1)
    overwrite: bool = _setting(False, "delete the run that is in the folder, and start again")

    def __post_init__(self) -> None:
        _check(self)
