"""Which of a graph's calls its outputs need, and in what order."""

from collections.abc import Hashable, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from mlpfit.base.errors import InputError, quote

Name = TypeVar("Name", bound=Hashable)
MAX_CALLS = 100_000


def check_size(calls: int) -> None:
    if calls > MAX_CALLS:
        raise InputError(f"The graph has more than {MAX_CALLS:,} operations.")


def needed_for(output: Name, sources: Mapping[Name, Iterable[Name]]) -> list[Name]:
    """The names that `output` is computed from, each after its own sources, and then itself."""
    needed: dict[Name, Iterable[Name]] = {}
    waiting = [output]
    while waiting:
        name = waiting.pop()
        if name not in needed:
            needed[name] = sources.get(name, ())
            waiting += needed[name]
    try:
        return list(TopologicalSorter(needed).static_order())
    except CycleError as error:
        raise InputError(f"The graph goes in a circle, through {quote(error.args[1])}.") from None
