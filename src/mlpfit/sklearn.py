"""scikit-learn estimators that scale, train and choose as `mlpfit.fit_table` does."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mlpfit.base.checks import optional, whole
from mlpfit.base.errors import InputError, quote
from mlpfit.base.extras import require
from mlpfit.base.types import Doubles
from mlpfit.encoding import stored as encoding_json
from mlpfit.encoding.columns import Column, Target
from mlpfit.encoding.encoding import Columns, Targets
from mlpfit.net.activations import softmax
from mlpfit.net.dense import Dense
from mlpfit.net.net import Net
from mlpfit.recipe import recipe
from mlpfit.recipe.recipe import Recipe
from mlpfit.training.trainer import Trainer

require("sklearn", extra="sklearn")
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import check_random_state  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets, unique_labels  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["MLPClassifier", "MLPRegressor"]


class _MLP(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int | Dense] = recipe.HIDDEN,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        optimizer: Any = None,
        validation_split: float | None = None,
        patience: int | None = None,
        random_state: Any = None,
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
        # A trainer does not pickle. `partial_fit` goes on from `_plan`, with a fresh optimizer.
        return {key: v for key, v in super().__getstate__().items() if key != "_stream"}

    def _fit(self, x: Doubles, y: Doubles, heads: tuple[int, ...]) -> Self:
        if hasattr(self, "_stream"):
            del self._stream
        seed = self._seed()
        training, held_out = recipe.split(y, heads, self.validation_split, seed)
        plan = recipe.fresh(x, y, heads, training, self.hidden_layer_sizes, seed)
        fit = {key: getattr(self, key) for key in ("epochs", "batch_size", "patience")}
        trainer = plan.train(training, held_out, fit | {"progress": False}, self._options(seed))
        return self._keep(plan, trainer)

    def _partial_fit(self, x: Doubles, y: Doubles, heads: tuple[int, ...]) -> Self:
        rows = np.arange(len(x))
        batch_size = optional(whole)(self.batch_size, "batch_size") or recipe.batch_size_for(len(x))
        if hasattr(self, "net_"):
            plan = self._plan
        else:
            plan = recipe.fresh(x, y, heads, rows, self.hidden_layer_sizes, self._seed())
        plan = replace(plan, standardizer=plan.standardizer.open_ended())
        settings = self.optimizer, self.lr
        if not hasattr(self, "_stream") or self._stream[0] != settings:
            trainer = plan.trainer(self._options(self._seed()), batch_size, steps=None)
            self._stream: tuple[Any, Trainer] = settings, trainer
        trainer = self._stream[1]
        data = plan.standardizer.data(x, y, rows)
        trainer.fit(*data, epochs=1, batch_size=batch_size, progress=False)
        return self._keep(plan, trainer)

    def _keep(self, plan: Recipe, trainer: Trainer) -> Self:
        self._plan: Recipe = replace(plan, net=trainer.net, x=np.empty(0), y=np.empty(0))
        net = plan.standardizer.raw(trainer.net)
        names, classes = getattr(self, "feature_names_in_", None), getattr(self, "classes_", None)
        encoding = replace(
            net._encoding, inputs=None if names is None else Columns(tuple(map(Column, names)))
        )
        if classes is not None:
            with suppress(InputError):  # Labels that a file cannot hold stay in `classes_` alone.
                labels = encoding_json.labels(classes.tolist(), "classes")
                encoding = replace(encoding, outputs=Targets((Target("target", labels),)))
        self.net_: Net = net._encoded(encoding)
        self.history_ = trainer.history
        return self

    def _outputs(self, X: Any) -> Any:
        """In float64, where a row's answer does not depend on the rows beside it."""
        check_is_fitted(self)
        x, scaling = validate_data(self, X, reset=False, dtype=float), self.net_._encoding.scaling
        blocks = np.array_split(scaling.apply(x) if scaling else x, len(x) // 4096 + 1)
        return np.concatenate([self.net_._forward(block) for block in blocks])

    def _options(self, seed: int) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "lr": self.lr, "seed": seed}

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

    def fit(self, X: Any, y: Any) -> Self:
        return self._fit(*self._arrays(X, y, reset=True), ())

    def partial_fit(self, X: Any, y: Any) -> Self:
        """One pass over these rows, at a steady rate. The scaling is that of the first fit."""
        return self._partial_fit(*self._arrays(X, y, reset=not hasattr(self, "net_")), ())

    def predict(self, X: Any) -> Doubles:
        out = self._outputs(X)
        return out[:, 0] if out.shape[1] == 1 else out

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _arrays(self, X: Any, y: Any, *, reset: bool) -> tuple[Doubles, Doubles]:
        x, y = validate_data(
            self, X, y, reset=reset, dtype=float, multi_output=True, y_numeric=True
        )
        y = np.asarray(y, float).reshape(len(x), -1)
        if not reset and y.shape[1] != self.net_.sizes[-1]:
            raise InputError(f"y has {y.shape[1]} columns, but had {self.net_.sizes[-1]} before.")
        return x, y


class MLPClassifier(ClassifierMixin, _MLP):  # type: ignore[misc]
    """A dense net for one label a row, with the options and attributes of `MLPRegressor`.

    The outputs of `net_` are the logits of `classes_`.
    """

    def fit(self, X: Any, y: Any) -> Self:
        x, y = validate_data(self, X, y, dtype=float)
        return self._fit(x, *self._one_hot(y, y))

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """One pass over these rows. The first call must list all the `classes`."""
        is_first = not hasattr(self, "net_")
        if is_first and classes is None:
            raise InputError("classes must be passed on the first call to partial_fit.")
        x, y = validate_data(self, X, y, reset=is_first, dtype=float)
        if not (is_first or classes is None or np.array_equal(np.unique(classes), self.classes_)):
            raise InputError(f"classes is {quote(classes)}, but was {quote(self.classes_)} before.")
        return self._partial_fit(x, *self._one_hot(y, classes if is_first else self.classes_))

    def predict(self, X: Any) -> NDArray[Any]:
        likeliest = self._outputs(X).argmax(1)
        return self.classes_[likeliest]

    def predict_proba(self, X: Any) -> NDArray[Any]:
        return softmax(self._outputs(X))

    def _one_hot(self, y: Any, labels: Any) -> tuple[Doubles, tuple[int, ...]]:
        check_classification_targets(y)
        if len(classes := unique_labels(labels)) < 2:
            raise InputError("There is only one class, but a classifier needs two or more.")
        hot = y[:, None] == classes
        if not (known := hot.any(1)).all():
            raise InputError(f"y has {quote(y[known.argmin()])}, which is not among the classes.")
        self.classes_: NDArray[Any] = classes
        return hot.astype(float), (len(classes),)
