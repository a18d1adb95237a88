"""Running many small tasks, on this machine's cores or on a Dask cluster, with few results held at once."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import importlib.util
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import psutil

from aurora_jax.console import progress_bar, say
from aurora_jax.errors import UserError

Task = TypeVar("Task")
Result = TypeVar("Result")

CONNECT_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class Workers:
    """Where work runs: in threads here, or on the Dask cluster whose scheduler has this address."""

    scheduler: str | None = None
    progress: bool = False

    def map(
        self,
        job: Callable[[Task], Result],
        tasks: Iterable[Task],
        count: int,
        description: str,
        task_bytes: int = 1,
    ) -> Iterator[tuple[Task, Result]]:
        """Each task with its result, in order, so that sums do not depend on where they were made.

        `task_bytes` is what one task holds in memory; fewer threads run if all of them would not fit.
        """
        backend = _threads(job, task_bytes) if self.scheduler is None else _cluster(job, self.scheduler)
        with backend as (submit, slots), progress_bar(disable=not self.progress) as bar:
            line = bar.add_task(description, total=count)
            running: collections.deque[tuple[Task, Any]] = collections.deque()

            def oldest() -> tuple[Task, Result]:
                task, future = running.popleft()
                result = future.result()
                bar.advance(line)
                return task, result

            for task in tasks:
                running.append((task, submit(task)))
                while len(running) > 2 * slots():
                    yield oldest()
            while running:
                yield oldest()


_Backend = Iterator[tuple[Callable[[Any], Any], Callable[[], int]]]


@contextlib.contextmanager
def _threads(job: Callable[[Any], Any], task_bytes: int) -> _Backend:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = max(min(cores, psutil.virtual_memory().available // (3 * max(task_bytes, 1))), 1)
    pool = concurrent.futures.ThreadPoolExecutor(count)
    try:
        yield (lambda task: pool.submit(job, task)), lambda: count
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _cluster(job: Callable[[Any], Any], address: str) -> _Backend:
    import distributed

    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f"No Dask scheduler answers at {address} ({error}). Give an address such as tcp://HOST:8786, "
            "or leave --scheduler out to work on this machine."
        ) from None
    with client:
        installed = client.run(importlib.util.find_spec, "aurora_jax")
        if not all([client.run_on_scheduler(importlib.util.find_spec, "aurora_jax"), *installed.values()]):
            raise UserError(
                f"The Dask cluster at {address} lacks aurora-jax. Install it on the scheduler and workers."
            )
        if not installed:
            say(f"Waiting for a worker to join {address}.")
        # The job holds the open files. It is sent once, and tasks refer to it.
        shared = client.submit(_Opaque.open, _Opaque(job), pure=False)
        threads = 0
        calls = 0

        def slots() -> int:
            nonlocal threads, calls
            if calls % 64 == 0:  # Clusters grow and shrink.
                threads = sum(client.nthreads().values())
            calls += 1
            return 2 * max(threads, 1)

        try:
            yield (lambda task: client.submit(_call, shared, _Opaque(task), pure=False)), slots
        except distributed.KilledWorker as error:
            raise UserError(
                f"Dask workers keep dying: give each more memory or fewer threads. {error}"
            ) from None


class _Opaque:
    """Keeps Dask from looking inside a value for work of its own."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def open(self) -> Any:
        return self.value


def _call(job: Any, task: _Opaque) -> Any:
    return job(task.open())
