"""`Net`, the immutable value that is loaded, saved and shipped."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mlpfit.net import mlpjson
from mlpfit.net.activations import ACTIVATIONS
from mlpfit.net.arrays import Floats, as_array, as_floats, checked, is_shards
from mlpfit.net.dense import Dense, check_stack, plain_layer
from mlpfit.net.errors import InputError, quote
from mlpfit.net.files import FilePath, write_atomically
from mlpfit.net.options import choice, flag
from mlpfit.net.summary import Summary, summarize
from mlpfit.net.weights import Weights, bias_of, checked_weights, dense_entries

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

    __slots__ = ("__weakref__", "_activations", "_foreign", "_layers", "_weights")
    _layers: tuple[Dense, ...]
    _weights: tuple[Weights, ...]
    _foreign: str
    _activations: tuple[Callable[[Floats], Floats], ...]

    def __init__(self, layers: Sequence[Dense], weights: Sequence[tuple[Any, Any]]) -> None:
        if not isinstance(layers, list | tuple) or {type(layer) for layer in layers} != {Dense}:
            raise InputError(f"layers is {quote(layers)}, but must be a list of Dense.")
        self._layers = tuple(layers)
        self._weights = checked_weights(self._layers, weights)
        check_stack(self.sizes[0], self._layers)
        self._foreign = ""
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

    def predict(self, x: Any) -> Floats:
        """Map `(..., in)` to `(..., out)` in NumPy. A list of matrices is read as shards."""
        if type(x) is not np.ndarray:
            if is_shards(x):
                parts = [self._predict(shard, f"x[{i}]") for i, shard in enumerate(x)]
                return np.concatenate(parts)
            x = as_array(x, "x")
        return self._predict(x, "x")

    def with_weights(self, other: "Net") -> "Net":
        """These layers, with the numbers of another net of the same sizes."""
        if not isinstance(other, Net) or other.sizes != self.sizes:
            raise InputError(f"other is {quote(other)}, but must be a Net of sizes {self.sizes}.")
        return self._holding(checked_weights(self._layers, other._weights))

    def summary(self) -> Summary:
        """A table of the layers and their parameter counts, as text."""
        return summarize(self.sizes[0], self._layers)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Net":
        """Read MlpJson, as `json.load` gives it. Keys that are not ours are kept for `to_json`."""
        layers, weights, foreign = mlpjson.decode(data)
        net = cls(layers, weights)
        net._foreign = foreign
        return net

    def to_json(self) -> dict[str, Any]:
        """MlpJson in dicts and lists, exactly as `json.load` would read the saved file."""
        return mlpjson.with_lists(self._document())

    def save(self, path: FilePath, *, format: str = "mlpjson", plain: bool = False) -> None:
        """Write the net, replacing `path` atomically.

        With `plain=True`, a net that JavaScript readers of plain MlpJson cannot run is refused.
        """
        choice(format, "format", ["mlpjson"])
        document = self._document(plain=flag(plain, "plain"))
        write_atomically(path, mlpjson.to_bytes(document) + b"\n")

    def to_flax(self) -> "Model":
        """The same function as a stack of `flax.linen.Dense`, on JAX's default device."""
        from mlpfit.core.model import to_device

        return to_device(self)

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

    def _identity(self) -> tuple[Any, ...]:
        numbers = tuple(array.tobytes() for pair in self._weights for array in pair)
        return self._layers, self._foreign, numbers

    def _document(self, *, plain: bool = False) -> dict[str, Any]:
        contents = mlpjson.Contents(self._layers, self._weights, self._foreign)
        return mlpjson.encode(contents, plain=plain)

    def _holding(self, weights: tuple[Weights, ...]) -> "Net":
        """This net with other weights, which are trusted to be finite, fitting and read-only."""
        net = object.__new__(Net)
        net._layers, net._activations = self._layers, self._activations
        net._foreign, net._weights = self._foreign, weights
        return net

    def _predict(self, x: Any, name: str) -> Floats:
        inputs = len(self._weights[0].kernel)
        if x.shape[-1:] != (inputs,):
            raise InputError(f"{name} has shape {x.shape}, but the net takes (..., {inputs}).")
        if x.ndim <= 2 and x.size <= _BLOCK_ROWS * inputs:
            return self._forward(as_floats(x, name))
        rows = as_array(x, name).reshape(-1, inputs)
        out = np.empty((len(rows), self._layers[-1].units), np.float32)
        for start in range(0, len(rows), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            out[block] = self._forward(checked(rows[block], name, rows=range(start, len(rows))))
        return out.reshape(*x.shape[:-1], out.shape[1])

    def _forward(self, x: Floats) -> Floats:
        # `strict` would cost a tenth of a one-row prediction.
        for layer, (kernel, bias), activate in zip(self._layers, self._weights, self._activations):  # noqa: B905
            z = x.dot(kernel)
            z += bias
            x = x + activate(z) if layer.residual else activate(z)
        return x
