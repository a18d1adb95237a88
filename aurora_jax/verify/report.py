"""One self-contained web page of figures and tables, and the folder that it goes in."""

import base64
import contextlib
import dataclasses
import io
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jinja2

from aurora_jax import outputs
from aurora_jax.errors import UserError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT = "report.html"


class Cell(NamedTuple):
    """A table cell. `change`, a relative error, shades it: blue for better, red for worse."""

    text: str
    change: float | None = None
    significant: bool = False
    hint: str = ""

    @property
    def shade(self) -> str:
        """CSS that reaches full strength at a change of 30%."""
        strength = min(abs(self.change or 0) / 0.3, 1) ** 0.6
        red, green, blue = (33, 102, 172) if (self.change or 0) < 0 else (178, 24, 43)
        text = "#fff" if strength > 0.7 else "inherit"
        return f"background:rgba({red},{green},{blue},{0.9 * strength:.2f});color:{text}"


class Table(NamedTuple):
    """Rows whose first `labels` cells name them. A `dense` table is a grid of small shaded cells."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell | str]]
    labels: int = 1
    dense: bool = False


class Section(NamedTuple):
    title: str
    text: str
    pictures: list[str]
    tables: list[Table]
    folded: bool


@dataclasses.dataclass
class Report:
    """`headlines` lead the page, each as (value, meaning); `facts` say what was compared."""

    title: str
    headlines: list[tuple[str, str]]
    facts: dict[str, str]
    notes: Sequence[str] = ()
    sections: list[Section] = dataclasses.field(default_factory=list)

    def add(self, title: str, text: str, *parts: "Figure | Table", folded: bool = False) -> None:
        tables = [part for part in parts if isinstance(part, Table)]
        pictures = [_embedded(part) for part in parts if not isinstance(part, Table)]
        self.sections.append(Section(title, text, pictures, tables, folded))

    def write(self, folder: Path) -> None:
        page = resources.files(__package__).joinpath("report_template.html").read_text(encoding="utf-8")
        template = jinja2.Template(page, autoescape=True, trim_blocks=True, lstrip_blocks=True)
        (folder / REPORT).write_text(template.render(vars(self)), encoding="utf-8", errors="replace")


def _embedded(figure: "Figure") -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return base64.b64encode(picture.getvalue()).decode()


def check_folder(folder: Path, files: Sequence[str], overwrite: bool, inputs: Iterable[str] = ()) -> None:
    """Refuse a folder in which the report or its `files` would replace something, and always an input."""
    for source in inputs:
        if Path(source).resolve() in [(folder / name).resolve() for name in files]:
            raise UserError(f"The output would replace its own input, {source}. Give --out another folder.")
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise UserError(f"{nearest} is a file. Give --out the name of a folder.")
    if not os.access(nearest, os.W_OK):
        raise UserError(f"{nearest} cannot be written to. Give --out another folder.")
    for name in (REPORT, *files):
        outputs.check_free(folder / name, overwrite)


@contextlib.contextmanager
def report_folder(folder: Path, files: Sequence[str], overwrite: bool) -> Iterator[Path]:
    """Yield a scratch folder whose report and `files` move to `folder` once the block succeeds.

    Anything else in `folder` stays. The report arrives last, so a folder that has one is complete.
    """
    check_folder(folder, files, overwrite)
    if not folder.exists():
        with outputs.staged(folder) as partial:
            partial.mkdir()
            yield partial
        return
    with outputs.exclusive(folder / REPORT), tempfile.TemporaryDirectory(".partial", dir=folder) as scratch:
        yield Path(scratch)
        check_folder(folder, files, overwrite)
        for name in (REPORT, *files):
            (folder / name).unlink(missing_ok=True)
        for name in (*files, REPORT):
            if (Path(scratch) / name).exists():
                (Path(scratch) / name).rename(folder / name)
