"""scikit-learn estimators that scale, train and choose as `mlpfit.fit_table` does."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from inspect import signature
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mlpfit.base.arrays import WEIGHT, as_array, checked
from mlpfit.base.errors import InputError, quote, warn
from mlpfit.base.imports import require
from mlpfit.base.types import AnyArray, ArrayLike, Doubles, TableLike
from mlpfit.core.optimizers import Optimizer
from mlpfit.net.affine import Scaling
from mlpfit.net.dense import Dense
from mlpfit.net.head import Head
from mlpfit.net.names import (
    Column,
    Columns,
    Encoding,
    Names,
    Target,
    Targets,
    numbered_targets,
    of_table,
    plain_inputs,
    storable_labels,
)
from mlpfit.net.net import Net
from mlpfit.net.rows import is_frame
from mlpfit.tabular.blocks import Expanding, Matrix, blocks_of
from mlpfit.tabular.columns import encoder, splitting
from mlpfit.tabular.columns.data import TableData
from mlpfit.tabular.columns.inference import Inference
from mlpfit.tabular.fitting import settings, starting
from mlpfit.tabular.fitting.fit import Fit, class_weights, with_class_counts
from mlpfit.tabular.fitting.optimizing import trainer_options
from mlpfit.tabular.fitting.stages import Plan, Stages
from mlpfit.tabular.reading.options import ReadOptions
from mlpfit.tabular.reading.sources import as_table
from mlpfit.tabular.reading.table import CellArrays, Table
from mlpfit.training import interrupts
from mlpfit.training.feed import splits
from mlpfit.training.feed.labels import ClassWeight
from mlpfit.training.trainer import Trainer

require("sklearn", extra="sklearn")
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import check_random_state  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets, is_multilabel, unique_labels  # noqa: E402
from sklearn.utils.validation import (  # noqa: E402
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

__all__ = ["MLPClassifier", "MLPRegressor"]
_MEDIAN_ROWS = 10_000
"""The rows whose medians fill values that are missing only after the fit."""
_SMALL_CELLS = 2**18
"""Up to this many cells, a sparse matrix is made dense at once, and copies of a row are merged."""
_MOST_COPIES = 4
"""Copies are not merged if a row has more than this many on average."""
_TRUTH_TABLE = 2**3
"""This few different rows may be a whole truth table, of which none can be held out."""
_ALL_REAL = ReadOptions(missing=[])
"""An estimator has no option to say what a value such as -999 is, so it is taken as it stands."""
_STREAMED_LAYERS = (128, 128, 128)
"""The net that `partial_fit` starts by default. Its first rows may be too few for the recipe's."""
_SMOOTHING_OF_0_1 = 0.1
"""Release 0.1.0 smoothed labels. A net that it stored goes on with the loss that it had."""


