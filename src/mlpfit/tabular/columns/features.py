"""From an estimator's `X` to a `Problem`: an array, a sparse matrix or a frame."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from mlpfit.base.blocks import Expanding, Matrix
from mlpfit.base.types import AnyArray, Doubles, Indices, TableLike
from mlpfit.net.names import Column, Columns, Encoding, Targets, of_table
from mlpfit.tabular.columns import encoder
from mlpfit.tabular.columns.inference import Inference
from mlpfit.tabular.columns.problem import Problem
from mlpfit.tabular.reading.options import ReadOptions
from mlpfit.tabular.reading.sources import as_table
from mlpfit.tabular.reading.table import CellArrays, Table

_SMALL_CELLS, _MOST_COPIES = 2**18, 4
_TRUTH_TABLE = 2**3
"""So few different rows may be a whole truth table, of which none can be spared."""
_ALL_REAL = ReadOptions(missing=[])
"""An estimator has no option to say what a value such as -999 is."""


def is_raw_frame(X: TableLike) -> bool:
    """Whether this is a frame with a column of something other than numbers.

    Categories that are numbers count as such, so that the net of such a frame takes arrays.
    """

    def is_numeric(dtype: AnyArray) -> bool:
        if hasattr(dtype, "is_numeric"):  # polars
            return bool(dtype.is_numeric())
        if hasattr(dtype, "categories"):
            return is_numeric(dtype.categories.dtype)
        return getattr(dtype, "kind", "O") in "fiub"

    return hasattr(type(X), "columns") and not all(map(is_numeric, getattr(X, "dtypes", [None])))


def table_of(X: TableLike, names: Sequence[str]) -> Table:
    """A frame or an array, with its columns under these names."""
    if not hasattr(type(X), "columns"):
        return as_table(dict(zip(names, np.asarray(X).T, strict=True)), _ALL_REAL)
    table = as_table(X, _ALL_REAL)
    arrays = list(table.columns.values())
    renamed = dict(zip(table.columns, names, strict=True))
    return replace(
        table,
        columns=CellArrays(names, arrays.__getitem__),
        zones={renamed[name]: zone for name, zone in table.zones.items()},
        categorical=frozenset(map(renamed.__getitem__, table.categorical)),
    )


def matrix_of(x: AnyArray) -> Matrix:
    """Of a checked array or CSR matrix. A large sparse one is made dense some rows at a time."""
    if not sparse.issparse(x):
        return x
    if x.shape[0] * x.shape[1] <= _SMALL_CELLS:
        return x.toarray()

    def dense(rows: Indices) -> Doubles:
        return x[rows].toarray()

    return Expanding(dense, np.arange(x.shape[0]), x.shape[1])


def problem_of(
    x: Matrix | Table,
    y: Doubles,
    weights: Doubles | None,
    targets: Targets,
    known: Encoding,
) -> Problem:
    """`known` has the names for the net. A table's columns are inferred, unless it has those."""
    readings, rows, warnings = None, np.arange(len(y)), []
    if isinstance(x, Table):
        if learnt := of_table(known.inputs):
            x = encoder.inputs_of(learnt, x)
        else:
            inference = Inference(x, categorical=())
            columns = inference.inputs(list(x.columns), are_chosen=True)
            readings, known = encoder.read_inputs(columns, x), replace(known, inputs=columns)
            warnings = [*x.warnings, *inference.warnings]
            x = encoder.expanding(columns, readings, rows)
    problem = Problem(
        x=x,
        y=y,
        rows=rows,
        table_length=len(rows),
        encoding=known,
        targets=targets,
        readings=readings,
        weights=weights,
        warnings=warnings,
    )
    return problem if weights is None else problem.pick(np.flatnonzero(weights))


def with_copies_merged(problem: Problem) -> Problem:
    """Small numeric data in a fixed order, with each row once and its copies as its weight.

    So a weight of 2 is exactly a repeated row, and no row of a bootstrap sample is validated on
    its own copy. Where copies are the rule they stay, as to hold one out would lose all its kind.
    """
    width = problem.x.shape[1]
    if problem.readings is not None or len(problem) * width > _SMALL_CELLS:
        return problem
    rows = np.arange(len(problem))
    both = np.hstack([problem.x[rows], problem.y[rows]])
    _, firsts, places = np.unique(both, axis=0, return_index=True, return_inverse=True)
    if len(firsts) < min(len(rows), max(_TRUTH_TABLE + 1, len(rows) / _MOST_COPIES)):
        return problem
    weights = np.bincount(places.ravel(), problem.weights).astype(float)
    return replace(problem.pick(firsts), weights=weights)


def are_bare(columns: Columns) -> bool:
    """Whether they take numbers as they are, and have learnt nothing."""
    return all(column == Column(column.name) for column in columns.columns)
