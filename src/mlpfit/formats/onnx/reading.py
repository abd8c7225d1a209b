"""From an ONNX file to a `Net`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mlpfit.base.errors import InputError, quote
from mlpfit.base.files import parse_json
from mlpfit.base.types import Doubles
from mlpfit.formats import names
from mlpfit.formats.chain import net_for
from mlpfit.formats.classes import with_classes
from mlpfit.formats.comparing import check_same, trial_rows
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.flow import ANY_ROWS, Flow, Rows, Value, needed_for
from mlpfit.formats.onnx.graph import (
    FLOAT_TYPES,
    HALF_TYPES,
    PRODUCTS,
    WHOLE_TYPES,
    OnnxCall,
    OnnxGraph,
    evaluate,
)
from mlpfit.formats.onnx.operators import OPERATORS, apply
from mlpfit.net.net import Net

_TAKING_SIZES = {("Gather", 0), ("Reshape", 1), ("Expand", 1), ("Shape", 0)}
"""The operators, with the place of the input, that may read a shape with the number of rows."""

_COPIES = ("Identity", "ZipMap")
_MOST_COPIES = 16


def read(file: Path) -> Net:
    graph = OnnxGraph(file)
    output, classes = _scores_and_classes(graph)
    (value, run), note = _replay(graph, output), graph.notes.get("mlpfit")
    del graph  # Free its copy of the weights before the net makes another.
    net = net_for(value)
    del value

    x = trial_rows(net)
    found = run(x)
    # A plain spelling, such as log(1 + exp(x)), overflows where ours does not.
    is_finite = np.isfinite(found).all(1)
    kept = is_finite if is_finite.any() else slice(None)
    causes = "An operator does more there than a net can."
    check_same(net, x[kept], found[kept], "The graph", causes=causes)

    if classes:
        return with_classes(net, classes)
    return names.with_note(net, Cursor({"mlpfit": note and parse_json(note)}))


def _replay(graph: OnnxGraph, output: str) -> tuple[Value, Callable[[Doubles], Doubles]]:
    """The output on a `Flow`, and a function that runs the graph itself on rows, once."""
    sources = {name: list(filter(None, call.inputs)) for name, call in graph.calls.items()}
    order = needed_for(output, sources)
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
    # A model in 16 bits is read as if in 32. In any other, rounding is part of the function.
    halves = {name: call for name, call in calls.items() if types[name] in HALF_TYPES}
    if not any(call.operator in PRODUCTS for call in halves.values()):
        for name, call in halves.items():
            if call.operator == "Cast" and types[call.inputs[0]] != types[name]:
                raise InputError(
                    f"{call.place} rounds its values to 16 bits, which a net does not."
                )

    constants = {name: graph.constant(name) for name in order if graph.is_constant(name)}
    values: dict[str, Value] = {inputs[0]: flow.input, **constants}
    for name, call in calls.items():
        with flow.at(call.place):
            operands = [values[source] if source else None for source in call.inputs]
            values[name] = _as_type(flow, apply(flow, call, operands), types[name], call)
            if shapes[0][0] == ANY_ROWS and _computes_with_rows(call, operands, values[name]):
                raise flow.fault("converts the number of rows to a value, which a net does not")
    shape_of = {name: value.shape for name, value in values.items()}
    return values[output], partial(evaluate, calls, constants, shape_of, inputs[0])


def _as_type(flow: Flow, value: Value, element_type: int, call: OnnxCall) -> Value:
    """The value of a call, in the type that ONNX gives it. Floats have 32 bits at least."""
    if element_type in WHOLE_TYPES and not isinstance(value, Rows):  # This truncates a quotient.
        return flow.computed(partial(np.asarray, dtype=WHOLE_TYPES[element_type]), value)
    if call.operator == "Cast" and element_type not in FLOAT_TYPES:
        raise flow.fault("converts floats to other values, which a net does not")
    if isinstance(value, Rows) or value.dtype in (np.float32, np.float64):
        return value
    return flow.computed(partial(np.asarray, dtype=np.float32), value)


def _computes_with_rows(call: OnnxCall, operands: list[Value | None], result: Value) -> bool:
    """Whether a batch's open size goes anywhere but into a shape. No trial could try all sizes."""

    def has_rows(value: Value | None) -> bool:
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "iu" or value.itemsize < 4:
            return False
        return bool(((value % ANY_ROWS == 0) & (value != 0)).any())

    used = (each for i, each in enumerate(operands) if (call.operator, i) not in _TAKING_SIZES)
    return any(map(has_rows, used)) and not has_rows(result)


# A graph's scores, among the labels and dicts that skl2onnx adds to a classifier's outputs


def _scores_and_classes(graph: OnnxGraph) -> tuple[str, list[Any] | None]:
    """The name of the one output that a net gives, and the labels of any classes."""
    decisions = {output: _decision(graph, output) for output in graph.outputs}
    scores = {_origin(graph, name, _COPIES) for name, found in decisions.items() if found is None}
    if not scores and decisions:
        raise InputError(
            "The graph gives only the likeliest class or action, but a net gives scores. Export "
            "the model without its argmax."
        )
    decided = [found for found in decisions.values() if found is not None]
    if len(scores) != 1 or any(source not in scores for source, _ in decided):
        raise InputError(
            f"The graph has the outputs {quote(graph.outputs)}, but a net has one, and no "
            "branches. Export the layers that give the one you need."
        )
    (name,) = scores
    classes = next((classes for _, classes in decided if classes), None)
    return _without_first_class(graph, name) if classes else name, classes


def _decision(graph: OnnxGraph, output: str) -> tuple[str, list[Any] | None] | None:
    """If an output is labels: the scores that decide them, and the classes if it lists them."""
    name, classes = _origin(graph, output, ("Identity", "Cast", "Reshape")), None
    match _inputs(graph, name, "ArrayFeatureExtractor"):
        case (listed, place) if graph.is_constant(listed):
            name, classes = place, graph.constant(listed).ravel().tolist()
    match _inputs(graph, name, "ArgMax") or _inputs(graph, name, "Binarizer"):
        case (scores,):
            call = graph.calls[name]
            if call.operator == "Binarizer" and call.attributes.get("threshold") != 0.5:
                raise InputError(f"{call.place} has another threshold than a net's, which is 0.5.")
            if call.operator == "ArgMax" and classes and call.attributes.get("axis") not in (1, -1):
                raise InputError(f"{call.place} works across a batch, and not along each row.")
            return _origin(graph, scores, _COPIES), classes
    return None


def _without_first_class(graph: OnnxGraph, scores: str) -> str:
    """Two classes have the scores `[1 - p, p]`, and a net has just `p`."""
    match _inputs(graph, scores, "Concat"):
        case (first, second) if graph.calls[scores].attributes.get("axis") in (1, -1):
            match _inputs(graph, first, "Sub"):
                case (one, p) if p == second and graph.is_constant(one):
                    return second if np.all(graph.constant(one) == 1) else scores
    return scores


def _origin(graph: OnnxGraph, name: str, passing: tuple[str, ...]) -> str:
    """The value that this one is made from by just these operators."""
    for _ in range(_MOST_COPIES):
        call = graph.calls.get(name)
        if call is None or call.operator not in passing or not call.inputs:
            break
        name = call.inputs[0]
    return name


def _inputs(graph: OnnxGraph, name: str, operator: str) -> tuple[str, ...]:
    """The inputs of the call that gives this value, or none if it is of another operator."""
    call = graph.calls.get(name)
    return call.inputs if call and call.operator == operator else ()
