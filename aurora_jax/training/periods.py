"""Which of the data's times are for training, and which for validation. No time is for both."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aurora_jax.channels import Channel
from aurora_jax.data import Source
from aurora_jax.errors import UserError
from aurora_jax.times import Period, describe_times, parse_period
from aurora_jax.training.settings import Settings
from aurora_jax.training.stages import Stage


class Split(NamedTuple):
    train: np.ndarray
    validate: np.ndarray


def usable_times(source: Source, parts: Sequence[Source], inputs: Sequence[Channel]) -> np.ndarray:
    """The times that have every input. Given `parts`, only those of the first and of its continuations.

    Otherwise hourly ERA5, named to fill the gaps in six-hourly analyses, would supply five starts in six.
    """
    times = source.times_of(inputs)
    varying = [part for part in parts if part.channels]
    if not varying:
        return times
    alike = [part.times for part in varying if set(part.channels) == set(varying[0].channels)]
    return times[np.isin(times, np.concatenate(alike))]


def with_periods(settings: Settings, stage: Stage, times: np.ndarray, span: np.timedelta64) -> Settings:
    """Settle both periods. The paper's years apply to data that has them; else the last tenth validates.

    Args:
        span: from a sample's first input to its last target.
    """

    def covered(period: str | None) -> bool:
        return period is None or bool(parse_period(period).contains(times).any())

    if not len(times):
        raise UserError("The data has no time with all the model's inputs. Add a source that has the rest.")
    train, validate = settings.train, settings.validate
    if train is None:
        as_in_paper = covered(stage.validate) and _years_lacking(stage.train, times) <= 1
        train = stage.train if as_in_paper else str(Period(times[0], times[-1]))
    for name, period in ("--train", train), ("--validate", validate):
        if not covered(period):
            raise UserError(f"{name} {period} is outside the data, which has {describe_times(times)}.")
    inside = times[parse_period(train).contains(times)]
    if validate is None and stage.validate and covered(stage.validate) and covered(stage.train):
        apart = not parse_period(stage.validate).contains(inside).any()
        validate = stage.validate if apart else None
    if validate is None:
        validate = str(Period(min(inside[len(inside) * 9 // 10], inside[-1] - span), inside[-1]))
    return settings.replace(train=train, validate=validate)


def _years_lacking(period: str, times: np.ndarray) -> int:
    first, last = np.array(parse_period(period)).astype("datetime64[Y]")
    return len(np.setdiff1d(np.arange(first, last + 1), times.astype("datetime64[Y]")))


def split(times: np.ndarray, settings: Settings) -> Split:
    """Where the periods overlap, validation has the time."""
    validates = parse_period(str(settings.validate)).contains(times)
    return Split(times[parse_period(str(settings.train)).contains(times) & ~validates], times[validates])
