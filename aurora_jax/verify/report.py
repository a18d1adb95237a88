"""One self-contained web page of figures and tables."""

import base64
import dataclasses
import io
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jinja2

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
    from aurora_jax.verify.figures.style import laid_out

    picture = io.BytesIO()
    laid_out(figure).savefig(picture, format="png")
    return base64.b64encode(picture.getvalue()).decode()
