"""Train dense networks with JAX, Flax and optax, and keep them as plain JSON.

The names listed here and in `mlpfit.core` are the public interface. Each loads on first use, so a
program that only predicts never imports JAX, and a command handles Ctrl-C from its start.
"""

from typing import TYPE_CHECKING

import lazy_loader

from mlpfit import old_pickles

__version__ = "0.3.0"

old_pickles.install()

# The names stand twice, as type checkers, editors and bundlers read only plain imports.
if TYPE_CHECKING:
    from mlpfit import core as core
    from mlpfit.base.errors import DivergedError as DivergedError
    from mlpfit.base.errors import InputError as InputError
    from mlpfit.core.model import Model as Model
    from mlpfit.formats.files import load as load
    from mlpfit.formats.superalgos import from_superalgos as from_superalgos
    from mlpfit.net.dense import Dense as Dense
    from mlpfit.net.init import chain as chain
    from mlpfit.net.init import init as init
    from mlpfit.net.initializers import Initializer as Initializer
    from mlpfit.net.initializers import initializer as initializer
    from mlpfit.net.net import Net as Net
    from mlpfit.net.polyak import polyak as polyak
    from mlpfit.tabular.fitting.fit_table import fit_table as fit_table
    from mlpfit.tabular.fitting.result import TableResult as TableResult
    from mlpfit.tabular.scores import evaluate as evaluate
    from mlpfit.training.fit_net import fit_net as fit_net
    from mlpfit.training.history import History as History
    from mlpfit.training.history import Status as Status
    from mlpfit.training.sweep.fit_many import fit_many as fit_many
    from mlpfit.training.sweep.result import Sweep as Sweep
    from mlpfit.training.trainer import Trainer as Trainer
else:
    __getattr__, _, __all__ = lazy_loader.attach(
        __name__,
        submodules=["core"],
        submod_attrs={
            "base.errors": ["DivergedError", "InputError"],
            "core.model": ["Model"],
            "formats.files": ["load"],
            "formats.superalgos": ["from_superalgos"],
            "net.dense": ["Dense"],
            "net.init": ["chain", "init"],
            "net.initializers": ["Initializer", "initializer"],
            "net.net": ["Net"],
            "net.polyak": ["polyak"],
            "tabular.fitting.fit_table": ["fit_table"],
            "tabular.fitting.result": ["TableResult"],
            "tabular.scores": ["evaluate"],
            "training.fit_net": ["fit_net"],
            "training.history": ["History", "Status"],
            "training.sweep.fit_many": ["fit_many"],
            "training.sweep.result": ["Sweep"],
            "training.trainer": ["Trainer"],
        },
    )

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
