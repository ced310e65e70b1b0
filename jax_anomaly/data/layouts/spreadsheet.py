"""The rows of a table of images, however a spreadsheet saved it."""

import csv
import io
import math
import os
import re
from typing import NamedTuple

from etils import epath

from jax_anomaly.errors import UserError, reason
from jax_anomaly.runtime import paths, progress

COLUMNS = ("image", "mask", "region", "kind", "split", "subject")

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# What spreadsheets save in. A few accents cannot tell one Latin code page from another, so only the
# commonest is here, and `read` shows the user what a guess made of them.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "cp1251", "cp932", "gb18030", "cp949"]
_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 50


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # by column, without spaces around them


class Sheet(NamedTuple):
    columns: list[str]  # in lower case, with underscores for spaces
    rows: list[Row]


def is_table(path: paths.PathLike) -> bool:
    """Whether a file is named as a table. A workbook is, so that it gets a table's refusal."""
    return os.fspath(path).lower().endswith((".csv", ".tsv", *_WORKBOOKS))


def is_channel(column: str) -> bool:
    """Whether a column is `image` or `image_NAME`."""
    return bool(re.fullmatch(r"image(_[\w+*]+)?", column))


def read(path: epath.Path) -> Sheet:
    """The header and the rows below it. Titles above the header and blank rows are passed over."""
    text, encoding = _decoded(path)
    try:
        readings = [_lines(text, delimiter) for delimiter in _DELIMITERS]
    except csv.Error as error:
        raise UserError(f"{path} is not a table ({reason(error)}): save it as CSV") from error
    lines = max(map(_from_header, readings), key=_fit)
    if not lines:
        raise UserError(
            f"{path} has no column named image: its header needs image, or several image_NAME, "
            f"and may have {', '.join(COLUMNS[1:])}"
        )
    columns = [_column(cell) for cell in lines[0][1]]
    for column in columns:
        if _is_known(column) and columns.count(column) > 1:
            raise UserError(f"{path} has two columns named {column}: remove or rename one")
    rows = []
    for line, cells in lines[1:]:
        if any(cells[len(columns) :]):
            raise UserError(
                f"{path}, line {line} has more cells than the header: put quotes around a cell "
                "that holds the separator"
            )
        if [_column(cell) for cell in cells] != columns:  # tables joined end to end
            padded = cells + [""] * len(columns)
            rows.append(Row(line, dict(zip(columns, padded, strict=False))))
    used = [(row.line, row.cells[c]) for row in rows for c in filter(_is_known, columns)]
    guessed = [(line, cell) for line, cell in used if not cell.isascii()]
    if guessed and not encoding.startswith("utf"):
        progress.note(
            f"warning: {path} is not in UTF-8, so its code page was guessed and line "
            f"{guessed[0][0]} reads {guessed[0][1]!r}: if that is wrong, save it as CSV in UTF-8"
        )
    return Sheet(columns, rows)


_Lines = list[tuple[int, list[str]]]


def _decoded(path: epath.Path) -> tuple[str, str]:
    """The text of a file, and the name of its encoding."""
    import charset_normalizer

    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read ({reason(error)}): check the path") from error
    if path.suffix.lower() in _WORKBOOKS or content.startswith(_WORKBOOK_SIGNATURES):
        raise UserError(f"{path} is a spreadsheet's workbook: save its sheet as CSV, and give that")
    readings = charset_normalizer.from_bytes(content, threshold=math.inf, cp_isolation=_ENCODINGS)
    # The library ranks by how natural the text looks, but nothing else is valid UTF-8 by chance.
    decoded = min(readings, key=lambda reading: reading.encoding != "utf_8", default=None)
    if decoded is None:
        raise UserError(f"{path} is not text in a known encoding: save it as CSV in UTF-8")
    return str(decoded), decoded.encoding


def _lines(text: str, delimiter: str) -> _Lines:
    """The number and the cells of each line that is not blank."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    return [(line, cells) for line, cells in lines if any(cells)]


def _from_header(lines: _Lines) -> _Lines:
    """The lines from the one with most of our columns; none if no line names the images."""
    ranks = {}
    for index, (_, cells) in enumerate(lines[:_MOST_TITLE_ROWS]):
        columns = [_column(cell) for cell in cells]
        if any(map(is_channel, columns)):
            ranks[index] = (sum(map(_is_known, columns)), "image" in columns)
    return lines[max(ranks, key=ranks.__getitem__) :] if ranks else []


def _fit(lines: _Lines) -> tuple[int, int]:
    """How well a separator fits: by the header's width, and then by how few rows are wider."""
    width = len(lines[0][1]) if lines else 0
    return width, -sum(len(cells) > width for _, cells in lines)


def _column(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip("\ufeff\u200b#' ").casefold())


def _is_known(column: str) -> bool:
    return column in COLUMNS or is_channel(column)
