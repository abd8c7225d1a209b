"""Telling when two cells are the same label. `cells.js` has the same rules."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from mlpfit.base.checks import as_int_if_whole
from mlpfit.base.types import Label
from mlpfit.tabular.reading import numerals

UNKNOWN = -2
"""The place of a value that is none of the labels."""
TRUTH_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_LETTERS = re.compile(r"[^\W\d_]+")
_SHORTEST_WORD = 3
"""Shorter text is taken for a code."""
_HASH_DIGITS = 16


def label_key(label: object) -> str:
    """What two labels share if they are the same. Case counts in codes, such as Aa, AA and hId."""
    text = unicodedata.normalize("NFC", str(as_int_if_whole(label)))
    text = " ".join(text.split())
    is_words = len(text) >= _SHORTEST_WORD and all(map(_is_cased_as_word, _LETTERS.findall(text)))
    if is_words or text.lower() in TRUTH_WORDS:
        return text.lower()
    return text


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


def _is_cased_as_word(letters: str) -> bool:
    """True of paris, Paris and PARIS."""
    return letters.isupper() or letters[1:] == letters[1:].lower()
