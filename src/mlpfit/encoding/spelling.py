"""Telling a misspelt key from one that is really different. `predict.js` has the same rules."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

from mlpfit.base.errors import InputError, quote

_MOST_ABSENT_FOR_TYPOS = 8
"""A row that lacks more names picks from a long list, as of words, where every letter counts."""
_SHORTEST_WITH_SLIP, _SHORTEST_WITH_TYPO = 3, 5
_SEPARATORS = re.compile(r"(?!^-[0-9])(?:(?<![0-9])[\s_.-]|[\s_.-](?![0-9]))")
"""All but a minus sign and those between digits, as -1 is not 1 and cell_1_11 is not cell_11_1."""
_SUBSCRIPTS = re.compile(r"[0-9]+|(?<![A-Z])(?:(?<![a-z])[a-z]|[A-Z])(?![A-Za-z])")
"""Numbers and lone letters, which tell the keys of one family apart: sensor12, pos_x, playerA."""


class Spelling:
    """A net's names, with the way to look up those that a key may have been meant for."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._by_folded: dict[str, list[str]] = {}
        for name in names:
            self._by_folded.setdefault(_folded(name), []).append(name)

    def check(self, unknown: Sequence[str], keys: Iterable[object], place: str) -> None:
        """Refuse a row of `keys`, if an `unknown` one is a near spelling of a name it lacks."""
        present = set(map(str, keys)).difference(unknown)
        lacks_few = len(self._names) - len(present) <= _MOST_ABSENT_FOR_TYPOS
        absent = [name for name in self._names if name not in present] if lacks_few else []
        for key in unknown:
            folded = _folded(key)
            near = [name for name in self._by_folded.get(folded, ()) if name not in present]
            near += [
                name
                for name in absent
                if _is_typo(folded, _folded(name)) and _subscripts(key) == _subscripts(name)
            ]
            if near:
                raise InputError(
                    f"{place} has {quote(key)}, which the net does not know, and lacks "
                    f"{quote(near[0])}. Correct the key, or give {quote(near[0])} as well."
                )


@lru_cache(maxsize=2**14)
def _folded(key: str) -> str:
    """What spellings share that differ only in letter case, spaces and separators."""
    folded = _SEPARATORS.sub("", unicodedata.normalize("NFKC", key).lower())
    return re.sub(r"[\s-]", "_", folded) if folded else key


def _subscripts(key: str) -> list[str]:
    return [subscript.lower() for subscript in _SUBSCRIPTS.findall(key)]


def _is_typo(one: str, other: str) -> bool:
    """Whether one slip of a finger turns either into the other."""
    short, long = sorted((one, other), key=len)
    i = next((i for i, letter in enumerate(short) if letter != long[i]), len(short))
    if len(short) == len(long):
        is_slip = short[i:] == long[i : i + 2][::-1] + long[i + 2 :]  # Two letters are swapped.
        # Another first letter makes another word, as in height and weight.
        is_one_off = i > 0 and short[i + 1 :] == long[i + 1 :]
    else:
        is_one_off = short[i:] == long[i + 1 :]
        is_slip = is_one_off and i > 0 and long[i] == long[i - 1]  # A letter is doubled.
    return (is_slip and len(short) >= _SHORTEST_WITH_SLIP) or (
        is_one_off and len(long) >= _SHORTEST_WITH_TYPO
    )
