"""Numbers as people and spreadsheets write them: 1,234.5 and 1.234,5 and $12 and 7% and (3)."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple


class Numeral(NamedTuple):
    value: float
    unit: str
    """A currency sign, "%" or nothing."""


_CURRENCY = "[A-Z]{0,2}[$¢-¥฿₠-₿]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD"


def _grammar(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{group} '’]\d{{2,3}})*[{group} '’]\d{{3}}|\d+"  # noqa: RUF001
    digits = rf"(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"
    return re.compile(rf"([-+(]?) ?({_CURRENCY}|) ?([-+(]?)({digits}) ?({_CURRENCY}|%|)([-)]?)")


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}
_BARE = {
    mark: re.compile(rf"-?\d+(?:[{mark}]\d+)?(?:[eE][-+]?\d+)?|[-+]?inf(?:inity)?", re.IGNORECASE)
    for mark in ".,"
}
_SIGNS = {"": 1, "+": 1, "-": -1, "()": -1}
_WITH_UNIT = re.compile(r"[<>~≈]? ?[-+]?\d[\d.,]{0,30} ?[^\d\s][^\d]{0,11}\d?|[<>~≈] ?\d[\d.,]*")
_MAX_LENGTH = 400


def parse(text: str, decimal: str) -> Numeral | None:
    if _BARE[decimal].fullmatch(text):
        return Numeral(float(text.replace(",", ".")), "")
    if len(text) > _MAX_LENGTH:
        return None
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    if not (match := _GRAMMARS[decimal].fullmatch(text)):
        return None
    before, prefix, between, digits, suffix, after = match.groups()
    if (sign := _SIGNS.get(before + between + after)) is None or (prefix and suffix):
        return None
    digits = re.sub(rf"[^\deE+\-{decimal}]", "", digits).replace(",", ".")
    # A spreadsheet shows 0.07 as 7%. Moving the point in the text keeps the very same float.
    is_percent = suffix == "%" and "e" not in digits.lower()
    value = float(digits + "e-2") if is_percent else float(digits) / (100 if suffix == "%" else 1)
    return Numeral(sign * value, prefix or suffix)


def decimal_marks(texts: Iterable[str], enough: int = 50) -> list[str]:
    """The mark of each text that is a number under only one of the two, up to `enough` of them."""
    found = []
    for text in texts:
        if "." in text or "," in text:
            marks = [mark for mark in ".," if parse(text, mark)]
            found += marks if len(marks) == 1 else []
            if len(found) >= enough:
                break
    return found


def is_ambiguous(text: str) -> bool:
    """Whether the two marks give two different numbers, as they do for 1,234."""
    return ("." in text or "," in text) and all(parse(text, mark) for mark in ".,")


def has_unit(text: str) -> bool:
    """Whether this is a number with a word or a sign beside it, such as 5 kg or <0.1."""
    return _WITH_UNIT.fullmatch(text) is not None
