"""An ONNX file's own graph: its calls, its constants, and what onnx itself computes from them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mlpfit.base.errors import InputError, printable, quote, told
from mlpfit.base.files import check_weight_bytes, read_bytes
from mlpfit.base.imports import require
from mlpfit.base.types import AnyArray, Doubles, Shape
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.flow import ANY_ROWS, check_size

# ONNX's numbers for the types of elements
_FLOAT32, _INT64, _BOOL = 1, 7, 9
HALF_TYPES = (10, 16)
FLOAT_TYPES = (_FLOAT32, 11, *HALF_TYPES)
WHOLE_TYPES = {2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "bool", 12: "u4", 13: "u8"}

PRODUCTS = ("Gemm", "MatMul")
RANDOM = (
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Multinomial"),
)
FROZEN = "mlpfit: frozen"
"""The `doc_string` that our writer gives the product of a layer that is not to be trained."""
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_LITERALS = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}
_DOMAINS = {"": "", "ai.onnx": "", "ai.onnx.ml": "ai.onnx.ml"}

_MOST_OUTPUTS = 2**10
_MAX_VALUES = 2**30
"""The most values that the check of a graph may compute in all."""
_MAX_VALUES_FOR_A_BATCH = 2**24
"""A graph whose fixed batch would take more values is run on just the trial rows."""
_OLDEST_OPSET = 7
"""The evaluator lacks some older operators. Those that we read have kept their meaning."""


@dataclass(frozen=True)
class OnnxCall:
    """One output of a node of the graph."""

    operator: str
    domain: str
    opset: int
    inputs: tuple[str, ...]
    """The names of the values that it reads. An input that is left out has the name ""."""
    outputs: int
    place: str
    attributes: dict[str, Any]
    index: int = 0
    """Which of the node's outputs this is."""
    is_frozen: bool = False

    def element_type(self, types: Mapping[str, int]) -> int:
        """The element type of the call's value, given those of its inputs by name."""
        if self.operator == "Shape":
            return _INT64
        if self.operator in _COMPARISONS:
            return _BOOL
        own = types[self.inputs[0]]  # It raises for a call with no input, even a cast.
        if self.operator == "Cast":
            return int(self.attributes["to"])
        if self.operator == "ConstantOfShape":
            return int(getattr(self.attributes.get("value"), "data_type", _FLOAT32))
        return types[self.inputs[1]] if self.operator == "Where" else own


