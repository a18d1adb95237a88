"""Area-weighted scores as plain functions of xarray objects.

Each takes a forecast and a truth, as `DataArray`s or `Dataset`s, in memory or backed by Dask, and
averages over `dims`: by default `time`, `latitude` and `longitude`. Members lie along `number`. A forecast
with `prediction_timedelta` meets the truth at its valid times. Points are matched by their coordinates, and
one where the truth or any member is missing is left out. Wave directions, known by name, are angles.

    >>> rmse(forecast["2m_temperature"], truth["2m_temperature"])  # by lead
    >>> all_scores(forecast["geopotential"], truth["geopotential"])  # every score, for the price of one
"""

from collections.abc import Hashable, Sequence
from typing import TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from aurora_jax.data.axes import find_axes
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.variables import lookup
from aurora_jax.verify import sums
from aurora_jax.verify.alignment import as_slice, positions, shared_grid
from aurora_jax.verify.pointwise import pointwise

Fields = TypeVar("Fields", xr.DataArray, xr.Dataset)
Reference = xr.DataArray | xr.Dataset
Dims = str | Sequence[str] | None

_SPACE = ("latitude", "longitude")
_LEAD = "prediction_timedelta"
_NAMES = {"lat": "latitude", "lon": "longitude", "level": "level", "member": "number", "lead": _LEAD}
_NAMES |= dict.fromkeys(("start", "time", "valid"), "time")
"""WeatherBench's name for each role of `find_axes`."""


def rmse(forecast: Fields, truth: Reference, dims: Dims = None) -> Fields:
    """Root mean squared error of the ensemble mean, pooled before the root."""
    return _one("rmse", forecast, truth, dims)


def mae(forecast: Fields, truth: Reference, dims: Dims = None) -> Fields:
    """Mean absolute error of the ensemble mean."""
    return _one("mae", forecast, truth, dims)


def bias(forecast: Fields, truth: Reference, dims: Dims = None) -> Fields:
    """Mean of forecast minus truth."""
    return _one("bias", forecast, truth, dims)


def acc(forecast: Fields, truth: Reference, climatology: Reference, dims: Dims = None) -> Fields:
    """Uncentred anomaly correlation of the ensemble mean, pooled before the ratio.

    `climatology` is a single field, or has WeatherBench's `dayofyear` and `hour`, or `month`, or `time`.
    """
    return _one("acc", forecast, truth, dims, climatology)


def crps(forecast: Fields, truth: Reference, dims: Dims = None) -> Fields:
    """Fair continuous ranked probability score (Weyn et al. 2026, equation 2). For one member, the MAE."""
    return _one("crps", forecast, truth, dims)


def spread(forecast: Fields, truth: Reference, dims: Dims = None) -> Fields:
    """Root of the members' mean unbiased variance, over the points that the truth has."""
    return _one("spread", forecast, truth, dims)


def spread_skill(forecast: Fields, truth: Reference, dims: Dims = None) -> Fields:
    """√((M + 1) / M) × spread / RMSE, which is 1 for a calibrated ensemble of any size M."""
    return _one("spread_skill", forecast, truth, dims)


def rank_histogram(forecast: Fields, truth: Reference, dims: Dims = None) -> Fields:
    """How often the truth takes each `rank`, from 1 (below all members) to M + 1. Ties share their ranks."""
    return _one("rank_histogram", forecast, truth, dims)


