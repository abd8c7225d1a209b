"""Opening the pickles of earlier releases, which name private modules that have since moved.

A newer pickle of a net, an estimator or a result names only public classes. Its state has the
layout of 0.1.0's, with a dict wherever that had a private record. So those records open as
mappings, and one `__setstate__` reads both.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from importlib.abc import Loader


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
    "mlpfit.base.vocabulary": {"WithArguments": "mlpfit.base.checks:WithArguments"},
    "mlpfit.encoding": {},
    "mlpfit.encoding.scaling": {
        "InputScaling": "mlpfit.net.affine:InputScaling",
        "Scaling": "mlpfit.net.affine:Scaling",
    },
    "mlpfit.formats.load": {"load": "mlpfit:load"},
    "mlpfit.net.arrays": {"Rule": _RECORD, "_is_finite": _RECORD},
    "mlpfit.net.columns": {"Target": _RECORD},
    "mlpfit.net.encoding": {"Targets": _RECORD},
    "mlpfit.net.errors": {
        "DivergedError": "mlpfit:DivergedError",
        "InputError": "mlpfit:InputError",
    },
    "mlpfit.net.scaling": {"Scaling": _RECORD},
    "mlpfit.net.vocabulary": {"WithArguments": "mlpfit.base.checks:WithArguments"},
    "mlpfit.training.fit_many": {"fit_many": "mlpfit:fit_many"},
    "mlpfit.training.fit_table": {"fit_table": "mlpfit:fit_table"},
    "mlpfit.training.from_superalgos": {"from_superalgos": "mlpfit:from_superalgos"},
    "mlpfit.training.recipe": {"Recipe": _RECORD},
    "mlpfit.training.standardizing": {"Standardizer": _RECORD},
    "mlpfit.training.sweep": {"Sweep": "mlpfit:Sweep", "Trial": _RECORD},
    "mlpfit.training.table_result": {"TableResult": "mlpfit:TableResult"},
}
"""For each such module, what now stands for each name that a pickle may ask of it."""


def old_names_of(module: str) -> Callable[[str], object]:
    """The `__getattr__` of a module in `MOVED`. It imports nothing until a name is asked for."""

    def find(name: str) -> object:
        if name not in MOVED[module]:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return resolve_name(MOVED[module][name])

    return find


class _StandIns:
    """An import hook that makes up a module of `MOVED` when a pickle asks for it."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, cast("Loader", self), is_package=True) if name in MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = old_names_of(module.__name__)


def install() -> None:
    """Make the old modules importable. Python imports `mlpfit`, which calls this, before them.

    The hook is asked last. So a real module of such a name wins, and must call `old_names_of`.
    """
    sys.meta_path.append(_StandIns())
