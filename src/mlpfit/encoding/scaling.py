"""Scaling inputs in float64, and folding that into a layer's weights where float32 can bear it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mlpfit.base.arrays import FINITE, Rule
from mlpfit.base.checks import finite
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles
from mlpfit.base.vocabulary import Vocabulary

_MAX_FOLDED_OFFSET = 4096
"""In units of an input's spread. There, float32 rounds it by 1/4000 of that spread."""
_FOLDED_SCALES = 1e-30, 1e30


@dataclass(frozen=True)
class Scaling:
    """The first layer sees `(x - offset) * scale`."""

    offset: tuple[float, ...]
    scale: tuple[float, ...]

    @classmethod
    def of(cls, offset: Any, scale: Any) -> "Scaling":
        return cls(tuple(map(float, offset)), tuple(map(float, scale)))

    @cached_property
    def vectors(self) -> tuple[Doubles, Doubles]:
        return np.array(self.offset), np.array(self.scale)

    @cached_property
    def rule(self) -> Rule:
        """What turns raw inputs into checked float32 ones."""
        return Rule(FINITE.wanted, FINITE.accepts, prepare=self.apply)

    def apply(self, x: Any) -> Doubles:
        offset, scale = self.vectors
        with np.errstate(over="ignore", invalid="ignore"):
            return (np.asarray(x, np.float64) - offset) * scale

    def changed_inputs(self) -> list[int]:
        return np.flatnonzero((self.vectors[0] != 0) | (self.vectors[1] != 1)).tolist()

    def fold(self, kernel: Any, bias: Any) -> tuple[Doubles, Doubles, "Scaling | None"]:
        """Weights that take raw inputs, and the scaling of those inputs that have to keep it."""
        offset, scale = self.vectors
        size, (least, most) = np.abs(scale), _FOLDED_SCALES
        folds = (np.abs(offset) * size <= _MAX_FOLDED_OFFSET) & (size <= most)
        folds &= (size >= least) | (size == 0)
        kernel = kernel * np.where(folds, scale, 1)[:, None]
        rest = Scaling.of(np.where(folds, 0, offset), np.where(folds, 1, scale))
        return kernel, bias - np.where(folds, offset, 0) @ kernel, None if folds.all() else rest

    def adopt(self, kernel: Any, bias: Any, old: "Scaling | None") -> tuple[Doubles, Doubles]:
        """Weights that compute under this scaling what the given ones did under `old`."""
        offset, scale = self.vectors
        old_offset, old_scale = old.vectors if old else (0, np.ones_like(scale))
        raw = kernel * old_scale[:, None]
        return raw / np.where(scale == 0, np.inf, scale)[:, None], bias + (
            offset - old_offset
        ) @ raw


class Spread(NamedTuple):
    """Of each input, over the training rows."""

    mean: Any
    deviation: Any
    low: Any
    high: Any

    @classmethod
    def measure(cls, blocks: Callable[[], Iterable[Any]]) -> "Spread":
        """`blocks()` gives the rows in pieces, so that a file is never in memory whole."""
        parts = [(len(b), b.sum(0, np.float64), b.min(0), b.max(0)) for b in blocks()]
        lengths, sums, lows, highs = (np.array(part, float) for part in zip(*parts, strict=True))
        mean = sums.sum(0) / lengths.sum()
        squares = sum(np.square(block - mean).sum(0) for block in blocks())
        low, high = lows.min(0), highs.max(0)
        return cls(mean, np.where(low < high, np.sqrt(squares / lengths.sum()), 0), low, high)


def standard(spread: Spread) -> tuple[Any, Any]:
    """An input that never varies is given no effect, here and in `min_max`."""
    return spread.mean, 1 / np.where(spread.deviation > 0, spread.deviation, np.inf)


def min_max(spread: Spread, *, minimum: float = 0.0, maximum: float = 1.0) -> tuple[Any, Any]:
    if minimum >= maximum:
        raise InputError(f"scale.minimum is {minimum}, but must be below maximum, {maximum}.")
    span = (spread.high - spread.low) / (maximum - minimum)
    return spread.low - minimum * span, 1 / np.where(span > 0, span, np.inf)


SCALERS = Vocabulary(
    {"standard": standard, "min_max": min_max}, checks={"minimum": finite, "maximum": finite}
)


def learn_scaling(scalers: Any, spread: Spread) -> Scaling:
    """`scalers` is one for all inputs, or a list with one or None for each."""
    width = len(spread.mean)
    each = [scalers] * width if isinstance(scalers, str | Mapping) else scalers
    if not isinstance(each, list | tuple) or len(each) != width:
        raise InputError(
            f"scale is {quote(scalers)}, but must be 'standard', 'min_max', or a list with one "
            f"of them or None for each of the {width} inputs."
        )
    pairs = [
        SCALERS.bind(SCALERS.parse(scaler, "scale"))(Spread(*(v[i] for v in spread)))
        if scaler is not None
        else (0, 1)
        for i, scaler in enumerate(each)
    ]
    return Scaling.of(*zip(*pairs, strict=True))
