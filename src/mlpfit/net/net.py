"""`Net`, the immutable value that is loaded, saved and shipped.

The functions below the class are what the rest of the library may do with a net, beyond what
users may. No other module touches its attributes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mlpfit.base.arrays import as_array, as_floats, is_shards
from mlpfit.base.checks import flag
from mlpfit.base.errors import InputError, quote, warn
from mlpfit.base.exporting import exported_from
from mlpfit.base.extras import require_library
from mlpfit.base.files import as_path
from mlpfit.base.types import (
    AnyArray,
    ArrayLike,
    DataLike,
    Doubles,
    FilePath,
    Floats,
    Json,
    MlpJson,
    PyTree,
)
from mlpfit.base.vocabulary import name_of
from mlpfit.encoding import frames, records
from mlpfit.encoding.blocks import blocks_of
from mlpfit.encoding.columns import Columns
from mlpfit.encoding.encoding import NO_ENCODING, Encoding
from mlpfit.encoding.errors import Errors
from mlpfit.encoding.frames import FrameNames
from mlpfit.encoding.scaling import NO_UNITS, InputScaling, Scaler, Scaling, Units, scaled_inputs
from mlpfit.net import flax_params, graph, initializers, mlpjson, surgery
from mlpfit.net.dense import Dense, has_bound, is_free
from mlpfit.net.forward import Forward, Values
from mlpfit.net.head import Head
from mlpfit.net.summary import Summary, summarize
from mlpfit.net.weights import Norms, Weights, checked_weights
from mlpfit.tabular.reading.sources import as_table, is_one_row, is_table

if TYPE_CHECKING:
    import mlpfit

_BLOCK_ROWS = 4096
"""Rows predicted at a time, so that memory does not grow with the data."""


@exported_from("mlpfit")
class Net:
    """Dense layers and their float32 weights, as an immutable value that does not need JAX.

    The usual ways to get one are `mlpfit.init`, `mlpfit.load` and `Net.from_json`. A net compares,
    hashes and pickles by its content.

    Args:
        layers: A `Dense` for each layer.
        weights: A `(kernel, bias)` for each layer, with kernels `(in, out)`. Another net's names
            and scaling are not part of its layers or weights, so they do not come along.
        norms: The numbers of the norms, as in `net.norms`. By default a pair that was taken from
            `net.weights` keeps its norms, and any other gets gains of 1 and offsets of 0.

    Examples:
        >>> import mlpfit
        >>> net = mlpfit.Net([mlpfit.Dense(1)], [([[2.0], [3.0]], [1.0])])
        >>> net.predict([10, 100])
        array([321.], dtype=float32)
    """

    __slots__ = (
        "__weakref__",
        "_encoding",
        "_errors",
        "_foreign",
        "_forward",
        "_head",
        "_layers",
        "_weights",
    )

    def __init__(
        self,
        layers: Sequence[Dense],
        weights: Sequence[tuple[ArrayLike, ArrayLike]],
        *,
        norms: Sequence[Mapping[str, tuple[ArrayLike, ArrayLike]]] | None = None,
    ) -> None:
        if not isinstance(layers, list | tuple) or {type(layer) for layer in layers} != {Dense}:
            raise InputError(f"layers is {quote(layers)}, but must be a list of Dense.")
        self._layers: tuple[Dense, ...] = tuple(layers)
        self._weights: tuple[Weights, ...] = checked_weights(self._layers, weights, norms)
        graph.check_widths(self.sizes[0], self._layers)
        self._forward = Forward(self._layers)
        self._encoding: Encoding = NO_ENCODING
        self._foreign = ""
        self._errors: Errors | None = None
        self._head: Head | None = None

    @property
    def layers(self) -> tuple[Dense, ...]:
        """The `Dense` of each layer."""
        return self._layers

    @property
    def weights(self) -> tuple[Weights, ...]:
        """One read-only `(kernel, bias)` a layer, with kernels `(in, out)`."""
        return self._weights

    @property
    def norms(self) -> tuple[Norms, ...]:
        """One dict a layer, with a read-only `(gain, offset)` under "pre_norm" and "norm".

        A layer has only the keys of its own norms. An RMS norm's offset is zeros.
        """
        return tuple(weights.norms for weights in self._weights)

    @property
    def scaling(self) -> InputScaling | None:
        """A named tuple of the `mean`, `std` and `clip` that the inputs go through, or None."""
        scaling = self._encoding.scaling
        return None if scaling is None else scaling.as_given()

    @property
    def sizes(self) -> list[int]:
        """The number of inputs, then the units of each layer."""
        return [len(self._weights[0].kernel), *(layer.units for layer in self._layers)]

    @property
    def inputs(self) -> list[str] | None:
        """The names of the columns or keys that the net reads, if it has any."""
        inputs, _ = self._encoding.names
        return list(inputs) or None

    @property
    def outputs(self) -> list[str] | None:
        """The names of the targets or keys that the net predicts, if it has any."""
        return list(self._encoding.outputs.names) if self._encoding.outputs else None

    @property
    def classes(self) -> list[Any] | None:
        """A classifier's labels, or a list of them for each target if there are several.

        The labels of a net that ends in softmax or sigmoid are its output names, or else 0, 1, 2
        and so on. A multi-label net has one for each column of `predict_labels`. A net that is not
        a classifier has None.
        """
        each = [list(labels) for labels in head_of(self).classes]
        if not each:
            return None
        return each[0] if len(each) == 1 else each

    @property
    def positive(self) -> Any:
        """Of two classes, the one that thresholds, scores and plots are about. Otherwise None.

        It is the second, unless `fit_table` stored the other. Several targets give a list.
        """
        head = head_of(self)
        each = [
            labels[place] if len(labels) == 2 and not head.is_multilabel else None
            for labels, place in zip(head.classes, head.positives, strict=True)
        ]
        return each if len(each) > 1 else next(iter(each), None)

    def predict(self, x: DataLike) -> Floats:
        """Compute the net's outputs, in NumPy.

        Args:
            x: Numbers of shape `(..., in)`, or a list of matrices, which is read as shards. A net
                with named inputs also takes a frame, dict rows, one dict, records or the path of
                a table.

        Returns:
            An array `(..., out)`. For a classifier from `fit_table`, these are logits.
        """
        if type(x) is np.ndarray:
            return self._predict(x, "x")
        x = records.inputs_of(x)
        if is_shards(x):
            return np.concatenate(
                [self._predict_shard(part, f"x[{i}]") for i, part in enumerate(x)]
            )
        names = self._encoding.inputs
        if isinstance(names, Columns):
            x = frames.rows_as_dicts(x, names.names)
        if isinstance(names, Columns) and is_table(x):
            blocks = blocks_of(names.inputs_of(as_table(x, expected=names.expected)))
            out = np.concatenate([self._predict(block, "x") for block in blocks])
        else:
            out = self._predict(as_array(self._encoding.read_inputs(x, "x"), "x"), "x")
        return out[0] if is_one_row(x) else out

    def predict_proba(self, x: DataLike) -> Floats:
        """The probability of each of `classes`. Those of several targets stand side by side.

        The net must be a table's classifier, or end in softmax or sigmoid.

        Args:
            x: The rows, as for `predict`.
        """
        head = head_of(self)
        if not head.classes:
            raise InputError(
                "This net has no classes: it is not a classifier from fit_table, and does not end "
                "in softmax or sigmoid. Use predict."
            )
        return head.class_probabilities(self.predict(x))

    def predict_labels(self, x: DataLike, *, threshold: float | None = None) -> NDArray[Any]:
        """The likeliest class of each row: `(rows,)`, or `(rows, targets)` for several targets.

        A net that ends in several sigmoids is multi-label, unless they are the classes of a table's
        target. It gives `(rows, out)`: 1 for each label whose probability is over 0.5, and else 0.

        Args:
            x: The rows, as for `predict`.
            threshold: With two classes, answer `positive` wherever its probability is this or more.
                Likewise give a multi-label net's 1.
        """
        return head_of(self).labels(self.predict_proba(x), threshold)

    def predict_interval(self, x: DataLike, *, level: float = 0.9) -> tuple[Floats, Floats]:
        """A range for each prediction, from the errors on the rows that `fit_table` held out.

        Args:
            x: The rows, as for `predict`.
            level: The share of actual values that should fall inside, among rows like those. It
                is an error if too few rows were held out for it.

        Returns:
            The low and the high ends, each shaped like `predict`'s result.
        """
        if self._errors is None or not self._errors.outputs:
            raise InputError(
                "This net has no held-out errors to give intervals from. A regression from "
                "fit_table has them if it was scored on rows that it cannot have seen, and has not "
                "been trained since."
            )
        return self._errors.interval(self.predict(x), level)

    def encode(self, x: DataLike) -> Floats:
        """Turn a table into the array of numbers that stands for it, before any `scaling`.

        This is what the net's ONNX file, C header and PyTorch module take.
        `net.predict(net.encode(table))` equals `net.predict(table)`, up to float32's rounding.

        Args:
            x: A frame, dict rows, one dict or the path of a table.
        """
        x, names = records.inputs_of(x), self._encoding.inputs
        if isinstance(names, Columns):
            x = frames.rows_as_dicts(x, names.names)
        numbers = as_floats(self._encoding.read_inputs(x, "x"), "x")
        if numbers.shape[-1:] != (self.sizes[0],):
            raise self._wrong_width(numbers, "x")
        return np.array(numbers[0] if is_one_row(x) else numbers)

    def predict_records(self, rows: DataLike) -> Any:
        """Predict, and give each row's answer as a dict by output name.

        A table's classifier gives each target's label, and any other net its outputs. A net without
        output names gives lists.

        Args:
            rows: The rows, as for `predict`. A single row gives a single answer.
        """
        if isinstance(rows, list | tuple) and not rows:
            return []
        names, labelled_targets = self.outputs, len(self._encoding.classes)
        values = np.asarray(self.predict_labels(rows) if labelled_targets else self.predict(rows))
        if names is None:
            return values.tolist()
        if labelled_targets == 1:
            values = values[..., None]
        table = values.reshape(-1, len(names)).tolist()
        answers = [dict(zip(names, row, strict=True)) for row in table]
        return answers[0] if values.ndim == 1 else answers

    def with_weights(self, other: "Net") -> "Net":
        """A net with this one's layers and names, and another's numbers.

        Args:
            other: A net of the same sizes. Its weights are taken, and its scaling if it has one.
                Where both nets name their inputs, outputs or classes, those are matched by name.
        """
        if not isinstance(other, Net) or other.sizes != self.sizes:
            raise InputError(f"other is {quote(other)}, but must be a Net of sizes {self.sizes}.")
        check_same_norms(self, other, ("this net", "other"))
        other = matched_to(other, self, "other")
        net = with_trusted_weights(self, checked_weights(self._layers, other._weights))
        theirs = other._encoding
        ours = self._encoding.for_weights_of(theirs)
        # Weights with no units, such as a `Model`'s, are still in this net's.
        if theirs.units != NO_UNITS or theirs.scaling != ours.scaling:
            ours = ours.with_numbers_of(theirs)
        return net if ours is self._encoding else with_encoding(net, ours)

    def with_scaling(self, mean: ArrayLike, std: ArrayLike, clip: float | None = None) -> "Net":
        """A copy of the net whose first layer sees `(x - mean) / std`.

        This replaces any earlier scaling, and leaves the weights as they are. The scaling is saved
        with the net, and is never trained.

        Args:
            mean: A number for each input, or one for all.
            std: Likewise, the deviations to divide by.
            clip: Keep the scaled inputs between `-clip` and `clip`.

        Examples:
            >>> import mlpfit
            >>> net = mlpfit.Net([mlpfit.Dense(1)], [([[1.0]], [0.0])])
            >>> net.with_scaling([10], [2], clip=3).predict([[12], [99]]).tolist()
            [[1.0], [3.0]]
        """
        names = self._encoding.input_names
        mean, std = frames.in_order(mean, names, "mean"), frames.in_order(std, names, "std")
        scaling = Scaling.given(mean, std, clip, self.sizes[0])
        if self._encoding.scaling is None and self._encoding.units.inputs:
            warn(
                "This net's weights have absorbed a scaling, so they expect raw inputs. The new "
                "scaling comes on top of that one, and does not replace it."
            )
        return with_input_scaling(self, scaling)

    def folded(self) -> "Net":
        """A net that computes the same function, with its `scaling` moved into the weights.

        The first layer absorbs the scaling if it can. If it cannot, or if there is a clip, frozen
        layers are added in front. Relu layers with a linear end can then be saved as plain MlpJson.
        """
        net = with_errors(folded_in_place(self), self._errors)
        if net._encoding.scaling is None:
            return net
        return net_of(surgery.with_scaling_as_layers(contents_of(net)))

    def select(self, outputs: Sequence[int | str] | slice) -> "Net":
        """A net that gives only some of this one's outputs.

        The last layer is cut down. If its outputs depend on each other, as in a softmax, a frozen
        layer is added to pick them.

        Args:
            outputs: Their numbers or names, in the order that you want them.

        Examples:
            >>> import mlpfit
            >>> net = mlpfit.Net([mlpfit.Dense(3)], [([[1.0, 2.0, 3.0]], [0, 0, 0])])
            >>> net.select([2, 0]).predict([1])
            array([3., 1.], dtype=float32)
        """
        return net_of(surgery.selected(contents_of(self), outputs))

    def summary(self) -> Summary:
        """A table of the layers and their parameter counts. A notebook shows it as HTML."""
        return summarize(self.sizes[0], self._layers, self._encoding)

    @classmethod
    def from_json(cls, data: MlpJson) -> "Net":
        """Make a net from MlpJson.

        Args:
            data: The dicts and lists that `json.load` gives. Keys that mlpfit does not know are
                kept, and `to_json` and `save` write them back.
        """
        return net_of(mlpjson.decode(data))

    def to_json(self) -> dict[str, Json]:
        """MlpJson in dicts and lists, exactly as `json.load` would read the saved file."""
        return mlpjson.with_lists(document_of(self))

    def save(self, path: FilePath, *, format: str | None = None, plain: bool = False) -> None:
        """Write the net to a file. If that fails, an old file at the path is left whole.

        Args:
            path: Where to write. A C header takes its names from it: `policy.h` declares
                `policy_predict`.
            format: `"mlpjson"`, `"tfjs"` (a folder), `"brainjs"`, `"onnx"`, `"js"` or `"c"`. By
                default it is MlpJson, unless the path ends in `.onnx`, `.js`, `.mjs` or `.h`.
            plain: Write MlpJson that a bot's plain reader can run, or else refuse the net. A
                scaling is folded into the first layer. If it has a clip, call `folded` first.
        """
        from mlpfit.formats.registry import save

        save(self, as_path(path), format, plain=flag(plain, "plain"))

    def to_flax(self) -> "mlpfit.Model":
        """The same function as a stack of `flax.linen.Dense`, on JAX's default device."""
        from mlpfit.core.model import to_device

        return to_device(self)

    @classmethod
    def from_flax(cls, model: PyTree, *, layers: Sequence[Dense] | None = None) -> "Net":
        """Make a net from a `Model`, or from the variables of your own stack of Dense layers.

        Args:
            model: A `Model`, Flax variables, or a list of each layer's. Variables are ordered by
                the numbers that end their names, so `Dense_2` comes before `Dense_10`.
            layers: What the variables do not tell: the activations, where any `LayerNorm` or
                `RMSNorm` stands, and its epsilon, which in Flax is 1e-6 by default. Without it,
                hidden layers are relu and the last is linear.
        """
        if not (hasattr(model, "params") and hasattr(model, "layers")):
            return cls(*flax_params.read_variables(model, layers))
        net = cls(*flax_params.read_variables(model.params, layers or model.layers))
        scaling = flax_params.scaling_of(model)
        return net if scaling is None else with_input_scaling(net, scaling)

    def to_torch(self) -> Any:
        """The same function as a `torch.nn.Module` in eval mode, with its own copy of the weights.

        It is a `torch.nn.Sequential`, or a `torch.fx.GraphModule` if the net has residual links, a
        scaling, `sin` or `hard_sigmoid`. Of the layers' training options, it keeps `dropout` and
        `trainable`. The module of a table's net takes the numbers that `encode` gives.
        """
        require_library("torch", "Net.to_torch")
        from mlpfit.formats.pytorch.writing import to_torch

        return to_torch(self)

    @classmethod
    def from_torch(cls, module: object) -> "Net":
        """The net that computes what a `torch.nn.Module` does after its own `eval()`.

        The result is checked against the module on a few rows.

        Args:
            module: It must map one array of flat rows to one array. Its `forward` may use modules
                or functions: dense layers, activations, norms, dropout, fixed scalings and residual
                links. Anything else is an `InputError`.
        """
        require_library("torch", "Net.from_torch")
        from mlpfit.formats.pytorch.reading import from_torch

        return from_torch(module)

    @classmethod
    def from_keras(cls, model: object) -> "Net":
        """The net that computes what a Keras model predicts.

        Batch norms, `Normalization` and `Rescaling` are folded into the weights. After a leading
        `Flatten`, the net takes flat rows. The result is checked against the model on a few rows.

        Args:
            model: A sequential or functional `keras.Model`.
        """
        from mlpfit.formats.keras.live import from_keras

        return from_keras(model)

    @classmethod
    def from_sklearn(cls, estimator: object) -> "Net":
        """The net that computes what one of scikit-learn's MLPs predicts.

        A classifier keeps its classes, so `predict_proba` and `predict_labels` give its answers.
        The result is checked against the estimator on a few rows.

        Args:
            estimator: A fitted `sklearn.neural_network` regressor or classifier, or a pipeline that
                ends in one. The pipeline's scalers become the net's `scaling`.
        """
        from mlpfit.formats.scikit_learn import from_sklearn

        return from_sklearn(estimator)

    def __eq__(self, other: object) -> bool:
        return self._identity() == other._identity() if isinstance(other, Net) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[Callable[[MlpJson], "Net"], tuple[MlpJson]]:
        # By way of the file format, so that pickles last as long as files do.
        return Net.from_json, (document_of(self),)

    def __repr__(self) -> str:
        scaled = ", inputs scaled" if self._encoding.scaling else ""
        clipped = " and clipped" if self._encoding.clips else ""
        return f"<Net {'-'.join(map(str, self.sizes))}{scaled}{clipped}>"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _identity(self) -> tuple[object, ...]:
        numbers = tuple(array.tobytes() for own in self._weights for array in own.arrays)
        return self._layers, self._encoding, self._foreign, numbers

    def _wrong_width(self, x: AnyArray, name: str) -> InputError:
        hint = " Pass a table to have its columns encoded." if self._encoding.inputs else ""
        return InputError(
            f"{name} has shape {x.shape}, but the net takes (..., {self.sizes[0]}).{hint}"
        )

    def _predict_shard(self, shard: DataLike, name: str) -> Floats:
        return self._predict(self._encoding.read_inputs(shard, name), name)

    def _predict(self, x: AnyArray, name: str) -> Floats:
        inputs, scaling = len(self._weights[0].kernel), self._encoding.scaling
        if x.shape[-1:] != (inputs,):
            raise self._wrong_width(x, name)
        if x.ndim <= 2 and x.size <= _BLOCK_ROWS * inputs:
            if scaling is not None:
                x = scaled_inputs(as_array(x, name), scaling, name, None)
            return self._forward.run(self._weights, as_floats(x, name))
        rows = as_array(x, name).reshape(-1, inputs)
        out = np.empty((len(rows), self._layers[-1].units), np.float32)
        for start in range(0, len(rows), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            scaled = scaled_inputs(rows[block], scaling, name, range(start, len(rows)))
            out[block] = self._forward.run(self._weights, scaled)
        return out.reshape(*x.shape[:-1], out.shape[1])


def encoding_of(net: Net) -> Encoding:
    """The net's names, columns, classes and scaling."""
    return net._encoding


def matched_to(net: Net, model: Net, who: str) -> Net:
    """The net with its inputs and outputs in the order of `model`, which has the same sizes.

    A side that has names in both takes the model's. Any other goes by position.
    """
    theirs = model._encoding
    if net._encoding is theirs:
        return net
    inputs, outputs = theirs.input_names, theirs.output_names
    if inputs and net._encoding.input_names not in ((), inputs):
        columns, side = net._encoding.inputs, theirs.inputs
        net = net_of(surgery.with_inputs_in_order(contents_of(net), inputs, who))
        if isinstance(columns, Columns) and isinstance(side, Columns):
            side = columns.in_order_of(side)
        frame = FrameNames(theirs.frame.inputs, net._encoding.frame.outputs)
        net = with_encoding(net, replace(net._encoding, inputs=side, frame=frame))
    own = net._encoding.output_names
    # The lengths differ where a lone output has a name in one net, and two classes in the other.
    if len(own) == len(outputs) and own != outputs:
        net = net_of(surgery.with_outputs_in_order(contents_of(net), outputs, who))
        frame = FrameNames(net._encoding.frame.inputs, theirs.frame.outputs)
        net = with_encoding(net, replace(net._encoding, outputs=theirs.outputs, frame=frame))
    return net


def check_same_norms(one: Net, other: Net, names: tuple[str, str]) -> None:
    """For nets of the same sizes, one of which is about to take or mix in the other's numbers."""
    if one._layers is other._layers:
        return
    for i, pair in enumerate(zip(one._layers, other._layers, strict=True)):
        ours, theirs = ({n.role: name_of(n.spec) for n in graph.norms_of(i, each)} for each in pair)
        if ours != theirs:
            raise InputError(
                f"layers[{i}] has the norms {ours} in {names[0]} and {theirs} in {names[1]}, but "
                "they must be the same."
            )


def head_of(net: Net) -> Head:
    """What the net's outputs mean. It is worked out once, as a bot may ask at every move."""
    if net._head is None:
        net._head = Head.of(net._layers, net._encoding.outputs)
    return net._head


def contents_of(net: Net) -> mlpjson.Contents:
    return mlpjson.Contents(net._layers, net._weights, net._encoding, net._foreign, net._errors)


def net_of(contents: mlpjson.Contents) -> Net:
    """The net, once its contents are known to fit together."""
    net = with_encoding(Net(contents.layers, contents.weights), contents.encoding)
    net._foreign, net._errors = contents.foreign, contents.errors
    return net


def document_of(net: Net, *, plain: bool = False) -> dict[str, Json]:
    """The net's MlpJson, with NumPy vectors for its weights."""
    return mlpjson.encode(contents_of(net), plain=plain)


def apply_layers(net: Net, x: Values) -> Values:
    """The outputs for rows that have been encoded, scaled and checked, in their own precision."""
    return net._forward.run(net._weights, x)


def varying_inputs(net: Net, x: Floats) -> Callable[[slice, Floats], Floats]:
    """`Forward.varying`, for rows that have been encoded, scaled and checked."""
    return net._forward.varying(net._weights, x)


def predict_in_doubles(net: Net, x: Doubles) -> Doubles:
    """`predict` for checked rows, in float64, where no answer depends on the rows beside it."""
    scaling = net._encoding.scaling
    blocks = np.array_split(scaling.apply(x) if scaling else x, len(x) // _BLOCK_ROWS + 1)
    return np.concatenate([apply_layers(net, block) for block in blocks])


def with_trusted_weights(net: Net, weights: tuple[Weights, ...]) -> Net:
    """The net with weights that are known to be finite, fitting and read-only. None is copied."""
    new = object.__new__(Net)
    new._layers = net._layers
    new._weights = weights
    new._forward = net._forward
    new._encoding = net._encoding
    new._foreign = net._foreign
    new._head = net._head
    new._errors = None
    return new


def errors_of(net: Net) -> Errors | None:
    return net._errors


def with_errors(net: Net, errors: Errors | None) -> Net:
    """The net with its held-out errors. All else here that makes a net from it leaves them out."""
    new = with_trusted_weights(net, net._weights)
    new._errors = errors
    return new


def with_encoding(net: Net, encoding: Encoding) -> Net:
    """The same layers and weights under other names and scaling, which must fit their sizes."""
    encoding.check_sizes(net.sizes)
    new = with_trusted_weights(net, net._weights)
    new._encoding = encoding
    new._head = None
    return new


def with_input_scaling(net: Net, scaling: Scaling) -> Net:
    """The same weights behind another scaling, so any units of their old inputs no longer hold."""
    units = Units(outputs=net._encoding.units.outputs)
    return with_encoding(net, replace(net._encoding, scaling=scaling, units=units))


def with_names(net: Net, names: Encoding) -> Net:
    """The same function under other names. It keeps its own scaling and units."""
    return with_encoding(net, names.with_numbers_of(net._encoding))


def with_layer_weights(net: Net, index: int, kernel: AnyArray, bias: AnyArray) -> Net:
    """The net with new weights in one layer, which gains a bias if it needs one."""
    layers, weights = list(net._layers), list(net._weights)
    weights[index] = Weights.of(kernel, bias, weights[index].norms)
    if bias.any():
        layers[index] = replace(layers[index], use_bias=True)
    return with_layers(net, layers, weights)


def can_be_rescaled(net: Net) -> bool:
    return _reaches_first_weights(net) and is_free(net._layers[0])


def rescaled(net: Net, scaling: Scaling) -> Net:
    """The same function, with weights for another scaling. The net `can_be_rescaled`."""
    old = net._encoding
    # Nothing has been learnt of an input that did not vary, but the net must still respond to it.
    known = old.scaling or old.units.inputs
    if old.scaling and old.units.inputs:
        known = old.scaling.as_units(then=old.units.inputs)
    scaling = scaling.keeping_constants(known)
    net = with_layer_weights(net, 0, *scaling.adopt(*net._weights[0], old.scaling))
    return with_encoding(net, replace(old, scaling=scaling, units=Units(outputs=old.units.outputs)))


def has_moved_biases(net: Net) -> bool:
    """Whether any bias has left the value that it starts with. Of random ones, nothing is known."""
    starts = (initializers.constant_of(layer.bias_initializer) for layer in net._layers)
    return any(
        layer.use_bias and start is not None and (bias != np.float32(start)).any()
        for layer, start, (_, bias) in zip(net._layers, starts, net._weights, strict=True)
    )


def folded_in_place(net: Net) -> Net:
    """The same function and layers, with as much of the scaling as can be in the first."""
    old = net._encoding
    if old.scaling is None or not _reaches_first_weights(net) or _is_held(net):
        return net
    absorbed, rest = old.scaling.split()
    units = old.units
    if absorbed.changed_inputs():
        net = with_layer_weights(net, 0, *absorbed.fold(*net._weights[0]))
        units = Units(absorbed.as_units(then=units.inputs), units.outputs)
    scaling = rest if rest.changed_inputs() else None
    return with_encoding(net, replace(old, scaling=scaling, units=units))


def folded_for(net: Net, taker: str) -> Net:
    """`folded_in_place`, at the price of any constraint that stands in the way."""
    if net._encoding.scaling and _reaches_first_weights(net) and _is_held(net):
        warn(
            f"{taker} takes the net's scaling in its weights. It is folded into layers[0], which "
            "loses its constraint. Predictions are the same."
        )
        first = replace(net._layers[0], kernel_constraint=None, bias_constraint=None)
        net = with_layers(net, [first, *net._layers[1:]], net._weights)
    return folded_in_place(net)


def without_scaling(net: Net, taker: str) -> Net:
    """The same function with all of its scaling folded in, for a `taker` that can keep none."""
    if net._encoding.clips:
        raise InputError(
            f"{taker} has no place for the net's clip. net.folded() does that in relu layers."
        )
    if net._encoding.scaling and not graph.starts_with_affine(net._layers):
        raise InputError(
            f"{taker} has no place for the scaling of {net._encoding.first_scaled_input()}, and "
            "layers[0] cannot take it in, as a pre_norm or a link reads the inputs. net.folded() "
            "adds a layer for it."
        )
    net = folded_for(net, taker)
    if net._encoding.scaling:
        raise InputError(
            f"{taker} has no place for the offset and scale of "
            f"{net._encoding.first_scaled_input()}, which cannot be folded into the first layer's "
            "float32 weights."
        )
    return net


def keeping_usable_scaling(net: Net) -> Net:
    """The net for a taker that can keep its scaling apart, but only if float32 holds that."""
    scaling = net._encoding.scaling
    return folded_in_place(net) if scaling and scaling.coarse_inputs() else net


def scaler_of(net: Net, taker: str) -> Scaler | None:
    """The net's scaling, for a `taker` that applies it in float32."""
    encoding = net._encoding
    if encoding.scaling is None:
        return None
    coarse = encoding.scaling.coarse_inputs()
    if coarse:
        problem = (
            f"{taker} takes raw inputs in float32, which has too few digits for the offset and "
            f"scale of {encoding.input_name(coarse[0])}."
        )
        if not encoding.clips:
            raise InputError(f"{problem} Take its offset off beforehand, or give it a larger std.")
        # This is a running normaliser, whose run should not end because an input has not varied.
        warn(f"{problem} Unless it comes in float32 anyway, give it a larger std.")
    return Scaler.of(encoding.scaling)


def _reaches_first_weights(net: Net) -> bool:
    """Whether nothing but an offset and a scale stands between the inputs and the first kernel."""
    return graph.starts_with_affine(net._layers) and not net._encoding.clips


def _is_held(net: Net) -> bool:
    """Whether folding the scaling in would take the first layer past a constraint."""
    first, scaling = net._layers[0], net._encoding.scaling
    flips_signs = scaling is not None and min(scaling.scale) < 0
    return has_bound(first) or (flips_signs and first.kernel_constraint is not None)


def with_layers(net: Net, layers: Sequence[Dense], weights: Sequence[Weights]) -> Net:
    return net_of(mlpjson.Contents(tuple(layers), tuple(weights), net._encoding, net._foreign))


def layers_for_dropout(net: Net) -> list[int]:
    """The numbers of those that an option `dropout` is for: the hidden ones that are trained."""
    return [i for i, layer in enumerate(net._layers[:-1]) if layer.trainable]


def with_hidden_dropout(net: Net, rate: float) -> Net:
    chosen = layers_for_dropout(net)
    layers = [
        replace(one, dropout=rate) if i in chosen else one for i, one in enumerate(net.layers)
    ]
    return with_layers(net, layers, net.weights)
