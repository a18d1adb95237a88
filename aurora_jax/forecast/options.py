"""What a user can ask of a forecast, in the user's own words."""

import dataclasses
import difflib
import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from aurora_jax.errors import UserError
from aurora_jax.times import DurationLike

Listing = str | float | Iterable[str | float] | None
"""A list, or one text with commas."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `Forecaster.forecast`. Each is the command's option of the same name."""

    every: DurationLike | None = None
    """The time between saved leads; by default the model's own step."""
    members: int | None = None
    member_ids: Listing = None
    """Particular members, such as `5,7` or `0-9`."""
    seed: int = 0
    noise: str | os.PathLike[str] | np.ndarray | None = None
    """Standard normal draws in place of the seed's, [draw, member, token, feature], in upstream's order."""
    batch: int | None = None
    """How many members or starts each device takes at once; by default what keeps it busy."""

    step: DurationLike | None = None
    """For Swift: the length of a step, among those that it was trained for."""
    sampler_steps: int | None = None
    """For Swift; by default the number that suits how it was trained."""
    guidance: float | None = None
    """For Swift: the weight of classifier-free guidance, of which 1 is none."""

    any_grid: bool = False
    """Run on the input's grid and levels even if the model was trained on others."""
    regrid: str | None = None
    """`conservative` or `bilinear`: bring the input to the model's grid."""

    variables: Listing = None
    """Such as `2t,msl,z500,tp_24h`, or `surface`."""
    levels: Listing = None
    totals: Listing = None
    """Windows, such as `6h,24h`, over which to sum each saved one-hour accumulation."""
    region: str | Iterable[float] | None = None
    """A name such as `europe`, or south, north, west, east."""
    points: str | os.PathLike[str] | Iterable[str] | Mapping[str, tuple[float, float]] | None = None
    """A CSV file, texts such as `Oslo=59.9,10.7`, or latitude and longitude by name."""
    statistics: Listing = None
    """In place of members: `mean`, `spread`, `min`, `median`, `max`, and quantiles such as `q90`."""
    above: Listing = None
    """In place of members: the share of them above thresholds such as `2t=30C` or `tp_24h=20mm`."""
    below: Listing = None
    raw: bool = False
    """Leave fractions and amounts outside their physical range."""

    best_track: str | os.PathLike[str] | None = None
    """An IBTrACS file, whose storms are followed while the forecast runs."""
    tracks: str | os.PathLike[str] | None = None
    """The CSV file for those tracks; by default it lies beside the output."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in given.keys() - set(known):
            close = difflib.get_close_matches(name, known, 1)
            fix = f"Did you mean {close[0]}?" if close else f"Its options are {', '.join(known)}."
            fix = "Pass it to aurora_jax.load." if name in ("precision", "mesh") else fix
            raise UserError(f"A forecast has no option {name}. {fix}")
        return cls(**given)


def items(listing: Listing) -> list[str]:
    """The entries of a listing, each once."""
    entries = [] if listing is None else [listing] if np.isscalar(listing) else listing
    parts = (part.strip() for entry in entries for part in str(entry).split(","))  # type: ignore[union-attr]
    return list(dict.fromkeys(part for part in parts if part))
