"""Files that a model names. They must lie in its own folder."""

from pathlib import Path

from mlpfit.formats.cursor import Cursor


def file_in(folder: Path, name: Cursor) -> Path:
    folder = folder.resolve()
    try:
        file = (folder / name.text()).resolve()
        is_file = file.is_relative_to(folder) and file.is_file()
    except (OSError, RuntimeError, ValueError):  # Too long, a loop of links, or a NUL.
        raise name.fault("which is not the name of a file") from None
    if not file.is_relative_to(folder):
        raise name.fault("which lies outside the model's folder")
    if not is_file:
        raise name.fault("but that file is missing from the model's folder")
    return file
