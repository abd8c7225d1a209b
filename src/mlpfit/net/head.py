"""Reading a net's outputs as classes."""

from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlpfit.base.types import Floats, Label
from mlpfit.encoding.encoding import Encoding, Targets
from mlpfit.net.activations import sigmoid, softmax
from mlpfit.net.dense import Dense


def classes_of(encoding: Encoding, last: Dense) -> list[tuple[Label, ...]]:
    """The classes of each target. A net that is no classifier has none."""
    if isinstance(encoding.outputs, Targets) and encoding.heads:
        return [target.classes for target in encoding.outputs.targets]
    if last.residual or last.activation not in ("softmax", "log_softmax", "sigmoid"):
        return []
    if encoding.outputs and last.units > 1:
        return [encoding.outputs.names]
    return [tuple(range(max(2, last.units)))]


def by_target(out: Any, heads: tuple[int, ...]) -> list[Any]:
    """Cut NumPy or JAX outputs `(..., width)` into the classes of each target."""
    ends = list(accumulate(heads))
    return [out[..., end - size : end] for size, end in zip(heads, ends, strict=True)]


def probabilities(out: Floats, encoding: Encoding, last: Dense) -> Floats:
    if last.units == 1:
        second = out if last.activation == "sigmoid" else sigmoid(out)
        return np.concatenate([1 - second, second], axis=-1)
    if last.activation == "sigmoid" and encoding.heads:
        return np.concatenate(
            [p / p.sum(-1)[..., None] for p in by_target(out, encoding.heads)], -1
        )
    if last.activation in ("softmax", "sigmoid"):
        return out
    return np.concatenate([softmax(z) for z in by_target(out, encoding.heads or (last.units,))], -1)


def likeliest(chances: Floats, classes: list[tuple[Label, ...]]) -> NDArray[Any]:
    """`(...)` for one target, and `(..., targets)` for several."""
    parts = zip(classes, by_target(chances, tuple(map(len, classes))), strict=True)
    is_mixed = len({type(label) for labels in classes for label in labels}) > 1
    picks = [np.array(labels, object if is_mixed else None)[p.argmax(-1)] for labels, p in parts]
    return picks[0] if len(picks) == 1 else np.stack(picks, axis=-1)
