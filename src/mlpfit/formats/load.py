"""Opening a file as a net, whichever format it has."""

from pathlib import Path

from mlpfit.base.errors import InputError
from mlpfit.base.exporting import exported_from
from mlpfit.base.files import about, as_path, read_json
from mlpfit.base.types import FilePath
from mlpfit.formats import superalgos
from mlpfit.formats.cursor import Cursor, Document
from mlpfit.formats.registry import FORMATS
from mlpfit.formats.tfjs.folder import MODEL
from mlpfit.net.net import Net


@exported_from("mlpfit")
def load(path: FilePath) -> Net:
    """Read MlpJson, a brain.js network, or a TensorFlow.js `model.json` or its folder.

    The content tells which. A Superalgos tree has no weights, so it gives a net drawn with seed 0.
    A file that cannot be opened raises the usual `OSError`, and one that is not a valid net
    raises `InputError`.
    """
    found = load_start(path, seed=0)
    return found if isinstance(found, Net) else found.net


def load_start(path: FilePath, *, seed: int | None) -> Net | superalgos.Setup:
    """A net, or all that a Superalgos tree says."""
    file = as_path(path)
    with about(file):
        if file.is_dir():
            file = _model_in(file)
        content = read_json(file)
        if isinstance(content, dict):
            document = Document(Cursor(content), file, seed)
            for format in FORMATS:
                if format.reader and format.reader.recognizes(document.data):
                    return format.reader.read(document)
        return Net.from_json(content)  # It says what the file lacks.


def _model_in(folder: Path) -> Path:
    file = folder / MODEL
    if not file.is_file():
        raise InputError("This is a folder, but has no model.json of TensorFlow.js's.")
    return file
