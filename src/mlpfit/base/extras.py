"""Importing what only one feature needs."""

from importlib import import_module
from typing import Any


def require(module: str, *, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}. Install it with: pip install 'mlpfit[{extra}]' "
            f"(in a clone of mlpfit: pip install '.[{extra}]').",
            name=error.name,
        ) from error
