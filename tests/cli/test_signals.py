"""Ctrl-C stops a command, even at a moment when Python or a library would drop it."""

import gc
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import mlpfit
from helpers import run
from mlpfit.cli import console, main

USUAL = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGHUP: signal.SIG_DFL,
}
FIT = "fit t.csv --target y -o net.json --hidden 8 --seed 0"


@pytest.fixture(autouse=True)
def usual_handler(monkeypatch):
    """A shell starts a job in the background with the signal ignored, and nohup ignores another."""
    before = {number: signal.signal(number, handler) for number, handler in USUAL.items()}
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, z = np.random.default_rng(0).uniform(100, 200, (2, 600))
    np.savetxt("t.csv", np.c_[x, z, x * z], delimiter=",", header="x,z,y", comments="")


@pytest.fixture
def command(monkeypatch):
    """Runs a line as the process would, but in this one, and gives its exit status."""

    def call(line):
        monkeypatch.setattr(sys, "argv", ["mlpfit", *line.split()])
        monkeypatch.setattr(os, "_exit", sys.exit)
        try:
            with pytest.raises(SystemExit) as ending:
                raise SystemExit(main.main())
        finally:
            for number in USUAL:
                signal.signal(number, signal.SIG_IGN)
            console.signals_received.clear()  # Which ends the repeats
        return ending.value.code

    return call


def press():
    signal.raise_signal(signal.SIGINT)


def in_a_garbage_collection():
    gc.callbacks.append(lambda phase, details: press())
    gc.collect(0)
    gc.callbacks.pop()


def in_a_finalizer():
    class Doomed:
        def __del__(self):
            press()

    Doomed()


def under_a_bare_except():
    with suppress(BaseException):
        press()


def turned_into_another_error():
    try:
        press()
    except KeyboardInterrupt:
        raise ImportError("initialization failed") from None


@pytest.mark.parametrize(
    "moment",
    [
        press,
        in_a_garbage_collection,
        in_a_finalizer,
        under_a_bare_except,
        turned_into_another_error,
    ],
)
def test_nothing_is_written_after_ctrl_c(moment, command, tmp_path, monkeypatch, capsys):
    def press_and_draw(*arguments, draw=mlpfit.init, **options):
        moment()
        return draw(*arguments, **options)

    monkeypatch.setattr(mlpfit, "init", press_and_draw)
    assert command(f"init 2 1 --out {tmp_path}/net.json") == 130
    assert capsys.readouterr() == ("", "mlpfit: Interrupted.\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("moment", [in_a_garbage_collection, in_a_finalizer, under_a_bare_except])
def test_a_ctrl_c_that_was_dropped_still_stops_long_work(moment, command, monkeypatch):
    def press_and_work(*arguments, **options):
        moment()
        for _ in range(3000):
            time.sleep(0.01)
        finished.append(True)

    finished = []
    monkeypatch.setattr(mlpfit, "init", press_and_work)
    assert (command("init 2 1"), finished) == (130, [])


def test_ctrl_c_in_a_garbage_collection_while_jax_is_imported(tmp_path, monkeypatch):
    code = """if True:
        import gc, signal, sys
        from mlpfit.cli.main import main
        def press(phase, details):
            if "jax" in sys.modules:
                gc.callbacks.remove(press)
                signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        gc.callbacks.append(press)
        raise SystemExit(main())
    """
    monkeypatch.chdir(tmp_path)
    Path("t.csv").write_text("x,y\n" + "".join(f"{i / 3},{i / 7}\n" for i in range(40)))
    Path("net.json").write_text("old")
    done = run(sys.executable, "-c", code, *FIT.split(), status=130)
    assert (done.stderr, Path("net.json").read_text()) == ("mlpfit: Interrupted.\n", "old")


@pytest.mark.parametrize("moment", [press, turned_into_another_error])
def test_a_fit_that_is_cut_short_leaves_its_best_net_under_another_name(
    moment, command, table, monkeypatch, capsys
):
    def tell_and_press(line, tell=console.tell):
        tell(line)
        if "epoch 30" in line.lower():
            moment()

    monkeypatch.setattr(console, "tell", tell_and_press)
    for name in "net.json", "net.interrupted.json":
        Path(name).write_text("old")
    assert command("fit t.csv --target=y -o net.json --epochs=200 --log") == 130
    assert "The best net so far is in net.interrupted-2.json." in capsys.readouterr().err
    assert Path("net.json").read_text() == Path("net.interrupted.json").read_text() == "old"
    assert mlpfit.evaluate(mlpfit.load("net.interrupted-2.json"), "t.csv")["r2"] > 0.9


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGHUP, 129)])
@pytest.mark.parametrize(
    ("owner", "function", "call", "saves"),
    [
        (Path, "unlink", 1, False),
        (console, "tell", 25, True),
        (os, "fsync", 2, True),
        (os, "replace", 1, True),
    ],
    ids=["trying the folder", "training", "writing", "replacing"],
)
def test_other_signals_do_what_ctrl_c_does_however_often_they_come(
    number, status, owner, function, call, saves, command, table, monkeypatch
):
    real, calls = getattr(owner, function), count(1)

    def signal_from_then_on(*arguments, **options):
        # With no handler of the command's, the signal would end the tests.
        if next(calls) >= call and signal.getsignal(number) is not signal.SIG_DFL:
            signal.raise_signal(number)
        return real(*arguments, **options)

    monkeypatch.setattr(owner, function, signal_from_then_on)
    assert command(f"{FIT} --epochs 30 --log") == status
    assert sorted(path.name for path in Path().iterdir()) == (
        ["net.interrupted.json", "t.csv"] if saves else ["t.csv"]
    )
    assert not saves or mlpfit.evaluate(mlpfit.load("net.interrupted.json"), "t.csv")["r2"] > 0.9


def test_an_ignored_signal_stays_ignored(command, tmp_path, monkeypatch):
    def hang_up_and_draw(*arguments, draw=mlpfit.init, **options):
        signal.raise_signal(signal.SIGHUP)
        return draw(*arguments, **options)

    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    monkeypatch.setattr(mlpfit, "init", hang_up_and_draw)
    assert command(f"init 2 1 --out {tmp_path}/net.json") == 0
    assert mlpfit.load(tmp_path / "net.json").sizes == [2, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("handler", "status", "saved"),
    [("SIG_DFL", 129, "net.interrupted.json"), ("SIG_IGN", 0, "net.json")],
)
def test_a_terminal_that_closes_under_the_progress_bar(handler, status, saved, table):
    code = f"""if True:
        import fcntl, os, signal, termios
        from mlpfit.cli.main import main
        signal.signal(signal.SIGHUP, signal.{handler})
        os.setsid()
        fcntl.ioctl(2, termios.TIOCSCTTY, 0)
        raise SystemExit(main())
    """
    line = f"{FIT} --epochs 1000000 --timeout {600 if status else 10}"
    ours, its = os.openpty()
    command, env = [sys.executable, "-c", code, *line.split()], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=its, env=env) as process:
        try:
            os.close(its)
            shown = b""
            while b"epoch" not in shown:
                shown += os.read(ours, 4096)
            os.close(ours)
            assert process.wait(timeout=100) == status
        finally:
            process.kill()
    assert [path.name for path in Path().glob("*.json")] == [saved]
    assert mlpfit.load(saved).sizes == [2, 8, 1]


def test_nothing_slow_is_imported_before_ctrl_c_is_handled():
    code = "import sys, mlpfit.cli.main; print({'numpy', 'cyclopts'} & sys.modules.keys())"
    assert run(sys.executable, "-c", code).stdout == "set()\n"
