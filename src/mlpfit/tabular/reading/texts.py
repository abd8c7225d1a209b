"""A delimited file's cells, kept in NumPy's own strings. Python's take several times the memory."""

import re

import numpy as np

from mlpfit.tabular.reading import numerals
from mlpfit.tabular.reading.cells import CellArray, Context
from mlpfit.tabular.reading.gaps import Gaps

TEXT = np.dtypes.StringDType()
MANY_CELLS = 2**20
"""A table with so many keeps them so, and converts a column when it is read."""
_PLAIN = re.compile(r"-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,2})?")
"""What a float says just as well: it has no leading zero, and no more whole digits than fit."""
_TEXTS_LOOKED_AT = 1000


def as_objects(column: CellArray) -> CellArray:
    """Cells with the same text share one string."""
    shared: dict[str, str] = {}
    return np.fromiter((shared.setdefault(text, text) for text in column), object, len(column))


def as_plain_numbers(column: CellArray, gaps: Gaps, context: Context) -> CellArray | None:
    """The column as floats, if it has only gaps and numbers whose decimal mark is a point."""
    if context.options.decimal == ",":
        return None
    is_plain = np.fromiter(map(bool, map(_PLAIN.fullmatch, column)), bool, len(column))
    if not is_plain.any() or any(gaps.clean(text) is not None for text in set(column[~is_plain])):
        return None
    texts = column[is_plain]
    with_points = texts[np.strings.find(texts, ".") >= 0][:_TEXTS_LOOKED_AT]
    if len(with_points) and not (context.options.decimal or numerals.shown_mark(with_points)):
        return None
    numbers = np.full(len(column), np.nan)
    numbers[is_plain] = texts.astype(float)
    return numbers
