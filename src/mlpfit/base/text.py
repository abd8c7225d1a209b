"""Rows of cells as aligned text or as HTML. Whatever the cells say stays text."""

import html
from collections.abc import Sequence

from mlpfit.base.errors import printable

Grid = Sequence[Sequence[object]]
"""Rows of cells, of which the first is the heading."""


def as_text(rows: Grid) -> str:
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_html(rows: Grid, lines: Sequence[str] = ()) -> str:
    """A table, with lines of prose below it."""

    def escaped(value: object) -> str:
        # Jupyter would typeset what stands between two dollar signs.
        return html.escape(_cell(value)).replace("$", "<span>$</span>")

    def markup(row: Sequence[object], tag: str) -> str:
        cells = "".join(f"<{tag}>{escaped(value)}</{tag}>" for value in row)
        return f"<tr>{cells}</tr>"

    body = "".join(markup(row, "td") for row in rows[1:])
    table = f"<table><thead>{markup(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"
    return f"<div>{table}<p>{'<br>'.join(map(escaped, lines))}</p></div>"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    return "" if value is None else printable(str(value))
