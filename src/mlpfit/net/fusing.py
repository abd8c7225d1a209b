"""A layer graph as the CPU kernel's layers.

Each of those is a product or a norm, perhaps with an activation, dropout and a link after it.
"""

from typing import NamedTuple

import numpy as np

from mlpfit.base.types import Shape
from mlpfit.kernel.library import ELEMENTWISE, RECORD, Records
from mlpfit.net.flax_params import flax_name
from mlpfit.net.graph import Activation, Affine, Dropout, Fork, Graph, Join, Norm


class Fusion(NamedTuple):
    """The kernel's part of a graph, and what is left."""

    records: Records
    shapes: dict[tuple[str, str], Shape]
    """Those of its arrays of weights, in its order, by Flax's names of module and parameter."""
    ending: Activation | None
    """One at the very end, which is to be applied to the kernel's outputs."""


def fuse(operations: Graph, inputs: int, *, gives_logits: bool = True) -> Fusion | None:
    """None if the kernel cannot compute this graph.

    A softmax at the end is left out. If it `gives_logits`, as a loss wants, so is any activation.
    """
    last, ending = operations[-1], None
    if isinstance(last, Activation) and (gives_logits or last.mixes_values):
        operations, ending = operations[:-1], last
    starts = [each for each in operations if isinstance(each, Affine | Norm)]
    records, done, width = np.zeros(len(starts), RECORD), 0, inputs
    forks: dict[int, int] = {}
    for before, operation in zip((None, *operations), operations, strict=False):
        record = records[done - 1]
        # The kernel does the steps of a layer in this order and no other.
        match before, operation:
            case _, Affine() | Norm():
                record, done = records[done], done + 1
                record["inputs"], record["number"] = width, operation.layer
                if isinstance(operation, Norm):
                    record["is_norm"], record["epsilon"] = True, operation.epsilon
                    record["has_bias"] = operation.centres
                else:
                    width, record["has_bias"] = operation.units, operation.use_bias
                record["units"] = width
            case Affine() | Norm(), Activation() if operation.name in ELEMENTWISE:
                record["activation"] = ELEMENTWISE.index(operation.name)
                record["alpha"] = operation.arguments.get("alpha", 0.0)
            case Affine() | Norm() | Activation(), Dropout():
                record["drops"] = True
            case Affine() | Norm() | Activation() | Dropout(), Join():
                first = forks.pop(operation.layer)
                if records[first]["inputs"] != width:  # A `Model` can be given such layers.
                    return None
                record["link"], records[first]["starts_link"] = done - first, True
            case _, Fork():
                forks[operation.layer] = done
            case _:
                return None
    return Fusion(records, _shapes_of(starts, records), ending)


def _shapes_of(starts: list[Affine | Norm], records: Records) -> dict[tuple[str, str], Shape]:
    shapes: dict[tuple[str, str], Shape] = {}
    for start, record in zip(starts, records, strict=True):
        inputs, units = int(record["inputs"]), int(record["units"])
        module = flax_name(start.layer, start.role if isinstance(start, Norm) else None)
        if record["has_bias"]:
            shapes[module, "bias"] = (units,)
        if record["is_norm"]:
            shapes[module, "scale"] = (units,)
        else:
            shapes[module, "kernel"] = (inputs, units)
    return shapes
