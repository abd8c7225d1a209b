import errno
import os
import stat
import tempfile
from pathlib import Path

import pytest

import mlpfit

NET = mlpfit.init([2, 3, 1], seed=0)


def save_checkpoint(path):
    mlpfit.Trainer(NET, seed=0).save(path)


SAVES = {
    "mlpjson": NET.save,
    "plain": lambda path: NET.save(path, plain=True),
    "brainjs": lambda path: mlpfit.init([2, mlpfit.Dense(1, "tanh")], seed=0).save(
        path, format="brainjs"
    ),
    "onnx": lambda path: NET.save(path, format="onnx"),
    "js": lambda path: NET.save(path, format="js"),
    "checkpoint": save_checkpoint,
}


@pytest.fixture(params=SAVES)
def save(request):
    return SAVES[request.param]


@pytest.mark.parametrize("name", ["pipe", "link"])
def test_a_pipe_gets_what_a_file_would_and_stays_a_pipe(tmp_path, save, name):
    save(tmp_path / "file")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        save(tmp_path / name)
        assert reader.read() == (tmp_path / "file").read_bytes()
    assert stat.S_ISFIFO((tmp_path / name).stat().st_mode)
    assert sorted(os.listdir(tmp_path)) == ["file", "link", "pipe"]


def test_a_terminal_is_written_to():
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as reader, open(terminal, "wb"):
        NET.save(os.ttyname(terminal))
        assert reader.read(10) == b'{"sizes":['


def test_a_file_that_is_open_for_appending_keeps_what_it_has(tmp_path):
    NET.save(tmp_path / "net.json")
    with (tmp_path / "log").open("ab", buffering=0) as log:
        (tmp_path / "stdout").symlink_to(f"/dev/fd/{log.fileno()}")
        log.write(b"before\n")
        NET.save(tmp_path / "stdout")
        log.write(b"after\n")
    assert (tmp_path / "log").read_text() == f"before\n{(tmp_path / 'net.json').read_text()}after\n"


def test_a_read_only_file_is_refused(tmp_path, save):
    (tmp_path / "file").write_text("old")
    (tmp_path / "file").chmod(0o444)
    (tmp_path / "link").symlink_to("file")
    with pytest.raises(PermissionError) as caught:
        save(tmp_path / "link")
    assert caught.value.filename == str(tmp_path / "link")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old", "old"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
def test_another_users_file_is_refused_in_a_folder_that_is_open_to_all():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        path = Path(folder, "net.json")
        NET.save(path)
        path.chmod(0o644)
        other = mlpfit.init([2, 1])
        os.seteuid(65534)
        try:
            with pytest.raises(PermissionError):
                other.save(path)
        finally:
            os.seteuid(0)
        assert mlpfit.load(path) == NET


@pytest.mark.parametrize(
    ("name", "number"),
    [
        ("n" * 300, errno.ENAMETOOLONG),
        ("folder", errno.EISDIR),
        ("loop", errno.ELOOP),
        ("file/net.json", errno.ENOTDIR),
    ],
    ids=["long", "folder", "loop", "in a file"],
)
def test_a_bad_path_gives_the_systems_error_under_its_own_name(tmp_path, name, number):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match=os.strerror(number)) as caught:
        NET.save(tmp_path / name)
    assert caught.value.filename == str(tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["file", "folder", "loop"]


@pytest.mark.parametrize("format", ["mlpjson", "tfjs"])
@pytest.mark.parametrize("name", ["n" * 255, "\N{BRAIN}" * 63], ids=["ascii", "wide"])
def test_the_longest_name_can_be_saved_to(tmp_path, name, format):
    NET.save(tmp_path / name, format=format)
    assert mlpfit.load(tmp_path / name) == NET
