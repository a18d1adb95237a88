"""A run's metrics: as JSON lines, for TensorBoard, and as a plot."""

import contextlib
import json
import math
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from aurora_jax import outputs

LOG_FILES = METRICS, TENSORBOARD, PLOT = "metrics.jsonl", "tensorboard", "loss.png"


def read_metrics(folder: Path) -> list[dict]:
    """One record for each step, and one for each validation. A line that a crash has torn is left out."""
    records = []
    for line in (folder / METRICS).read_bytes().splitlines() if (folder / METRICS).exists() else ():
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return records


class Log:
    """Opening it at a checkpoint's step forgets what came later, since that will be done again."""

    def __init__(self, folder: Path, step: int):
        from tensorboardX.event_file_writer import EventsWriter  # It imports PyTorch, if that is installed.

        self._folder = folder
        kept = [record for record in read_metrics(folder) if record["step"] <= step]
        with outputs.staged(folder / METRICS, overwrite=True) as partial:
            partial.write_text("".join(json.dumps(record) + "\n" for record in kept))
        self._file = (folder / METRICS).open("a", buffering=1)
        (folder / TENSORBOARD).mkdir(exist_ok=True)
        # `SummaryWriter` has a thread that dies on a full disk, and then blocks the run for ever.
        self._board = EventsWriter(str(folder / TENSORBOARD / "events"))
        self._tell_board(step + bool(step), session_log={"status": "START"})

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """JSON has no NaN, so a value that is not finite becomes null."""
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        self._file.write(json.dumps({"step": step} | dict.fromkeys(values) | finite) + "\n")
        scalars = [{"tag": name, "simple_value": value} for name, value in finite.items()]
        self._tell_board(step, summary={"value": scalars})

    def _tell_board(self, step: int, **content: object) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._board.write_event(Event(wall_time=time.time(), step=step, **content))
        self._board.flush()

    def plot(self, title: str, score_name: str, loss_name: str) -> None:
        from matplotlib.figure import Figure

        records = read_metrics(self._folder)

        def series(name: str) -> np.ndarray:
            return np.array([(r["step"], r[name]) for r in records if r.get(name) is not None]).reshape(-1, 2)

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        if len(training := series("loss")):
            means = np.array([part.mean(0) for part in np.array_split(training, min(len(training), 100))])
            axes.plot(*means.T, color="0.6", linewidth=1, label=f"training, {loss_name}")
        axes.plot(*series("validation_loss").T, "o-", label="validation")
        axes.plot(*series("persistence_loss").T, "--", label="persistence, on the validation samples")
        axes.set(title=title, xlabel="step", ylabel=f"weighted {score_name} of normalised fields")
        axes.set_ylim(bottom=0)
        axes.legend(frameon=False)
        with outputs.staged(self._folder / PLOT, overwrite=True) as partial:
            figure.savefig(partial, format="png", dpi=120)

    def close(self) -> None:
        self._file.close()
        self._board.close()