def all_scores(
    forecast: xr.DataArray, truth: Reference, dims: Dims = None, climatology: Reference | None = None
) -> xr.Dataset:
    """Every score of one variable, from one pass over the members."""
    spellings = _spellings(forecast)
    forecast, truth, climatology = _aligned(forecast, truth, climatology)
    if dims is None:
        dims = [dim for dim in ("time", *_SPACE) if dim in forecast.dims]
    dims = [spellings.get(dim, dim) for dim in ([dims] if isinstance(dims, str) else dims)]
    if unknown := [dim for dim in dims if dim not in forecast.dims or dim == "number"]:
        raise UserError(
            f"Scores cannot be averaged over {unknown[0]!r}. Name other dimensions of the forecast."
        )
    space = [dim for dim in _SPACE if dim in dims]
    members = forecast.sizes["number"]
    weights = np.cos(np.deg2rad(forecast["latitude"].astype(float))) if "latitude" in dims else 1.0
    angle = lookup(str(forecast.name)).is_angle
    anomaly = [] if climatology is None or angle else [truth - climatology]
    fields = [forecast, truth, xr.DataArray(weights), *anomaly]
    fields = [field.expand_dims({d: forecast[d] for d in space if d not in field.dims}) for field in fields]
    total = xr.apply_ufunc(
        _field_sums,
        *fields,
        kwargs={"space": len(space), "angle": angle},
        input_core_dims=[["number", *space], *[space] * (len(fields) - 1)],
        output_core_dims=[["sum"]],
        dask="parallelized",
        output_dtypes=[float],
        dask_gufunc_kwargs={"output_sizes": {"sum": sums.size(members)}, "allow_rechunk": True},
    )
    total = total.sum([dim for dim in dims if dim not in space]).compute()
    kept = total.dims[:-1]
    scores = xr.Dataset({name: (kept, v) for name, v in sums.finish(total.values).items()}, total.coords)
    if members > 1:
        scores["rank_histogram"] = (*kept, "rank"), sums.rank_frequencies(total.values)
        scores["rank"] = np.arange(1, members + 2)
    return scores if climatology is not None else scores.drop_vars("acc")


def _one(
    name: str, forecast: Fields, truth: Reference, dims: Dims, climatology: Reference | None = None
) -> Fields:
    if isinstance(forecast, xr.Dataset):
        held = truth.data_vars if isinstance(truth, xr.Dataset) else [truth.name]
        if not (shared := [variable for variable in forecast.data_vars if variable in held]):
            raise UserError(f"The truth has none of {list(forecast.data_vars)}. Give both the same names.")
        return xr.Dataset({v: _one(name, forecast[v], truth, dims, climatology) for v in shared})
    scores = all_scores(forecast, truth, dims, climatology)
    if name not in scores:
        raise UserError(f"{name} needs an ensemble: two or more members along a dimension named 'number'.")
    return scores[name]


def _field_sums(members: np.ndarray, *fields: np.ndarray, space: int, angle: bool) -> np.ndarray:
    """`members: [..., member, *space]`, and the truth, weights and perhaps anomaly `[..., *space]`."""
    members = np.moveaxis(members, -1 - space, 0)
    shape = np.broadcast_shapes(members.shape[1:], *(field.shape for field in fields))
    members = np.expand_dims(members, tuple(range(1, len(shape) + 2 - members.ndim)))
    members = np.broadcast_to(members, (len(members), *shape))
    truth, weights, *anomaly = (np.broadcast_to(field, shape) for field in fields)
    kept = shape[: len(shape) - space]
    result = np.empty((*kept, sums.size(len(members))))
    looped = kept if space == 2 else ()  # Whole fields go one at a time, so none of the input is copied.
    for index in np.ndindex(looped):
        flat = (*kept[len(looped) :], -1)
        point = pointwise(members[:, *index].reshape(len(members), *flat), truth[index].reshape(flat), angle)
        rest = [field[index].reshape(flat) for field in (weights, *anomaly)]
        result[index] = sums.weighted_sums(point, len(members), *rest)
    return result


