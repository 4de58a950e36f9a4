"""Print result rows as a Markdown table or as JSON Lines."""

import json
from collections.abc import Iterable
from typing import Any

type Row = dict[str, Any]


def _format_cell(column: str, value: Any) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    if column.endswith("coverage"):
        return f"{100 * value:.1f} %"
    return format(value, {"seconds": ".3f", "ssim": ".3f", "psnr_difference": "+.2f"}.get(column, ".2f"))


def print_rows(rows: Iterable[Row], as_json: bool = False) -> None:
    """JSON rows are streamed. The table omits a column whose values are all None."""
    if as_json:
        for row in rows:
            print(json.dumps(row), flush=True)
        return
    rows = list(rows)
    names = dict.fromkeys(name for row in rows for name, value in row.items() if value is not None)
    columns = [
        [name.replace("_", " "), *(_format_cell(name, row.get(name)) for row in rows)] for name in names
    ]
    for column in columns:
        width = max(map(len, column))
        column[:] = [cell.ljust(width) for cell in column]
        column.insert(1, "-" * width)
    for cells in zip(*columns, strict=True):
        print("|", " | ".join(cells), "|")
    print()
