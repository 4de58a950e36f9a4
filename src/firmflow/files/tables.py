"""Parser for numeric text tables from programs, spreadsheets and manual entry."""

import csv
import re
from pathlib import Path

import numpy as np

from firmflow.errors import InputError
from firmflow.files.reading import wrap_read_errors

_NUMBER = re.compile(r"[-+]?((\d+([.,]\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# A spreadsheet's errors, such as #DIV/0! and #N/A, also start with #, but are not comments.
_SPREADSHEET_ERROR = r"#(?:[A-ZÀ-Ü/0¡¿]+[!?]|N/[ABD]|NV\b)"
_COMMENT = re.compile(rf"(?!{_SPREADSHEET_ERROR})#.*")
_MISSING_VALUE = re.compile(rf"{_SPREADSHEET_ERROR}|<?n[/.]?a\.?>?|null|none|err:\d+", re.IGNORECASE)
# A number, a delimiter, and text that starts with a letter or a parenthesis.
_REMARK = re.compile(
    rf'(\s*"?(?:{_NUMBER.pattern})"?\s*[,;|\s])\s*"?(?!nan\b|inf\b)(?:[^\W\d]|\().*', re.IGNORECASE
)
_BLANK_CHARACTERS = " \t,;|"
# Removes list brackets and Markdown fences, and replaces the Unicode minus sign.
_NORMALISATION_TABLE = str.maketrans("[]`−", "   -")


def read_table(path: str | Path) -> np.ndarray:
    """Read a (rows, columns) array from a UTF-8 file, skipping titles and # comments. Blank cells are 0."""
    with wrap_read_errors(path) as path:
        return _parse_table(_read_lines(path), allows_blanks=True)


def read_sequence(path: str | Path) -> np.ndarray:
    """Read like `read_table`, but reject blank cells, and skip remarks beside a single column of numbers."""
    with wrap_read_errors(path) as path:
        return _parse_table(_remove_remarks(_read_lines(path)), allows_blanks=False)


def _read_lines(path: Path) -> list[str]:
    """Return the lines of the file without comments, brackets, indentation and MATLAB's row terminators."""
    text = path.read_text("utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError("it is not UTF-8 text; save it as UTF-8 text or CSV")
    text = _COMMENT.sub("", _normalise_nested_lists(text)).translate(_NORMALISATION_TABLE)
    lines = [line.rstrip(" ") for line in text.splitlines()]
    if all(line.startswith("\t") for line in lines if line):
        lines = [line.removeprefix("\t") for line in lines]
    if any(";" in line[:-1] for line in lines):
        return lines
    return [line.removesuffix(";") for line in lines]


def _remove_remarks(lines: list[str]) -> list[str]:
    """Remove the text after the number on each line, if there are several lines that start with a number."""
    numbered_lines = [line for line in lines if _NUMBER.match(line.lstrip(' \t"'))]
    if len(numbered_lines) < 2:
        return lines
    first, *others = numbered_lines
    # "60 angles" is a title, unless later lines have remarks too.
    has_title = re.match(r"\s*\d+ +[^\W\d]", first) and not any(map(_REMARK.fullmatch, others))
    return (
        lines if has_title else [match[1] if (match := _REMARK.fullmatch(line)) else line for line in lines]
    )


def _parse_table(lines: list[str], allows_blanks: bool) -> np.ndarray:
    rows = _trim_blank_cells(_parse_rows(lines), allows_blanks)
    table = np.array([[float(cell.replace(",", ".") or 0) for cell in row] for row in rows.values()])
    separated_cells = [
        (line_number, cell) for line_number, row in rows.items() for cell in row if re.search("[.,]", cell)
    ]
    if 0 < len(separated_cells) < table.size and all(
        _THOUSANDS.fullmatch(cell) for _, cell in separated_cells
    ):
        line_number, cell = separated_cells[0]
        raise InputError(
            f"line {line_number} has {cell!r} among integers; remove the separator if it groups thousands, "
            f"or write {cell}0 if it is a decimal point"
        )
    _reject_labels(table, has_title=any(line.strip(_BLANK_CHARACTERS) for line in lines[: min(rows) - 1]))
    if table.shape[1] == 2 and not table[:, 0].any() and all(re.search(r"0,\d", lines[n - 1]) for n in rows):
        raise InputError("it may be one column with decimal commas; write decimal points")
    return table


def _normalise_nested_lists(text: str) -> str:
    """Put each inner list of a printed nested list on its own line."""
    if not re.search(r"\[\s*\[", text):
        return text
    text = _COMMENT.sub("", text)
    if text.count("[") != text.count("]") or re.search(r"\]\s*,?\s*\]\s*,?\s*\[", text):
        raise InputError("its brackets do not enclose exactly one list of rows")
    text = re.sub(r"\[[^][]*\]", lambda row: " ".join(row[0].split()), text)
    return re.sub(r"\][ \t,]*\[", "]\n[", text)


def _reject_labels(table: np.ndarray, has_title: bool) -> None:
    """Raise `InputError` for row or column indices, which pandas and R write by default."""
    (height, width), has_fractions = table.shape, (table != table.round()).any()
    if width > 2 and (table[0] == range(width)).all() and (has_fractions or height == width + 1):
        raise InputError("its first row, 0, 1, 2, …, looks like column numbers; delete that row")
    is_consecutive = table[0, 0] in (0, 1) and (np.diff(table[:, 0]) == 1).all()
    if height > 2 and width > 1 and is_consecutive and (has_fractions or has_title):
        raise InputError("its first column is consecutive and looks like row numbers; delete that column")


def _parse_rows(lines: list[str]) -> dict[int, list[str]]:
    """Return the cells of each row below the titles, keyed by line number."""
    rows: dict[int, list[str]] = {}
    previous_cells: list[str] = []
    for line_number, line in enumerate(lines, 1):
        cells = _split_cells(line)
        non_numeric_cells = [cell for cell in cells if cell and not _NUMBER.fullmatch(cell)]
        is_title = not rows and (
            not any(cells)
            or (_is_title(cells, non_numeric_cells) and not _is_record(line, cells, previous_cells))
        )
        if not cells or is_title:
            previous_cells = cells or previous_cells
            continue
        if non_numeric_cells:
            raise InputError(f"line {line_number} has {non_numeric_cells[0][:40]!r}, which is not a number")
        rows[line_number] = cells
    if not rows:
        raise InputError("it contains no rows of numbers")
    return rows


def _trim_blank_cells(rows: dict[int, list[str]], allows_blanks: bool) -> dict[int, list[str]]:
    """Return the smallest rectangle of `rows` that contains every number.

    An entirely blank row or column can be zeros or a spacer. It counts as zeros only if blanks are used for
    zeros elsewhere. Otherwise a row is skipped, and a column is rejected, since repeated tabs also make one.
    """
    numeric_rows = {line_number: cells for line_number, cells in rows.items() if any(cells)}
    columns = {index for cells in numeric_rows.values() for index, cell in enumerate(cells) if cell}
    left, right = min(columns), max(columns) + 1
    for line_number, cells in numeric_rows.items():
        if len(cells) < right:
            longest = max(numeric_rows, key=lambda other: len(rows[other]))
            raise InputError(
                f"line {line_number} has {len(cells)} values, and line {longest} has {len(rows[longest])}"
            )
    if allows_blanks and not all(cells[index] for cells in numeric_rows.values() for index in columns):
        return {
            line_number: (cells + [""] * right)[left:right]
            for line_number, cells in rows.items()
            if line_number <= max(numeric_rows)
        }
    for line_number, cells in numeric_rows.items():
        if not all(cells[left:right]):
            raise InputError(f"line {line_number} has an empty cell")
    return {line_number: cells[left:right] for line_number, cells in numeric_rows.items()}


def _split_cells(line: str) -> list[str]:
    """Split `line` into cells. If it has another delimiter, its commas are decimal separators."""
    line = re.sub(r"[^\S\t]+", " ", line).strip(" ")
    content = line.strip(_BLANK_CHARACTERS)
    # The delimiters around a single value are those of blank cells. Around several, they can be stray.
    is_single_value = not content or _NUMBER.fullmatch(content.strip('"'))
    searched = line if is_single_value else content
    is_space_separated = "," not in searched or re.search(r'\d"? "?[-+]?\d', content)
    delimiter = next(
        (character for character in ";|\t" if character in searched), " " if is_space_separated else ","
    )
    if delimiter == " " or (delimiter == "\t" and re.search(r"[\d.] [-+.]?\d", content)):
        line, delimiter = " ".join(content.split()), " "
    line = line.strip(_BLANK_CHARACTERS.replace(delimiter, ""))
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _is_record(line: str, cells: list[str], previous_cells: list[str]) -> bool:
    """Return whether a delimited line is data despite its words, so that it is not skipped as a title.

    It is if it starts with a number, or if it is under a header and has a number or a blank first cell.
    """
    if len(cells) < 2 or not re.search(r"[,;|\t]", line):
        return False
    is_under_header = len(previous_cells) == len(cells) and all(previous_cells)
    return bool(
        _NUMBER.fullmatch(cells[0]) or (is_under_header and (not cells[0] or re.search(r"\b\d", line)))
    )


def _is_title(cells: list[str], non_numeric_cells: list[str]) -> bool:
    """Return whether a line has at least as many words as numbers, which a row with one typo has not."""
    # NA also starts titles, as the numerical aperture.
    if cells[0] != "NA" and _MISSING_VALUE.fullmatch(cells[0]):
        return False
    words = [
        cell
        for cell in non_numeric_cells
        if any(map(str.isalpha, cell)) and not _MISSING_VALUE.fullmatch(cell)
    ]
    return len(words) >= max(1, sum(map(bool, cells)) - len(non_numeric_cells))