class OnnxGraph:
    """The calls and the constants of a file, each under the name of its value.

    A tensor is read only when it is asked for.
    """

    def __init__(self, file: Path) -> None:
        self._onnx = require("onnx", extra="onnx")
        try:
            model = self._onnx.load_model_from_string(read_bytes(file))
        except require("google.protobuf.message", extra="onnx").DecodeError:
            raise InputError("This starts as ONNX does, but is damaged or cut short.") from None
        graph = model.graph
        if not graph.node or not model.opset_import:
            raise InputError("This starts as ONNX does, but has no graph, or is cut short.")
        check_size(len(graph.node))
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._opsets = {_DOMAINS.get(each.domain): each.version for each in model.opset_import}
        self._functions = {(each.domain, each.name) for each in model.functions}
        self.calls: dict[str, OnnxCall] = {}
        for node in graph.node:
            if node.output:
                self._add(node)
        self.sources = {name: list(filter(None, call.inputs)) for name, call in self.calls.items()}
        self.outputs = [output.name for output in graph.output]
        self.opset = self._opsets.get("", 1)
        self.about = {key: getattr(model, key) for key in ("doc_string", "domain", "model_version")}
        self.notes = {note.key: note.value for note in model.metadata_props}
        self._inputs = {given.name: given for given in graph.input}
        self._folder, self._external_bytes = file.parent, 0

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def constant(self, name: str) -> AnyArray:
        tensor = self._constants[name]
        try:
            if tensor.data_location == tensor.EXTERNAL:
                array = self._external(tensor)
            else:
                array = self._onnx.numpy_helper.to_array(tensor)
        except InputError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"The tensor {quote(tensor.name)} is damaged. {told(error)}") from None
        return array.astype(np.float32) if tensor.data_type in HALF_TYPES else array

    def element_type(self, name: str) -> int:
        """The element type of a constant or an input."""
        if self.is_constant(name):
            return int(self._constants[name].data_type)
        return int(self._inputs[name].type.tensor_type.elem_type)

    def size_of(self, constant: str) -> int:
        return math.prod(self._constants[constant].dims)

    def dtype_name(self, element_type: int) -> str:
        return str(self._onnx.helper.tensor_dtype_to_np_dtype(element_type).name)

    def declared(self, name: str) -> dict[str, Any]:
        """The fields of an `OnnxValue` for an input."""
        axes = self._inputs[name].type.tensor_type.shape.dim
        shape = [axis.dim_value if axis.dim_value > 0 else axis.dim_param or None for axis in axes]
        return {"name": name, "shape": shape, "dtype": self.dtype_name(self.element_type(name))}

    def input_shape(self, name: str) -> Shape:
        if name not in self._inputs:
            raise InputError(f"The graph reads {quote(name)}, but nothing gives that.")
        kind = self._inputs[name].type.tensor_type
        sizes = [axis.dim_value for axis in kind.shape.dim]
        if len(sizes) > 1 and sizes[0] < 1:
            sizes[0] = ANY_ROWS
        if kind.elem_type not in FLOAT_TYPES or min(sizes, default=0) < 1:
            raise InputError(
                f"The input {quote(name)} is not floats of a stated width, as a net's are. Only "
                "its first axis may be left open."
            )
        return tuple(sizes)

    def _add(self, node: Any) -> None:
        """Keep a node as a call, or as a constant if that is all it gives."""
        # A name that is not UTF-8 comes as bytes.
        domain, operator, name = _DOMAINS.get(node.domain), str(node.op_type), node.output[0]
        if domain is None or (node.domain, operator) in self._functions:
            operator = f"{node.domain or 'function'}.{operator}"
        place = f"Node {quote(node.name or name)} ({printable(operator[:60])})"
        if len(node.output) > _MOST_OUTPUTS:
            raise InputError(f"{place} has more than {_MOST_OUTPUTS:,} outputs.")
        for own in filter(None, node.output):
            if own in self.calls or own in self._constants:
                raise InputError(f"{place} gives {quote(own)}, which the graph already has.")
        try:
            settings = {a.name: self._onnx.helper.get_attribute_value(a) for a in node.attribute}
            match list(settings.items()) if operator == "Constant" else None:
                case [("value", self._onnx.TensorProto() as tensor)]:
                    self._constants[name] = tensor
                    return
                case [(key, numbers)] if key in _LITERALS:
                    array = np.array(numbers, _LITERALS[key])
                    self._constants[name] = self._onnx.numpy_helper.from_array(array, str(name))
                    return
        except (ArithmeticError, TypeError, ValueError) as error:
            raise InputError(f"{place} has a damaged attribute. {told(error)}") from None
        opset, outputs = self._opsets.get(domain, 1), sum(map(bool, node.output))
        call = OnnxCall(operator, domain or "", opset, tuple(node.input), outputs, place, settings)
        for i, own in enumerate(node.output):
            if own:
                self.calls[own] = replace(call, index=i, is_frozen=node.doc_string == FROZEN)
        check_size(len(self.calls))

    def _external(self, tensor: Any) -> AnyArray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        place = f"The external data of {quote(tensor.name)}"
        file = Cursor(entries.get("location"), place).file_in(self._folder)
        dtype = self._onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        count, start = math.prod(tensor.dims), int(entries.get("offset", 0))
        size = count * dtype.itemsize
        self._external_bytes += size
        check_weight_bytes(self._external_bytes)
        is_within = 0 <= start <= start + size <= file.stat().st_size
        if not is_within or int(entries.get("length", size)) != size:
            raise InputError(f"{place} does not fit {quote(file.name)}, which may be cut short.")
        return np.fromfile(file, dtype, count, offset=start).reshape(tensor.dims)