class _MLP(BaseEstimator):  # type: ignore[misc]
    """What the two estimators share: their options, and the way to the recipe and back."""

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int | Dense] | None = None,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        optimizer: Optimizer | None = None,
        validation_split: float | None = None,
        patience: int | None = None,
        dropout: float | None = None,
        weight_decay: float | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.epochs = epochs
        self.batch_size = batch_size
        self.lr = lr
        self.optimizer = optimizer
        self.validation_split = validation_split
        self.patience = patience
        self.dropout = dropout
        self.weight_decay = weight_decay
        self.random_state = random_state

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "net_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """`_plan` is the fit as plain data, in the layout that every release reads.

        The trainer is left out, so `partial_fit` goes on with a fresh optimizer.
        """
        state = dict(super().__getstate__())
        state.pop("_trainer", None)
        if "_last_fit" in state:
            fit: Fit = state.pop("_last_fit")
            standardizer = {
                "inputs": fit.x_scaling and fit.x_scaling.to_json(),
                "mean": fit.y_scaling.shift if fit.y_scaling else 0.0,
                "deviation": fit.y_scaling.scale if fit.y_scaling else 1.0,
            }
            state["_plan"] = {
                "net": fit.net,
                "standardizer": standardizer,
                "heads": fit.net._encoding.class_counts,
                "smoothing": state.pop("_smoothing", 0),
            }
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict.fromkeys(self._get_param_names()) | state  # 0.1.0 had fewer options.
        if "_plan" in state:
            plan = state.pop("_plan")
            stored, x_scaling, y_scaling = plan["standardizer"], None, None
            if stored["inputs"] is not None:
                x_scaling = Scaling(stored["inputs"]["offset"], stored["inputs"]["scale"])
            if np.ndim(stored["mean"]):
                y_scaling = Scaling(scale=stored["deviation"], shift=stored["mean"])
            net = with_class_counts(plan["net"], plan["heads"])
            state["_last_fit"] = Fit(net, state["net_"]._encoding, x_scaling, y_scaling)
            state["_smoothing"] = plan.get("smoothing", _SMOOTHING_OF_0_1 if plan["heads"] else 0)
        super().__setstate__(state)

    def _fit(self, read: Callable[[], TableData]) -> Self:
        before, stages = dict(vars(self)), Stages()
        with interrupts.carrying(stages.best_so_far):
            try:
                data, options = _with_copies_merged(read()), self._options(self._seed())
                plan = Plan.of(data, None, options)
                for message in plan.learnt.warnings:
                    warn(message)
                watched, shipped = stages.run(plan, None, options)
                self._keep(replace(shipped, history=watched.history))
            except BaseException:
                # Reading sets `classes_` and the names, which must not stay beside an earlier net.
                self.__dict__ = before
                raise
        self._trainer: tuple[object, Trainer[Net]] | None = None
        self._smoothing = 0.0
        return self

    def _partial_fit(self, data: TableData) -> Self:
        """One pass at a steady rate. A seed is drawn only to make a net or a trainer."""
        if data.readings is not None:
            data = splitting.encode_split(data, splits.none(len(data)), seed=0).training
            for message in data.warnings:
                warn(message)
        options = self._options(seed=None)
        if hasattr(self, "net_"):
            fit = self._last_fit
        else:
            first = {"hidden": _STREAMED_LAYERS, **options, "seed": self._seed()}
            fit, *_ = starting.start(None, data, data.pick(range(0)), first)
            fit = replace(fit, net=starting.without_idle_dropout(fit.net))
        # A column that has been constant so far may vary in the rows to come.
        x_scaling, y_scaling = (s and s.keeping_constants() for s in (fit.x_scaling, fit.y_scaling))
        fit = Fit(fit.net, data.encoding, x_scaling, y_scaling)

        batch_size = starting.batch_size(options, len(data))
        # The optimizer's state is kept from call to call, until `set_params` changes one of these.
        wanted = self.optimizer, self.lr, self.weight_decay
        made_for, trainer = getattr(self, "_trainer", None) or (None, None)
        if trainer is None or made_for != wanted:
            setting = settings.UNSEARCHED
            chosen = trainer_options(fit, setting, options, batch_size, steps=None)
            trainer = Trainer(fit.net, seed=self._seed(), **chosen)

        arrays = fit.arrays(data, class_weights(data, options.get("class_weight")))
        if smoothing := getattr(self, "_smoothing", 0):
            arrays["y"] += smoothing * (1 / fit.net.sizes[-1] - arrays["y"])
        history = trainer.fit(arrays, epochs=1, batch_size=batch_size, progress=False)
        self._trainer = wanted, trainer
        self._keep(replace(fit, net=trainer.net, history=history))
        return self

    def _keep(self, fit: Fit) -> None:
        self.net_: Net = fit.raw_net
        self.history_ = fit.history
        self._last_fit: Fit = fit

    def _options(self, seed: int | None) -> settings.Options:
        """The estimator's parameters under `fit_table`'s names. The classifier has all of them."""
        given = {name: getattr(self, name, None) for name in signature(MLPClassifier).parameters}
        renamed = {"hidden": self.hidden_layer_sizes, "seed": seed, "progress": False}
        return settings.checked_options(given | renamed)

    def _x(self, X: TableLike, *, reset: bool) -> Matrix | Table:
        """A matrix if the first fit had only numbers and none missing, and otherwise a table."""
        columns = None if reset else self._learnt_columns()
        if columns or (reset and _is_raw_frame(X)):
            if not is_frame(X):
                X = check_array(X, dtype=None, ensure_all_finite=False)
            validate_data(self, X, reset=reset, skip_check_array=True)
            return _table_of(X, columns.names if columns else self._names())
        may_have_missing = not sparse.issparse(X) and (reset or hasattr(self, "_medians"))
        finite = "allow-nan" if may_have_missing else True
        x = validate_data(
            self, X, reset=reset, dtype=float, accept_sparse="csr", ensure_all_finite=finite
        )
        if sparse.issparse(x):
            if reset:
                self._medians = np.zeros(x.shape[1])
            if x.shape[0] * x.shape[1] <= _SMALL_CELLS:
                return x.toarray()
            return Expanding(lambda rows: x[rows].toarray(), np.arange(x.shape[0]), x.shape[1])
        is_missing = np.isnan(x)
        if reset and is_missing.any():
            return _table_of(x, self._names())
        if reset:
            self._medians = np.median(x[:: len(x) // _MEDIAN_ROWS + 1], axis=0)
        return np.where(is_missing, self._medians, x) if is_missing.any() else x

    def _names(self) -> list[str]:
        numbered = [f"x{i}" for i in range(self.n_features_in_)]
        return list(map(str, getattr(self, "feature_names_in_", numbered)))

    def _learnt_columns(self) -> Columns | None:
        """The net's columns, unless they take numbers as they are and have learnt nothing."""
        inputs = of_table(self.net_._encoding.inputs)
        has_learnt = inputs and any(column != Column(column.name) for column in inputs.columns)
        return inputs if has_learnt else None

    def _y(self, y: ArrayLike, X: TableLike, *, numeric: bool) -> AnyArray:
        if y is None:
            name = type(self).__name__
            raise InputError(f"This {name} requires y to be passed, but the target y is None.")
        y = y.toarray() if sparse.issparse(y) else y
        y = check_array(y, ensure_2d=False, dtype=float if numeric else None, input_name="y")
        check_consistent_length(X, y)
        return y

    def _data(
        self,
        x: Matrix | Table,
        y: Doubles,
        sample_weight: ArrayLike,
        targets: Targets,
        *,
        named: Targets | None,
        reset: bool,
    ) -> TableData:
        """`targets` describe `y`, and `named` are those that `net_` is told of."""
        inputs = None if reset else self.net_._encoding.inputs
        if reset and hasattr(self, "feature_names_in_") and not isinstance(x, Table):
            inputs = plain_inputs(self._names(), "table")
        weights = None if sample_weight is None else _weights(sample_weight, len(y))
        readings, rows, warnings = None, np.arange(len(y)), []
        if isinstance(x, Table) and (learnt := of_table(inputs)):
            x = encoder.inputs_of(learnt, x)
        elif isinstance(x, Table):
            inference = Inference(x, categorical=())
            inputs = inference.inputs(list(x.columns), are_chosen=True)
            readings, warnings = encoder.read_inputs(inputs, x), [*x.warnings, *inference.warnings]
            x = encoder.expanding(inputs, readings, rows)
        data = TableData(
            x=x,
            y=y,
            rows=rows,
            table_length=len(rows),
            encoding=Encoding(inputs, named),
            targets=targets,
            readings=readings,
            weights=weights,
            warnings=warnings,
        )
        return data if weights is None else data.pick(np.flatnonzero(weights))

    def _outputs(self, X: TableLike) -> Doubles:
        check_is_fitted(self)
        x, columns = self._x(X, reset=False), self._learnt_columns()
        if isinstance(x, Table):
            assert columns is not None
            x = encoder.inputs_of(columns, x)
        return np.concatenate([self.net_._predict_in_doubles(block) for block in blocks_of(x)])

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        if self.random_state is None:
            return int(np.random.default_rng().integers(2**32))
        return int(check_random_state(self.random_state).randint(2**31))


