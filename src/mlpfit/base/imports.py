"""Imports: the name that a public definition is found under, and packages that may be absent."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar


def require(module: str, *, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}. Install it with: pip install 'mlpfit[{extra}]' "
            f"(in a clone of mlpfit: pip install '.[{extra}]').",
            name=error.name,
        ) from error


def require_library(module: str, who: str) -> None:
    """For a library that no extra installs, as each user needs a build of their own."""
    if find_spec(module) is None:
        raise ModuleNotFoundError(
            f"{who} needs {module}. Install it with: pip install {module}", name=module
        )


Exported = TypeVar("Exported")


def exported_from(module: str) -> Callable[[Exported], Exported]:
    """Make pickles name the public `module`, so that the private one is free to move.

    The price is that `inspect.getsource` finds the methods of such a class, but not the class.
    """

    def rename(definition: Exported) -> Exported:
        definition.__module__ = module
        return definition

    return rename
