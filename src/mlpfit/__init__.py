"""Train dense networks with JAX, Flax and optax, and keep them as plain JSON.

The names listed here and in `mlpfit.core` are the public interface. Each loads on first use, so a
program that only predicts never imports JAX, and a command handles Ctrl-C from its start.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from mlpfit import old_pickles

__version__ = "0.3.0"

old_pickles.install()

__all__ = [
    "Dense",
    "DivergedError",
    "History",
    "Initializer",
    "InputError",
    "Model",
    "Net",
    "Status",
    "Sweep",
    "TableResult",
    "Trainer",
    "chain",
    "core",
    "evaluate",
    "fit_many",
    "fit_net",
    "fit_table",
    "from_superalgos",
    "init",
    "initializer",
    "load",
    "polyak",
]

_ON_FIRST_USE = {
    "Dense": "mlpfit.net.dense",
    "DivergedError": "mlpfit.base.errors",
    "History": "mlpfit.training.history",
    "Initializer": "mlpfit.net.initializers",
    "InputError": "mlpfit.base.errors",
    "Model": "mlpfit.core.model",
    "Net": "mlpfit.net.net",
    "Status": "mlpfit.training.history",
    "Sweep": "mlpfit.training.sweep.result",
    "TableResult": "mlpfit.tabular.fitting.table_result",
    "Trainer": "mlpfit.training.trainer",
    "chain": "mlpfit.net.init",
    "evaluate": "mlpfit.tabular.evaluate",
    "fit_many": "mlpfit.training.sweep.fit_many",
    "fit_net": "mlpfit.training.fit_net",
    "fit_table": "mlpfit.tabular.fitting.fit_table",
    "from_superalgos": "mlpfit.formats.from_superalgos",
    "init": "mlpfit.net.init",
    "initializer": "mlpfit.net.initializers",
    "load": "mlpfit.formats.load",
    "polyak": "mlpfit.net.polyak",
}

if TYPE_CHECKING:
    from mlpfit import core
    from mlpfit.base.errors import DivergedError, InputError
    from mlpfit.core.model import Model
    from mlpfit.formats.from_superalgos import from_superalgos
    from mlpfit.formats.load import load
    from mlpfit.net.dense import Dense
    from mlpfit.net.init import chain, init
    from mlpfit.net.initializers import Initializer, initializer
    from mlpfit.net.net import Net
    from mlpfit.net.polyak import polyak
    from mlpfit.tabular.evaluate import evaluate
    from mlpfit.tabular.fitting.fit_table import fit_table
    from mlpfit.tabular.fitting.table_result import TableResult
    from mlpfit.training.fit_net import fit_net
    from mlpfit.training.history import History, Status
    from mlpfit.training.sweep.fit_many import fit_many
    from mlpfit.training.sweep.result import Sweep
    from mlpfit.training.trainer import Trainer
else:

    def __getattr__(name: str) -> object:
        if name == "core":
            return import_module("mlpfit.core")
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'mlpfit' has no attribute {name!r}")
        globals()[name] = getattr(import_module(_ON_FIRST_USE[name]), name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