class MLPRegressor(RegressorMixin, _MLP):  # type: ignore[misc]
    """A scikit-learn estimator for one numeric target or several. Nothing needs scaling first.

    The training options are those of `fit_table`. Any that you leave out is chosen for you.

    Args:
        hidden_layer_sizes: The hidden layers of a single net. By default it is the net of
            `fit_table`, which fits best.
        random_state: The seed, or a `RandomState` to draw one from.

    Attributes:
        net_ (Net): The fitted net. It takes raw numbers, or a table if `X` had text or gaps.
        history_ (History): The figures of the run.

    Examples:
        >>> import numpy as np
        >>> from mlpfit.sklearn import MLPRegressor
        >>> x = np.linspace(0, 100, 200)[:, None]
        >>> MLPRegressor(random_state=0).fit(x, x[:, 0] ** 2).score(x, x[:, 0] ** 2) > 0.99
        True
    """

    def fit(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike = None) -> Self:
        """Fit a new net.

        After an error or Ctrl-C the estimator is as it was, and the error has a `partial` as in
        `fit_table`.

        Args:
            X: An array, a sparse matrix, or a frame with text, dates and gaps. Columns go by
                position, and none is left out as an identifier.
            y: One target for each row, or several.
            sample_weight: How much each row counts.
        """
        return self._fit(lambda: self._read(X, y, sample_weight, reset=True))

    def partial_fit(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike = None) -> Self:
        """Make one pass over these rows at a steady rate, with the encoding of the first fit.

        The arguments are those of `MLPRegressor.fit`.
        """
        return self._partial_fit(self._read(X, y, sample_weight, reset=not hasattr(self, "net_")))

    def predict(self, X: TableLike) -> Doubles:
        """The predictions: `(rows,)` for one target, and `(rows, targets)` for several."""
        out = self._outputs(X)
        return out[:, 0] if out.shape[1] == 1 else out

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _read(
        self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike, *, reset: bool
    ) -> TableData:
        x, y = self._x(X, reset=reset), self._y(y, X, numeric=True)
        y = y.reshape(len(y), -1)
        if not reset and y.shape[1] != self.net_.sizes[-1]:
            raise InputError(f"y has {y.shape[1]} columns, but had {self.net_.sizes[-1]} before.")
        targets = Names(tuple(Target(str(i)) for i in range(y.shape[1])))
        return self._data(x, y, sample_weight, targets, named=None, reset=reset)


