"""The folder of tables and `report.html` that `verify`, `cyclones` and `extremes` each write."""

import abc
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import pandas as pd
import xarray as xr

from aurora_jax import outputs
from aurora_jax.errors import UserError
from aurora_jax.verify.report import REPORT, Report
from aurora_jax.verify.tables import write_table


class Results(abc.ABC):
    FILES: ClassVar[tuple[str, ...]]
    """What it may write beside its report."""

    @abc.abstractmethod
    def contents(self) -> Sequence[pd.DataFrame | xr.Dataset]:
        """What goes in each of `FILES`. An empty table is not written."""

    @abc.abstractmethod
    def report(self) -> Report: ...

    def write(self, folder: str | Path, overwrite: bool = False) -> Path:
        """Write the tables and `report.html` into a folder, and give the report's path."""
        with self.claim(Path(folder), overwrite) as scratch:
            self.fill(scratch)
        return Path(folder) / REPORT

    def fill(self, scratch: Path) -> None:
        for name, content in zip(self.FILES, self.contents(), strict=True):
            if isinstance(content, xr.Dataset):
                content.to_netcdf(scratch / name)
            elif not content.empty:
                write_table(content, scratch / name)
        self.report().write(scratch)

    @classmethod
    @contextlib.contextmanager
    def claim(cls, folder: Path, overwrite: bool, inputs: Iterable[object] = ()) -> Iterator[Path]:
        """Yield a scratch folder to `fill`, whose files move to `folder` once the block succeeds.

        Commands score inside the block, so that a place that is taken or cannot be written costs no work.
        Anything else in `folder` stays. The report arrives last, so a folder that has one is complete.
        """
        names = (*cls.FILES, REPORT)
        for source in inputs:
            if Path(str(source)).resolve() in [(folder / name).resolve() for name in names]:
                raise UserError(
                    f"The output would replace its own input, {source}. Give --out another folder."
                )
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if not nearest.is_dir():
            raise UserError(f"{nearest} is a file. Give --out the name of a folder.")
        if not folder.exists():
            with outputs.staged(folder) as scratch:
                scratch.mkdir()
                yield scratch
            return
        for name in reversed(names):
            outputs.check_free(folder / name, overwrite)
        with outputs.staged(folder / REPORT, overwrite) as scratch:
            scratch.mkdir()
            yield scratch
            (folder / REPORT).unlink(missing_ok=True)
            for name in cls.FILES:
                (folder / name).unlink(missing_ok=True)
                if (scratch / name).exists():
                    (scratch / name).rename(folder / name)
            # `staged` moves one thing into place, so the page takes the scratch folder's name.
            page = (scratch / REPORT).rename(folder / f".{REPORT}")
            scratch.rmdir()
            page.replace(scratch)
