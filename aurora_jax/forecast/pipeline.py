"""Keeping the device busy: the next start is read, and past leads are written, while a step computes."""

import collections
import dataclasses
import functools
import io
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import pandas as pd

from aurora_jax.channels import Channel
from aurora_jax.errors import UserError
from aurora_jax.forecast import stepping
from aurora_jax.forecast.batching import sample_shards
from aurora_jax.forecast.contents import RecentHours
from aurora_jax.forecast.journal import Entry, Journal, checksum
from aurora_jax.forecast.plan import Plan, Run
from aurora_jax.forecast.stepping import Frame
from aurora_jax.forecast.stores import Store
from aurora_jax.forecast.summaries import Product
from aurora_jax.times import format_duration, format_time
from aurora_jax.variables import describe_channels

DEVICE_BYTES = 2**28
"""The device memory to spend on each of: finished frames that wait, and an encoding that members share."""
FRAMES_IN_WRITING = 3


@dataclasses.dataclass(eq=False)
class Batch:
    runs: list[Run]
    padded: list[Run]
    """The runs, with the last repeated until every device has one."""
    checksums: list[int]


class StartReader:
    """Reads the starts of batches. A start that members share is read once."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._latest: dict[Run, tuple[np.ndarray, int]] = {}

    def origin(self, run: Run) -> Run:
        """The first run that has the same start."""
        return run if self._plan.starts.perturbed else Run(run.start, 0)

    def read(self, numbers: range) -> tuple[Batch, np.ndarray]:
        """The batch, and its fields [batch, time, input channel, latitude, longitude]."""
        plan, starts = self._plan, self._plan.starts
        runs = plan.runs(numbers.start, len(numbers))
        origins = [self.origin(run) for run in runs]
        self._latest = {origin: self._latest[origin] for origin in origins if origin in self._latest}
        for origin in origins:
            if origin not in self._latest:
                fields = starts.read(starts.times[origin.start], starts.members[origin.member])
                self._latest[origin] = fields, checksum(fields)
        padded = runs + runs[-1:] * (plan.batch_size - len(runs))
        states = [self._latest[self.origin(run)][0] for run in padded]
        batch = Batch(runs, padded, [self._latest[origin][1] for origin in origins])
        return batch, states[0][None] if len(set(origins)) == len(padded) == 1 else np.stack(states)


def confirm(plan: Plan, reader: StartReader, journal: Journal) -> None:
    """Keep of an earlier run's work what was made from the same input as there is now."""
    firsts = np.cumsum([0, *(len(entry.checksums) for entry in journal.entries)]).tolist()
    for first, entry in zip(firsts, journal.entries, strict=False):
        numbers = range(first, first + len(entry.checksums))
        if [reader.read(range(n, n + 1))[0].checksums[0] for n in numbers] != entry.checksums:
            # The running sums have gone past this batch, so statistics begin their start again.
            journal.keep(firsts.index(first - first % len(plan.starts.members) if plan.summary else first))
            return
    journal.keep(len(journal.entries))


