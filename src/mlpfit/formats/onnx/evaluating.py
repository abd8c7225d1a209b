"""Running a graph in onnx's reference evaluator, as a check on our reading of it.

The evaluator is given one call at a time, with its operands as arrays. So it opens no file, copies
no weights, and keeps no value that is done with. All but products are taken in float64, so that the
rounding of a formula that is spelt out raises no alarm.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mlpfit.base.errors import InputError, told
from mlpfit.base.extras import require
from mlpfit.base.types import AnyArray, Doubles, Shape
from mlpfit.formats.flow.operations import ANY_ROWS
from mlpfit.formats.onnx.calls import FLOAT32, HALF_TYPES, PRODUCTS, Call

_MAX_VALUES = 2**30
"""That are computed in all."""
_MAX_VALUES_FOR_A_BATCH = 2**24
"""A graph whose fixed batch would take more is run on just the trial rows."""
_OLDEST_OPSET = 7
"""The evaluator lacks some older operators. Those that we read have not changed their meaning."""


class Evaluation:
    """The calls that give a graph's output, in order, and the constants that they read."""

    def __init__(
        self,
        calls: Mapping[str, Call],
        constants: dict[str, AnyArray],
        shapes: Mapping[str, Shape],
        source: str,
    ) -> None:
        """`shapes` has that of each call's value, and of the input, whose name is `source`."""
        self._calls, self._constants, self._source = calls, constants, source
        self._shape = shapes[source]
        self._batch = self._shape[0] if len(self._shape) > 1 else 1
        self._varying = {source}
        """The values that differ from one batch to the next. All batches have one shape."""
        for name, call in calls.items():
            if call.operator != "Shape" and self._varying.intersection(call.inputs):
                self._varying.add(name)
        self._values_a_row = sum(math.prod(shapes[name]) for name in self._varying) // self._batch
        self._fixed_values = sum(math.prod(shapes[name]) for name in calls.keys() - self._varying)

    @np.errstate(all="ignore")
    def run(self, x: Doubles) -> Doubles:
        """The outputs for flat rows. It can be called once, as it lets go of the constants."""
        if len(x) * self._values_a_row + self._fixed_values > _MAX_VALUES:
            raise InputError(f"To check the graph would take more than {_MAX_VALUES:,} values.")
        is_small = self._batch * self._values_a_row <= _MAX_VALUES_FOR_A_BATCH
        rows = self._batch if self._batch == 1 or (is_small and self._batch != ANY_ROWS) else len(x)
        shape = (rows, *self._shape[1:]) if len(self._shape) > 1 else self._shape
        batches = -(-len(x) // rows)

        # A value that varies has an array for each batch.
        values = {self._source: list(np.resize(x, (batches, *shape)))}
        values |= {name: [self._constants.pop(name)] for name in list(self._constants)}
        readers = Counter(name for call in self._calls.values() for name in call.inputs)
        for name, call in self._calls.items():
            try:
                function, results = None, []
                for i in range(batches if name in self._varying else 1):
                    operands = [
                        values[each][i if each in self._varying else 0] if each else None
                        for each in call.inputs
                    ]
                    operands = self._prepared(call, operands, rows)
                    function = function or _function(call, operands)
                    results.append(np.asarray(function(*operands)))
            except Exception as error:  # The evaluator raises errors of many classes.
                raise InputError(
                    f"{call.place} fails in onnx's reference evaluator, on {rows} rows. "
                    f"{told(error)}"
                ) from None
            values[name] = results
            readers.subtract(call.inputs)
            for done in {each for each in call.inputs if each and not readers[each]}:
                del values[done]
        if results[0].size % rows:
            raise InputError(f"The graph gives an array of {results[0].shape} for {rows} rows.")
        return np.array(results, float).reshape(batches * rows, -1)[: len(x)]

    def _prepared(self, call: Call, operands: list[Any], rows: int) -> list[Any]:
        """The operands with all their floats in one precision, and for a batch of `rows`."""
        is_varying = call.inputs[0] in self._varying
        if call.operator == "Reshape" and is_varying and list(operands[1][:1]) == [self._batch]:
            operands[1] = np.array([rows, *operands[1][1:]])
        floats = [
            i for i, each in enumerate(operands) if each is not None and each.dtype.kind == "f"
        ]
        if call.operator in PRODUCTS:
            # A later activation could make an overflow finite, but nothing hides a NaN.
            operands[0] = np.where(np.isfinite(operands[0]), operands[0], np.nan)
            dtype = operands[1].dtype
        elif self._varying.intersection(call.inputs):
            dtype = np.dtype(float)
        else:
            dtype = np.result_type(np.float32, *(operands[i] for i in floats))
        for i in floats:
            operands[i] = operands[i].astype(dtype, copy=False)
        return operands


def _function(call: Call, operands: Sequence[Any]) -> Callable[..., AnyArray]:
    """The evaluator of one call. Each case is for an operator that it gets wrong, or coarsely."""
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
        case "Cast" if settings["to"] in HALF_TYPES:  # A net has all of those in float32.
            settings["to"] = FLOAT32

    helper = require("onnx.helper", extra="onnx")
    names = ["" if each is None else str(i) for i, each in enumerate(operands)]
    node = helper.make_node(call.operator, names, ["y"], domain=call.domain, **settings)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.dtype), None)
        for name, each in zip(names, operands, strict=True)
        if each is not None
    ]
    evaluator = require("onnx.reference", extra="onnx").ReferenceEvaluator(
        helper.make_graph([node], "call", inputs, []), opsets={call.domain: opset}
    )
    return lambda *arrays: evaluator.run(["y"], dict(zip(names, arrays, strict=True)))[0]
