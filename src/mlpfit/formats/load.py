"""Opening a file as a net."""

from mlpfit.net.errors import InputError, printable
from mlpfit.net.files import FilePath, as_path, read_json
from mlpfit.net.net import Net


def load(path: FilePath) -> Net:
    """Read an MlpJson file.

    A file that cannot be opened raises the usual `OSError`, and one that is not a valid net
    raises `InputError`.
    """
    file = as_path(path)
    try:
        return Net.from_json(read_json(file))
    except InputError as error:
        raise InputError(f"{printable(str(file))}: {error}") from None