@np.errstate(all="ignore")
def evaluate(
    calls: Mapping[str, OnnxCall],
    constants: dict[str, AnyArray],
    shapes: Mapping[str, Shape],
    source: str,
    x: Doubles,
) -> Doubles:
    """Run flat rows through onnx's reference evaluator, as a check on our reading of a graph.

    The evaluator is given one call at a time, with its operands as arrays. So it opens no file,
    copies no weights, and keeps no value that is done with. All but products are taken in float64,
    so that the rounding of a formula that is spelt out raises no alarm.

    Args:
        calls: The calls that give the output, in order.
        constants: What the calls read. The dict is emptied, so that each can be freed.
        shapes: The shape of each call's value, and of the input.
        source: The name of the input.
        x: The rows.
    """
    batch = shapes[source][0] if len(shapes[source]) > 1 else 1
    varying = {source}  # The values that differ between batches, which all have one shape.
    for name, call in calls.items():
        if call.operator != "Shape" and varying.intersection(call.inputs):
            varying.add(name)
    values_a_row = sum(math.prod(shapes[name]) for name in varying) // batch
    fixed_values = sum(math.prod(shapes[name]) for name in calls.keys() - varying)
    if len(x) * values_a_row + fixed_values > _MAX_VALUES:
        raise InputError(f"To check the graph would take more than {_MAX_VALUES:,} values.")
    is_small = batch * values_a_row <= _MAX_VALUES_FOR_A_BATCH
    rows = batch if batch == 1 or (is_small and batch != ANY_ROWS) else len(x)
    shape = (rows, *shapes[source][1:]) if len(shapes[source]) > 1 else shapes[source]
    batches = -(-len(x) // rows)

    # A value that varies has an array for each batch.
    values = {source: list(np.resize(x, (batches, *shape)))}
    values |= {name: [constants.pop(name)] for name in list(constants)}

    def operands_of(call: OnnxCall, i: int) -> list[Any]:
        """For batch `i`, with all floats in one precision, and a fixed batch set to `rows`."""
        operands: list[Any] = [
            values[each][i if each in varying else 0] if each else None for each in call.inputs
        ]
        is_varying = call.inputs[0] in varying
        if call.operator == "Reshape" and is_varying and list(operands[1][:1]) == [batch]:
            operands[1] = np.array([rows, *operands[1][1:]])
        floats = [
            at for at, each in enumerate(operands) if each is not None and each.dtype.kind == "f"
        ]
        if call.operator in PRODUCTS:
            # A later activation could make an overflow finite, but nothing hides a NaN.
            operands[0] = np.where(np.isfinite(operands[0]), operands[0], np.nan)
            dtype = operands[1].dtype
        elif varying.intersection(call.inputs):
            dtype = np.dtype(float)
        else:
            dtype = np.result_type(np.float32, *(operands[at] for at in floats))
        for at in floats:
            operands[at] = operands[at].astype(dtype, copy=False)
        return operands

    readers = Counter(name for call in calls.values() for name in call.inputs)
    for name, call in calls.items():
        try:
            function, results = None, []
            for i in range(batches if name in varying else 1):
                operands = operands_of(call, i)
                function = function or _evaluator(call, operands)
                results.append(np.asarray(function(*operands)))
        except Exception as error:  # The evaluator raises errors of many classes.
            raise InputError(
                f"{call.place} fails in onnx's reference evaluator, on {rows} rows. {told(error)}"
            ) from None
        values[name] = results
        readers.subtract(call.inputs)
        for done in {each for each in call.inputs if each and not readers[each]}:
            del values[done]
    if results[0].size % rows:
        raise InputError(f"The graph gives an array of {results[0].shape} for {rows} rows.")
    return np.array(results, float).reshape(batches * rows, -1)[: len(x)]


def _evaluator(call: OnnxCall, operands: Sequence[Any]) -> Callable[..., AnyArray]:
    """One call as a function. Each case is an operator that onnx computes wrongly or coarsely."""
    settings = {key: value for key, value in call.attributes.items() if value != []}
    opset = max(call.opset, _OLDEST_OPSET)
    match call.operator:
        case "Softmax" | "LogSoftmax":  # It knows only the newer rule, and takes a log of 0.
            axis = settings.get("axis", 1 if opset < 13 else -1)
            axes = tuple(range(np.ndim(operands[0]))[axis:]) if opset < 13 else axis
            last = np.exp if call.operator == "Softmax" else np.asarray
            return lambda x: last(x - np.logaddexp.reduce(x, axes, keepdims=True))
        case "Softplus":  # It overflows in older releases.
            return lambda x: np.logaddexp(0, x)
        case "Unsqueeze" | "Squeeze" if "axes" in settings:  # It counts them one after another.
            reshape = np.expand_dims if call.operator == "Unsqueeze" else np.squeeze
            return lambda x: reshape(x, tuple(settings["axes"]))
        case "BatchNormalization":  # Before opset 14, it always mixes in the batch's statistics.
            opset, settings = 15, {key: settings[key] for key in settings.keys() & {"epsilon"}}
        case "LayerNormalization" | "RMSNormalization":  # It has only one `stash_type`, float32.
            axes = tuple(range(np.ndim(operands[0]))[settings.get("axis", -1) :])
            centres, epsilon = call.operator == "LayerNormalization", settings.get("epsilon", 1e-5)

            def norm(x: AnyArray, gain: AnyArray, offset: AnyArray | None = None) -> AnyArray:
                x = x - x.mean(axes, keepdims=True) if centres else x
                x = gain * x / np.sqrt(np.mean(x**2, axes, keepdims=True) + epsilon)
                return x if offset is None else x + offset

            return norm
        case "Cast" if settings["to"] in HALF_TYPES:  # A net has 16-bit values in float32.
            settings["to"] = _FLOAT32

    helper = require("onnx.helper", extra="onnx")
    names = ["" if each is None else str(i) for i, each in enumerate(operands)]
    results = [f"y{i}" for i in range(call.outputs if call.operator == "Split" else 1)]
    node = helper.make_node(call.operator, names, results, domain=call.domain, **settings)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.dtype), None)
        for name, each in zip(names, operands, strict=True)
        if each is not None
    ]
    evaluator = require("onnx.reference", extra="onnx").ReferenceEvaluator(
        helper.make_graph([node], "call", inputs, []), opsets={call.domain: opset}
    )
    return lambda *arrays: evaluator.run(results, dict(zip(names, arrays, strict=True)))[call.index]
