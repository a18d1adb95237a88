"""CSV files: read as spreadsheets save them, and written so that spreadsheets open them safely."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import pandas as pd

from aurora_jax.errors import UserError

_HEADER_WITHIN_LINES = 100
_SEPARATORS = (",", ";", "\t", "|")


def read_table(path: str | Path, required: Sequence[str], optional: Sequence[str], kind: str) -> pd.DataFrame:
    """The named columns as stripped text, indexed by line number. Titles and empty rows are passed over."""
    with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
        if not (header := _find_header(file, required)):
            columns = ", ".join(required).upper()
            raise UserError(
                f"{path} has no header with the columns {columns}. Give {kind}, saved as UTF-8 CSV."
            )
        line, separator, names = header
        wanted = {names.index(name): name for name in (*required, *optional) if name in names}
        if twice := [name for name in wanted.values() if names.count(name) > 1]:
            raise UserError(f"{path} has more than one column {twice[0].upper()}. Keep one of them.")
        file.seek(0)
        for _ in range(line - 1):
            file.readline()
        try:
            table = pd.read_csv(
                file,
                sep=separator,
                usecols=list(wanted),
                index_col=False,
                dtype=str,
                na_filter=False,  # NA is the North Atlantic.
                skipinitialspace=True,
                skip_blank_lines=False,
            )
        except pd.errors.ParserError as error:
            raise UserError(f"{path} cannot be read as CSV ({error}). Give {kind}.") from None
    table = table.set_axis([wanted[index] for index in sorted(wanted)], axis=1).set_axis(
        table.index + line + 1
    )
    table = table.apply(lambda column: column.str.strip())
    return table[table[required[0]].str.lower() != required[0]]  # Files that were joined repeat the header.


def _find_header(file: TextIO, required: Sequence[str]) -> tuple[int, str, list[str]] | None:
    """The number of the first line that names the required columns, its separator, and all its names."""
    for number, line in enumerate(itertools.islice(file, _HEADER_WITHIN_LINES), 1):
        for separator in _SEPARATORS:
            names = [re.sub(r"[\s-]+", "_", name.strip(' \t\n"').lower()) for name in line.split(separator)]
            if set(required) <= set(names):
                return number, separator, names
    return None


def numbers(column: pd.Series, path: str | Path) -> pd.Series:
    """A column of `read_table` as floats, with a decimal point or comma. Empty cells are NaN, as is `NA`."""
    values = pd.to_numeric(column, errors="coerce").astype(float)
    other = column[values.isna() & ~column.str.upper().isin(["", "NAN", "NA", "N/A", "#N/A"])]
    text = other.str.replace(",", ".").str.replace("−", "-").str.upper()
    if str(column.name).startswith(("lat", "lon")):  # As agencies write them: 83.5W.
        ahead, behind = "NS" if str(column.name).startswith("lat") else "EW"
        text = text.str.replace(rf"^([\d.]+)°? ?{behind}$", r"-\1", regex=True)
        text = text.str.replace(rf"^([\d.]+)°? ?{ahead}$", r"\1", regex=True)
    respelled = pd.to_numeric(text, errors="coerce")
    _refuse(other, respelled.isna(), path, "a number")
    return values.fillna(respelled)


def times(column: pd.Series, path: str | Path, near: pd.Series | None = None) -> pd.Series:
    """A column of `read_table` as UTC times.

    Whether day or month comes first is settled by the column itself, or by which reading lies closer to
    `near`. If neither settles it, it is refused. Five digits before any point are a spreadsheet's day number.
    """
    column = column.mask(column.str.fullmatch(r"\d{10}"), column.str[:8] + "T" + column.str[8:])  # YYYYMMDDHH
    serial = column.str.fullmatch(r"\d{5}([.,]\d*)?")
    parsed = pd.to_datetime(column.mask(serial), format="ISO8601", utc=True, errors="coerce").dt.tz_localize(
        None
    )
    if serial.any():
        parsed = parsed.astype("datetime64[s]").fillna(_serial_days(numbers(column[serial], path), near))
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


def _serial_days(days: pd.Series, near: pd.Series | None) -> pd.Series:
    """Days since 1900, or since 1904 as old Macs count if that is closer to `near`, to the nearest minute."""
    elapsed = pd.to_timedelta((days * 24 * 60).round(), unit="min")
    usual, mac = (
        (pd.Timestamp(origin) + elapsed).astype("datetime64[s]") for origin in ("1899-12-30", "1904")
    )
    return mac if near is not None and (mac - near).abs().mean() < (usual - near).abs().mean() else usual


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
