"""Samples from anything that the readers open. Sample number n is a pure function of the seed and n."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import grain
import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.data import BadField, Source
from aurora_jax.errors import UserError
from aurora_jax.times import describe_times, format_duration, format_time
from aurora_jax.training.objective import Batch, Model, make_batch

TRAINING, VALIDATION, TURNING = 0, 1, 2
"""What a seed is for."""
_CACHE_BYTES = 2**29
_MOST_REDRAWS = 100


class Sample(NamedTuple):
    state: np.ndarray  # [time, input channel, latitude, longitude], normalised
    targets: np.ndarray  # [step, output channel, latitude, longitude], normalised
    start: np.datetime64
    lead_hours: float
    seed: tuple[int, ...] = ()
    skipped: tuple[str, ...] = ()
    """What was wrong with each sample that this one replaces."""
    turn: int = 0
    """The columns by which the weather, the sun and the static fields are all to be moved east."""
    seen: int = 0
    """The samples of the steps before this one's."""


class Frames:
    """A model's normalised inputs and targets at one time. A small data set stays in memory."""

    def __init__(self, source: Source, model: Model, absent: Sequence[Channel] = ()):
        """Inputs that are `absent` from the data are held at their mean."""
        self.source, self.model, self._absent = source, model, set(absent)
        # Such as sea ice over land. A rollout feeds those cells back, so they must learn the input's filling.
        self._filled = {c for c in model.inputs if variables.lookup(c).fill is not None} - self._absent
        size = 4 * (len(model.inputs) + len(model.outputs)) * math.prod(model.grid.shape)
        cached = functools.lru_cache(_CACHE_BYTES // size)
        self.inputs, self.targets = cached(self._inputs), cached(self._targets)

    def _inputs(self, time: np.datetime64) -> np.ndarray:
        present = [channel for channel in self.model.inputs if channel not in self._absent]
        fields = self._normalised(present, self.source.read(present, [time], grid=self.model.grid)[0])
        if not self._absent:
            return fields
        state = np.zeros((len(self.model.inputs), *fields.shape[1:]), np.float32)
        state[[self.model.inputs.index(channel) for channel in present]] = fields
        return state

    def _targets(self, time: np.datetime64) -> np.ndarray:
        fields = self.source.read(self.model.outputs, [time], grid=self.model.grid, missing="nan")[0]
        if all(np.isnan(field).all() for field in fields):
            raise BadField(f"Every field for {format_time(time)} in {self.source.name} is blank.")
        for index, channel in enumerate(self.model.outputs):
            if channel in self._filled and np.isnan(fields[index]).any():
                with contextlib.suppress(BadField):
                    fields[index] = self.source.read([channel], [time], grid=self.model.grid)[0, 0]
        return self._normalised(self.model.outputs, fields)

    def _normalised(self, channels: Sequence[Channel], fields: np.ndarray) -> np.ndarray:
        """In place and a field at a time, which needs no second copy and stays in the processor's cache."""
        for index, channel in enumerate(channels):
            normalisation = self.model.normalisation([channel])
            # Packing leaves rain a little below zero, which has no logarithm.
            field = fields[index].clip(0) if normalisation.logarithmic.any() else fields[index]
            fields[index] = normalisation.normalise(field)[0]
        return fields


class Samples:
    """Every sample whose inputs and targets all lie among `times`, so none meets a gap or another period."""

    def __init__(
        self, frames: Frames, times: np.ndarray, rollout: int, leads: Mapping[float, float] | None = None
    ):
        """`leads` has the relative frequency of each lead time in hours. The default is the model's step."""
        self.frames, self.model = frames, frames.model
        self._steps = np.arange(1, rollout + 1)
        leads = leads or {self.model.config.timestep_hours: 1}
        starts = times[_all_among(times, self.model.history, times)]
        possible = np.stack([_all_among(starts, duration(lead) * self._steps, times) for lead in leads], 1)
        supplied, usable = possible.any(0), possible.any(1)
        self.starts, self.leads = starts[usable], np.array([*leads], float)[supplied]
        self._odds = (possible * np.array([*leads.values()], np.float32))[usable][:, supplied]

    def require_some(self, option: str, times: np.ndarray) -> None:
        if not len(self.starts):
            count, step = len(self.model.history) + len(self._steps), format_duration(self.model.timestep)
            raise UserError(
                f"{option} holds no whole sample: one needs {count} times {step} apart, "
                f"and the data there has {describe_times(times)}. Widen {option}, or add data."
            )

    def read(self, start: np.datetime64, lead_hours: float) -> Sample:
        state = [self.frames.inputs(time) for time in start + self.model.history]
        targets = [self.frames.targets(time) for time in start + duration(lead_hours) * self._steps]
        return Sample(np.stack(state), np.stack(targets), start, lead_hours)

    def shuffled(self, seed: int, turn: float = 0, batch: int = 1) -> grain.MapDataset:
        """Without end, each start once in an epoch. One with a bad field gives way to a random other.

        A share `turn` of the batches are turned, each as a whole, since its samples share the static fields.
        """

        def columns(step: int) -> int:
            random = np.random.default_rng([seed, TURNING, step])
            return int(random.integers(self.model.grid.shape[1])) if random.random() < turn else 0

        def draw(number: int, position: int) -> Sample:
            key, skipped, step = (seed, TRAINING, number), list[str](), number // batch
            random = np.random.default_rng([*key, 1])
            for _ in range(_MOST_REDRAWS):
                odds = self._odds[position].astype(float)
                try:
                    sample = self.read(self.starts[position], random.choice(self.leads, p=odds / odds.sum()))
                    return sample._replace(
                        seed=key, skipped=tuple(skipped), turn=columns(step), seen=step * batch
                    )
                except BadField as error:
                    skipped.append(str(error))
                    position = int(random.integers(len(self.starts)))
            raise UserError(f"{_MOST_REDRAWS} samples in a row had a bad field. The last: {skipped[-1]}")

        order = grain.MapDataset.range(len(self.starts)).shuffle(seed % 2**32).repeat()
        return order.map_with_index(draw)

    def spread(self, most: int) -> grain.MapDataset:
        """Fixed samples from across the period, with fixed seeds. One with a bad field has no targets."""
        parts = np.array_split(self.starts, min(most, len(self.starts)))
        # At random within each part, since even spacing could meet only one hour of the day.
        starts = [np.random.default_rng(number).choice(part) for number, part in enumerate(parts)]

        def draw(number: int) -> Sample:
            try:
                sample = self.read(starts[number], self.leads[0])
            except BadField as error:
                sample = self.blank()._replace(skipped=(str(error),))
            return sample._replace(seed=(0, VALIDATION, number))

        return grain.MapDataset.range(len(starts)).map(draw)

    def blank(self) -> Sample:
        """A sample that counts for nothing in any score."""
        model = self.model
        state = np.zeros((len(model.history), len(model.inputs), *model.grid.shape), np.float32)
        targets = np.full((len(self._steps), len(model.outputs), *model.grid.shape), np.nan, np.float32)
        return Sample(state, targets, self.starts[0], self.leads[0])


class Loaded(NamedTuple):
    batch: Batch
    skipped: tuple[str, ...]
    turn: int
    """The batch has been turned by this many columns, and the static fields must be too."""


def micro_batches(
    samples: grain.MapDataset,
    model: Model,
    size: int,
    rows: np.ndarray,
    first: int,
    place: Any,
    readers: int,
) -> Iterator[Loaded]:
    """Micro-batches of `size` from number `first` on, read and put on the devices ahead of their use.

    Args:
        rows: the positions in each that this process loads.
        place: puts this process's share of a batch on the devices.
    """

    def own(index: int) -> Sample:
        batch, row = divmod(index, len(rows))
        return samples[(first + batch) * size + int(rows[row])]

    def collate(chosen: Sequence[Sample]) -> Loaded:
        state, targets, starts, leads, seeds, skipped, (turn, *_), seen = zip(*chosen, strict=True)
        batch = make_batch(model, np.stack(state), np.stack(targets), starts, seeds, leads, seen)
        if turn:
            fields = batch.state, batch.targets, batch.clock.sun.hour
            state, targets, hour = (np.roll(field, turn, -1) for field in fields)
            clock = batch.clock._replace(sun=batch.clock.sun._replace(hour=hour))
            batch = batch._replace(state=state, targets=targets, clock=clock)
        return Loaded(place(batch), sum(skipped, ()), turn)

    mine = grain.MapDataset.range((len(samples) // size - first) * len(rows)).map(own)
    options = grain.ReadOptions(num_threads=readers, prefetch_buffer_size=max(readers, len(rows)))
    batches = mine.to_iter_dataset(options).batch(len(rows), batch_fn=collate)
    return iter(grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=1))


def duration(hours: float) -> np.timedelta64:
    return np.timedelta64(round(hours * 3600), "s")


def pairs(times: np.ndarray, hours: float) -> np.ndarray:
    """Those of the times that have another so many hours later."""
    return times[_all_among(times, np.array([duration(hours)]), times)]


def _all_among(starts: np.ndarray, offsets: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The `times` rise."""
    wanted = starts[:, None] + offsets
    return np.asarray((times.take(times.searchsorted(wanted), mode="clip") == wanted).all(1))
