"""Filing a public class under the name that users know it by."""

from collections.abc import Callable
from typing import TypeVar

Exported = TypeVar("Exported")


def exported_from(module: str) -> Callable[[Exported], Exported]:
    """Make pickles name the public `module`, so that the private one is free to move."""

    def rename(definition: Exported) -> Exported:
        definition.__module__ = module
        return definition

    return rename
