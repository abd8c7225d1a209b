"""A trainer as a Superalgos Learning System describes it."""

from collections.abc import Mapping
from typing import Any

from mlpfit.base.exporting import exported_from
from mlpfit.base.files import about, as_path, read_json
from mlpfit.base.types import FilePath, Json
from mlpfit.formats import superalgos
from mlpfit.formats.cursor import Cursor
from mlpfit.net.net import Net
from mlpfit.training.trainer import Trainer


@exported_from("mlpfit")
def from_superalgos(
    tree: Mapping[str, Any] | FilePath, *, seed: int | None = None, name: str | None = None
) -> tuple[Trainer[Net], dict[str, Any]]:
    """Build the net and the trainer that a Superalgos tree describes.

    The features' formulas name the net's inputs, and are never run. Their scalers become the option
    `scale`, so the fitted net takes raw numbers.

    Args:
        tree: A workspace or a Learning System, saved or running, or the path of one.
        seed: Decides the starting weights and the shuffling. None draws a fresh one.
        name: The Learning System to use, if a workspace has several.

    Returns:
        A trainer of a fresh net, and the options for `trainer.fit(x, y, **options)`.
    """
    if isinstance(tree, Mapping):
        return _build(tree, seed, name)
    file = as_path(tree)
    with about(file):
        return _build(read_json(file), seed, name)


def _build(tree: Json, seed: int | None, name: str | None) -> tuple[Trainer[Net], dict[str, Any]]:
    setup = superalgos.read_tree(Cursor(tree), seed=seed, name=name)
    trainer = Trainer(
        setup.net,
        optimizer=setup.optimizer,
        lr=setup.lr,
        loss=setup.loss,
        metrics=setup.metrics,
        seed=seed,
    )
    options: dict[str, Any] = {
        "epochs": setup.epochs,
        "batch_size": setup.batch_size,
        "shuffle": setup.shuffle,
        "log": setup.log,
    }
    if setup.scale:
        options["scale"] = setup.scale
    return trainer, options
