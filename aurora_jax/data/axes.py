"""Recognising what the coordinates of an xarray dataset mean, whatever they are called."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import xarray as xr

from aurora_jax.data.store import seconds
from aurora_jax.errors import UserError
from aurora_jax.times import parse_time

# Names in order of preference, then CF standard names and units.
_ROLES = {
    "lat": ("latitude lat lats nav_lat", "latitude degrees_north degree_north degrees_n"),
    "lon": ("longitude lon lons long nav_lon", "longitude degrees_east degree_east degrees_e"),
    "level": (
        "pressure_level isobaricinhpa isobaricinpa plev level levels lev pressure isobaric pres levelist p",
        "air_pressure hpa pa mb mbar millibar millibars",
    ),
    "member": (
        "number member realization realisation ensemble ensemble_member members ens sample",
        "realization",
    ),
    "lead": ("prediction_timedelta lead_time leadtime step forecast_period lead", "forecast_period"),
    "start": ("forecast_reference_time init_time initial_time reftime init", ""),
    "valid": ("valid_time", ""),
    "time": ("time datetime date", "time"),
    "height": ("heightaboveground height", ""),
    "soil": ("soillayer depthbelowlandlayer", ""),
    "expver": ("expver", ""),
    "dayofyear": ("dayofyear day_of_year", ""),
    "month": ("month", ""),
    "hour": ("hour", ""),
}
CALENDAR = ("dayofyear", "month", "hour")
"""The axes of a climatology."""

Axes = dict[str, xr.Variable]


class NotGridded(UserError):
    """A sound file with no usable field on a latitude-longitude grid, such as one of tracks or stations."""


def find_axes(dataset: xr.Dataset) -> Axes:
    """The coordinate that plays each role. A bare dimension of members is numbered from 0."""
    candidates: dict[Hashable, xr.Variable] = {
        name: variable
        for name, variable in dataset.variables.items()
        if name in dataset.coords or variable.ndim < 2
    }
    axes = {}
    for role, (names, marks) in _ROLES.items():
        lowered = {str(name).lower(): name for name in (*dataset.dims, *candidates)}
        named = [lowered[name] for name in names.split() if name in lowered]
        if role == "member" and named and named[0] not in candidates:
            candidates[named[0]] = xr.Variable((named[0],), np.arange(dataset.sizes[named[0]]))
        marked = [
            name
            for name, variable in candidates.items()
            if name in dataset.coords
            and {str(variable.attrs.get(key)).lower() for key in ("standard_name", "units")}
            & {*marks.split()}
        ]
        if role == "time" and "valid" not in axes:
            marked += [
                name for name in dataset.dims if name in candidates and candidates[name].dtype.kind == "M"
            ]
        found = [name for name in named + marked if name in candidates]
        if role == "time":  # Some files have durations under `time`, and the dates under `datetime`.
            found.sort(key=lambda name: candidates[name].dtype.kind != "M")
        if found:
            axes[role] = candidates.pop(found[0]).to_base_variable().compute()
    # GraphCast saves leads under `time`. Its inputs have durations there too, but those begin at or before 0.
    beside = candidates.get("time")
    if beside is not None and "time" in axes and "lead" not in axes and _is_ahead(beside):
        axes["lead"] = beside.to_base_variable().compute()
        axes.setdefault("valid", axes.pop("time"))
    return axes


def _is_ahead(axis: xr.Variable) -> bool:
    is_duration = axis.dtype.kind == "m" or axis.attrs.get("units") in ("days", "hours", "minutes", "seconds")
    return is_duration and bool((_durations(axis) > 0).all())


def dimension(axes: Axes, role: str, data: xr.Variable) -> Hashable | None:
    """The dimension of a variable that plays a role."""
    dims = axes[role].dims if role in axes else ()
    return dims[0] if len(dims) == 1 and dims[0] in data.dims else None


def horizontal(axes: Axes) -> tuple[xr.Variable, xr.Variable]:
    """Latitude and longitude as one dimension each, also from a mesh that only repeats them."""
    if "lat" not in axes or "lon" not in axes:
        raise NotGridded("it has no latitude and longitude coordinates. Name them `lat` and `lon`.")
    lat, lon = axes["lat"], axes["lon"]
    for dim in lat.dims if lat.ndim == lon.ndim == 2 else ():
        lat, lon = (
            axis.isel({dim: 0}) if (axis == axis.isel({dim: 0})).all() else axis for axis in (lat, lon)
        )
    if lat.ndim != 1 or lon.ndim != 1 or lat.dims == lon.dims:
        raise NotGridded(
            "its points are not a latitude-longitude grid (they may be a reduced Gaussian grid, a projection "
            "or a list of places). Interpolate it to a regular grid first."
        )
    if not (lat.size and lon.size and np.all(np.abs(lat.values) <= 90.001) and np.isfinite(lon.values).all()):
        raise UserError("its latitudes and longitudes are empty or are not degrees.")
    return lat.copy(data=lat.values.clip(-90, 90)) if np.abs(lat.values).max() > 90 else lat, lon


def pressures(level: xr.Variable) -> list[float] | None:
    """Levels in hPa, or None if they are not pressures."""
    units = str(level.attrs.get("units", "")).lower()
    described = " ".join(str(level.attrs.get(key, "")) for key in ("long_name", "standard_name")).lower()
    if (
        level.ndim > 1
        or level.dtype.kind not in "iuf"
        or any(w in described for w in ("model", "hybrid", "sigma"))
    ):
        return None
    values = np.atleast_1d(level.values).astype(float)
    if not units and not values.all():  # Swift's authors save their forecasts' levels as 0, 1, 2, ...
        return None
    if units in ("pa", "pascal", "pascals") or (not units and values.max(initial=0) > 1100):
        values = values / 100
    elif units == "kpa":
        values = values * 10
    elif not (units in ("", "mb") or units.startswith(("hpa", "hecto", "mbar", "millibar"))):
        return None
    return [int(value) if value.is_integer() else value for value in np.round(values, 3).tolist()]


def timeline(axes: Axes) -> tuple[xr.Variable, xr.Variable] | None:
    """The valid time and the lead, in seconds, over whichever dimensions carry them."""
    start, valid, time = (
        _instants(axes[role]) if role in axes else None for role in ("start", "valid", "time")
    )
    lead = _durations(axes["lead"]) if "lead" in axes else None
    # Beside a lead, `time` is the start, as in WeatherBench, unless CF attributes say that it is the end.
    stated = [axes[role].attrs.get("standard_name") for role in ("time", "lead") if role in axes]
    is_end = stated == ["time", "forecast_period"] and set(axes["lead"].dims) <= set(axes["time"].dims)
    if time is not None and start is None and (valid is not None or (lead is not None and not is_end)):
        start = time
    elif valid is None:
        valid = time
    if valid is None:
        if start is None:
            return None
        valid = start if lead is None else start + lead
    if lead is None:
        lead = valid * 0 if start is None else valid - start
    dims = valid.sizes | lead.sizes  # type: ignore[operator]
    return valid.set_dims(dims), lead.set_dims(dims)


def _instants(axis: xr.Variable) -> xr.Variable:
    values = axis.values
    if axis.attrs.get("units") == "day as %Y%m%d.%f":  # CDO's absolute time axis
        days, shares = np.divmod(values, 1)
        midnights = _instants(xr.Variable(axis.dims, days.astype(int)))
        return midnights + np.round(shares * 1440).astype(int) * 60
    if values.dtype.kind != "M":
        try:
            texts = (value.decode() if isinstance(value, bytes) else str(value) for value in values.flat)
            values = np.array([parse_time(text) for text in texts], "datetime64[s]").reshape(values.shape)
        except UserError:
            raise UserError(
                f"its times, such as {values.flat[0]}, are not dates. Give them units such as "
                "`hours since 1900-01-01` in the standard calendar."
            ) from None
    if np.isnat(values).any():
        raise UserError("some of its times are blank. Drop them, or write the file again.")
    return xr.Variable(axis.dims, seconds(values))


def _durations(axis: xr.Variable) -> xr.Variable:
    values = axis.values
    if values.dtype.kind != "m":
        units = str(axis.attrs.get("units", "hours")).lower()
        try:
            values = pd.to_timedelta(values.ravel(), unit=units).to_numpy().reshape(values.shape)  # type: ignore[call-overload]
        except (ValueError, TypeError):
            raise UserError(f"its lead times are in {units!r}. Give them in hours.") from None
    return xr.Variable(axis.dims, seconds(values))


def member_numbers(axis: xr.Variable | None) -> tuple[int, ...]:
    """The members' own numbers, or their positions where the labels are not numbers."""
    if axis is None or axis.ndim > 1:
        return (0,)
    labels = np.atleast_1d(axis.values)
    numbered = labels.dtype.kind in "iuf" and len(np.unique(labels.astype(int))) == len(labels)
    return tuple(labels.astype(int).tolist() if numbered else range(len(labels)))