def run(
    plan: Plan,
    weights: Any,
    reader: StartReader,
    stores: tuple[Store, Store],
    journal: Journal,
    advance: Callable[[int], None],
) -> None:
    """Make the runs that the journal lacks. `advance` is told of each saved lead, with the number of runs."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    last, writer = plan.contents.leads[-1], None
    with ThreadPoolExecutor(min(cores, 16)) as writing, ThreadPoolExecutor(1) as tracking:
        dispatched = _dispatched(plan, weights, reader, plan.batches(journal.finished))
        for batch, frame in _fetched(dispatched, sample_shards(plan.model)):
            _check_finite(plan, batch, frame)
            writer = writer or _BatchWriter(plan, batch, *stores, len(journal.entries), writing, tracking)
            if writer.add(frame):
                advance(len(batch.runs))
            if frame.lead == last:
                journal.add(Entry(batch.checksums, writer.finish()))
                writer = None


def _dispatched(
    plan: Plan, weights: Any, reader: StartReader, batches: Sequence[range]
) -> Iterator[tuple[Batch, Frame]]:
    """The frames of all batches, still on the device."""
    model, wanted = plan.model, plan.contents.wanted
    shared: dict[tuple[Run, ...], Any] = {}
    with ThreadPoolExecutor(1) as reading:
        ahead = reading.submit(reader.read, batches[0])
        for following in (*batches[1:], None):
            batch, fields = ahead.result()
            ahead = reading.submit(reader.read, following) if following else Future()
            times, origins = plan.times(batch.padded), tuple(map(reader.origin, batch.padded))
            shared = {origins: shared[origins]} if origins in shared else {}
            state = stepping.start_state(model, fields)
            tokens = shared[origins] if shared else stepping.start_tokens(model, weights, state, times)
            # A single step holds its encoding to the end anyway.
            size = sum(leaf.nbytes for leaf in jax.tree.leaves(tokens)) // sample_shards(model)
            if size <= DEVICE_BYTES or plan.contents.leads[-1] <= model.timestep:
                shared[origins] = tokens
            noise, raw = plan.noise(batch.padded), plan.options.raw
            frames = stepping.frames(model, weights, state, times, wanted, noise, raw=raw, tokens=tokens)
            del fields, state, tokens
            yield from map(functools.partial(_transfer, batch), frames)


def _transfer(batch: Batch, frame: Frame) -> tuple[Batch, Frame]:
    frame.fields.copy_to_host_async()
    frame.finite.copy_to_host_async()
    return batch, frame


def _fetched(dispatched: Iterator[tuple[Batch, Frame]], shards: int) -> Iterator[tuple[Batch, Frame]]:
    """The frames on the host. The device always has one or two more steps to get on with."""
    waiting: collections.deque[tuple[Batch, Frame]] = collections.deque()

    def oldest() -> tuple[Batch, Frame]:
        batch, frame = waiting.popleft()
        count = len(batch.runs)
        return batch, frame._replace(fields=np.asarray(frame.fields)[:count], finite=np.asarray(frame.finite))

    def too_many() -> bool:
        size = sum(frame.fields.nbytes for _, frame in waiting) // shards
        return len(waiting) > (1 if size > 1.5 * DEVICE_BYTES else 2)

    failure = None
    try:
        for item in dispatched:
            waiting.append(item)
            del item
            while too_many():
                yield oldest()
    except (UserError, OSError) as error:  # A start that cannot be read must not cost the member before it.
        failure = error
    while waiting:
        yield oldest()
    if failure:
        raise failure


def _check_finite(plan: Plan, batch: Batch, frame: Frame) -> None:
    for run, finite in zip(batch.runs, frame.finite, strict=False):
        if not finite.all():
            fields = describe_channels(c for c, fine in zip(frame.checked, finite, strict=True) if not fine)
            fix = "--precision float32" if plan.model.compute.precision != "float32" else "a shorter --lead"
            raise UserError(
                f"Member {plan.starts.members[run.member]} from {format_time(plan.starts.times[run.start])} "
                f"turned non-finite at lead {format_duration(frame.lead)}, in {fields}. Check that the model "
                f"suits this input, or try {fix}."
            )


class _BatchWriter:
    """Takes one batch's frames in order, and leaves the work on each field to a pool of threads."""

    def __init__(
        self,
        plan: Plan,
        batch: Batch,
        store: Store,
        scratch: Store,
        turn: int,
        writing: ThreadPoolExecutor,
        tracking: ThreadPoolExecutor,
    ) -> None:
        self._plan, self._runs, self._turn = plan, batch.runs, turn
        self._store, self._scratch, self._writing, self._tracking = store, scratch, writing, tracking
        self._recent = RecentHours(plan.contents)
        self._pending: collections.deque[list[Future]] = collections.deque()
        model = plan.model
        self._storms = plan.storms and type(plan.storms)(plan.storms.storms, model.grid, model.outputs)

    def add(self, frame: Frame) -> bool:
        """Whether the frame's lead is one of those saved."""
        contents = self._plan.contents
        fields = dict(zip(frame.channels, frame.fields.swapaxes(0, 1), strict=True))
        if contents.totals and fields:
            self._recent.add(fields)
        number, rest = divmod(frame.lead, contents.leads[0])
        if rest:
            return False
        tasks = []
        for channel in contents.channels:
            total = contents.totals.get(channel)
            terms = self._recent.terms(total) if total else [fields[channel]]
            tasks.append(self._writing.submit(self._save, int(number) - 1, channel, terms))
        if self._storms:
            tasks.append(self._tracking.submit(self._track, frame.lead, fields))
        self._pending.append(tasks)
        self._wait(FRAMES_IN_WRITING)
        return True

    def finish(self) -> str:
        """Wait until all is written, and give the storms' tracks as JSON."""
        self._wait(0)
        return self._storms.table().to_json(orient="table", index=False) if self._storms else ""

    def _wait(self, frames_left: int) -> None:
        while len(self._pending) > frames_left:
            for task in self._pending.popleft():
                task.result()

    def _save(self, lead: int, channel: Channel, terms: list[np.ndarray]) -> None:
        plan, first = self._plan, self._runs[0]
        fields = functools.reduce(np.add, (plan.place.take(channel, term) for term in terms))
        if plan.summary:
            for product, values in plan.summary.add(
                self._scratch, self._turn, first.member, lead, channel, fields
            ):
                self._store.write(product.name, plan.layout.index(product, first.start, 0, lead), values)
            return
        # A start's members go in one call, since each call takes Python's lock from the device's thread.
        product, done = Product(channel), 0
        for start, group in itertools.groupby(self._runs, lambda run: run.start):
            members = [run.member for run in group]
            index = plan.layout.index(product, start, slice(members[0], members[-1] + 1), lead)
            values = fields[done : done + len(members)]
            self._store.write(product.name, index, values if plan.starts.is_ensemble else values[0])
            done += len(members)

    def _track(self, lead: np.timedelta64, fields: dict[Channel, np.ndarray]) -> None:
        assert self._storms
        starts = self._plan.starts
        for sample, run in enumerate(self._runs):
            frame = {channel: fields[channel][sample] for channel in self._storms.channels}
            self._storms.add(starts.times[run.start], starts.members[run.member], lead, frame)


def all_tracks(plan: Plan, journal: Journal) -> pd.DataFrame:
    tables = [pd.read_json(io.StringIO(entry.tracks), orient="table") for entry in journal.entries]
    return pd.concat(tables, ignore_index=True).assign(members=len(plan.starts.members))
