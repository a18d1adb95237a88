"""The one training loop: steps, validations and checkpoints, until the last step or a signal."""

import contextlib
import datetime
import itertools
import math
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from aurora_jax import console, mesh
from aurora_jax.checkpoints.folder import abandoned_work_silenced
from aurora_jax.errors import UserError
from aurora_jax.training.log import Log
from aurora_jax.training.objective import Batch
from aurora_jax.training.recipe import Recipe, optimiser_for
from aurora_jax.training.run_folder import Checkpoints
from aurora_jax.training.samples import Loaded, micro_batches
from aurora_jax.training.settings import Conduct
from aurora_jax.training.step import TrainState, TrainStep
from aurora_jax.training.validation import Validation

MOST_BAD_STEPS = 20
"""In a row, after which a run gives up. So does a shorter run that had no other."""
_PLOT_SECONDS = 120


def say(message: str) -> None:
    """Of many processes, the first speaks."""
    if jax.process_index() == 0:
        console.say(message)


class Feed:
    """The micro-batches of the steps from `done` on. It counts the wait for them, and the samples skipped."""

    def __init__(self, recipe: Recipe, step: TrainStep, done: int, readers: int):
        size = recipe.settings.batch // step.micro_batches
        rows, self._count = mesh.own_samples(step.mesh, size), step.micro_batches
        self._batches = micro_batches(
            recipe.samples(), recipe.model, size, rows, done * step.micro_batches, step.place, readers
        )
        self.waited, self.skipped = 0.0, 0
        self._reasons: set[str] = set()

    def next_step(self, constants: Any) -> tuple[Any, Iterator[Batch]]:
        """The constants as they lie for the next step, and its micro-batches. The counts start again."""
        self.waited, self.skipped = 0.0, 0
        first = self._next()
        if first.turn and len(constants.static):
            constants = constants._replace(static=_turned(constants.static, first.turn))
        return constants, itertools.chain([first.batch], (self._next().batch for _ in range(self._count - 1)))

    def _next(self) -> Loaded:
        before = time.perf_counter()
        loaded = next(self._batches)
        self.waited += time.perf_counter() - before
        self.skipped += len(loaded.skipped)
        for reason in loaded.skipped:
            if reason not in self._reasons and len(self._reasons) < 5:
                self._reasons.add(reason)
                console.say(f"Skipping a sample. {reason}")
        return loaded

    def close(self) -> None:
        self._batches.close()  # type: ignore[attr-defined]


