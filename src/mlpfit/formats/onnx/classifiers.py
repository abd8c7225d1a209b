"""A graph's scores, among the labels and dicts that skl2onnx adds to a classifier's outputs."""

from typing import Any

import numpy as np

from mlpfit.base.errors import InputError, quote
from mlpfit.formats.onnx.calls import Graph

_COPIES = ("Identity", "ZipMap")
_MOST_COPIES = 16


def scores_and_classes(graph: Graph) -> tuple[str, list[Any] | None]:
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


def _decision(graph: Graph, output: str) -> tuple[str, list[Any] | None] | None:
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


def _without_first_class(graph: Graph, scores: str) -> str:
    """Two classes have the scores `[1 - p, p]`, and a net has just `p`."""
    match _inputs(graph, scores, "Concat"):
        case (first, second) if graph.calls[scores].attributes.get("axis") in (1, -1):
            match _inputs(graph, first, "Sub"):
                case (one, p) if p == second and graph.is_constant(one):
                    return second if np.all(graph.constant(one) == 1) else scores
    return scores


def _origin(graph: Graph, name: str, passing: tuple[str, ...]) -> str:
    """The value that this one is made from by just these operators."""
    for _ in range(_MOST_COPIES):
        call = graph.calls.get(name)
        if call is None or call.operator not in passing or not call.inputs:
            break
        name = call.inputs[0]
    return name


def _inputs(graph: Graph, name: str, operator: str) -> tuple[str, ...]:
    """Those of the call that gives this value. There are none if it is of another operator."""
    call = graph.calls.get(name)
    return call.inputs if call and call.operator == operator else ()
