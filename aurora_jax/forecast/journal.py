"""The record of finished members, with which an interrupted forecast goes on where it stopped."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from aurora_jax import outputs
from aurora_jax.errors import UserError

FORMAT = 1
FILE = "journal.jsonl"


def checksum(*arrays: ArrayLike) -> int:
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return total


class Entry(NamedTuple):
    """A batch whose output is all on disk."""

    checksums: list[int]
    """Of each run's start, so that a changed input is noticed."""
    tracks: str = ""


class Journal:
    """A line for the forecast's settings, then one for each batch. Without a folder it only remembers."""

    def __init__(self, folder: Path | None = None, settings: Mapping[str, Any] | None = None) -> None:
        self.entries: list[Entry] = []
        self._folder = folder
        self._settings = json.loads(json.dumps({"format": FORMAT, **(settings or {})}))

    @property
    def finished(self) -> int:
        """The number of runs, each a start and a member, that need not be made again."""
        return sum(len(entry.checksums) for entry in self.entries)

    def resume(self, overwrite: bool) -> None:
        """Take over what an earlier run with the same settings finished. Other work needs `overwrite`."""
        assert self._folder is not None
        file = self._folder / FILE
        # What follows the last line break was cut short.
        lines = file.read_text().split("\n")[:-1] if file.is_file() else []
        try:
            settings, *entries = map(json.loads, lines or ["{}"])
        except ValueError:
            settings, entries = {}, []
        changed = [name for name, value in self._settings.items() if settings.get(name) != value]
        if entries and changed and not overwrite:
            raise UserError(
                f"{self._folder} holds an unfinished forecast that differs in its {', '.join(changed)}. "
                "Repeat its command to finish it, or pass --overwrite to start afresh."
            )
        if changed or not entries:
            outputs.remove(self._folder)
        else:
            self.entries = [Entry(*entry) for entry in entries]

    def keep(self, count: int) -> None:
        """Forget all but the first `count` batches, and be ready for more."""
        del self.entries[count:]
        if self._folder is not None:
            with outputs.staged(self._folder / FILE, overwrite=True) as partial:
                partial.write_text(
                    "".join(json.dumps(line) + "\n" for line in (self._settings, *self.entries))
                )

    def add(self, entry: Entry) -> None:
        if self._folder is not None:
            with (self._folder / FILE).open("a") as file:
                file.write(json.dumps(entry) + "\n")
        self.entries.append(entry)
