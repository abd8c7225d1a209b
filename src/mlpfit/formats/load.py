"""Opening a file as a net, whichever format it has."""

from pathlib import Path

from mlpfit.base.exporting import exported_from
from mlpfit.base.files import about, as_path, read_json
from mlpfit.base.types import FilePath
from mlpfit.formats import kinds, superalgos
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.document import Document
from mlpfit.formats.registry import FORMATS, BinaryReader, JsonReader
from mlpfit.formats.tfjs.folder import MODEL
from mlpfit.net.net import Net


@exported_from("mlpfit")
def load(path: FilePath) -> Net:
    """Read a net from MlpJson, ONNX, a `.keras` file, a checkpoint, brain.js or TensorFlow.js.

    The format is told from the content, and no pickle is ever read. A Superalgos tree is read too.
    It has no weights, so they are drawn with seed 0.

    Args:
        path: The file. For TensorFlow.js, this is `model.json` or its folder.

    Raises:
        InputError: The file does not hold a net that can be read.
        OSError: The file cannot be opened.
    """
    found = load_start(path, seed=0)
    return found if isinstance(found, Net) else found.net


def load_start(path: FilePath, *, seed: int | None) -> Net | superalgos.Setup:
    """A net, or all that a Superalgos tree says."""
    file = as_path(path)
    with about(file):
        if file.is_dir():
            file = _model_in(file)
        if file.is_file():  # A pipe can be read only once, so it must hold JSON.
            start = kinds.Start.of(file)
            for format in FORMATS:
                if isinstance(format.reader, BinaryReader) and format.reader.recognizes(start):
                    return format.reader.read(file)
            kinds.refuse_if_known(start)
        return _from_json(file, seed)


def _from_json(file: Path, seed: int | None) -> Net | superalgos.Setup:
    content = read_json(file)
    if isinstance(content, dict):
        document = Document(Cursor(content), file, seed)
        for format in FORMATS:
            if isinstance(format.reader, JsonReader) and format.reader.recognizes(document.data):
                return format.reader.read(document)
    kinds.refuse_if_known_json(content)
    return Net.from_json(content)  # It says what the file lacks.


def _model_in(folder: Path) -> Path:
    file = folder / MODEL
    if not file.is_file():
        raise kinds.refusal_of_folder(folder)
    return file
