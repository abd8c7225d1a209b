"""Walking through another tool's JSON, with errors that say where it is not as expected."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Any

from mlpfit.base.arrays import as_floats
from mlpfit.base.checks import Check, as_int_if_whole, text
from mlpfit.base.errors import InputError, printable, quote
from mlpfit.base.types import Floats, Json


@dataclass(frozen=True)
class Cursor:
    """A value in a JSON document, and its place. A key whose value is null counts as absent."""

    value: Json
    place: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", as_int_if_whole(self.value))

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> "Cursor":
        found = self.get(key)
        if not found:
            raise InputError(f"{self.place or 'The file'} needs {quote(key)}, but has none.")
        return found

    def get(self, key: str, default: Json = None) -> "Cursor":
        """An absent value has only absent keys, so calls can be chained."""
        value = self._as(Mapping, "an object", {}).get(key)
        place = f"{self.place}.{printable(key[:60])}".lstrip(".")
        return Cursor(default if value is None else value, place)

    def entries(self) -> dict[str, "Cursor"]:
        return {str(key): self.get(str(key)) for key in self._as(Mapping, "an object", {})}

    def items(self) -> list["Cursor"]:
        values = self._as(list | tuple, "a list", [])
        return [Cursor(value, f"{self.place}[{i}]") for i, value in enumerate(values)]

    def read(self, check: Check) -> Any:
        return check(self.value, self.place)

    def text(self) -> str:
        return text(self.value, self.place)

    def floats(self, *shape: int) -> Floats:
        numbers = as_floats(self.value, self.place)
        if numbers.shape != shape:
            raise InputError(f"{self.place} has shape {numbers.shape}, but must have {shape}.")
        return numbers

    def file_in(self, folder: Path) -> Path:
        """The file that this value names, which must lie in the model's own folder."""
        folder = folder.resolve()
        try:
            file = (folder / self.text()).resolve()
            is_file = file.is_relative_to(folder) and file.is_file()
        except (OSError, RuntimeError, ValueError):  # Too long, a loop of links, or a NUL.
            raise self.fault("which is not the name of a file") from None
        if not file.is_relative_to(folder):
            raise self.fault("which lies outside the model's folder")
        if not is_file:
            raise self.fault("but that file is missing from the model's folder")
        return file

    def called(self, place: str) -> "Cursor":
        return Cursor(self.value, place)

    def fault(self, problem: str) -> InputError:
        return InputError(f"{self.place or 'The file'} is {quote(self.value)}, {problem}.")

    def _as(self, kind: type | UnionType, wanted: str, if_absent: Json) -> Json:
        if self and not isinstance(self.value, kind):
            raise self.fault(f"but must be {wanted}")
        return self.value if self else if_absent
