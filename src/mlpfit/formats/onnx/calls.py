"""An ONNX file as plain records, whose tensors are read only when they are asked for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlpfit.base.errors import InputError, printable, quote, told
from mlpfit.base.extras import require
from mlpfit.base.files import check_weight_bytes, read_bytes
from mlpfit.base.types import AnyArray, Shape
from mlpfit.formats.beside import file_in
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.flow import ordering
from mlpfit.formats.flow.operations import ANY_ROWS

# ONNX's numbers for the types of elements
FLOAT32, _INT64, _BOOL = 1, 7, 9
HALF_TYPES = (10, 16)
FLOAT_TYPES = (FLOAT32, 11, *HALF_TYPES)
WHOLE_TYPES = {2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "bool", 12: "u4", 13: "u8"}

PRODUCTS = ("Gemm", "MatMul")
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_LITERALS = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}
_DOMAINS = {"": "", "ai.onnx": "", "ai.onnx.ml": "ai.onnx.ml"}


@dataclass(frozen=True)
class Call:
    """One node of the graph."""

    operator: str
    domain: str
    opset: int
    inputs: tuple[str, ...]
    """One that is left out is ""."""
    outputs: int
    place: str
    attributes: dict[str, Any]

    def element_type(self, types: Mapping[str, int]) -> int:
        """That of its value, given those of its inputs."""
        if self.operator == "Shape":
            return _INT64
        if self.operator in _COMPARISONS:
            return _BOOL
        own = types[self.inputs[0]]  # It raises for a call with no input, even a cast.
        if self.operator == "Cast":
            return int(self.attributes["to"])
        return types[self.inputs[1]] if self.operator == "Where" else own


class Graph:
    """The calls and the constants of a file, each under the name of its value."""

    def __init__(self, file: Path) -> None:
        self._onnx = require("onnx", extra="onnx")
        try:
            model = self._onnx.load_model_from_string(read_bytes(file))
        except require("google.protobuf.message", extra="onnx").DecodeError:
            raise InputError("This starts as ONNX does, but is damaged or cut short.") from None
        graph = model.graph
        if not graph.node or not model.opset_import:
            raise InputError("This starts as ONNX does, but has no graph, or is cut short.")
        ordering.check_size(len(graph.node))
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._opsets = {_DOMAINS.get(each.domain): each.version for each in model.opset_import}
        self._functions = {(each.domain, each.name) for each in model.functions}
        self.calls: dict[str, Call] = {}
        for node in graph.node:
            if node.output:
                self._add(node)
        self.outputs = [output.name for output in graph.output]
        self.notes = {note.key: note.value for note in model.metadata_props}
        self._inputs = {given.name: given for given in graph.input}
        self._folder, self._external_bytes = file.parent, 0

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def constant(self, name: str) -> AnyArray:
        return self._array(self._constants[name])

    def element_type(self, name: str) -> int:
        """That of a constant or an input."""
        if self.is_constant(name):
            return int(self._constants[name].data_type)
        return int(self._inputs[name].type.tensor_type.elem_type)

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
        """As a call, or as a constant."""
        # A name that is not UTF-8 comes as bytes.
        domain, operator, name = _DOMAINS.get(node.domain), str(node.op_type), node.output[0]
        if domain is None or (node.domain, operator) in self._functions:
            operator = f"{node.domain or 'function'}.{operator}"
        place = f"Node {quote(node.name or name)} ({printable(operator[:60])})"
        if name in self.calls or name in self._constants:
            raise InputError(f"{place} gives {quote(name)}, which the graph already has.")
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
        inputs = tuple(node.input)
        self.calls[name] = Call(operator, domain or "", opset, inputs, outputs, place, settings)

    def _array(self, tensor: Any) -> AnyArray:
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

    def _external(self, tensor: Any) -> AnyArray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        place = f"The external data of {quote(tensor.name)}"
        file = file_in(self._folder, Cursor(entries.get("location"), place))
        dtype = self._onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        count, start = math.prod(tensor.dims), int(entries.get("offset", 0))
        size = count * dtype.itemsize
        self._external_bytes += size
        check_weight_bytes(self._external_bytes)
        is_within = 0 <= start <= start + size <= file.stat().st_size
        if not is_within or int(entries.get("length", size)) != size:
            raise InputError(f"{place} does not fit {quote(file.name)}, which may be cut short.")
        return np.fromfile(file, dtype, count, offset=start).reshape(tensor.dims)