class Loop:
    """A run from the checkpoint at step `done`, or from its first parameters if that is 0."""

    def __init__(self, recipe: Recipe, step: TrainStep, conduct: Conduct, folder: Path, done: int):
        self.recipe, self.step, self.conduct, self.folder, self.done = recipe, step, conduct, folder, done
        settings = recipe.settings
        self.steps, self.saved = settings.total_steps, done
        self.every = conduct.checkpoint_every or min(max(self.steps // 5, 25), 500)
        self.constants = recipe.constants(step)
        size = settings.batch // step.micro_batches
        self.validation = Validation(
            recipe.validation, settings.validation_samples, step, size, conduct.readers
        )
        self.rates = settings.rate * np.asarray(jax.jit(optimiser_for(settings).curve)(np.arange(self.steps)))
        self.log: Log | None = None
        self._plotted = time.monotonic()

    def run(self) -> int:
        """Gives 0 once the run is finished, or the number of the signal that stopped it."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(abandoned_work_silenced())
            signals = stack.enter_context(_noting_signals())
            checkpoints = stack.enter_context(contextlib.closing(Checkpoints(self.folder, self.conduct.keep)))
            if jax.process_index() == 0:
                self.log = stack.enter_context(contextlib.closing(Log(self.folder, self.done)))
            feed = stack.enter_context(
                contextlib.closing(Feed(self.recipe, self.step, self.done, self.conduct.readers))
            )
            if self.done:
                state = checkpoints.load(self.done, self.step)
            else:
                state = self.recipe.first_state(self.step)
                self._validate(state, "")
            return self._steps(state, feed, checkpoints, signals)

    def _steps(self, state: TrainState, feed: Feed, checkpoints: Checkpoints, signals: list[int]) -> int:
        bad, seconds, waits = 0, [], []
        with console.progress_bar(disable=self.log is None) as bar:
            task = bar.add_task(self.recipe.stage.name, total=self.steps, completed=self.done)
            while self.done < self.steps:
                before = time.perf_counter()
                state, metrics = self.step(state, *feed.next_step(self.constants))
                loss, norm, applied = (value.item() for value in jax.device_get(metrics))
                seconds.append(time.perf_counter() - before)
                waits.append(feed.waited)
                self.done, bad = self.done + 1, 0 if applied else bad + 1
                stop, skipped = _agreed(max(signals, default=0), feed.skipped)
                if self.log:
                    values = {"loss": loss, "rate": float(self.rates[self.done - 1]), "gradient_norm": norm}
                    counts = {"applied": applied, "skipped_samples": skipped}
                    self.log.write(
                        self.done, values | counts | {"seconds": seconds[-1], "data_wait": waits[-1]}
                    )
                bar.update(
                    task,
                    advance=1,
                    description=f"{self.recipe.stage.name}, {self.step.objective.name} {loss:.4f}",
                )
                if bad == 1:
                    say(f"Step {self.done} has a loss or gradient that is not finite, so it changed nothing.")
                if bad == min(MOST_BAD_STEPS, self.steps):
                    raise self._diverged(f"{bad} steps in a row were not finite")
                if self.done == self.steps or (self.done % self.every == 0 and not bad):
                    self._validate(state, self._pace(seconds, waits))
                    seconds, waits = [], []
                    self._save(state, checkpoints)
                elif stop and not bad and _all_finite(state.params):
                    self._save(state, checkpoints)
                if stop and self.done < self.steps:
                    self._plot()
                    return stop
        return 0

    def _validate(self, state: TrainState, pace: str) -> None:
        """Weights that fail it are never saved."""
        values = self.validation(state.for_forecasts, self.constants)
        if self.log:
            self.log.write(self.done, values)
        loss, persistence = values["validation_loss"], values["persistence_loss"]
        if not math.isfinite(loss):
            raise self._diverged("The validation loss is not finite")
        scores = f"validation {self.step.objective.score_name} {loss:.4f}, persistence {persistence:.4f}"
        say(f"Step {self.done:,}: {scores}{pace}.")

    def _save(self, state: TrainState, checkpoints: Checkpoints) -> None:
        # The last checkpoint marks the run as finished, so all else comes before it.
        if self.done == self.steps or time.monotonic() - self._plotted > _PLOT_SECONDS:
            self._plot()
        checkpoints.save(self.done, state)
        self.saved = self.done

    def _plot(self) -> None:
        self._plotted = time.monotonic()
        if self.log:
            simulated = " (simulated weather)" * self.recipe.data.simulated
            objective = self.step.objective
            self.log.plot(self.recipe.stage.name + simulated, objective.score_name, objective.name)

    def _pace(self, seconds: list[float], waits: list[float]) -> str:
        typical = float(np.median(seconds))  # The first step also compiles.
        left = datetime.timedelta(seconds=round(typical * (self.steps - self.done)))
        pace = f"; {typical:.3g} s a step, {sum(waits) / sum(seconds):.0%} of the time waiting for data"
        return pace + f"; {left} left" * (self.done < self.steps)

    def _diverged(self, cause: str) -> UserError:
        self._plot()
        kept = f"The checkpoint of step {self.saved:,} is untouched" if self.saved else "Nothing was saved"
        return UserError(
            f"{cause} at step {self.done:,}. {kept}. Check the data, or start a new run with a lower --rate."
        )


@jax.jit
def _turned(static: jax.Array, columns: int) -> jax.Array:
    return jax.numpy.roll(static, columns, -1)


@jax.jit
def _all_finite(tree: object) -> jax.Array:
    return jax.numpy.array([jax.numpy.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _agreed(stop: int, skipped: int) -> tuple[int, int]:
    """Over all processes: any one's signal, so that all stop at one step, and the samples skipped."""
    if jax.process_count() == 1:
        return stop, skipped
    stops, counts = multihost_utils.process_allgather(np.array([stop, skipped], np.int32)).T
    return int(stops.max()), int(counts.sum())


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """SIGTERM and a first Ctrl-C are only noted, so that the step can end and be saved."""
    noted: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in noted:
            raise KeyboardInterrupt
        noted.append(number)

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield noted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