class MLPClassifier(ClassifierMixin, _MLP):  # type: ignore[misc]
    """A scikit-learn estimator for classes.

    It has the options of `MLPRegressor`, and the `class_weight` of `fit_table`.

    Attributes:
        classes_ (NDArray): The labels.
        net_ (Net): The fitted net. Its outputs are the logits of `classes_`. With several labels
            to a row, they are the logits of a 0 and a 1 for each label.
        history_ (History): The figures of the run.
    """

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int | Dense] | None = None,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        optimizer: Optimizer | None = None,
        validation_split: float | None = None,
        patience: int | None = None,
        dropout: float | None = None,
        weight_decay: float | None = None,
        class_weight: ClassWeight | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        super().__init__(
            hidden_layer_sizes,
            epochs=epochs,
            batch_size=batch_size,
            lr=lr,
            optimizer=optimizer,
            validation_split=validation_split,
            patience=patience,
            dropout=dropout,
            weight_decay=weight_decay,
            random_state=random_state,
        )
        self.class_weight = class_weight

    def fit(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike = None) -> Self:
        """Fit a new net. `X` and `sample_weight` are as in `MLPRegressor.fit`.

        Args:
            y: A label for each row, or a matrix of 0 and 1 with a column for each label.
        """
        return self._fit(lambda: self._read(X, y, sample_weight, classes=None, reset=True))

    def partial_fit(
        self, X: TableLike, y: ArrayLike, classes: ArrayLike = None, sample_weight: ArrayLike = None
    ) -> Self:
        """Make one pass over these rows, given as to `MLPClassifier.fit`, at a steady rate.

        Args:
            classes: All the labels that may ever come. The first call must list them.
        """
        is_first = not hasattr(self, "net_")
        if is_first and classes is None:
            raise InputError("classes must be passed on the first call to partial_fit.")
        if not (is_first or classes is None or np.array_equal(np.unique(classes), self.classes_)):
            raise InputError(f"classes is {quote(classes)}, but was {quote(self.classes_)} before.")
        if isinstance(self.class_weight, str):
            raise InputError("class_weight must be a dict for partial_fit, which sees few rows.")
        known = classes if is_first else self.classes_
        return self._partial_fit(self._read(X, y, sample_weight, classes=known, reset=is_first))

    def predict(self, X: TableLike) -> NDArray[Any]:
        """The likeliest label of each row, or a 0 or 1 for each of several labels."""
        chances = self.predict_proba(X)
        return (
            (chances > 0.5).astype(int)
            if self._is_multilabel()
            else self.classes_[chances.argmax(1)]
        )

    def predict_proba(self, X: TableLike) -> NDArray[Any]:
        """The probability of each class, or with several labels that of each one being 1."""
        logits, is_multilabel = self._outputs(X), self._is_multilabel()
        counts = (2,) * len(self.classes_) if is_multilabel else (len(self.classes_),)
        chances = Head.of(self.net_.layers, numbered_targets(counts)).class_probabilities(logits)
        return chances[:, 1::2] if is_multilabel else chances

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _is_multilabel(self) -> bool:
        return len(self.net_._encoding.classes) > 1

    def _read(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike,
        *,
        classes: ArrayLike,
        reset: bool,
    ) -> TableData:
        """The rows, with a one-hot `y` of these `classes`, or else of those that `y` has."""
        x, y = self._x(X, reset=reset), self._y(y, X, numeric=False)
        check_classification_targets(y)
        if not reset and is_multilabel(y) != self._is_multilabel():
            raise InputError("y must have one label a row, or several, as it had in the first fit.")
        named: Targets | None
        if is_multilabel(y):
            if not np.isin(y, (0, 1)).all():
                raise InputError(f"y has {quote(np.unique(y))}, but several labels are 0 or 1.")
            labels = np.arange(y.shape[1])
            if classes is not None and len(classes) != len(labels):
                raise InputError(
                    f"y has {len(labels)} labels, but there are {len(classes)} classes."
                )
            targets = named = numbered_targets((2,) * len(labels))
            hot = encoder.expand_targets(targets, y > 0)
        else:
            y = column_or_1d(y, warn=True)
            labels = unique_labels(y if classes is None else classes)
            hot = _one_hot(y, labels)
            targets = Names((Target("target", tuple(labels.tolist())),))
            # Labels that a file cannot hold stay in `classes_` alone.
            storable = storable_labels(labels.tolist())
            named = Names((Target("target", storable),)) if storable else None
        self.classes_: NDArray[Any] = labels
        return self._data(x, hot, sample_weight, targets, named=named, reset=reset)


