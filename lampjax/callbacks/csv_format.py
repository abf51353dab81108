"""The text of a CSV log, as lampjax writes it and as spreadsheets save it again."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

#: A row's cells by column name, without the step and without empty cells.
Cells = dict[str, str]
Table = list[tuple[int, Cells]]

# In locales with decimal commas, a spreadsheet also starts a new cell after a semicolon.
_CELL_START = r"(?:^|(?<=;))"
# A name that already starts with apostrophes is escaped again, so that removing one apostrophe
# always restores the original name.
_FORMULA = r"(?='*[=+\-@＝＋－＠\s])"
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def header_bytes(names: Sequence[str]) -> bytes:
    """The first line. An apostrophe goes before a name that a spreadsheet would evaluate."""
    return _encode([["step", *(re.sub(_CELL_START + _FORMULA, "'", name) for name in names)]])


def rows_bytes(names: Sequence[str], rows: Iterable[tuple[int, Cells]]) -> bytes:
    return _encode([str(step), *(cells.get(name, "") for name in names)] for step, cells in rows)


def _encode(lines: Iterable[Sequence[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(lines)
    return text.getvalue().encode()


def parse(path: Path, content: bytes) -> tuple[list[str], Table]:
    """Reads a log: the names of the columns other than `step`, and the rows sorted by step.

    Raises FileExistsError if the file is not a log, and ValueError if a line is ambiguous.
    """
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise FileExistsError(
            f"{path} is not a log: it is not UTF-8 text. If a spreadsheet saved it, save it again "
            'as "CSV UTF-8". Otherwise give CSV another path.'
        ) from None
    if not text.strip():
        return [], []
    delimiter, ((_, header), *lines) = _split(path, text)
    if lines and _ends_cut_short(text, [len(header), *(len(line) for _, line in lines)]):
        lines.pop()
    names = _column_names(path, header, [line for _, line in lines])
    rows: dict[int, Cells] = {}
    for number, line in lines:
        cells = {name: line[i] for i, name in names.items() if i < len(line) and line[i].strip()}
        step = _whole_number(cell := cells.pop("step", "").strip())
        if step is None or step in rows:
            problem = "is not plainly a whole number" if step is None else "came before"
            raise ValueError(
                f"{path}, line {number}: the step {cell!r} {problem}. Give each row a step of its "
                "own, in digits alone, or give CSV another path."
            )
        rows[step] = {name: _with_decimal_point(x, delimiter) for name, x in cells.items()}
    return [name for name in names.values() if name != "step"], sorted(rows.items())


def _split(path: Path, text: str) -> tuple[str, list[tuple[int, list[str]]]]:
    """Finds the delimiter that gives a column `step`, and splits the text with it.

    Returns the delimiter, and the line number and the cells of each line that is not blank.
    """
    limit = csv.field_size_limit(2**31 - 1)  # A confusion matrix can exceed the default.
    try:
        for delimiter in ",;\t|":
            reader = csv.reader(
                io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
            )
            lines = ((reader.line_num, line) for line in reader if "".join(line).strip())  # noqa: B023
            number, header = next(lines, (0, []))
            if "step" in map(str.strip, header):
                return delimiter, [(number, header), *lines]
    finally:
        csv.field_size_limit(limit)
    raise FileExistsError(
        f"{path} is not a log: its first line, {text.strip().splitlines()[0][:60]!r}, has no "
        "column 'step'. Put the column names first, or give CSV another path."
    )


def _ends_cut_short(text: str, cell_counts: list[int]) -> bool:
    """Whether a killed process left the last line unfinished: an open quote, or too few cells."""
    if text.endswith(("\n", "\r")):
        return False
    return text.splitlines()[-1].count('"') % 2 == 1 or cell_counts[-1] < min(cell_counts[:-1])


def _column_names(path: Path, header: list[str], lines: list[list[str]]) -> dict[int, str]:
    """The name of each column by its index, except for columns that are wholly empty."""
    if "step" not in header:  # The names have been padded with spaces.
        header = [name.strip() for name in header]
    names = {}
    for i in range(max(map(len, [header, *lines]))):
        name = re.sub(f"{_CELL_START}'{_FORMULA}", "", "".join(header[i : i + 1]))
        if name or any("".join(line[i : i + 1]).strip() for line in lines):
            names[i] = name or f"column {i + 1}"
    if len(set(names.values())) < len(names):
        twice = max(names.values(), key=list(names.values()).count)
        raise ValueError(
            f"{path} has two columns named {twice!r}. Rename one, or give CSV another path."
        )
    return names


def _whole_number(cell: str) -> int | None:
    """Reads 10, 10.0, 10,0 or 1E+01. It does not guess whether 1.000 is one or a thousand."""
    if _THOUSANDS.fullmatch(cell) or not re.fullmatch(r"\d+([.,]\d+)?([eE]\+?\d+)?", cell):
        return None
    number = float(cell.replace(",", "."))
    return int(number) if number.is_integer() else None


def _with_decimal_point(cell: str, delimiter: str) -> str:
    """Turns 0,5 into 0.5. A cell like 1,234 could mean thousands, unless semicolons delimit it."""
    if "," not in cell or not _DECIMAL_COMMA.fullmatch(cell):
        return cell
    return cell if delimiter != ";" and _THOUSANDS.fullmatch(cell) else cell.replace(",", ".")
