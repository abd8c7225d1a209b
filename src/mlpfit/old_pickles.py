"""Opening pickles of 0.1.0, which name private modules that have since moved.

Each such module is stood in for by an empty one that looks its classes up when asked.
"""

import sys
from pkgutil import resolve_name
from types import ModuleType

MOVED = {
    "mlpfit.net.arrays": {
        "Rule": "mlpfit.base.arrays:Rule",
        "_is_finite": "mlpfit.base.arrays:_is_finite",
    },
    "mlpfit.net.columns": {"Target": "mlpfit.encoding.columns:Target"},
    "mlpfit.net.encoding": {"Targets": "mlpfit.encoding.encoding:Targets"},
    "mlpfit.net.scaling": {"Scaling": "mlpfit.encoding.scaling:Scaling"},
    "mlpfit.net.vocabulary": {"WithArguments": "mlpfit.base.vocabulary:WithArguments"},
    "mlpfit.training.recipe": {"Recipe": "mlpfit.recipe.recipe:Recipe"},
    "mlpfit.training.standardizing": {"Standardizer": "mlpfit.recipe.standardizing:Standardizer"},
    "mlpfit.training.sweep": {"Sweep": "mlpfit:Sweep", "Trial": "mlpfit.sweep.result:Trial"},
    "mlpfit.training.table_result": {"TableResult": "mlpfit:TableResult"},
}


class _MovedModule(ModuleType):
    """A module of 0.1.0's, with just the names that its pickles use."""

    def __getattr__(self, name: str) -> object:
        if name not in MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return resolve_name(MOVED[self.__name__][name])


def install() -> None:
    """Make the old modules importable. Python imports `mlpfit`, and so calls this, first."""
    for name in MOVED:
        sys.modules[name] = _MovedModule(name)
