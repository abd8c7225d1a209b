"""`Net`, the immutable value that is loaded, saved and shipped."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mlpfit.base.arrays import as_array, as_floats, checked, is_shards
from mlpfit.base.checks import flag
from mlpfit.base.errors import InputError, quote
from mlpfit.base.files import as_path
from mlpfit.base.types import FilePath, Floats
from mlpfit.encoding import records
from mlpfit.encoding.encoding import NO_ENCODING, Columns, Encoding, by_names
from mlpfit.net import head as classes
from mlpfit.net import mlpjson
from mlpfit.net.activations import ACTIVATIONS
from mlpfit.net.dense import Dense, check_stack, plain_layer
from mlpfit.net.summary import Summary, summarize
from mlpfit.net.weights import Weights, bias_of, checked_weights, dense_entries
from mlpfit.tables.sources import as_table, is_labelled_row, is_one_row, is_table

if TYPE_CHECKING:
    from mlpfit.core.model import Model

_BLOCK_ROWS = 4096
"""Rows predicted at a time, so that memory does not grow with the data."""


class Net:
    """Dense layers and their float32 weights. It never changes and does not need JAX.

    `mlpfit.init`, `mlpfit.load` and `Net.from_json` are the usual ways to get one. The constructor
    takes a `Dense` and a `(kernel, bias)` for each layer, with kernels `(in, out)`.

    >>> net = Net([Dense(1)], [([[2.0], [3.0]], [1.0])])
    >>> net.predict([10, 100])
    array([321.], dtype=float32)
    """

    __slots__ = ("__weakref__", "_activations", "_encoding", "_foreign", "_layers", "_weights")
    _layers: tuple[Dense, ...]
    _weights: tuple[Weights, ...]
    _encoding: Encoding
    _foreign: str
    _activations: tuple[Callable[[Floats], Floats], ...]

    def __init__(self, layers: Sequence[Dense], weights: Sequence[tuple[Any, Any]]) -> None:
        if not isinstance(layers, list | tuple) or {type(layer) for layer in layers} != {Dense}:
            raise InputError(f"layers is {quote(layers)}, but must be a list of Dense.")
        self._layers = tuple(layers)
        self._weights = checked_weights(self._layers, weights)
        check_stack(self.sizes[0], self._layers)
        self._encoding, self._foreign = NO_ENCODING, ""
        self._activations = tuple(ACTIVATIONS.bind(layer.activation) for layer in layers)

    @property
    def layers(self) -> tuple[Dense, ...]:
        return self._layers

    @property
    def weights(self) -> tuple[Weights, ...]:
        """One read-only `(kernel, bias)` a layer, with kernels `(in, out)`."""
        return self._weights

    @property
    def sizes(self) -> list[int]:
        """The number of inputs, then the units of each layer."""
        return [len(self._weights[0].kernel), *(layer.units for layer in self._layers)]

    @property
    def inputs(self) -> list[str] | None:
        """The names of the columns or keys that the net reads, if it has any."""
        return list(self._encoding.inputs.names) if self._encoding.inputs else None

    @property
    def outputs(self) -> list[str] | None:
        """The names of the targets or keys that the net predicts, if it has any."""
        return list(self._encoding.outputs.names) if self._encoding.outputs else None

    @property
    def classes(self) -> list[Any] | None:
        """A classifier's labels, or one list of them a target if there are several.

        A net that ends in softmax or sigmoid has its output names, or 0, 1, 2 and so on.
        """
        each = [list(labels) for labels in classes.classes_of(self._encoding, self._layers[-1])]
        return each[0] if len(each) == 1 else each or None

    def predict(self, x: Any) -> Floats:
        """Map `(..., in)` to `(..., out)` in NumPy. A list of matrices is read as shards.

        A net with named inputs also takes a frame, dict rows, one dict or the path of a table.
        Of records, the `"input"` is used. A classifier from `fit_table` gives logits.
        """
        if type(x) is np.ndarray:
            return self._predict(x, "x")
        x, names = records.inputs_of(x), self._encoding.inputs
        if is_shards(x):
            return np.concatenate([self._predict(shard, f"x[{i}]") for i, shard in enumerate(x)])
        if names is not None and is_labelled_row(x):
            x = dict(x.items())
        if isinstance(names, Columns) and is_table(x):
            out = np.concatenate([self._predict(block, "x") for block in names.blocks(as_table(x))])
        else:
            out = self._predict(as_array(by_names(names, x, "x"), "x"), "x")
        return out[0] if is_one_row(x) else out

    def predict_proba(self, x: Any) -> Floats:
        """The probability of each of `classes`. Those of several targets stand side by side."""
        if self.classes is None:
            raise InputError(
                "This net has no classes: it is not a classifier from fit_table, and does not end "
                "in softmax or sigmoid. Use predict."
            )
        return classes.probabilities(self.predict(x), self._encoding, self._layers[-1])

    def predict_labels(self, x: Any) -> NDArray[Any]:
        """The likeliest class of each row: `(rows,)`, or `(rows, targets)` for several targets."""
        each = classes.classes_of(self._encoding, self._layers[-1])
        return classes.likeliest(self.predict_proba(x), each)

    def predict_records(self, rows: Any) -> Any:
        """One dict a row, from each output's name to its value, or from each target to its label.

        A net without output names gives lists. `rows` is what `predict` takes. A single row gives
        a single answer.
        """
        if isinstance(rows, list | tuple) and not rows:
            return []
        values = self.predict_labels(rows) if self._encoding.heads else self.predict(rows)
        if (names := self.outputs) is None:
            return values.tolist()
        values = np.asarray(values)
        is_single = values.ndim == (0 if len(self._encoding.heads) == 1 else 1)
        found = [dict(zip(names, v, strict=True)) for v in values.reshape(-1, len(names)).tolist()]
        return found[0] if is_single else found

    def with_weights(self, other: "Net") -> "Net":
        """These layers and names, with the numbers of another net of the same sizes."""
        if not isinstance(other, Net) or other.sizes != self.sizes:
            raise InputError(f"other is {quote(other)}, but must be a Net of sizes {self.sizes}.")
        net = self._holding(checked_weights(self._layers, other._weights))
        return net._encoded(replace(self._encoding, scaling=other._encoding.scaling))

    def summary(self) -> Summary:
        """A table of the layers and their parameter counts, as text."""
        return summarize(self.sizes[0], self._layers, self._encoding)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Net":
        """Read MlpJson, as `json.load` gives it. Keys that are not ours are kept for `to_json`."""
        layers, weights, encoding, foreign = mlpjson.decode(data)
        net = cls(layers, weights)._encoded(encoding)
        net._foreign = foreign
        return net

    def to_json(self) -> dict[str, Any]:
        """MlpJson in dicts and lists, exactly as `json.load` would read the saved file."""
        return mlpjson.with_lists(self._document())

    def save(self, path: FilePath, *, format: str | None = None, plain: bool = False) -> None:
        """Write the net, replacing `path` atomically.

        `format` is `"mlpjson"`, `"tfjs"` (a folder), `"brainjs"`, `"onnx"` or `"js"`. By default it
        is MlpJson, unless the path ends in `.onnx`, `.js` or `.mjs`.

        With `plain=True`, a net that JavaScript readers of plain MlpJson cannot run is refused.
        """
        from mlpfit.formats.save import save

        save(self, as_path(path), format, plain=flag(plain, "plain"))

    def to_flax(self) -> "Model":
        """The same function as a stack of `flax.linen.Dense`, on JAX's default device."""
        from mlpfit.core.model import to_device

        return to_device(self._unscaled("A Model"))

    @classmethod
    def from_flax(cls, model: Any, *, layers: Sequence[Dense] | None = None) -> "Net":
        """The net of a `Model`, or of the variables of your own stack of Dense layers.

        Variables are ordered by the numbers that end their names (`Dense_2`, `Dense_10`), or can
        be given as a list. They say nothing of activations: relu and a linear last layer are
        assumed unless you give `layers`.
        """
        if hasattr(model, "params") and hasattr(model, "layers"):
            model, layers = model.params, layers or model.layers
        stacks = model if isinstance(model, list | tuple) else [model]
        entries = [entry for stack in stacks for entry in dense_entries(stack)]
        for i, entry in enumerate(entries):
            if len(shape := np.shape(entry["kernel"])) != 2:
                raise InputError(f"layers[{i}].kernel has shape {shape}, but must be (in, out).")
        weights = [(entry["kernel"], bias_of(entry)) for entry in entries]
        if layers is None:
            layers = [
                replace(
                    plain_layer(np.shape(e["kernel"])[1], last=i == len(entries) - 1),
                    use_bias="bias" in e,
                )
                for i, e in enumerate(entries)
            ]
        return cls(layers, weights)

    def __eq__(self, other: object) -> bool:
        return self._identity() == other._identity() if isinstance(other, Net) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[Any, ...]:
        # By way of the file format, so that pickles last as long as files do.
        return Net.from_json, (self._document(),)

    def __repr__(self) -> str:
        return f"<Net {'-'.join(map(str, self.sizes))}>"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _identity(self) -> tuple[Any, ...]:
        numbers = tuple(array.tobytes() for pair in self._weights for array in pair)
        return self._layers, self._encoding, self._foreign, numbers

    def _document(self, *, plain: bool = False) -> dict[str, Any]:
        contents = mlpjson.Contents(self._layers, self._weights, self._encoding, self._foreign)
        return mlpjson.encode(contents, plain=plain)

    def _holding(self, weights: tuple[Weights, ...]) -> "Net":
        """This net with other weights, which are trusted to be finite, fitting and read-only."""
        net = object.__new__(Net)
        net._layers, net._activations = self._layers, self._activations
        net._encoding, net._foreign, net._weights = self._encoding, self._foreign, weights
        return net

    def _encoded(self, encoding: Encoding) -> "Net":
        encoding.check_sizes(self.sizes)
        net = self._holding(self._weights)
        net._encoding = encoding
        return net

    def _with_layer(self, index: int, kernel: Any, bias: Any) -> "Net":
        """This net with new weights in one layer, which gains a bias if it needs one."""
        layers, weights = list(self._layers), [*self._weights]
        weights[index] = Weights(kernel, bias)
        if bias.any():
            layers[index] = replace(layers[index], use_bias=True)
        net = self._holding(checked_weights(tuple(layers), weights))
        net._layers = tuple(layers)
        return net

    def _folded(self) -> "Net":
        """The same function, with as much of its scaling as can be in the first layer."""
        if self._encoding.scaling is None or self._layers[0].residual:
            return self
        kernel, bias, rest = self._encoding.scaling.fold(*self._weights[0])
        return self._with_layer(0, kernel, bias)._encoded(replace(self._encoding, scaling=rest))

    def _unscaled(self, taker: str) -> "Net":
        """The same function with no scaling left, for what has no place to keep one."""
        net = self._folded()
        if scaling := net._encoding.scaling:
            name = net._encoding.input_name((*scaling.changed_inputs(), 0)[0])
            raise InputError(
                f"{taker} has no place for the offset and scale of {name}, which cannot be "
                "folded into the first layer's float32 weights."
            )
        return net

    def _predict(self, x: Any, name: str) -> Floats:
        inputs = len(self._weights[0].kernel)
        if x.shape[-1:] != (inputs,):
            hint = " Pass a table to have its columns encoded." if self._encoding.inputs else ""
            raise InputError(
                f"{name} has shape {x.shape}, but the net takes (..., {inputs}).{hint}"
            )
        if x.ndim <= 2 and x.size <= _BLOCK_ROWS * inputs and self._encoding.scaling is None:
            return self._forward(as_floats(x, name))
        rows = as_array(x, name).reshape(-1, inputs)
        out = np.empty((len(rows), self._layers[-1].units), np.float32)
        for start in range(0, len(rows), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            numbers = range(start, len(rows))
            out[block] = self._forward(checked(rows[block], name, self._encoding.rule, numbers))
        return out.reshape(*x.shape[:-1], out.shape[1])

    def _forward(self, x: Floats) -> Floats:
        if x.ndim == 1 or len(x) == 1:
            return self._apply_layers(x)
        # For some shapes of several rows, OpenBLAS reports an invalid value in vector lanes that it
        # discards. So NumPy gets to report one, in a second pass, only if the outputs hold a NaN.
        with np.errstate(invalid="ignore"):
            outputs = self._apply_layers(x)
        if np.isnan(outputs).any():
            with np.errstate(over="ignore"):  # The first pass has reported that.
                self._apply_layers(x)
        return outputs

    def _apply_layers(self, x: Floats) -> Floats:
        # `strict` would cost a tenth of a one-row prediction.
        for layer, (kernel, bias), activate in zip(self._layers, self._weights, self._activations):  # noqa: B905
            z = x.dot(kernel)
            z += bias
            x = x + activate(z) if layer.residual else activate(z)
        return x
