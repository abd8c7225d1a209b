"""From an ONNX file to a `Net`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from mlpfit.base.errors import InputError, quote
from mlpfit.base.files import parse_json
from mlpfit.formats import names
from mlpfit.formats.classes import with_classes
from mlpfit.formats.comparing import check_same, trial_rows
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.flow import ordering
from mlpfit.formats.flow.chain import net_for
from mlpfit.formats.flow.operations import ANY_ROWS, Flow, Rows, Value
from mlpfit.formats.onnx.calls import FLOAT_TYPES, HALF_TYPES, PRODUCTS, WHOLE_TYPES, Call, Graph
from mlpfit.formats.onnx.classifiers import scores_and_classes
from mlpfit.formats.onnx.evaluating import Evaluation
from mlpfit.formats.onnx.operators import OPERATORS, apply
from mlpfit.net.net import Net

_TAKING_SIZES = {("Gather", 0), ("Reshape", 1), ("Expand", 1), ("Shape", 0)}
"""Operators, each with the input at which it may use up a shape that has the number of rows."""


def read(file: Path) -> Net:
    graph = Graph(file)
    output, classes = scores_and_classes(graph)
    (value, evaluation), note = _replay(graph, output), graph.notes.get("mlpfit")
    del graph  # Its copy of the weights need not wait for the net's.
    net = net_for(value)
    del value

    x = trial_rows(net)
    found = evaluation.run(x)
    # A plain spelling, such as log(1 + exp(x)), overflows where ours does not.
    is_finite = np.isfinite(found).all(1)
    kept = is_finite if is_finite.any() else slice(None)
    causes = "An operator does more there than a net can."
    check_same(net, x[kept], found[kept], "The graph", causes=causes)

    if classes:
        return with_classes(net, classes)
    return names.with_note(net, Cursor({"mlpfit": note and parse_json(note)}))


def _replay(graph: Graph, output: str) -> tuple[Value, Evaluation]:
    sources = {name: list(filter(None, call.inputs)) for name, call in graph.calls.items()}
    order = ordering.needed_for(output, sources)
    inputs = [name for name in order if name not in graph.calls and not graph.is_constant(name)]
    shapes = list(map(graph.input_shape, inputs))
    if len(inputs) != 1:
        raise InputError(
            f"The graph has the inputs {quote(inputs)}, but a net has one, with all of a row."
        )
    flow = Flow(shapes[0])
    calls = {name: graph.calls[name] for name in order if name in graph.calls}
    types = {name: graph.element_type(name) for name in order if name not in calls}
    for name, call in calls.items():  # Before any weights are read.
        with flow.at(call.place):
            if call.operator == "CastLike":
                source, like = call.inputs
                attributes = call.attributes | {"to": types[like]}
                calls[name] = replace(
                    call, operator="Cast", inputs=(source,), attributes=attributes
                )
            elif call.operator not in OPERATORS:
                raise flow.unknown()
            types[name] = calls[name].element_type(types)
    _check_rounding(calls, types)

    constants = {name: graph.constant(name) for name in order if graph.is_constant(name)}
    values: dict[str, Value] = {inputs[0]: flow.input, **constants}
    for name, call in calls.items():
        with flow.at(call.place):
            operands = [values[source] if source else None for source in call.inputs]
            values[name] = _as_type(flow, apply(flow, call, operands), types[name], call)
            if shapes[0][0] == ANY_ROWS and _computes_with_rows(call, operands, values[name]):
                raise flow.fault("converts the number of rows to a value, which a net does not")
    shape_of = {name: value.shape for name, value in values.items()}
    return values[output], Evaluation(calls, constants, shape_of, inputs[0])


def _as_type(flow: Flow, value: Value, element_type: int, call: Call) -> Value:
    """The value of a call, in the type that ONNX gives it. Floats have 32 bits at least."""
    if element_type in WHOLE_TYPES and not isinstance(value, Rows):  # It cuts a quotient short too.
        return flow.computed(partial(np.asarray, dtype=WHOLE_TYPES[element_type]), value)
    if call.operator == "Cast" and element_type not in FLOAT_TYPES:
        raise flow.fault("converts floats to other values, which a net does not")
    if isinstance(value, Rows) or value.dtype in (np.float32, np.float64):
        return value
    return flow.computed(partial(np.asarray, dtype=np.float32), value)


def _check_rounding(calls: Mapping[str, Call], types: Mapping[str, int]) -> None:
    """A model in 16 bits is read as if in 32. In any other, rounding is part of the function."""
    if any(call.operator in PRODUCTS and types[name] in HALF_TYPES for name, call in calls.items()):
        return
    for name, call in calls.items():
        is_to_half = call.operator == "Cast" and types[name] in HALF_TYPES
        if is_to_half and types[call.inputs[0]] != types[name]:
            raise InputError(f"{call.place} rounds its values to 16 bits, which a net does not.")


def _computes_with_rows(call: Call, operands: list[Value | None], result: Value) -> bool:
    """Whether a batch's open size goes anywhere but into a shape. No trial could try all sizes."""

    def has_rows(value: Value | None) -> bool:
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "iu" or value.itemsize < 4:
            return False
        return bool(((value % ANY_ROWS == 0) & (value != 0)).any())

    used = (each for i, each in enumerate(operands) if (call.operator, i) not in _TAKING_SIZES)
    return any(map(has_rows, used)) and not has_rows(result)
