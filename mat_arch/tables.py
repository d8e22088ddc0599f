"""Rows of named values, as aligned text and as CSV."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mat_arch.files import atomic_write

Row = dict[str, Any]


def as_text(rows: Sequence[Row]) -> str:
    """The names, and a line for each row. The first column is aligned to the left, and the others to the right."""
    lines = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([line[0].ljust(first), *map(str.rjust, line[1:], widths)]) for line in lines)


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    with atomic_write(path) as file:
        file.write(text.getvalue().encode(errors="surrogateescape"))


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
