"""Tracking every storm through every member, while a forecast runs or from its files."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from aurora_jax import outputs
from aurora_jax.channels import Channel
from aurora_jax.data import ForecastSource
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.times import HOUR, DurationLike, TimeLike, describe_times, parse_duration, parse_time
from aurora_jax.variables import describe_channels
from aurora_jax.verify.alignment import east_of
from aurora_jax.verify.cyclones.best_tracks import Storm, born, read_best_tracks
from aurora_jax.verify.cyclones.tracker import Fix, Frame, Tracker, useful_channels
from aurora_jax.verify.tables import numbers, read_table, times, write_table
from aurora_jax.verify.workers import Workers

FORMAT = 1
"""The layout of a file of tracks, which its `format` column states."""

_KEYS = ("sid", "init", "member", "lead_hours")
_FOUND = ("lead_hours", *Fix._fields[1:])


class StormTracks:
    """The tracks of all storms that are active at each start, built one frame at a time.

    >>> tracks = StormTracks("ibtracs.csv", grid, model_channels)
    >>> tracks.add(init, member, lead, {channel: field for channel in tracks.channels})  # in order of lead
    >>> tracks.write("tracks.csv")  # which `aurora-jax cyclones` takes in place of the forecast
    """

    def __init__(
        self, best_track: str | Path | Mapping[str, Storm], grid: Grid, available: Collection[Channel]
    ) -> None:
        self.channels = useful_channels(available)
        """The fields that frames should hold."""
        if not self.channels:
            raise UserError(
                "Tracking needs msl, or else winds at 10 m or 850 hPa, vo at 850 hPa or z at 700 hPa, but "
                f"the forecast has {describe_channels(available)}. Forecast one of those too."
            )
        self.storms = best_track if isinstance(best_track, Mapping) else read_best_tracks(best_track)
        self.grid = grid
        self._trackers: dict[tuple[np.datetime64, int], dict[str, Tracker]] = {}

    def check(self, inits: np.ndarray) -> None:
        """Refuse starts of which none has a storm, before a forecast is spent on them."""
        storms_at(self.storms, inits)

    def add(self, init: TimeLike, member: int, lead: DurationLike, frame: Frame) -> None:
        """Follow each storm into one frame. Starts and members may come in any order, but leads must rise."""
        hours = float(parse_duration(lead) / HOUR)
        for tracker in self._trackers_of(parse_time(init), int(member)).values():
            tracker.step(hours, frame)

    def following(self, init: TimeLike, member: int) -> bool:
        """Whether any storm is left to follow, so that another frame would be of use."""
        return any(not tracker.lost for tracker in self._trackers_of(parse_time(init), int(member)).values())

    def _trackers_of(self, init: np.datetime64, member: int) -> dict[str, Tracker]:
        if (init, member) not in self._trackers:
            self._trackers[init, member] = {
                sid: Tracker(self.grid, *map(float, storm.position(init)), velocity=storm.velocity(init))  # type: ignore[misc, arg-type]
                for sid, storm in self.storms.items()
                if storm.active(init)
            }
        return self._trackers[init, member]

    def table(self) -> pd.DataFrame:
        """A row for each storm, start, member and lead at which the storm was found."""
        members = len({member for _, member in self._trackers})
        rows = [
            (sid, init, member, members, *fix)
            for (init, member), trackers in self._trackers.items()
            for sid, tracker in trackers.items()
            for fix in tracker.fixes
        ]
        table = pd.DataFrame(rows, columns=["sid", "init", "member", "members", *_FOUND])
        kinds = dict.fromkeys(_FOUND, "float64") | {"init": "datetime64[s]", "sid": "str", "found_in": "str"}
        table = table.astype(kinds | {"member": "int64", "members": "int64"})
        table["longitude"] = east_of(table["longitude"].to_numpy(), 0)
        return table.round({"latitude": 4, "longitude": 4, "pressure_hpa": 2, "wind_ms": 2})

    def write(self, path: str | Path, overwrite: bool = False) -> None:
        with outputs.staged(Path(path), overwrite) as partial:
            write_table(self.table().assign(format=FORMAT), partial)


def storms_at(storms: Mapping[str, Storm], inits: np.ndarray) -> dict[np.datetime64, dict[str, Storm]]:
    """For each start that has any, the storms active then."""
    first, last = (np.array([storm.times[end] for storm in storms.values()]) for end in (0, -1))
    sids = np.array(list(storms))
    active = {init: {str(s): storms[s] for s in sids[(first <= init) & (init <= last)]} for init in inits}
    if not any(active.values()):
        raise UserError(
            f"No storm is active at {describe_times(inits)}: the best tracks run from "
            f"{describe_times([first.min()])} to {describe_times([last.max()])}. Start during a storm's "
            "life, or give the IBTrACS file for that time and basin."
        )
    return {init: found for init, found in active.items() if found}


def track_forecast(
    forecast: ForecastSource, storms: Mapping[str, Storm], starts: np.ndarray, workers: Workers, name: str
) -> pd.DataFrame:
    """`StormTracks.table` for a stored forecast. Only the fields that a tracker asks for are read."""
    channels = StormTracks(storms, forecast.grid, forecast.channels).channels
    active = storms_at(storms, starts)
    task_bytes = 4 * 4 * (len(forecast.members) or 1) * int(np.prod(forecast.grid.shape))
    job = _TrackStart(forecast, channels)
    found = workers.map(job, active.items(), len(active), f"Tracking in {name}", task_bytes)
    return pd.concat([table for _, table in found], ignore_index=True)


@dataclasses.dataclass(frozen=True)
class _TrackStart:
    forecast: ForecastSource
    channels: list[Channel]

    def __call__(self, task: tuple[np.datetime64, dict[str, Storm]]) -> pd.DataFrame:
        start, storms = task
        tracks = StormTracks(storms, self.forecast.grid, self.channels)
        for lead in self.forecast.leads:
            members = [member for member in self.forecast.members or [0] if tracks.following(start, member)]
            if not members:
                break
            held = [channel for channel in self.channels if self.forecast.has(channel, start, lead)]
            read: dict[Channel, np.ndarray] = {}
            for member in members:
                tracks.add(
                    start, member, lead, _LazyFrame(self.forecast, held, start, lead, members, member, read)
                )
        return tracks.table()


@dataclasses.dataclass(frozen=True, eq=False)
class _LazyFrame(Mapping[Channel, np.ndarray]):
    """One member's fields. Each is read on first use, for all members at once, since files chunk them so."""

    forecast: ForecastSource
    channels: list[Channel]
    start: np.datetime64
    lead: np.timedelta64
    members: list[int]
    member: int
    read: dict[Channel, np.ndarray]

    def __getitem__(self, channel: Channel) -> np.ndarray:
        if channel not in self.read:
            self.read[channel] = self.forecast.read([channel], self.start, self.lead, self.members)[:, 0]
        return self.read[channel][self.members.index(self.member)]

    def __contains__(self, channel: object) -> bool:
        return channel in self.channels

    def __iter__(self) -> Iterator[Channel]:
        return iter(self.channels)

    def __len__(self) -> int:
        return len(self.channels)


