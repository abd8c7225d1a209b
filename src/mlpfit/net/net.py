"""`Net`, the immutable value that is loaded, saved and shipped.

Users see its methods and properties. The rest of the library also reads `_encoding`, `_errors`,
`_foreign`, `_forward` and `_head`, and makes another net with `_replace`. A method that converts or
rebuilds a net imports its module when it is called, as that module builds on this one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import starmap
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mlpfit.base.arrays import as_array, as_floats, checked, is_shards
from mlpfit.base.checks import FLOAT32_MAX, flag, optional, positive
from mlpfit.base.errors import InputError, quote, warn
from mlpfit.base.files import as_path
from mlpfit.base.imports import exported_from, require_library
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
from mlpfit.net import flax_params, graph
from mlpfit.net.affine import NO_UNITS, InputScaling, Scaling, Units
from mlpfit.net.dense import Dense
from mlpfit.net.flax_params import Uncut
from mlpfit.net.forward import Forward
from mlpfit.net.head import Head
from mlpfit.net.intervals import Errors
from mlpfit.net.names import NO_ENCODING, Encoding, firm, of_table
from mlpfit.net.prediction import BLOCK_ROWS, Prediction, Ways
from mlpfit.net.rows import (
    as_dicts,
    in_order,
    inputs_of,
    is_one_row,
    is_table,
    read,
    read_in_blocks,
)
from mlpfit.net.weights import Norms, Weights, checked_weights

if TYPE_CHECKING:
    import mlpfit
    from mlpfit.net.summary import Summary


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
        "_known_head",
        "_known_weights",
        "_layers",
        "_prediction",
        "_ways",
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
        self._known_weights: tuple[Weights, ...] | Uncut = checked_weights(
            self._layers, weights, norms
        )
        graph.check_widths(self.sizes[0], self._layers)
        self._ways = Ways(self.sizes[0], self._layers)
        self._encoding: Encoding = NO_ENCODING
        self._foreign = ""
        """Other people's keys in the net's file: see `mlpjson`."""
        self._errors: Errors | None = None
        self._known_head: Head | None = None
        self._prediction: Prediction | None = None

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
        if scaling is None:
            return None
        std = tuple(1 / scale if scale else FLOAT32_MAX for scale in scaling.scale.tolist())
        return InputScaling(tuple(scaling.offset.tolist()), std, scaling.clip)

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
        outputs = firm(self._encoding.outputs)
        return list(outputs.names) if outputs else None

    @property
    def classes(self) -> list[Any] | None:
        """A classifier's labels, or a list of them for each target if there are several.

        The labels of a net that ends in softmax or sigmoid are its output names, or else 0, 1, 2
        and so on. A multi-label net has one for each column of `predict_labels`. A net that is not
        a classifier has None.
        """
        each = [list(labels) for labels in self._head.classes]
        if not each:
            return None
        return each[0] if len(each) == 1 else each

    @property
    def positive(self) -> Any:
        """Of two classes, the one that thresholds, scores and plots are about. Otherwise None.

        It is the second, unless `fit_table` stored the other. Several targets give a list.
        """
        head = self._head
        each = [
            labels[place] if len(labels) == 2 and not head.is_multilabel else None
            for labels, place in zip(head.classes, head.positives, strict=True)
        ]
        return each if len(each) > 1 else next(iter(each), None)

    def predict(self, x: DataLike) -> Floats:
        """Compute the net's outputs with no JAX: on the CPU kernel, or else in NumPy.

        Args:
            x: Numbers of shape `(..., in)`, or a list of matrices, which is read as shards. A net
                with named inputs also takes a frame, dict rows, one dict, records or the path of
                a table.

        Returns:
            An array `(..., out)`. For a classifier from `fit_table`, these are logits.
        """
        if type(x) is np.ndarray:
            out = (self._prediction or self._new_prediction()).directly(x)
            return self._predict(x, "x") if out is None else out
        x, names = inputs_of(x), self._encoding.inputs
        if is_shards(x):
            shards = {f"x[{i}]": shard for i, shard in enumerate(x)}
            arrays = (
                (as_array(read(names, own, name), name), name) for name, own in shards.items()
            )
            return np.concatenate(list(starmap(self._predict, arrays)))
        if columns := of_table(names):
            x = as_dicts(x, columns.names)
        if columns and is_table(x):
            blocks = read_in_blocks(columns, x)
            out = np.concatenate([self._predict(block, "x") for block in blocks])
        else:
            out = self._predict(as_array(read(names, x, "x"), "x"), "x")
        return out[0] if is_one_row(x) else out

    def predict_proba(self, x: DataLike) -> Floats:
        """The probability of each of `classes`. Those of several targets stand side by side.

        The net must be a table's classifier, or end in softmax or sigmoid.

        Args:
            x: The rows, as for `predict`.
        """
        head = self._head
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
        return self._head.labels(self.predict_proba(x), threshold)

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
        x, names = inputs_of(x), self._encoding.inputs
        if columns := of_table(names):
            x = as_dicts(x, columns.names)
        numbers = as_floats(read(names, x, "x"), "x")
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
        from mlpfit.net.surgery import check_same_norms, matched_to

        if not isinstance(other, Net) or other.sizes != self.sizes:
            raise InputError(f"other is {quote(other)}, but must be a Net of sizes {self.sizes}.")
        check_same_norms(self, other, ("this net", "other"))
        other = matched_to(other, self, "other")
        net = self._with_trusted_weights(checked_weights(self._layers, other._weights))
        theirs = other._encoding
        ours = self._encoding.for_weights_of(theirs)
        # Weights with no units, such as a `Model`'s, are still in this net's.
        if theirs.units != NO_UNITS or theirs.scaling != ours.scaling:
            ours = ours.with_numbers_of(theirs)
        return net if ours is self._encoding else net._replace(encoding=ours)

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
        names, inputs = self._encoding.input_names, self.sizes[0]

        def each_input(given: ArrayLike, name: str) -> Doubles:
            array = as_array(in_order(given, names, name), name)
            if array.shape not in ((), (inputs,)):
                raise InputError(
                    f"{name} has shape {array.shape}, but must be one number, or one for each of "
                    f"the {inputs} inputs."
                )
            array = np.broadcast_to(array.astype(np.float64), inputs)
            checked(array, name)
            return array

        means, deviations = each_input(mean, "mean"), each_input(std, "std")
        for i in np.flatnonzero(deviations < 1 / FLOAT32_MAX):
            raise InputError(
                f"std[{i}] is {deviations[i]}, but must be above 0. For an input that has not "
                "varied, give 1, or add a small number as in sqrt(variance + 1e-8)."
            )
        scale = np.where(deviations < FLOAT32_MAX, 1 / deviations, 0)
        scaling = Scaling(means, scale, optional(positive)(clip, "clip"))
        if self._encoding.scaling is None and self._encoding.units.inputs:
            warn(
                "This net's weights have absorbed a scaling, so they expect raw inputs. The new "
                "scaling comes on top of that one, and does not replace it."
            )
        # The units of the old inputs no longer hold.
        units = Units(outputs=self._encoding.units.outputs)
        return self._replace(encoding=replace(self._encoding, scaling=scaling, units=units))

    def folded(self) -> "Net":
        """A net that computes the same function, with its `scaling` moved into the weights.

        The first layer absorbs the scaling if it can. If it cannot, or if there is a clip, frozen
        layers are added in front. Relu layers with a linear end can then be saved as plain MlpJson.
        """
        from mlpfit.net.folding import folded

        return folded(self)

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
        from mlpfit.net.surgery import selected

        return selected(self, outputs)

    def summary(self) -> "Summary":
        """A table of the layers and their parameter counts. A notebook shows it as HTML."""
        from mlpfit.net.summary import summarize

        return summarize(self.sizes[0], self._layers, self._encoding)

    @classmethod
    def from_json(cls, data: MlpJson) -> "Net":
        """Make a net from MlpJson.

        Args:
            data: The dicts and lists that `json.load` gives. Keys that mlpfit does not know are
                kept, and `to_json` and `save` write them back.
        """
        from mlpfit.net import mlpjson

        return mlpjson.decode(data)

    def to_json(self) -> dict[str, Json]:
        """MlpJson in dicts and lists, exactly as `json.load` would read the saved file."""
        from mlpfit.net import mlpjson

        return mlpjson.with_lists(mlpjson.encode(self))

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
        from mlpfit.formats.files import save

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
        return net._replace(encoding=Encoding(scaling=flax_params.scaling_of(model)))

    def to_torch(self) -> Any:
        """The same function as a `torch.nn.Module` in eval mode, with its own copy of the weights.

        It is a `torch.nn.Sequential`, or a `torch.fx.GraphModule` if the net has residual links, a
        scaling, `sin` or `hard_sigmoid`. Of the layers' training options, it keeps `dropout` and
        `trainable`. The module of a table's net takes the numbers that `encode` gives.
        """
        require_library("torch", "Net.to_torch")
        from mlpfit.formats.pytorch import to_torch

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
        from mlpfit.formats.pytorch import from_torch

        return from_torch(module)

    @classmethod
    def from_keras(cls, model: object) -> "Net":
        """The net that computes what a Keras model predicts.

        Batch norms, `Normalization` and `Rescaling` are folded into the weights. After a leading
        `Flatten`, the net takes flat rows. The result is checked against the model on a few rows.

        Args:
            model: A sequential or functional `keras.Model`.
        """
        from mlpfit.formats.keras import from_keras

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
        from mlpfit.net import mlpjson

        # By way of the file format, so that pickles last as long as files do.
        return Net.from_json, (mlpjson.encode(self),)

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
        hint = " Pass a table to have its columns encoded." if firm(self._encoding.inputs) else ""
        return InputError(
            f"{name} has shape {x.shape}, but the net takes (..., {self.sizes[0]}).{hint}"
        )

    def _predict(self, x: AnyArray, name: str) -> Floats:
        if x.shape[-1:] != (self._ways.inputs,):
            raise self._wrong_width(x, name)
        return (self._prediction or self._new_prediction())(x, name)

    def _new_prediction(self) -> Prediction:
        self._prediction = Prediction(self._ways, self._known_weights, self._encoding.scaling)
        return self._prediction

    def _predict_in_doubles(self, x: Doubles) -> Doubles:
        """`predict` for checked rows, in float64, where no answer depends on the rows beside it."""
        scaling = self._encoding.scaling
        blocks = np.array_split(scaling(x) if scaling else x, len(x) // BLOCK_ROWS + 1)
        return np.concatenate([self._forward.run(self._weights, block) for block in blocks])

    @property
    def _weights(self) -> tuple[Weights, ...]:
        weights = self._known_weights
        if isinstance(weights, Uncut):
            weights = self._known_weights = weights.cut()
        return weights

    @property
    def _forward(self) -> Forward:
        return self._ways.in_numpy

    @property
    def _head(self) -> Head:
        """What the outputs mean. It is worked out once, as a bot may ask at every move."""
        if self._known_head is None:
            self._known_head = Head.of(self._layers, self._encoding.outputs)
        return self._known_head

    def _replace(
        self,
        *,
        layers: Sequence[Dense] | None = None,
        weights: Sequence[tuple[ArrayLike, ArrayLike]] | None = None,
        encoding: Encoding | None = None,
        foreign: str | None = None,
        errors: Errors | None = None,
    ) -> "Net":
        """A net with these parts changed, once they are known to fit together.

        Held-out errors hold only for the net that they were measured on, so they are not carried
        over unless they are given.
        """
        if layers is None and weights is None:
            new = self._with_trusted_weights(self._weights)
        else:
            new = Net(layers or self._layers, weights or self._weights)
        new._encoding = encoding or self._encoding
        new._encoding.check_sizes(len(new._weights[0].kernel), new._layers[-1].units)
        new._foreign = self._foreign if foreign is None else foreign
        new._errors, new._known_head = errors, None
        return new

    def _with_trusted_weights(self, weights: tuple[Weights, ...] | Uncut) -> "Net":
        """`_replace` in a microsecond, for weights known to be finite, fitting and read-only."""
        new = object.__new__(Net)
        new._layers = self._layers
        new._known_weights = weights
        new._ways = self._ways
        new._encoding = self._encoding
        new._foreign = self._foreign
        new._known_head = self._known_head
        new._errors = new._prediction = None
        return new
