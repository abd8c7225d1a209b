"""What a format's reader is given."""

from dataclasses import dataclass
from pathlib import Path

from mlpfit.formats.cursor import Cursor


@dataclass(frozen=True)
class Document:
    """A JSON file that has been parsed."""

    data: Cursor
    folder: Path
    """Where the file lies, and any more of the net."""
    seed: int | None
    """For drawing the weights, if the format holds none."""
