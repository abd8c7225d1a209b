"""A TensorFlow.js model is two files, which must belong together whatever happens to a save."""

import errno
import itertools
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import mlpfit
from helpers import python, random_net
from mlpfit import Dense

FILES = ["model.json", "weights.bin"]
OLD = random_net([3, 2], seed=0)
NEW = {
    "weights": random_net([3, 2], seed=1),
    "activation": random_net([3, Dense(2, "tanh")], seed=2),  # A mixture with OLD would load.
    "sizes": random_net([3, 4, 2], seed=3),
}
each_change = pytest.mark.parametrize("new", NEW.values(), ids=NEW)


@pytest.fixture
def folder(tmp_path):
    OLD.save(tmp_path / "model", format="tfjs")
    return tmp_path / "model"


def before_each(patch, names, action):
    """Run `action` whenever one of these functions of `os` is about to."""

    def preceded(function):
        def call(*arguments, **options):
            action()
            return function(*arguments, **options)

        return call

    for name in names:
        patch.setattr(os, name, preceded(getattr(os, name)))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@each_change
@pytest.mark.parametrize("is_there", [True, False])
def test_at_every_moment_the_folder_is_whole_and_the_next_save_tidies_it(
    tmp_path, monkeypatch, new, is_there
):
    place, moments = tmp_path / "place", []
    place.mkdir()
    if is_there:
        OLD.save(place / "model", format="tfjs")

    def copy_as_a_kill_would_leave_it():
        moments.append(shutil.copytree(place, tmp_path / str(len(moments))))

    with monkeypatch.context() as patch:
        before_each(patch, ["fsync", "replace", "unlink"], copy_as_a_kill_would_leave_it)
        new.save(place / "model", format="tfjs")
    assert len(moments) > 2
    assert mlpfit.load(place / "model") == new
    assert sorted(os.listdir(place / "model")) == FILES
    for moment in moments:
        if is_there or (moment / "model").exists():
            assert mlpfit.load(moment / "model") in (OLD, new)
        new.save(moment / "model", format="tfjs")
        assert mlpfit.load(moment / "model") == new
        assert sorted(path.name for path in moment.rglob("*")) == ["model", *FILES]


@each_change
@pytest.mark.parametrize("is_there", [True, False])
@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()], ids=repr
)
def test_a_save_that_fails_at_any_step_changes_nothing(tmp_path, monkeypatch, new, is_there, error):
    if is_there:
        OLD.save(tmp_path / "model", format="tfjs")
    before = contents(tmp_path)

    def is_saved_despite_a_failure_at(step):
        calls = itertools.count()

        def fail():
            if next(calls) == step:
                raise error

        with monkeypatch.context() as patch:
            before_each(patch, ["fsync", "replace"], fail)
            try:
                new.save(tmp_path / "model", format="tfjs")
            except type(error):
                return False
        return True

    step = 0
    while not is_saved_despite_a_failure_at(step):
        assert contents(tmp_path) == before
        step += 1
    assert step > 2
    assert mlpfit.load(tmp_path / "model") == new


def test_a_killed_save_leaves_the_old_net_and_no_lock(folder):
    code = """
        import os, sys, mlpfit
        def replace_and_die(draft, target, replace=os.replace):
            replace(draft, target)
            if target.name == "weights.bin":
                os.kill(os.getpid(), 9)
        os.replace = replace_and_die
        mlpfit.init([3, mlpfit.Dense(2, "tanh")]).save(sys.argv[1], format="tfjs")
    """
    python(code, folder, status=-signal.SIGKILL)
    assert mlpfit.load(folder) == OLD
    OLD.save(folder, format="tfjs")
    assert (mlpfit.load(folder), sorted(os.listdir(folder))) == (OLD, FILES)


@each_change
def test_a_save_between_reading_the_two_files_gives_the_new_net(folder, monkeypatch, new):
    read, saves = Path.read_bytes, [new]

    def save_first(path):
        if path.name == "weights.bin" and saves:
            saves.pop().save(folder, format="tfjs")
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", save_first)
    assert mlpfit.load(folder) == new


def test_saves_at_the_same_time_take_turns(tmp_path):
    def save_and_load(net):
        net.save(tmp_path / "model", format="tfjs")
        return mlpfit.load(tmp_path / "model")

    with ThreadPoolExecutor(3) as pool:
        loaded = list(pool.map(save_and_load, [*NEW.values()] * 8))
    assert all(net in NEW.values() for net in loaded)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["model", *FILES]


@each_change
@pytest.mark.parametrize("name", FILES)
def test_one_protected_file_protects_the_model(folder, new, name):
    (folder / name).chmod(0o444)
    before = contents(folder)
    with pytest.raises(PermissionError, match=name):
        new.save(folder, format="tfjs")
    assert contents(folder) == before


def test_other_files_and_permissions_are_kept(folder):
    others = ["index.html", "weights-best.bin", f".net.json.mlpfit-{'0' * 32}.tmp"]
    for name in others:
        (folder / name).touch()
    (folder / "weights.bin").chmod(0o600)
    NEW["sizes"].save(folder / "model.json", format="tfjs")
    assert sorted(os.listdir(folder)) == sorted(FILES + others)
    assert (folder / "weights.bin").stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_no_place_for_a_folder(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileExistsError, match="is a folder"):
        OLD.save(tmp_path / "pipe", format="tfjs")
    assert (tmp_path / "pipe").is_fifo()


def test_a_link_to_a_folder_that_is_yet_to_be_made(tmp_path):
    (tmp_path / "latest").symlink_to("first")
    OLD.save(tmp_path / "latest", format="tfjs")
    assert mlpfit.load(tmp_path / "first") == OLD
