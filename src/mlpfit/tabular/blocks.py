"""Going through a matrix a block of rows at a time, so that it need never be held whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from mlpfit.base.errors import InputError
from mlpfit.base.types import AnyArray, Doubles, DType, Floats, Indices

MAX_CELLS = {"inputs": 2**30, "outputs": 2**27}
"""The limit on outputs is lower, as scoring takes several float64 copies of them."""
_DOUBLE = np.dtype(np.float64)
_BLOCK_CELLS = 2**19
_FEWEST_ROWS, _MOST_CELLS = 512, 2**23
"""Encoding a block takes a call for each column, so a wide table gets larger blocks."""


@dataclass(frozen=True, eq=False)
class Expanding:
    """A matrix that is not held. Indexing it with row numbers makes those rows."""

    expand: Callable[[Indices], AnyArray]
    """Makes the rows that have these numbers in the whole table."""
    rows: Indices
    """The number in the whole table of each of this matrix's rows."""
    width: int
    dtype: DType = _DOUBLE

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.width

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Indices | slice) -> AnyArray:
        return self.expand(self.rows[rows])

    def whole(self) -> AnyArray:
        matrix = np.empty(self.shape, self.dtype)
        for block in in_blocks(np.arange(len(self)), self.width):
            matrix[block] = self[block]
        return matrix


Matrix = Doubles | Expanding


def picked(matrix: Matrix | Floats, rows: Indices) -> Expanding:
    """Some of the rows, of which none is copied yet."""
    if isinstance(matrix, Expanding):
        return replace(matrix, rows=matrix.rows[rows])
    return Expanding(matrix.__getitem__, rows, matrix.shape[1], matrix.dtype)


def check_size(rows: int, **widths: int) -> None:
    """Refuse to hold that many rows of `inputs` or `outputs`."""
    for side, width in widths.items():
        if rows * width > MAX_CELLS[side]:
            raise InputError(
                f"{rows:,} rows of {width:,} {side} are too many to hold: the limit is "
                f"{MAX_CELLS[side]:,} cells. Trainer.fit streams arrays of any size."
            )


def in_blocks(rows: Indices, width: int) -> list[Indices]:
    """Row numbers in pieces, so that no more than one piece of the rows is ever copied."""
    cells = min(max(_BLOCK_CELLS, _FEWEST_ROWS * width), _MOST_CELLS)
    pieces = len(rows) * width // cells + 1
    return [rows] if pieces == 1 else np.array_split(rows, min(len(rows), pieces))


def blocks_of(matrix: Matrix, rows: Indices | None = None) -> Iterator[Doubles]:
    """The matrix's `rows`, or all its rows, a block at a time."""
    chosen = np.arange(len(matrix)) if rows is None else rows
    return (matrix[block] for block in in_blocks(chosen, matrix.shape[1]))


def mean_of(matrix: Matrix, weights: Doubles | None = None) -> Doubles:
    """The weighted mean of each column."""
    shares = np.ones(len(matrix)) if weights is None else weights
    blocks = in_blocks(np.arange(len(matrix)), matrix.shape[1])
    return np.sum([shares[block] @ matrix[block] for block in blocks], 0) / shares.sum()
