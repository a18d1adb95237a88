"""Small made-up weather with known answers."""

import numpy as np
import pandas as pd
import xarray as xr

from aurora_jax.grid import Grid
from aurora_jax.verify.cyclones.best_tracks import Storm

HOUR = np.timedelta64(3600, "s")
START = np.datetime64("2024-09-01T00", "s")
GRID = Grid.regular(13, 24)
T2M, MSL = "2m_temperature", "mean_sea_level_pressure"


def hours(*values):
    return np.array(values) * HOUR


def truth(days=20, grid=GRID, seed=0):
    """Six-hourly temperature at 2 m and on two levels."""
    random = np.random.default_rng(seed)
    times = START + np.arange(4 * days) * 6 * HOUR
    values = (280 + 5 * random.standard_normal((len(times), 3, *grid.shape))).astype("f4")
    return xr.Dataset(
        {
            T2M: (("time", "latitude", "longitude"), values[:, 0]),
            "temperature": (("time", "level", "latitude", "longitude"), values[:, 1:]),
        },
        {"time": times, "level": [500, 850], "latitude": grid.lat, "longitude": grid.lon},
    )


def at_valid_times(truth, starts, leads):
    valid = xr.DataArray(starts, {"time": starts}) + xr.DataArray(leads, {"prediction_timedelta": leads})
    return truth.rename(time="valid").sel(valid=valid).drop_vars("valid")


def forecast(truth, starts=None, leads=None, members=5, error=1.0, spread=1.0, seed=1):
    """Members about a centre that misses the truth by `error`: calibrated if `spread` equals it."""
    random = np.random.default_rng(seed)
    starts = truth.time.values[4:16:4] if starts is None else starts
    centre = at_valid_times(truth, starts, hours(6, 24) if leads is None else leads)

    def noisy(field, size):
        return field + (size * random.standard_normal(field.shape)).astype("f4")

    centre = centre.map(noisy, size=error)
    if members == 1:
        return centre
    return centre.expand_dims(number=np.arange(members), axis=1).map(noisy, size=spread)


def haversine(lat, lon, other_lat, other_lon):
    """By the chord between unit vectors, which is not how the product does it."""

    def vector(lat, lon):
        lat, lon = np.broadcast_arrays(np.deg2rad(lat), np.deg2rad(lon))
        return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], -1)

    return 2 * 6371 * np.arcsin(np.linalg.norm(vector(lat, lon) - vector(other_lat, other_lon), axis=-1) / 2)


def low(grid, lat, lon, depth=3000.0, radius_km=200.0):
    """Sea-level pressure less its background, for a Gaussian low."""
    return -depth * np.exp(-0.5 * (haversine(grid.lat[:, None], grid.lon, lat, lon) / radius_km) ** 2)


def storm(sid="2024245N15300", lat=15.0, lon=-60.0, north=0.1, east=-0.2, days=7, basin="NA", name="ALPHA"):
    """A straight best track from START; `north` and `east` are degrees an hour."""
    elapsed = np.arange(0, 24 * days + 1, 6)
    basins = np.full(len(elapsed), basin, object)
    return Storm(sid, name, START + elapsed * HOUR, lat + north * elapsed, lon + east * elapsed, basins)


def ibtracs_text(*storms):
    """The storms as NOAA writes them: a line of units, and a space for what is missing."""
    lines = [
        "SID,SEASON,BASIN,NAME,ISO_TIME,LAT,LON,WMO_WIND,TRACK_TYPE",
        " ,Year, , , ,degrees_north,degrees_east,kts, ",
    ]
    for s in storms:
        for time, lat, lon, basin in zip(s.times, s.latitudes, s.longitudes, s.basins, strict=True):
            lines.append(
                f"{s.sid},2024,{basin},{s.name},{pd.Timestamp(time)},{lat:.2f},{lon:.2f}, ,PROVISIONAL"
            )
    return "\n".join(lines) + "\n"


def storm_forecast(storms, grid, starts, leads, drifts=(0.0,)):
    """Lows that follow the best tracks, each member drifting north by its degrees a day."""
    fields = np.full((len(starts), len(drifts), len(leads), *grid.shape), 101000, "f4")
    for start, member, lead in np.ndindex(fields.shape[:3]):
        for s in storms:
            lat, lon = s.position(starts[start] + leads[lead])
            if np.isfinite(lat):
                fields[start, member, lead] += low(
                    grid, lat + drifts[member] * leads[lead].item().total_seconds() / 86400, lon
                )
    coordinates = {"time": starts, "number": np.arange(len(drifts)), "prediction_timedelta": leads}
    array = xr.DataArray(fields, coordinates | {"latitude": grid.lat, "longitude": grid.lon})
    return (array if len(drifts) > 1 else array.isel(number=0, drop=True)).to_dataset(name=MSL)
