"""Opening a file as a net, whichever format it has."""

from pathlib import Path

from mlpfit.base.errors import InputError
from mlpfit.base.files import about, as_path, read_json
from mlpfit.base.types import FilePath
from mlpfit.formats import brainjs, superalgos
from mlpfit.formats.cursor import Cursor
from mlpfit.formats.tfjs import reading as tfjs
from mlpfit.net import mlpjson
from mlpfit.net.net import Net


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
        file = _model_in(file) if file.is_dir() else file
        content = read_json(file)
        if isinstance(content, dict) and not mlpjson.is_mlpjson(content):
            data = Cursor(content)
            if tfjs.is_tfjs(data):
                return tfjs.read(data, file.parent)
            if superalgos.is_superalgos(data):
                return superalgos.read(data, seed=seed)
            if brainjs.is_brainjs(data):
                return brainjs.read(data)
        return Net.from_json(content)


def _model_in(folder: Path) -> Path:
    if not (file := folder / "model.json").is_file():
        raise InputError("This is a folder, but has no model.json of TensorFlow.js's.")
    return file
