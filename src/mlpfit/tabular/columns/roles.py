"""Reading the columns that are named for weights, groups or time, in the rows that are used."""

from dataclasses import replace

import numpy as np

from mlpfit.base.checks import names
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles, Indices, Mask
from mlpfit.tabular.columns.inference import Inference, label_keys
from mlpfit.tabular.columns.problem import Role
from mlpfit.tabular.reading.cells import Cells
from mlpfit.tabular.reading.date_cells import DateCells
from mlpfit.tabular.reading.table import Table


def cells_for(table: Table, name: object, option: str) -> Cells:
    listed = names(name, option) if isinstance(name, str | int | np.integer) else ()
    if len(listed) != 1:
        raise InputError(f"{option} is {quote(name)}, but must be the name of one column.")
    try:
        return table[listed[0]]
    except InputError as error:
        raise InputError(f"{option} must name a column. {error}") from None


def weights(table: Table, name: str, rows: Indices) -> Doubles:
    cells = cells_for(table, name, "weight")
    values = cells.numbers()[rows]
    _refuse(cells, rows, ~(values >= 0), "a weight must be a number, 0 or more")
    if not values.any():
        raise InputError(f"The weights in {quote(cells.name)} are all 0.")
    return values


def groups(table: Table, name: str, rows: Indices) -> Role:
    cells = cells_for(table, name, "group").as_labels()
    _, of_each_value = np.unique(label_keys(cells), return_inverse=True)
    values = cells.spread(of_each_value.tolist(), gap=-1)[rows]
    _refuse(cells, rows, values < 0, "every row needs a group")
    return Role(cells.name, values)


def times(table: Table, name: str, rows: Indices) -> Role:
    cells = cells_for(table, name, "time")
    kind = Inference(replace(table, categorical=frozenset()), categorical=()).kind(cells)
    if kind not in ("date", "number"):
        raise InputError(
            f"time is {quote(cells.name)}, but must name a column of dates or numbers."
        )
    dated = DateCells(cells)
    values = (dated.days(dated.notation()) if kind == "date" else cells.numbers())[rows]
    _refuse(cells, rows, np.isnan(values), "every row needs a time")
    return Role(cells.name, values)


def _refuse(cells: Cells, rows: Indices, is_faulty: Mask, wanted: str) -> None:
    if is_faulty.any():
        raise cells.fault_in_row(int(rows[is_faulty.argmax()]), f"but {wanted}")
