"""Penalties and constraints on a weight array, written once for NumPy and JAX arrays."""

from mlpfit.base.checks import count, non_negative, proportion
from mlpfit.base.errors import InputError
from mlpfit.base.types import AnyArray
from mlpfit.base.vocabulary import Vocabulary

EPSILON = 1e-7
"""TensorFlow.js's fuzz factor."""


def magnitude(x: AnyArray) -> AnyArray:
    """`abs`, with gradient 0 at 0, so that what is already exact is left alone."""
    return x * x.__array_namespace__().sign(x)


def l1(w: AnyArray, *, l1: float = 0.01) -> AnyArray:
    return l1 * magnitude(w).sum()


def l2(w: AnyArray, *, l2: float = 0.01) -> AnyArray:
    return l2 * (w * w).sum()


def l1l2(w: AnyArray, *, l1: float = 0.01, l2: float = 0.01) -> AnyArray:
    return (l1 * magnitude(w) + l2 * w * w).sum()


def max_norm(w: AnyArray, *, max_value: float = 2.0, axis: int = 0) -> AnyArray:
    return min_max_norm(w, max_value=max_value, axis=axis)


def min_max_norm(
    w: AnyArray, *, min_value: float = 0.0, max_value: float = 1.0, rate: float = 1.0, axis: int = 0
) -> AnyArray:
    norm = (w * w).sum(axis=axis, keepdims=True) ** 0.5
    wanted = rate * norm.clip(min_value, max_value) + (1 - rate) * norm
    return w * (wanted / (norm + EPSILON))


def unit_norm(w: AnyArray, *, axis: int = 0) -> AnyArray:
    return min_max_norm(w, min_value=1.0, max_value=1.0, axis=axis)


def non_neg(w: AnyArray) -> AnyArray:
    return w.clip(0, None)


def _axis(value: object, name: str) -> int:
    axis = count(value, name)
    if axis > 1:
        raise InputError(f"{name} is {axis}, but must be 0 (inputs) or 1 (outputs).")
    return axis


REGULARIZERS = Vocabulary(
    {"l1": l1, "l2": l2, "l1l2": l1l2}, checks={"l1": non_negative, "l2": non_negative}
)
CONSTRAINTS = Vocabulary(
    {
        "max_norm": max_norm,
        "min_max_norm": min_max_norm,
        "unit_norm": unit_norm,
        "non_neg": non_neg,
    },
    checks={
        "min_value": non_negative,
        "max_value": non_negative,
        "rate": proportion,
        "axis": _axis,
    },
    ordered=("min_value", "max_value"),
)
