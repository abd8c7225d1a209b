"""Users' functions as keys to compiled code."""

from collections.abc import Callable
from typing import Any


def hashable(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` itself, or a wrapper if it is an object that cannot be hashed."""
    try:
        hash(function)
    except TypeError:
        return lambda *arguments: function(*arguments)
    return function
