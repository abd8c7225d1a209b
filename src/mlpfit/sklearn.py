"""scikit-learn estimators that scale, train and choose as `mlpfit.fit_table` does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mlpfit.base import rules
from mlpfit.base.arrays import as_array, checked
from mlpfit.base.blocks import Matrix, blocks_of
from mlpfit.base.errors import InputError, quote, warn
from mlpfit.base.extras import require
from mlpfit.base.types import AnyArray, ArrayLike, Doubles, TableLike
from mlpfit.core.optimizers import Optimizer
from mlpfit.net.dense import Dense
from mlpfit.net.head import Head
from mlpfit.net.names import (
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
from mlpfit.tabular.columns import dividing, encoder, features
from mlpfit.tabular.columns.class_weights import ClassWeight
from mlpfit.tabular.columns.problem import Problem
from mlpfit.tabular.fitting import fitting
from mlpfit.tabular.fitting.choices import TrainingChoices
from mlpfit.tabular.fitting.net_fitter import BestSoFar
from mlpfit.tabular.fitting.stream import Stream
from mlpfit.tabular.reading.table import Table
from mlpfit.training import interrupts
from mlpfit.training.feed import splits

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


class _MLP(BaseEstimator):  # type: ignore[misc]
    """What the two estimators share: their options, and the way to the recipe and back."""

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int | Dense] | None = (128, 128, 128),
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
        state = dict(super().__getstate__())
        stream = state.pop("_stream", None)
        if stream is not None:
            state["_plan"] = stream.to_state()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict.fromkeys(self._get_param_names()) | state  # 0.1.0 had fewer options.
        if "_plan" in state:
            state["_stream"] = Stream.from_state(state.pop("_plan"))
        super().__setstate__(state)

    def _fit(self, read: Callable[[], Problem]) -> Self:
        best = BestSoFar()
        with interrupts.carrying(best.net), self._unchanged_by_errors():
            problem, seed = features.with_copies_merged(read()), self._seed()
            split = dividing.holding_out(problem, self.validation_split, seed)
            division = dividing.divide(problem, split, seed)
            for message in division.training.warnings:
                warn(message)
            fit = fitting.fit(division, None, self._choices(seed), best)
            return self._keep(fit, Stream(fit.scaled_net))

    @contextmanager
    def _unchanged_by_errors(self) -> Iterator[None]:
        """Reading sets `classes_` and the names, which must not be left beside an earlier net."""
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def _partial_fit(self, problem: Problem) -> Self:
        if problem.readings is not None:
            problem = dividing.divide(problem, splits.none(len(problem)), seed=0).training
            for message in problem.warnings:
                warn(message)
        stream = self._stream if hasattr(self, "net_") else Stream()
        return self._keep(stream.fit(problem, self._choices(seed=None), self._seed), stream)

    def _keep(self, fit: fitting.Fit, stream: Stream) -> Self:
        self._stream: Stream = stream
        self.net_: Net = fit.net
        self.history_ = fit.history
        return self

    def _x(self, X: TableLike, *, reset: bool) -> Matrix | Table:
        """Numbers with no gaps are a matrix. Anything else is a table, and from then on all is."""
        columns = None if reset else self._learnt_columns()
        if columns or (reset and features.is_raw_frame(X)):
            if not hasattr(type(X), "columns"):
                X = check_array(X, dtype=None, ensure_all_finite=False)
            validate_data(self, X, reset=reset, skip_check_array=True)
            return features.table_of(X, columns.names if columns else self._names())
        may_have_gaps = not sparse.issparse(X) and (reset or hasattr(self, "_medians"))
        finite = "allow-nan" if may_have_gaps else True
        x = validate_data(
            self, X, reset=reset, dtype=float, accept_sparse="csr", ensure_all_finite=finite
        )
        if sparse.issparse(x):
            if reset:
                self._medians = np.zeros(x.shape[1])
            return features.matrix_of(x)
        is_gap = np.isnan(x)
        if reset and is_gap.any():
            return features.table_of(x, self._names())
        if reset:
            self._medians = np.median(x[:: len(x) // _MEDIAN_ROWS + 1], axis=0)
        return np.where(is_gap, self._medians, x) if is_gap.any() else x

    def _names(self) -> list[str]:
        numbered = [f"x{i}" for i in range(self.n_features_in_)]
        return list(map(str, getattr(self, "feature_names_in_", numbered)))

    def _learnt_columns(self) -> Columns | None:
        inputs = of_table(self.net_._encoding.inputs)
        return inputs if inputs and not features.are_bare(inputs) else None

    def _y(self, y: ArrayLike, X: TableLike, *, numeric: bool) -> AnyArray:
        if y is None:
            name = type(self).__name__
            raise InputError(f"This {name} requires y to be passed, but the target y is None.")
        y = y.toarray() if sparse.issparse(y) else y
        y = check_array(y, ensure_2d=False, dtype=float if numeric else None, input_name="y")
        check_consistent_length(X, y)
        return y

    def _problem(
        self,
        x: Matrix | Table,
        y: Doubles,
        sample_weight: ArrayLike,
        targets: Targets,
        *,
        named: Targets | None,
        reset: bool,
    ) -> Problem:
        """`targets` describe `y`, and `named` are those that `net_` is told of."""
        inputs = None if reset else self.net_._encoding.inputs
        if reset and hasattr(self, "feature_names_in_") and not isinstance(x, Table):
            inputs = plain_inputs(self._names(), "table")
        weights = None if sample_weight is None else _weights(sample_weight, len(y))
        return features.problem_of(x, y, weights, targets, Encoding(inputs, named))

    def _choices(self, seed: int | None) -> TrainingChoices:
        return TrainingChoices(
            hidden=self.hidden_layer_sizes,
            seed=seed,
            dropout=self.dropout,
            weight_decay=self.weight_decay,
            optimizer=self.optimizer,
            lr=self.lr,
            epochs=self.epochs,
            batch_size=self.batch_size,
            patience=self.patience,
            progress=False,
        )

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
        hidden_layer_sizes: The hidden layers. None gives the default net of `fit_table`, which
            fits best.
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
    ) -> Problem:
        x, y = self._x(X, reset=reset), self._y(y, X, numeric=True)
        y = y.reshape(len(y), -1)
        if not reset and y.shape[1] != self.net_.sizes[-1]:
            raise InputError(f"y has {y.shape[1]} columns, but had {self.net_.sizes[-1]} before.")
        targets = Names(tuple(Target(str(i)) for i in range(y.shape[1])))
        return self._problem(x, y, sample_weight, targets, named=None, reset=reset)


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
        hidden_layer_sizes: int | Sequence[int | Dense] | None = (128, 128, 128),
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

    def _choices(self, seed: int | None) -> TrainingChoices:
        return replace(super()._choices(seed), class_weight=self.class_weight)

    def _read(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike,
        *,
        classes: ArrayLike,
        reset: bool,
    ) -> Problem:
        """The problem of telling these `classes`, or else those of `y`, apart."""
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
        return self._problem(x, hot, sample_weight, targets, named=named, reset=reset)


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
    checked(weights, "sample_weight", rules.WEIGHT)
    if not weights.any():
        raise InputError("sample_weight must have at least one weight that is not zero.")
    return weights
