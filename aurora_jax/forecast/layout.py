"""WeatherBench's layout for a forecast, and the formats that it is saved in."""

import json
import math
import re
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from aurora_jax.errors import UserError
from aurora_jax.forecast.places import Place
from aurora_jax.forecast.stores import Index, Store
from aurora_jax.forecast.summaries import Product
from aurora_jax.times import HOUR
from aurora_jax.verify.tables import write_table


class Layout:
    """The variables of a forecast and their dimensions. `members` is None where there is no such axis."""

    def __init__(
        self,
        products: Sequence[Product],
        starts: np.ndarray,
        members: Sequence[int] | None,
        leads: np.ndarray,
        place: Place,
    ) -> None:
        self.levels = sorted({product.level for product in products if product.level is not None})
        self._numbered = members is not None
        levels = np.array(self.levels, float)
        axes = {
            "time": (starts.astype("datetime64[ns]"), {"standard_name": "forecast_reference_time"}),
            "number": (np.array(members or (), np.int64), {"standard_name": "realization"}),
            "prediction_timedelta": (leads.astype("timedelta64[ns]"), {"standard_name": "forecast_period"}),
            "level": (
                levels if (levels % 1).any() else levels.astype(np.int64),
                {"standard_name": "air_pressure", "units": "hPa", "positive": "down"},
            ),
        }
        axes = {name: axis for name, axis in axes.items() if len(axis[0])}
        self.coordinates = {name: (name, *axis) for name, axis in axes.items()} | place.coordinates
        sizes = {name: len(coordinate[1]) for name, coordinate in self.coordinates.items()}
        _check_names(products, self.coordinates)
        self.attributes: dict[str, dict[str, Any]] = {
            product.name: product.attributes for product in products
        }
        self.dims = {
            product.name: (*(dim for dim in axes if dim != "level" or product.level is not None), *place.dims)
            for product in products
        }
        held = {(product.name, product.level) for product in products}
        self._unheld: list[tuple[str, Index]] = [
            (name, (*[slice(None)] * dims.index("level"), row))
            for name, dims in self.dims.items()
            for row, level in enumerate(self.levels)
            if "level" in dims and (name, level) not in held
        ]
        """Variables share one axis of levels, and Swift need not have each on all of them."""
        for name in {name for name, _ in self._unheld}:
            present = [level for level in self.levels if (name, level) in held]
            self.attributes[name] = self.attributes[name] | {"levels_present": present}
        self.shapes = {name: tuple(sizes[dim] for dim in dims) for name, dims in self.dims.items()}

    def index(self, product: Product, start: int, members: int | slice, lead: int) -> Index:
        level = () if product.level is None else (self.levels.index(product.level),)
        return (start, *[members] * self._numbered, lead, *level)

    def dataset(self, store: Store, attributes: Mapping[str, Any]) -> xr.Dataset:
        """The forecast, from a store whose arrays are NumPy's."""
        for name, index in self._unheld:
            store.write(name, index, np.array([np.nan], np.float32))
        fields = {name: (self.dims[name], store.arrays[name], self.attributes[name]) for name in self.dims}
        return xr.Dataset(fields, self.coordinates, attributes)

    def complete_zarr(self, folder: Path, attributes: Mapping[str, Any]) -> None:
        """Give the arrays of a `ZarrStore` their names and coordinates. Only then does the folder open."""
        for name, dims in self.dims.items():
            (folder / name / ".zattrs").write_text(
                json.dumps({"_ARRAY_DIMENSIONS": dims, **self.attributes[name]})
            )
        frame = xr.Dataset(coords=self.coordinates, attrs=attributes)
        frame.to_zarr(folder, mode="a", zarr_format=2, consolidated=True)


def _check_names(products: Sequence[Product], coordinates: Collection[str]) -> None:
    """A fine-tune names its own variables, and in Zarr each name becomes a folder."""
    owners: dict[str, tuple[str, bool]] = {}
    for product in products:
        name, owner = product.name, (product.channel.name, product.channel.level is None)
        if (
            owners.setdefault(name, owner) != owner
            or name in coordinates
            or not re.fullmatch(r"\w[^/\\]*", name)
        ):
            raise UserError(
                f"The model's variable {owner[0]!r} cannot be saved as {name!r}: that name is taken, "
                "or is not plain. Leave it out with --variables."
            )


def size_in_bytes(shapes: Mapping[str, tuple[int, ...]]) -> int:
    return 4 * sum(map(math.prod, shapes.values()))


def zarr_to_netcdf(folder: Path, file: Path) -> None:
    """Copy a field at a time. Uncompressed, since netCDF does that on one core, slower than a step."""
    with xr.open_zarr(folder, chunks={}, decode_timedelta=True) as forecast:
        chunks = {name: {"chunksizes": array.encoding["chunks"]} for name, array in forecast.items()}
        forecast.drop_encoding().to_netcdf(file, engine="netcdf4", encoding=chunks)


def write_csv(forecast: xr.Dataset, file: Path, scratch: Path) -> None:
    """A row for each start, member, point and lead, and a column for each variable and level."""
    outer = [dim for dim in ("time", "number") if dim in forecast.dims]
    with file.open("wb") as whole:
        for count, index in enumerate(np.ndindex(*(forecast.sizes[dim] for dim in outer))):
            write_table(_table(forecast.isel(dict(zip(outer, index, strict=True)))), scratch)
            with scratch.open("rb") as part:
                if count:
                    part.readline()
                shutil.copyfileobj(part, whole)


def _table(run: xr.Dataset) -> Any:
    lead = run["prediction_timedelta"].variable
    columns = {"init": run["time"].variable}
    if "number" in run.coords:
        columns["member"] = run["number"].variable
    columns |= {"lead_hours": lead / HOUR, "valid_time": run["time"].variable + lead}
    for name, array in run.items():
        if "level" in array.dims:
            levels = run["level"].values.tolist()
            for level in np.ravel(array.attrs.get("levels_present", levels)):
                columns[f"{name}_{level:g}"] = array.variable.isel(level=levels.index(level))
        else:
            columns[str(name)] = array.variable
    places = {name: run[name].variable for name in ("latitude", "longitude")}
    rows = xr.Dataset(places | columns, {"point": run["point"].variable})
    table = rows.to_dataframe(["point", "prediction_timedelta"]).reset_index()
    return table[["point", *places, *columns]]