def read_tracks(path: str | Path) -> pd.DataFrame:
    """Tracks from a CSV: ours, or anyone's with `sid, init, lead_hours, latitude, longitude`."""
    optional = ("forecast", "member", "members", "found_in", "pressure_hpa", "wind_ms", "format")
    text = read_table(
        path, ("sid", "init", "lead_hours", "latitude", "longitude"), optional, "a file of tracks"
    )
    text = text[text["sid"] != ""]
    table = pd.DataFrame(
        {"sid": text["sid"].str.upper(), "init": times(text["init"], path, born(text["sid"]))}
    )
    for name in ("member", "members", *_FOUND, "format"):
        if name == "found_in":
            table[name] = text.get(name, "")
        else:
            table[name] = numbers(text[name], path) if name in text else np.nan
    if (newest := table.pop("format").max()) > FORMAT:
        raise UserError(f"{path} has format {newest:g}, and this release reads {FORMAT}. Upgrade aurora-jax.")
    table = table.fillna({"member": 0, "members": 1}).dropna(subset=[*_KEYS, "latitude", "longitude"])
    if (table["latitude"].abs() > 90).any():
        raise UserError(f"{path} has latitudes beyond ±90°. Check that its columns are not swapped.")
    if table.empty:
        raise UserError(
            f"{path} holds no positions. Give the tracks of a forecast in which a storm was found."
        )
    table = table.astype({"member": "int64", "members": "int64", "init": "datetime64[s]"})
    table["longitude"] = east_of(table["longitude"].to_numpy(), 0)
    keys = list(_KEYS)
    if "forecast" in text and text["forecast"].nunique() > 1:
        table["forecast"] = text["forecast"]
        keys.append("forecast")
    table = table.drop_duplicates()
    if (twice := table.duplicated(keys)).any():
        raise UserError(
            f"Line {twice.idxmax()} of {path} gives a second position for one storm, start, member and lead. "
            "Number the members, or name each forecast in a column `forecast`."
        )
    return table.reset_index(drop=True)
