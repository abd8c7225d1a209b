"""What the reader of a JSON format is given."""

from dataclasses import dataclass
from pathlib import Path

from mlpfit.formats.cursor import Cursor


@dataclass(frozen=True)
class Document:
    """A JSON file that has been parsed."""

    data: Cursor
    file: Path
    """Any more of the net lies beside it."""
    seed: int | None
    """For drawing the weights, if the format holds none."""
