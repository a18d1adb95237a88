"""Where a forecast goes: into memory, or to a file that appears only once it is whole."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rich import filesize

from aurora_jax import outputs, replacing
from aurora_jax.errors import UserError
from aurora_jax.forecast.journal import Journal
from aurora_jax.forecast.layout import size_in_bytes, write_csv, zarr_to_netcdf
from aurora_jax.forecast.places import Points
from aurora_jax.forecast.plan import Plan
from aurora_jax.forecast.stores import MappedStore, Store, ZarrStore

_NETCDF = (".nc", ".nc4", ".netcdf")
_FOREIGN = (".grib", ".grib2", ".grb", ".grb2", ".h5", ".zip", ".npy", ".npz", ".partial", ".replaced")
_CSV_GROWTH = 5
"""A float32 takes up to 16 characters, and each row has some of its own."""
_LESS = "Save less with --variables, --levels, --region, --points, --statistics or a longer --every"


def describe_size(size: float) -> str:
    return filesize.decimal(round(size))


def _scratch_shapes(plan: Plan) -> Mapping[str, tuple[int, ...]]:
    return plan.summary.shapes if plan.summary else {}


def in_memory(plan: Plan) -> tuple[Store, Store]:
    """The stores for the forecast and for the statistics' running sums."""
    size = size_in_bytes(plan.layout.shapes) + size_in_bytes(_scratch_shapes(plan))
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if size > memory / 2:
        raise UserError(
            f"This forecast takes {describe_size(size)}, over half of this computer's memory. "
            "Stream it to disk with `save`, or ask for fewer `variables`, `levels` or `members`."
        )
    return Store(plan.layout.shapes), Store(_scratch_shapes(plan))


def check_path(out: str | os.PathLike[str], overwrite: bool) -> Path:
    if Path(out).suffix.lower() in _FOREIGN:
        raise UserError(f"Cannot write {out}. Name a local NAME.zarr or NAME.nc, or NAME.csv for --points.")
    return replacing.output_path(out, overwrite, (".zarr", ".csv", *_NETCDF))


class Destination:
    """A forecast grows in `OUT.work.partial`, which no reader opens, and moves to OUT when whole."""

    def __init__(self, path: Path, plan: Plan, settings: Mapping[str, Any]) -> None:
        self.path, self._plan = path, plan
        self._suffix, self._at_points = path.suffix.lower(), isinstance(plan.place, Points)
        if self._suffix == ".csv" and not self._at_points:
            raise UserError("A CSV file holds series at points. Pass --points, or name a .zarr or .nc file.")
        self._work = path.resolve().with_name(f"{path.resolve().name}.work.partial")
        self._fields = self._work / "fields"
        self.journal = Journal(self._work, settings)
        self.size = size_in_bytes(plan.layout.shapes) * (_CSV_GROWTH if self._suffix == ".csv" else 1)
        """The most that the finished forecast can take. Zarr's compression usually saves a third of it."""

    @contextlib.contextmanager
    def writing(self, overwrite: bool) -> Iterator[Path]:
        """Hold the output, and yield the path to `finish` at. Finished members outlive a failure."""
        with outputs.staged(self.path, overwrite, resumable=True) as partial:
            self._take_back(partial)
            self.journal.resume(overwrite)
            try:
                self._check_room()
                with outputs.noticing_full_disk(self.path):
                    yield partial
            except BaseException:
                self._take_back(partial)
                if not self.journal.entries:
                    outputs.remove(self._work)
                raise
        outputs.remove(self._work)

    def _take_back(self, partial: Path) -> None:
        """Undo a `finish` that was cut short. A journal whose fields have gone for good is void."""
        if self._work.is_dir() and not self._fields.exists():
            partial.rename(self._fields) if partial.is_dir() else outputs.remove(self._work)
        outputs.remove(partial)

    def _check_room(self) -> None:
        plan = self._plan
        fields = size_in_bytes(plan.layout.shapes)
        needed = size_in_bytes(_scratch_shapes(plan)) + fields * (1 - self.journal.finished / plan.run_count)
        if self._at_points or self._suffix in _NETCDF:
            needed += self.size
        free = shutil.disk_usage(self._work.parent).free
        if needed > free:
            raise UserError(
                f"This forecast needs up to {describe_size(needed)}, but {self._work.parent} has "
                f"{describe_size(free)} free. {_LESS}, or choose another disk."
            )

    def stores(self) -> tuple[Store, Store]:
        """The stores for the forecast and for the statistics' running sums."""
        kind = MappedStore if self._at_points else ZarrStore
        plan = self._plan
        return kind(plan.layout.shapes, self._fields), kind(_scratch_shapes(plan), self._work / "sums")

    def finish(self, store: Store, attributes: Mapping[str, Any], partial: Path) -> None:
        layout, fields = self._plan.layout, self._fields
        if self._at_points:
            forecast = layout.dataset(store, attributes)
            if self._suffix == ".csv":
                write_csv(forecast, partial, self._work / "rows.csv")
            elif self._suffix in _NETCDF:
                forecast.to_netcdf(partial, engine="netcdf4")
            else:
                forecast.to_zarr(partial, zarr_format=2, consolidated=True)
            return
        layout.complete_zarr(fields, attributes)
        if self._suffix in _NETCDF:
            zarr_to_netcdf(fields, partial)
        else:
            fields.rename(partial)
