"""Telling when two cells are the same label. `cells.js` has the same rules."""

import hashlib
from collections import Counter
from collections.abc import Sequence

from mlpfit.base.types import Label
from mlpfit.net.names import label_key
from mlpfit.tabular.reading import numerals

UNKNOWN = -2
"""The place of a value that is none of the labels."""
_HASH_DIGITS = 16


class Labels:
    """Some labels or their `hashes`, with the ways to look one up.

    A net keeps this, as there may be thousands.
    """

    def __init__(self, labels: Sequence[Label], *, are_hashed: bool = False) -> None:
        self._labels, self._are_hashed = labels, are_hashed
        keys = map(str if are_hashed else label_key, labels)
        self._by_key = {key: place for place, key in enumerate(keys)}
        self._by_number: dict[str, dict[str | None, int]] = {}

    def place(self, value: object, decimal: str = ".") -> int:
        """Or `UNKNOWN`. A number matches in any spelling, as one reader makes 7 of 007."""
        key = label_key(value)
        place = self._by_key.get(_hash(key) if self._are_hashed else key)
        if place is not None:
            return place
        number = numerals.number_key(value, decimal)
        if number is None:
            return UNKNOWN
        if self._are_hashed:
            return self._by_key.get(_hash(number), UNKNOWN)
        if decimal not in self._by_number:
            keys = (numerals.number_key(label, decimal) for label in self._labels)
            self._by_number[decimal] = {key: place for place, key in enumerate(keys)}
        return self._by_number[decimal].get(number, UNKNOWN)


def hashes(labels: Sequence[Label]) -> list[str]:
    """What recognises each of these labels, and cannot be read back.

    007 is hashed as 7, so that both find it, unless another label is that number too.
    """
    numbers = [
        numerals.number_key(label, ".") if not isinstance(label, str) or label.isdecimal() else None
        for label in labels
    ]
    uses = Counter(numbers)
    return [
        _hash(number if number and uses[number] == 1 else label_key(label))
        for label, number in zip(labels, numbers, strict=True)
    ]


def storable(label: Label) -> Label:
    """A long whole number as text, as JavaScript would round it."""
    is_long = isinstance(label, int) and abs(label) >= numerals.EXACT_INTEGERS
    return str(label) if is_long else label


def _hash(key: str) -> str:
    # Without the prefix, the hashed addresses that advertisers trade would match. It is the same
    # for every net, so that two nets can match their inputs by name.
    content = f"mlpfit level {key}".encode(errors="replace")
    return hashlib.sha256(content).hexdigest()[:_HASH_DIGITS]
