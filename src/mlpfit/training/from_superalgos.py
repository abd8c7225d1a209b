"""A trainer as a Superalgos Learning System describes it."""

from collections.abc import Mapping
from typing import Any

from mlpfit.base.files import about, as_path, read_json
from mlpfit.base.types import FilePath
from mlpfit.formats import superalgos
from mlpfit.formats.cursor import Cursor
from mlpfit.training.trainer import Trainer


def from_superalgos(
    tree: Mapping[str, Any] | FilePath, *, seed: int | None = None, name: str | None = None
) -> tuple[Trainer, dict[str, Any]]:
    """A trainer of a fresh net, and the options for `trainer.fit(x, y, **options)`.

    `tree` is a workspace or a Learning System, saved or running, or the path of one. `name` picks
    among a workspace's Learning Systems. The features' formulas name the net's inputs and are
    never run. Their scalers become the option `scale`, so the fitted net takes raw numbers.
    """
    if not isinstance(tree, Mapping):
        with about(file := as_path(tree)):
            return _build(read_json(file), seed, name)
    return _build(tree, seed, name)


def _build(tree: Any, seed: int | None, name: str | None) -> tuple[Trainer, dict[str, Any]]:
    setup = superalgos.read(Cursor(tree), seed=seed, name=name)
    return Trainer(setup.net, seed=seed, **setup.trainer_options), setup.fit_options
