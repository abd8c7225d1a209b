"""One call from a net to a fitted net."""

from collections.abc import Mapping
from typing import assert_type, overload

from mlpfit.base.checks import non_negative
from mlpfit.base.imports import exported_from
from mlpfit.base.types import DataLike, Json, MlpJson
from mlpfit.net.net import Net
from mlpfit.training import interrupts
from mlpfit.training.trainer import Trainer


@overload
def fit_net(
    net: Net,
    xs: DataLike,
    ys: DataLike,
    *,
    lr: float,
    epochs: int,
    batch_size: int = ...,
    shuffle: bool = ...,
    seed: int | None = ...,
) -> Net: ...
@overload
def fit_net(
    net: MlpJson,
    xs: DataLike,
    ys: DataLike,
    *,
    lr: float,
    epochs: int,
    batch_size: int = ...,
    shuffle: bool = ...,
    seed: int | None = ...,
) -> dict[str, Json]: ...
@exported_from("mlpfit")
def fit_net(
    net: Net | MlpJson,
    xs: DataLike,
    ys: DataLike,
    *,
    lr: float,
    epochs: int,
    batch_size: int = 256,
    shuffle: bool = True,
    seed: int | None = None,
) -> Net | dict[str, Json]:
    """Fit a net with a fresh Adam and mean squared error, and return the result.

    The arguments are left untouched, and nothing is printed. A refit compiles nothing. `epochs`,
    `batch_size` and `shuffle` are as in `Trainer.fit`. Whatever it raises, Ctrl-C included, has the
    attribute `partial`: the `Net` after the updates that were made, or None.

    Args:
        net: The net to start from, as MlpJson or as a `Net`.
        xs: The inputs, `(rows, in)`.
        ys: The targets, `(rows, out)`, or `(rows,)` for one output.
        lr: Adam's learning rate.
        seed: Decides shuffling and dropout. None draws a fresh one.

    Returns:
        MlpJson if it was given MlpJson, and a `Net` if it was given a `Net`.

    Examples:
        >>> import mlpfit
        >>> line = {"sizes": [1, 1], "layers": [{"w": [0], "b": [0]}]}
        >>> fitted = mlpfit.fit_net(line, [[0], [1], [2]], [1, 3, 5], lr=0.1, epochs=500)
        >>> [round(fitted["layers"][0][key][0], 2) for key in "wb"]
        [2.0, 1.0]
    """
    trainer = None
    with interrupts.carrying(lambda: trainer.net if trainer and trainer.updates else None):
        trainer = Trainer(net, lr=lr if callable(lr) else non_negative(lr, "lr"), seed=seed)
        trainer.fit(xs, ys, epochs=epochs, batch_size=batch_size, shuffle=shuffle, progress=False)
    fitted = assert_type(trainer.net, Net)  # mypy holds `Trainer` to what editors complete.
    return fitted.to_json() if isinstance(net, Mapping) else fitted
