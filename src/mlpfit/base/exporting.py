"""Filing a public class or function under the name that users know it by."""

from collections.abc import Callable
from typing import TypeVar

Exported = TypeVar("Exported")


def exported_from(module: str) -> Callable[[Exported], Exported]:
    """Make pickles name the public `module`, so that the private one is free to move.

    The price is that `inspect.getsource` finds the methods of such a class, but not the class.
    """

    def rename(definition: Exported) -> Exported:
        definition.__module__ = module
        return definition

    return rename
