"""scikit-learn estimators that scale, train and choose as `mlpfit.fit_table` does."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mlpfit.base.errors import InputError, quote
from mlpfit.base.extras import require
from mlpfit.base.types import AnyArray, ArrayLike, Doubles, TableLike
from mlpfit.core.optimizers import Optimizer
from mlpfit.encoding.columns import Column, Columns, Target, Targets
from mlpfit.encoding.encoding import Encoding
from mlpfit.encoding.stored import storable_labels
from mlpfit.net.dense import Dense
from mlpfit.net.head import Head
from mlpfit.net.net import Net, predict_in_doubles
from mlpfit.recipe import fitting
from mlpfit.recipe.choices import TrainingChoices
from mlpfit.recipe.problem import Problem
from mlpfit.recipe.starting import HIDDEN, ScaledNet

require("sklearn", extra="sklearn")
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import check_random_state  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets, unique_labels  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["MLPClassifier", "MLPRegressor"]


class _MLP(BaseEstimator):  # type: ignore[misc]
    """What the two estimators share: their options, and the way to the recipe and back."""

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int | Dense] = HIDDEN,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        optimizer: Optimizer | None = None,
        validation_split: float | None = None,
        patience: int | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.epochs = epochs
        self.batch_size = batch_size
        self.lr = lr
        self.optimizer = optimizer
        self.validation_split = validation_split
        self.patience = patience
        self.random_state = random_state

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "net_")

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        # A trainer does not pickle, so `partial_fit` goes on from the net, with a fresh optimizer.
        stream = state.pop("_stream", None)
        if stream is not None:
            state["_plan"] = stream.scaled_net.to_state()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_plan" in state:
            state["_stream"] = fitting.Stream(ScaledNet.from_state(state.pop("_plan")))
        super().__setstate__(state)

    def _fit(self, problem: Problem) -> Self:
        fit = fitting.fit(problem, None, self._choices(self._seed()))
        return self._keep(fit, fitting.Stream(fit.scaled_net))

    def _partial_fit(self, problem: Problem) -> Self:
        stream = self._stream if hasattr(self, "net_") else fitting.Stream()
        return self._keep(stream.fit(problem, self._choices(seed=None), self._seed), stream)

    def _keep(self, fit: fitting.Fit, stream: fitting.Stream) -> Self:
        self._stream: fitting.Stream = stream
        self.net_: Net = fit.net
        self.history_ = fit.history
        return self

    def _problem(self, x: Doubles, y: Doubles, targets: Targets, named: Targets | None) -> Problem:
        """`targets` describe `y`, and `named` are those that `net_` is told of."""
        inputs = None
        if hasattr(self, "feature_names_in_"):
            inputs = Columns(tuple(Column(str(name)) for name in self.feature_names_in_))
        encoding = Encoding(inputs, named)
        return Problem(x=x, y=y, rows=np.arange(len(x)), encoding=encoding, targets=targets)

    def _choices(self, seed: int | None) -> TrainingChoices:
        return TrainingChoices(
            hidden=self.hidden_layer_sizes,
            seed=seed,
            validation_split=self.validation_split,
            optimizer=self.optimizer,
            lr=self.lr,
            epochs=self.epochs,
            batch_size=self.batch_size,
            patience=self.patience,
            progress=False,
        )

    def _outputs(self, X: TableLike) -> Doubles:
        check_is_fitted(self)
        return predict_in_doubles(self.net_, validate_data(self, X, reset=False, dtype=float))

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        if self.random_state is None:
            return int(np.random.default_rng().integers(2**32))
        return int(check_random_state(self.random_state).randint(2**31))


class MLPRegressor(RegressorMixin, _MLP):  # type: ignore[misc]
    """A dense net for one numeric target or several. Inputs and targets need no scaling.

    The options are those of `fit_table`, and what is None is chosen. After `fit`, `net_` is a
    `Net` that takes the same raw numbers, and `history_` is the run's `History`.

    >>> x = np.linspace(0, 100, 200)[:, None]
    >>> MLPRegressor(random_state=0).fit(x, x[:, 0] ** 2).score(x, x[:, 0] ** 2) > 0.99
    True
    """

    def fit(self, X: TableLike, y: ArrayLike) -> Self:
        return self._fit(self._read(X, y, reset=True))

    def partial_fit(self, X: TableLike, y: ArrayLike) -> Self:
        """One pass over these rows, at a steady rate. The scaling is that of the first fit."""
        return self._partial_fit(self._read(X, y, reset=not hasattr(self, "net_")))

    def predict(self, X: TableLike) -> Doubles:
        out = self._outputs(X)
        return out[:, 0] if out.shape[1] == 1 else out

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _read(self, X: TableLike, y: ArrayLike, *, reset: bool) -> Problem:
        x, y = validate_data(
            self, X, y, reset=reset, dtype=float, multi_output=True, y_numeric=True
        )
        y = np.asarray(y, float).reshape(len(x), -1)
        if not reset and y.shape[1] != self.net_.sizes[-1]:
            raise InputError(f"y has {y.shape[1]} columns, but had {self.net_.sizes[-1]} before.")
        targets = Targets(tuple(Target(str(i)) for i in range(y.shape[1])))
        return self._problem(x, y, targets, named=None)


class MLPClassifier(ClassifierMixin, _MLP):  # type: ignore[misc]
    """A dense net for one label a row, with the options and attributes of `MLPRegressor`.

    The outputs of `net_` are the logits of `classes_`.
    """

    def fit(self, X: TableLike, y: ArrayLike) -> Self:
        x, y = validate_data(self, X, y, dtype=float)
        return self._fit(self._classifying(x, y, labels=y))

    def partial_fit(self, X: TableLike, y: ArrayLike, classes: ArrayLike = None) -> Self:
        """One pass over these rows. The first call must list all the `classes`."""
        is_first = not hasattr(self, "net_")
        if is_first and classes is None:
            raise InputError("classes must be passed on the first call to partial_fit.")
        x, y = validate_data(self, X, y, reset=is_first, dtype=float)
        if not (is_first or classes is None or np.array_equal(np.unique(classes), self.classes_)):
            raise InputError(f"classes is {quote(classes)}, but was {quote(self.classes_)} before.")
        return self._partial_fit(self._classifying(x, y, classes if is_first else self.classes_))

    def predict(self, X: TableLike) -> NDArray[Any]:
        likeliest = self._outputs(X).argmax(1)
        return self.classes_[likeliest]

    def predict_proba(self, X: TableLike) -> NDArray[Any]:
        logits = self._outputs(X)
        head = Head.of(self.net_.layers, Targets.numbered((len(self.classes_),)))
        return head.class_probabilities(logits)

    def _classifying(self, x: Doubles, y: AnyArray, labels: ArrayLike) -> Problem:
        """The problem of telling these `labels` apart, which become `classes_`."""
        check_classification_targets(y)
        classes = unique_labels(labels)
        if len(classes) < 2:
            raise InputError("There is only one class, but a classifier needs two or more.")
        hot = y[:, None] == classes
        is_known = hot.any(1)
        if not is_known.all():
            raise InputError(
                f"y has {quote(y[is_known.argmin()])}, which is not among the classes."
            )
        self.classes_: NDArray[Any] = classes
        # Labels that a file cannot hold stay in `classes_` alone.
        storable = storable_labels(classes.tolist())
        named = Targets((Target("target", storable),)) if storable else None
        return self._problem(x, hot.astype(float), Targets.numbered((len(classes),)), named)
