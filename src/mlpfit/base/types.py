"""Names for the kinds of value that pass between packages.

Most of those that describe a caller's argument stand for `Any`. Python's types cannot say "any
array" or "any pytree", so these tell a reader what is meant, and a check at the edge holds to it.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
"""A NumPy array of float32."""
Doubles = NDArray[np.float64]
"""A NumPy array of float64."""
Indices = NDArray[np.intp]
"""A NumPy array of positions."""
Mask = NDArray[np.bool_]
Rows = range | Indices
"""Row numbers. Splits and folds choose rows by number, so that the data is never copied."""
Shape = tuple[int, ...]
DType = np.dtype[Any]

AnyArray: TypeAlias = Any
"""A NumPy or a JAX array."""
ArrayLike: TypeAlias = Any
"""Nested lists of numbers, or an array from NumPy, JAX or another library."""
TableLike: TypeAlias = Any
"""A data frame, dict rows, a dict of columns, or the path of a file."""
DataLike: TypeAlias = Any
"""Rows in any form: an `ArrayLike`, a list of such shards, a `TableLike`, or records."""
PyTree: TypeAlias = Any
"""Dicts, lists, tuples and JAX's other containers, nested around arrays, nets or models."""
TreeStructure: TypeAlias = Any
"""What `jax.tree.structure` gives."""
Device: TypeAlias = Any
"""A `jax.Device`, which JAX gives no static type."""
Json: TypeAlias = Any
"""What `json.load` can give."""

MlpJson = Mapping[str, Json]
"""A net's file, as `json.load` gives it."""
FilePath = str | os.PathLike[str]
"""A path, as text or as a `pathlib.Path`."""
Label = str | int | float | bool
"""A category of a column, or a class."""
ColumnNames = str | Sequence[str]
"""The name of a column, or of several."""
