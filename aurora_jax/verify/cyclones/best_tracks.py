"""Reading IBTrACS, as CSV or netCDF, into storms."""

import dataclasses
import functools
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from aurora_jax.errors import UserError
from aurora_jax.times import HOUR
from aurora_jax.verify.alignment import east_of
from aurora_jax.verify.tables import numbers, read_table, times

_REQUIRED = ("sid", "iso_time", "lat", "lon")
_OPTIONAL = ("basin", "name", "track_type")
_BASINS = {
    "NA": "North Atlantic",
    "": "North Atlantic",  # What is left of NA after a pass through pandas.
    "EP": "East Pacific",
    "WP": "West Pacific",
    "NI": "North Indian",
    "SI": "Indian",
    "SP": "Australian",
    "SA": "South Atlantic",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Storm:
    """One best track. Times rise, and longitudes are continuous, so they may pass ±180."""

    sid: str
    name: str
    times: np.ndarray
    latitudes: np.ndarray
    longitudes: np.ndarray
    basins: np.ndarray

    @functools.cached_property
    def _hours(self) -> np.ndarray:
        return (self.times - self.times[0]) / HOUR

    def active(self, time: np.datetime64) -> bool:
        return bool(self.times[0] <= time <= self.times[-1])

    def position(self, time: np.datetime64 | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Latitude and longitude, interpolated in time, and NaN outside the storm's life."""
        hours = (time - self.times[0]) / HOUR
        lat, lon = (
            np.interp(hours, self._hours, x, np.nan, np.nan) for x in (self.latitudes, self.longitudes)
        )
        return lat, lon

    def velocity(self, time: np.datetime64) -> tuple[float, float]:
        """Degrees north and east an hour over the six hours up to `time`. Nothing later is looked at."""
        earlier = max(time - 6 * HOUR, self.times[0])
        north, east = np.subtract(self.position(time), self.position(earlier)) / max(
            (time - earlier) / HOUR, 1
        )
        return float(north), float(east)

    def eligible(self, init: np.datetime64) -> bool:
        """Whether a forecast from `init` is scored: a synoptic hour, with 24 hours of best track to come."""
        synoptic = (init - init.astype("datetime64[D]")) / HOUR % 6 == 0
        return bool(synoptic and self.active(init) and self.active(init + 24 * HOUR))

    def basin(self, time: np.datetime64) -> str:
        """The basin at `time`. The South Indian east of 90°E joins the South Pacific as Australian."""
        code = self.basins[max(int(np.searchsorted(self.times, time, side="right")) - 1, 0)]
        if code == "SI" and east_of(self.position(time)[1], 90) >= 0:
            code = "SP"
        return _BASINS.get(code, code)


def born(sid: pd.Series) -> pd.Series:
    """A SID starts with the year and day that the storm began, which settles whether 03/04 is in March."""
    return pd.to_datetime(sid.str[:7], format="%Y%j", errors="coerce")


def read_best_tracks(path: str | Path) -> dict[str, Storm]:
    """The storms of an IBTrACS file by SID. Provisional tracks are kept, and side branches are not."""
    try:
        with Path(path).open("rb") as file:
            is_netcdf = file.read(4).startswith((b"CDF", b"\x89HDF"))
        table = _from_netcdf(path) if is_netcdf else _from_csv(path)
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}. Give --best-track a whole IBTrACS file, CSV or netCDF."
        ) from None
    table = table.dropna(subset=["time", "lat", "lon"])
    table = table[~table["track_type"].str.contains("spur", case=False)]
    if table.empty:
        raise UserError(f"{path} holds no storm positions. Give an IBTrACS file with at least one track.")
    if (wrong := (table["lat"].abs() > 90) | (table["lon"].abs() > 720)).any():
        sid, lat, lon = table.loc[wrong, ["sid", "lat", "lon"]].iloc[0]
        raise UserError(f"{path} puts storm {sid} at latitude {lat:g}, longitude {lon:g}. Correct that row.")
    table = table.sort_values(["sid", "time"]).drop_duplicates(["sid", "time"])
    sid, name, basin = (table[column].to_numpy(object) for column in ("sid", "name", "basin"))
    time, lat, lon = table["time"].to_numpy("datetime64[s]"), table["lat"].to_numpy(), table["lon"].to_numpy()
    edges = np.flatnonzero(np.r_[True, sid[1:] != sid[:-1], True])
    return {
        sid[a]: Storm(sid[a], name[a], time[a:b], lat[a:b], np.unwrap(lon[a:b], period=360), basin[a:b])
        for a, b in itertools.pairwise(edges)
    }


def _from_csv(path: str | Path) -> pd.DataFrame:
    table = read_table(path, _REQUIRED, _OPTIONAL, "an IBTrACS file")
    table = table[table["sid"] != ""]  # The line of units has no SID.
    sid = table["sid"].str.upper()
    return pd.DataFrame(
        {
            "sid": sid,
            "time": times(table["iso_time"], path, near=born(sid)),
            "lat": numbers(table["lat"], path),
            "lon": numbers(table["lon"], path),
            "basin": table["basin"].str.upper() if "basin" in table else "Unknown",
            "name": table.get("name", ""),
            "track_type": table.get("track_type", ""),
        }
    )


def _from_netcdf(path: str | Path) -> pd.DataFrame:
    with xr.open_dataset(path, decode_timedelta=False) as file:
        if missing := [name for name in ("sid", "time", "lat", "lon") if name not in file.variables]:
            raise UserError(f"{path} has no {', '.join(missing)}. Give --best-track an IBTrACS file.")
        time = file["time"].variable.load()
        observed = ~np.isnat(time.values)

        def column(name: str) -> np.ndarray:
            return file[name].variable.set_dims(time.sizes).transpose(*time.dims).values[observed]

        labels = {name: column(name).astype(str) for name in ("sid", *_OPTIONAL) if name in file.variables}
        return pd.DataFrame(
            {"basin": "Unknown", "name": "", "track_type": ""}
            | {name: np.strings.strip(values) for name, values in labels.items()}
            | {name: column(name).astype(float).round(4) for name in ("lat", "lon")}
            | {"time": pd.DatetimeIndex(column("time")).round("min")}  # Stored as fractional days.
        )
