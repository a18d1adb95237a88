"""Which of the user's files make one forecast, which are rivals, and what each is called."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from aurora_jax.channels import Channel
from aurora_jax.data import ForecastSource, open_forecast
from aurora_jax.data.grib import GribStore
from aurora_jax.data.opening import Sources
from aurora_jax.data.reader import Reader
from aurora_jax.data.store import Store
from aurora_jax.errors import UserError
from aurora_jax.times import HOUR, describe_times
from aurora_jax.verify.inputs import describe_leads

BASELINE = "baseline"

Forecast: TypeAlias = ForecastSource | pd.DataFrame
"""Fields, or a table of the storm tracks found in them."""


def listed(sources: Any) -> list:
    return list(sources) if isinstance(sources, list | tuple) else [sources]


def only(sources: Any) -> Any:
    """The one source of a list of one; anything else as it is."""
    return sources[0] if isinstance(sources, list | tuple) and len(sources) == 1 else sources


def keyword(baseline: Any) -> str | None:
    """A baseline that is one word, such as `persistence`, in lower case."""
    return word.lower() if isinstance(word := only(baseline), str) else None


def named(forecasts: Any) -> dict[str, Any]:
    """Forecasts by name: a mapping's keys, the NAME of `NAME=SOURCE`, or else one taken from the path."""
    if type(forecasts) is dict:
        return dict(forecasts)
    pairs = [_name(source) for source in listed(forecasts)]
    names = [name for name, _ in pairs]
    result: dict[str, Any] = {}
    for name, source in pairs:
        if names.count(name) > 1 and isinstance(source, str | os.PathLike):
            name = os.fspath(source)
        numbered = (f"{name} {number}" for number in itertools.count(2))
        result[next(n for n in itertools.chain([name], numbered) if n not in result)] = source
    return result


def _name(source: Any) -> tuple[str, Any]:
    first, *rest = listed(source)
    if match := _given_name(first):
        return match[1], only([match[2], *rest])
    if not isinstance(first, str | os.PathLike):
        return "forecast", source
    plain = (path.stem for path in (Path(first), *Path(first).parents) if "*" not in path.stem)
    return next(plain, "") or os.fspath(first), only(source)


def _given_name(source: Any) -> re.Match | None:
    if not isinstance(source, str) or os.path.exists(source):  # noqa: PTH110  Path.exists fails on a long URL.
        return None
    return re.fullmatch(r"([^=/:]+)=(.+)", source)


def one_forecast(sources: Sources, regrid: str | None = None) -> ForecastSource:
    """Files as one forecast. Two that give different values for one field are two forecasts, and refused."""
    parts = [open_forecast(source, regrid=regrid) for source in listed(sources)]
    stores = [store for part in parts for store in part._reader.stores if not store.remote]
    for store in stores:
        for channel, *names in store.contradictions() if isinstance(store, GribStore) else ():
            raise _rivalry(channel, *names)
    for channel in {channel for store in stores[1:] for channel in store.holdings}:
        _refuse_rivals(channel, [store for store in stores if channel in store.holdings])
    return open_forecast(parts, regrid=regrid)


def _refuse_rivals(channel: Channel, stores: Sequence[Store]) -> None:
    """Compare one field of each pair of stores that overlap. Rivals may well agree at lead 0."""
    holders: dict[tuple[int, int], list[Store]] = {}
    for store in stores:
        holding = store.holdings[channel]
        for time, lead in zip(holding.times.tolist(), holding.leads.tolist(), strict=True):
            if lead and not holding.static:
                holders.setdefault((time - lead, lead), []).append(store)
    overlaps = {pair: key for key, held in holders.items() for pair in itertools.combinations(held, 2)}
    for pair, (start, lead) in overlaps.items():
        first, second = (set(store.holdings[channel].members) for store in pair)
        if not (members := sorted(first & second)[:1]):
            continue
        when = np.datetime64(start, "s"), np.timedelta64(lead, "s")
        ours, theirs = (ForecastSource(Reader([store])).read([channel], *when, members) for store in pair)
        if ours.shape != theirs.shape or (np.abs(ours - theirs) > 0).any():
            raise _rivalry(channel, pair[0].name, pair[1].name)


def _rivalry(channel: Channel, first: str, second: str) -> UserError:
    given = f"{first} and {second}" if first != second else f"Two messages of {first}"
    return UserError(
        f"{given} give different {channel} for the same start and lead, so they are not one forecast. "
        "Leave one out, or compare them by giving it its own --baseline."
    )


def rivals(forecasts: Any, open_one: Callable[[Any], Any] = one_forecast) -> tuple[dict[str, Any], list[str]]:
    """Each forecast by name, opened, and a note if the arguments turn out to be the parts of one.

    They are if the user named none, they have equally many members, and no two share a start and lead: what
    a shell makes of `runs/*.zarr`.
    """
    opened = {name: open_one(source) for name, source in named(forecasts).items()}
    parts = list(opened.values())
    if len(parts) < 2 or type(forecasts) is dict or any(map(_given_name, listed(forecasts))):
        return opened, []
    keys = [_keys(part) for part in parts]
    if len(set().union(*keys)) < sum(map(len, keys)) or len({(type(p), _size(p)) for p in parts}) > 1:
        return opened, []
    whole = (
        pd.concat(parts, ignore_index=True) if isinstance(parts[0], pd.DataFrame) else open_forecast(parts)
    )
    return {"forecast": whole}, [
        f"{len(parts)} files share no start and lead, so they are taken as one forecast."
    ]


def check_comparable(forecasts: Mapping[str, Forecast]) -> None:
    """Refuse forecasts that have no start and lead in common."""
    if len(forecasts) < 2 or functools.reduce(set.intersection, map(_keys, forecasts.values())):
        return
    held = "; ".join(
        f"{name} has {_describe(_keys(f))}" for name, f in itertools.islice(forecasts.items(), 4)
    )
    raise UserError(
        f"No start and lead is in every forecast: {held}. Compare forecasts from the same starts, and give "
        "the files of each as one argument: a folder, or a quoted pattern such as 'ifs=ifs/*.grib2'."
    )


def _keys(forecast: Forecast) -> set[tuple[np.datetime64, np.timedelta64]]:
    if isinstance(forecast, pd.DataFrame):
        pairs = forecast[["init", "lead_hours"]].drop_duplicates()
        return set(zip(pairs["init"].to_numpy(), pairs["lead_hours"].to_numpy(float) * HOUR, strict=True))
    return set(itertools.product(forecast.starts, forecast.leads))


def _size(forecast: Forecast) -> int:
    return (
        int(forecast["members"].max()) if isinstance(forecast, pd.DataFrame) else len(forecast.members) or 1
    )


def _describe(keys: Iterable[tuple[np.datetime64, np.timedelta64]]) -> str:
    starts, leads = (np.unique([key[axis] for key in keys]) for axis in (0, 1))
    return f"{describe_times(starts)}, at {describe_leads(leads)}" if len(starts) else "nothing"
