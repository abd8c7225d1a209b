import json
import os
import signal
from pathlib import Path

import pytest

import mlpfit
from helpers import python
from mlpfit import InputError
from mlpfit.base import files

NET = mlpfit.init([2, 3, 1], seed=0)
TEXT = json.dumps(NET.to_json(), indent=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    (tmp_path / "net.json").write_text(TEXT + "\n\n", encoding, newline=newline)
    assert mlpfit.load(tmp_path / "net.json") == NET


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not JSON"),
        (TEXT[:-40], "cut short.*line"),
        ("[" * 200_000, "nested"),
        (TEXT[:-1] + ', "x": ' + "[" * 300 + "]" * 300 + "}", "nested"),
        (TEXT[:-1] + ', "sizes": [1, 1]}', "twice"),
    ],
    ids=range(5),
)
def test_bad_files_are_named(tmp_path, text, message):
    (tmp_path / "net.json").write_text(text)
    with pytest.raises(InputError, match=f"net.json: .*{message}"):
        mlpfit.load(tmp_path / "net.json")


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "net.json").open("wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="limit"):
        mlpfit.load(tmp_path / "net.json")


def test_a_failed_save_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "net.json").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        NET.save(tmp_path / "net.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_killed_save_leaves_the_old_file(tmp_path):
    NET.save(tmp_path / "net.json")
    code = """
        import os, sys, mlpfit
        os.fsync = lambda descriptor: os.kill(os.getpid(), 9)
        mlpfit.init([5, 1]).save(sys.argv[1])
    """
    python(code, tmp_path / "net.json", status=-signal.SIGKILL)
    assert mlpfit.load(tmp_path / "net.json") == NET


def test_saving_keeps_links_and_permissions(tmp_path):
    (tmp_path / "real.json").touch(0o600)
    (tmp_path / "link.json").symlink_to("real.json")
    NET.save(tmp_path / "link.json")
    assert mlpfit.load(tmp_path / "real.json") == NET
    assert (tmp_path / "real.json").stat().st_mode & 0o777 == 0o600


def test_a_missing_folder_is_reported_under_the_given_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent/net\.json"):
        NET.save(tmp_path / "absent" / "net.json")


def test_a_file_that_is_replaced_as_it_is_opened_is_read_whole(tmp_path, monkeypatch):
    file, longer = tmp_path / "net.json", tmp_path / "longer.json"
    file.write_text("[1]")
    longer.write_text("[1, 2, 3]")

    def replace_and_open(path, *arguments, open=Path.open):
        longer.replace(file)
        return open(path, *arguments)

    monkeypatch.setattr(Path, "open", replace_and_open)
    assert files.read_json(file) == [1, 2, 3]