def _aligned(
    forecast: xr.DataArray, truth: Reference, climatology: Reference | None
) -> tuple[xr.DataArray, xr.DataArray, xr.DataArray | None]:
    """All three at the same points, levels and valid times, with members along `number`."""
    given = {"forecast": forecast, "truth": truth, "climatology": climatology}
    named = {}
    for role, field in given.items():
        if isinstance(field, xr.Dataset) and forecast.name not in field.data_vars:
            raise UserError(f"The {role} has no {forecast.name}. Give both the same names.")
        if field is not None:
            named[role] = _respelled(field[forecast.name] if isinstance(field, xr.Dataset) else field)
    gridded = {role: field for role, field in named.items() if set(_SPACE) <= set(field.dims)}
    if "forecast" in gridded:
        grid = shared_grid({role: _grid(field) for role, field in gridded.items()})
        named |= {role: on_grid(field, grid) for role, field in gridded.items()}
    forecast, truth = named.pop("forecast"), named.pop("truth")
    if "number" not in forecast.dims:
        forecast = forecast.expand_dims("number")
    if "level" in truth.coords and "level" in forecast.coords:
        truth = truth if "level" in truth.dims else truth.expand_dims("level")
        if not np.isin(forecast["level"], truth["level"]).any():
            raise UserError(f"The truth has none of the forecast's levels, only {truth['level'].values}.")
        truth = truth if "level" in forecast.dims else truth.sel(level=forecast["level"])
    valid = _valid_times(forecast)
    if valid is not None and _LEAD not in truth.dims and (observed := _valid_times(truth)) is not None:
        truth = _at_times(
            truth.drop_vars(_LEAD, errors="ignore").assign_coords(time=observed.variable), valid
        )
    if extra := [dim for dim in truth.dims if dim not in forecast.dims or dim == "number"]:
        raise UserError(
            f"The truth has a dimension {extra[0]} that does not match the forecast. Select along it."
        )
    normal = named.get("climatology")
    if normal is not None and valid is not None:
        calendar = {
            dim: getattr(valid.dt, dim) for dim in ("dayofyear", "hour", "month") if dim in normal.dims
        }
        if lacking := [dim for dim, wanted in calendar.items() if not wanted.isin(normal[dim].values).all()]:
            raise UserError(f"The climatology lacks a {lacking[0]} at which the forecast is valid. Add it.")
        normal = _at_times(normal, valid) if "time" in normal.dims else normal.sel(calendar)
    fields = [field.reset_coords(drop=True) for field in (forecast, truth, normal) if field is not None]
    forecast, truth, *rest = xr.align(*fields, join="inner", copy=False)
    if not forecast.size:
        raise UserError("The forecast and the truth share no coordinates. Check their levels and times.")
    return forecast, truth, rest[0] if rest else None


def _spellings(field: xr.DataArray) -> dict[Hashable, str]:
    """WeatherBench's name for each coordinate that the readers would recognise."""
    axes = find_axes(field.to_dataset(name="_"))
    names: dict[Hashable, str] = {}
    for role, new in _NAMES.items():
        if role in axes and new not in names.values():
            own = (
                name for name in (*field.dims, *field.coords) if field[name].variable.identical(axes[role])
            )
            names[next(own)] = new
    return names


def _respelled(field: xr.DataArray) -> xr.DataArray:
    """`field` with WeatherBench's names for its coordinates, and with leads as lengths of time."""
    if "valid_time" in field.dims:
        field = field.drop_vars(["time", "step", _LEAD], errors="ignore")
    names = {old: new for old, new in _spellings(field).items() if old != new}
    field = field.drop_vars(names.values(), errors="ignore").rename(names)
    if _LEAD in field.coords and (lead := field[_LEAD].variable).dtype.kind != "m":
        unit = pd.to_timedelta(1, lead.attrs.get("units", "hours")).to_numpy()
        field = field.assign_coords({_LEAD: (lead.dims, lead.values * unit)})
    return field


def _valid_times(field: xr.DataArray) -> xr.DataArray | None:
    time = field["time"] if "time" in field.coords else None
    return time + field[_LEAD] if time is not None and _LEAD in field.coords else time


def _grid(field: xr.DataArray) -> Grid:
    lat, lon = (field[dim].values.astype(float) for dim in _SPACE)
    return Grid.of(np.unique(lat)[::-1], np.unique(lon.round(6) % 360))


def on_grid(field: xr.DataArray, grid: Grid) -> xr.DataArray:
    """`field` at the points of a grid, in the grid's order."""
    field, axes = _respelled(field), dict(zip(_SPACE, (grid.lat, grid.lon), strict=True))
    index = {dim: positions(axis, field[dim].values) for dim, axis in axes.items()}
    if any((found < 0).any() for found in index.values()):
        raise UserError(f"{field.name} is on {_grid(field)}, which lacks points of {grid}. Regrid it.")
    return field.isel({dim: as_slice(found) for dim, found in index.items()}).assign_coords(axes)


def _at_times(field: xr.DataArray, valid: xr.DataArray) -> xr.DataArray:
    """`field` at each valid time, and NaN at those it lacks."""
    if "time" not in field.dims:
        field = field.expand_dims("time")
    field = field.drop_duplicates("time") if field.indexes["time"].has_duplicates else field
    index = valid.copy(data=field.indexes["time"].get_indexer(valid.values.ravel()).reshape(valid.shape))
    if (index < 0).all():
        raise UserError("The truth has none of the forecast's valid times. Give one that covers them.")
    taken = field.drop_vars("time").rename(time="valid").isel(valid=index.reset_coords(drop=True))
    return taken.where(index >= 0) if (index < 0).any() else taken
