"""CSV files: read as spreadsheets save them, and written so that spreadsheets open them safely."""

import csv
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from aurora_jax.errors import UserError

_HEADER_WITHIN_LINES = 100
_SEPARATORS = (",", ";", "\t", "|")


def read_table(path: str | Path, required: Sequence[str], optional: Sequence[str], kind: str) -> pd.DataFrame:
    """The named columns as stripped text, indexed by line number. Titles and empty rows are passed over."""
    with Path(path).open(encoding="utf-8-sig", errors="replace", newline="") as file:
        try:
            lines = enumerate(itertools.islice(file, _HEADER_WITHIN_LINES), 1)
            for (header_line, line), separator in ((line, s) for line in lines for s in _SEPARATORS):  # noqa: B007
                names = [_column_name(name) for name in next(csv.reader([line], delimiter=separator), [])]
                if set(required) <= set(names):
                    break
            else:
                raise UserError(
                    f"{path} has no header with the columns {', '.join(required).upper()}. "
                    f"Give {kind}, saved as UTF-8 CSV."
                )
            wanted = {name: names.index(name) for name in (*required, *optional) if name in names}
            if twice := [name for name in wanted if names.count(name) > 1]:
                raise UserError(f"{path} has more than one column {twice[0].upper()}. Keep one of them.")
            needed = max(wanted[name] for name in required) + 1
            reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
            rows = {}
            for row in reader:
                if len(row) >= needed:
                    cells = [row[index].strip() if index < len(row) else "" for index in wanted.values()]
                    if (
                        any(cells) and _column_name(cells[0]) != required[0]
                    ):  # Joined files repeat the header.
                        rows[header_line + reader.line_num] = cells
                elif sum(bool(cell.strip()) for cell in row) > 1:
                    line_number = header_line + reader.line_num
                    raise UserError(f"Line {line_number} of {path} is cut short. Complete or remove it.")
        except csv.Error as error:
            raise UserError(f"{path} cannot be read as CSV ({error}). Give {kind}.") from None
    return pd.DataFrame(list(rows.values()), list(rows), list(wanted), dtype=str)


def _column_name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip().strip('"').lower())


def numbers(column: pd.Series, path: str | Path) -> pd.Series:
    """A column of `read_table` as floats, with a decimal point or comma. Empty cells are NaN."""
    values = pd.to_numeric(column.str.replace(",", ".").str.replace("−", "-"), errors="coerce").astype(float)
    _refuse(column, values.isna() & (column != ""), path, "a number")
    return values


def times(column: pd.Series, path: str | Path, near: pd.Series | None = None) -> pd.Series:
    """A column of `read_table` as UTC times.

    Whether day or month comes first is settled by the column itself, or by which reading lies closer to
    `near`. If neither settles it, it is refused.
    """
    parsed = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce").dt.tz_localize(None)
    other = column[parsed.isna() & (column != "")]
    if other.empty:
        return parsed
    month_first, day_first = (
        pd.to_datetime(other, format="mixed", dayfirst=first, utc=True, errors="coerce").dt.tz_localize(None)
        for first in (False, True)
    )
    _refuse(other, month_first.isna(), path, "a time such as 2024-09-24 06:00:00")
    leading = pd.to_numeric(other.str.extract(r"^(\d+)\D(\d+)").stack()).groupby(level=1).max()
    if month_first.equals(day_first) or leading.get(0, 0) > 31 or leading.get(1, 0) > 12:
        return parsed.fillna(month_first)
    if leading.get(0, 0) > 12:
        return parsed.fillna(day_first)
    if near is None or near.isna().all():
        _refuse(
            other, month_first != day_first, path, "clear about day and month; write it as 2024-09-24 06:00"
        )
    return parsed.fillna(min(month_first, day_first, key=lambda reading: (reading - near).abs().mean()))


def _refuse(column: pd.Series, wrong: pd.Series, path: str | Path, expected: str) -> None:
    if wrong.any():
        line = wrong.idxmax()
        raise UserError(
            f"Line {line} of {path}: {str(column.name).upper()} {column[line]!r} is not {expected}."
        )


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write a CSV in which no text can be taken for a spreadsheet formula."""
    table = table.copy()
    for name in table.select_dtypes(include=["object", "string", "category"]):
        unsafe = {text: f"'{text}" for text in table[name].unique() if re.match(r"[=+\-@\t\r]", str(text))}
        if unsafe:
            table[name] = table[name].astype(object).replace(unsafe)
    table.to_csv(path, index=False, float_format="%.9g", date_format="%Y-%m-%dT%H:%M:%S")