def _is_raw_frame(X: TableLike) -> bool:
    """Whether this is a frame with a column of something other than numbers.

    Categories that are numbers count as numbers, so that the net of such a frame takes arrays.
    """

    def is_numeric(dtype: AnyArray) -> bool:
        if hasattr(dtype, "is_numeric"):  # polars
            return bool(dtype.is_numeric())
        if hasattr(dtype, "categories"):
            return is_numeric(dtype.categories.dtype)
        return getattr(dtype, "kind", "O") in "fiub"

    return is_frame(X) and not all(map(is_numeric, getattr(X, "dtypes", [None])))


def _table_of(X: TableLike, names: Sequence[str]) -> Table:
    """A frame or an array, with its columns under these names."""
    if not is_frame(X):
        return as_table(dict(zip(names, np.asarray(X).T, strict=True)), _ALL_REAL)
    table = as_table(X, _ALL_REAL)
    arrays = list(table.columns.values())
    renamed = dict(zip(table.columns, names, strict=True))
    return replace(
        table,
        columns=CellArrays(names, arrays.__getitem__),
        zones={renamed[name]: zone for name, zone in table.zones.items()},
        categorical=frozenset(map(renamed.__getitem__, table.categorical)),
    )


def _with_copies_merged(data: TableData) -> TableData:
    """Small numeric data in a fixed order, with each row once and its copies as its weight.

    So a weight of 2 is exactly a repeated row, and no row of a bootstrap sample is validated on
    its own copy. If the rows are mostly copies they are left alone: holding out one merged row
    would take all that training could learn of it.
    """
    width = data.x.shape[1]
    if data.readings is not None or len(data) * width > _SMALL_CELLS:
        return data
    rows = np.arange(len(data))
    both = np.hstack([data.x[rows], data.y[rows]])
    _, firsts, places = np.unique(both, axis=0, return_index=True, return_inverse=True)
    if len(firsts) < min(len(rows), max(_TRUTH_TABLE + 1, len(rows) / _MOST_COPIES)):
        return data
    weights = np.bincount(places.ravel(), data.weights).astype(float)
    return replace(data.pick(firsts), weights=weights)


def _one_hot(y: AnyArray, classes: AnyArray) -> Doubles:
    if len(classes) < 2:
        raise InputError("There is only one class, but a classifier needs two or more.")
    hot = y[:, None] == classes
    is_known = hot.any(1)
    if not is_known.all():
        raise InputError(f"y has {quote(y[is_known.argmin()])}, which is not among the classes.")
    return hot.astype(float)


def _weights(sample_weight: ArrayLike, rows: int) -> Doubles:
    weights = as_array(sample_weight, "sample_weight").astype(float)
    if weights.shape not in ((), (rows,)):
        raise InputError(f"sample_weight has shape {weights.shape}, but must be ({rows},).")
    weights = np.broadcast_to(weights, rows)
    checked(weights, "sample_weight", WEIGHT)
    if not weights.any():
        raise InputError("sample_weight must have at least one weight that is not zero.")
    return weights
