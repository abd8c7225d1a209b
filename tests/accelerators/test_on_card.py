"""`make gpu`, on a small tree whose parts stand in for a card's, and really hang or abort."""

import os
import signal
import subprocess
import sys
import time
import zipfile

import pytest

from accelerators import on_card
from helpers import ROOT

HANG = "import time; time.sleep(600)"
ABORT = "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()"
BENCHMARK = f"""
import os, sys
print("flags:", os.environ["XLA_FLAGS"], "- arguments:", *sys.argv[1:])
exec({{"hangs": {HANG!r}, "aborts": {ABORT!r}}}.get(sys.argv[1], ""))
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the command, and gives its status, what it wrote and the seconds that it took."""
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "benchmarks.py").write_text(BENCHMARK)
    (tmp_path / "pyproject.toml").write_text("project.dependencies = ['pytest>=8']")
    monkeypatch.setattr(on_card, "ROOT", tmp_path)
    monkeypatch.setattr(on_card, "NAME_THE_CARD", "")
    monkeypatch.setattr(on_card, "TRIAL", "")
    monkeypatch.setattr(on_card, "ENDING_SECONDS", 0.5)
    monkeypatch.setenv("XLA_FLAGS", "--own")

    def run(command_line):
        out, started = tmp_path / "told" / "gpu.txt", time.monotonic()
        status = on_card.main(["--out", str(out), *command_line.split()])
        return status, out.read_text(), time.monotonic() - started

    return run


def test_a_trial_that_passes_leaves_graphs_on(check):
    status, text, _ = check("--only benchmark --rows first")
    assert status == 0
    assert "flags: --own - arguments: first" in text
    assert "CUDA graphs" not in text


@pytest.mark.parametrize(
    ("trial", "verdict"),
    [pytest.param(HANG, "cut off", marks=pytest.mark.slow), (ABORT, "FAILED with status -6")],
    ids=["hangs", "aborts"],
)
def test_after_a_trial_that_hangs_or_aborts_the_run_goes_on_without_graphs(
    trial, verdict, check, monkeypatch
):
    monkeypatch.setattr(on_card, "TRIAL", f"print('half a line', end=''); {trial}")
    monkeypatch.setattr(on_card, "TRIAL_SECONDS", 3)
    status, text, seconds = check("--only benchmark --rows first")
    assert status == 1
    assert seconds < 30
    assert "half a line" in text
    assert f"\nTrial graph: {verdict}" in text
    assert "flags: --own --xla_gpu_enable_command_buffer= - arguments: first" in text
    assert "PyTorch, CUDA graphs" in text
    assert "\nRow first: passed" in text


@pytest.mark.slow
def test_a_row_that_aborts_costs_only_itself_and_one_that_hangs_ends_in_time(check):
    status, text, seconds = check("--only benchmark --seconds 4 --rows aborts second hangs last")
    verdicts = [line.split(" after")[0] for line in text.splitlines()[-4:]]
    assert verdicts == [
        "Row aborts: FAILED with status -6",
        "Row second: passed",
        "Row hangs: cut off",
        "Row last: not run, for lack of time",
    ]
    assert status == 1
    assert seconds < 4


def test_a_worker_that_escapes_with_the_pipe_is_not_waited_for(check, monkeypatch, tmp_path):
    escape = "import subprocess; worker = subprocess.Popen(['sleep', '60'], start_new_session=True)"
    monkeypatch.setattr(on_card, "TRIAL", f"{escape}; open('pid', 'w').write(str(worker.pid))")
    status, _, seconds = check("--only benchmark --rows first")
    os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    assert status == 0
    assert seconds < 30


@pytest.mark.slow
def test_a_failure_is_written_though_pytest_never_ends(check, monkeypatch, tmp_path):
    (tmp_path / "test_it.py").write_text("def test_it(): assert 'found' == 'wanted'")
    (tmp_path / "conftest.py").write_text(
        "import os\n"
        "def pytest_addoption(parser): parser.addoption('--as-gpu', action='store_true')\n"
        "def pytest_sessionfinish():\n"
        "    if 'PYTEST_XDIST_WORKER' not in os.environ: os._exit(7)"
    )
    monkeypatch.setattr(on_card, "TESTS", ["test_it.py"])
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    monkeypatch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "1")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    status, text, _ = check("--only tests")
    assert status == 1
    assert "AssertionError: assert 'found' == 'wanted'" in text
    assert text.splitlines()[-1].startswith("Tests: FAILED with status 7")


@pytest.mark.slow
def test_what_the_machine_lacks_comes_from_the_wheels_or_is_named(check, monkeypatch, tmp_path):
    pytest.importorskip("pip")
    (tmp_path / "pyproject.toml").write_text("project.dependencies = ['pytest', 'carried>=2']")
    monkeypatch.setattr(on_card, "NAME_THE_CARD", "import carried")
    status, text, _ = check("--only benchmark --rows first")
    assert status == 1
    assert "must hold carried>=2." in text

    (tmp_path / "build" / "wheels").mkdir(parents=True)
    with zipfile.ZipFile(tmp_path / "build/wheels/carried-2-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried.py", "print('It was carried.')")
        about = "carried-2.dist-info"
        wheel.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: carried\nVersion: 2")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{about}/RECORD", "")
    status, text, _ = check("--only benchmark --rows first")
    assert status == 0
    assert "It was carried." in text
    assert on_card.lacking(["carried", "pytest"]) == ["carried"]


def test_the_command_needs_no_path_and_no_package(tmp_path):
    command = [sys.executable, "-I", "-S", on_card.__file__, "--seconds", "0", "--out", "gpu.txt"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 1
    assert "Wheels: not run" in (tmp_path / "gpu.txt").read_text()
