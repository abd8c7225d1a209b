"""Opening pickles of 0.1.0, which name private modules that have since moved.

Newer pickles name only public classes. Their state has the same layout, with a dict wherever
0.1.0 had a private record. So those records open as mappings, and one `__setstate__` reads both.
"""

import sys
from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from types import ModuleType


class Record(Mapping[str, object]):
    """Any private record of 0.1.0's, as a mapping of the attributes that pickle gives it."""

    apply = None
    """A pickled scaling may hold a reference to its own method. Nothing calls it."""

    def __getitem__(self, name: str) -> object:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


_RECORD = f"{__name__}:Record"
MOVED = {
    "mlpfit.net.arrays": {"Rule": _RECORD, "_is_finite": _RECORD},
    "mlpfit.net.columns": {"Target": _RECORD},
    "mlpfit.net.encoding": {"Targets": _RECORD},
    "mlpfit.net.errors": {
        "DivergedError": "mlpfit:DivergedError",
        "InputError": "mlpfit:InputError",
    },
    "mlpfit.net.scaling": {"Scaling": _RECORD},
    "mlpfit.net.vocabulary": {"WithArguments": "mlpfit.base.vocabulary:WithArguments"},
    "mlpfit.training.fit_many": {"fit_many": "mlpfit:fit_many"},
    "mlpfit.training.fit_table": {"fit_table": "mlpfit:fit_table"},
    "mlpfit.training.recipe": {"Recipe": _RECORD},
    "mlpfit.training.standardizing": {"Standardizer": _RECORD},
    "mlpfit.training.sweep": {"Sweep": "mlpfit:Sweep", "Trial": _RECORD},
    "mlpfit.training.table_result": {"TableResult": "mlpfit:TableResult"},
}
"""For each module that is gone, what now stands for each name that a pickle may ask of it."""


class _MovedModule(ModuleType):
    """A stand-in for a module that is gone. It imports nothing until a name is asked for."""

    def __getattr__(self, name: str) -> object:
        if name not in MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return resolve_name(MOVED[self.__name__][name])


def install() -> None:
    """Make the old modules importable. Python imports `mlpfit`, which calls this, before them."""
    for name in MOVED:
        sys.modules[name] = _MovedModule(name)
