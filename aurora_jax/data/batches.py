"""The files that microsoft-aurora's `Batch.to_netcdf` writes.

Each variable has its kind before its name, and each sample has one time stamp: that of its latest fields.
How long before them the others lie is the model's to say.
"""

import collections
from collections.abc import Hashable, Sequence

import numpy as np
import xarray as xr

from aurora_jax.data.arrays import ArrayStore
from aurora_jax.data.naming import ON_LEVELS
from aurora_jax.errors import UserError

_KINDS = ("surf_", "static_", "atmos_")


class BatchStore(ArrayStore):
    """One sample of a batch."""

    _sample: xr.Dataset

    @classmethod
    def of_sample(cls, sample: xr.Dataset, name: str, step: np.timedelta64 | None = None) -> "BatchStore":
        """Without a step, it has the latest time alone."""
        count = sample.sizes["history"]
        times = (
            sample.time.values[None] if step is None else sample.time.values + np.arange(1 - count, 1) * step
        )
        dated = sample.drop_vars("time").isel(history=slice(count - len(times), None)).rename(history="time")
        store = cls.of(dated.assign_coords(time=times), name)[0]
        store._sample = sample
        if len(times) < count:
            store.notes.append(
                f"{name} is a Batch, which does not date its earlier fields. A forecast takes them to lie "
                "its model's step apart; in Python, give open_sources the `step`."
            )
        return store

    def with_step(self, step: np.timedelta64) -> "BatchStore":
        store = self.of_sample(self._sample, self.name, step)
        store.files = self.files
        return store


def dataset_stores(dataset: xr.Dataset, name: str) -> Sequence[ArrayStore]:
    """The stores in any dataset. A batch's samples that share a time are the members of an ensemble."""
    kinds = [str(key).startswith(_KINDS) for key in dataset.data_vars]
    if not (any(kinds) and "history" in dataset.dims and "time" in dataset.coords):
        return ArrayStore.of(dataset, name)
    times, batch = np.ravel(dataset.time.values), dataset.drop_vars("time")
    if times.dtype.kind != "M" or len(times) != batch.sizes.get("batch", 1):
        raise UserError(f"Cannot read {name}: it is a Batch, but its `time` is not one date for each sample.")
    batch = batch.rename(_plain_names(list(batch.data_vars)))
    seen: collections.Counter[np.datetime64] = collections.Counter()
    stores = []
    for index, time in enumerate(times):
        sample = batch.isel(batch=index, missing_dims="ignore").assign_coords(time=time, number=seen[time])
        stores.append(BatchStore.of_sample(sample, name))
        seen[time] += 1
    return stores


def _plain_names(keys: Sequence[Hashable]) -> dict[Hashable, str]:
    names = {key: str(key).partition("_")[2] for key in keys if str(key).startswith(_KINDS)}
    uses = collections.Counter(names.values())
    return {
        key: name + ON_LEVELS * (uses[name] > 1 and str(key).startswith("atmos_"))
        for key, name in names.items()
    }
