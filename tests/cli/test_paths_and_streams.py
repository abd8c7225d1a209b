"""Whatever a path or a standard stream leads to, a command does its work or says why not."""

import csv
import errno
import gzip
import io
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import mlpfit
from helpers import run
from mlpfit.cli import main

NET = mlpfit.init([1, 1], seed=0, inputs=["a"], outputs=["цена"])
READING = [
    "summary {}",
    "convert {} out.json",
    "predict {} table.csv",
    "predict net.json {}",
    "evaluate {} table.csv",
    "evaluate net.json {}",
    "fit {} --target цена -o out.json",
    "fit table.csv --net {} -o out.json",
]
WRITING = [
    "init 1 1 --seed 0 -o {}",
    "convert net.json {}",
    "predict net.json table.csv -o {}",
    "fit table.csv --net net.json --epochs 0 --seed 0 -o {}",
]
PRINTING = ["init 1 1", "summary net.json", "predict net.json table.csv"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    NET.save("net.json")
    rows = "".join(f"{i / 3:.2f},{i % 17 / 7:.2f}\n" for i in range(40))
    Path("table.csv").write_text(f"a,цена\n{rows}", "utf-8")


def call(line, path=None):
    return main.run([word.format(path) for word in line.split()])


@pytest.mark.parametrize("line", [*READING, *WRITING, "convert net.json {} --to tfjs"])
def test_a_bad_path_is_named_in_one_line(line, capsys):
    os.symlink("loop", "loop")
    os.mkdir("folder")
    before = sorted(os.listdir())
    paths = ["n" * 300, "loop", "loop/a", "gone/a", "net.json/a", "gone/\x1b[2J", "a\0", "folder"]
    for path in paths[:-1] if "tfjs" in line else paths:
        status, (out, err) = call(line, path), capsys.readouterr()
        assert (status, out, sorted(os.listdir())) == (1, "", before)
        assert err.removesuffix("\n").isprintable()
        assert path in err or not path.isprintable()


@pytest.mark.parametrize("line", [*WRITING, "convert net.json {} --to tfjs"])
def test_a_full_disk_is_named_in_one_line(line, capsys, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    assert call(line, "out") == 1
    assert capsys.readouterr() == ("", "mlpfit: out: No space left on device.\n")
    assert sorted(os.listdir()) == ["net.json", "table.csv"]


def test_fit_refuses_a_protected_file_before_it_reads_the_table(capsys):
    Path("net.json").chmod(0o444)
    assert call("fit gone.csv --target a -o net.json") == 1
    assert capsys.readouterr().err == "mlpfit: net.json: Permission denied.\n"


@pytest.mark.parametrize("line", WRITING)
def test_a_pipe_and_standard_output_get_just_what_a_file_would(line, capfdbinary):
    assert call(line, "file") == 0
    wanted = Path("file").read_bytes()
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert call(line, "pipe") == 0
        assert (reader.read(), Path("pipe").is_fifo()) == (wanted, True)
    capfdbinary.readouterr()
    for path in "/dev/fd/1", "-":
        assert call(line, path) == 0
        assert capfdbinary.readouterr().out == wanted


@pytest.mark.parametrize("out", ["web", "web/model.json", "web/weights.bin"])
@pytest.mark.parametrize("source", ["web", "web/model.json"])
def test_convert_does_not_write_over_any_file_of_its_source(source, out, capsys):
    NET.save("web", format="tfjs")
    assert call(f"convert {source} {out} --to tfjs") == 1
    assert "would lose it" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line", ["predict net.json -", "evaluate net.json - --json", "fit --target a - -o out.json"]
)
def test_a_lone_hyphen_is_standard_input(line, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"")))
    assert call(line) == 1
    assert capsys.readouterr().err == "mlpfit: Standard input: The file is empty.\n"


@pytest.mark.parametrize("line", PRINTING)
def test_output_that_cannot_be_written(line):
    def outcome(stdout):
        command = [sys.executable, "-m", "mlpfit", *line.split()]
        done = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, check=False)
        return done.returncode, done.stderr

    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed_pipe, open("table.csv") as read_only:
        assert outcome(closed_pipe) == (141, b"")
        assert outcome(read_only) == (1, b"mlpfit: Bad file descriptor.\n")


def test_streams_that_the_shell_has_closed():
    run("sh", "-c", '"$0" -m mlpfit init 1 1 -o out.json <&- >&- 2>&-', sys.executable)
    assert mlpfit.load("out.json").sizes == [1, 1]
    done = run("sh", "-c", '"$0" -m mlpfit init 1 1 >&-', sys.executable, status=1)
    assert done.stderr == "mlpfit: Bad file descriptor.\n"
    assert run("sh", "-c", '"$0" -m mlpfit init x 2>&-', sys.executable, status=1).stdout == ""


@pytest.mark.parametrize("closed", ["<&-", "2>&-", "<&- >&-", "<&- >&- 2>&-"])
def test_no_file_takes_the_number_of_a_closed_stream(closed):
    """Otherwise what a library writes to standard error would go into that file."""
    code = (
        "import os, sys; from mlpfit.cli import main; "
        "main.run = lambda _: os.open('table.csv', os.O_RDONLY); sys.exit(main.main() <= 2)"
    )
    run("sh", "-c", f'"$0" -c "$1" {closed}', sys.executable, code)


@pytest.mark.parametrize("line", ["summary net.json", "predict net.json table.csv"])
@pytest.mark.parametrize("encoding", ["ascii", "cp1251", "cp1252"])
def test_piped_output_is_utf_8_whatever_the_system_prefers(line, encoding, monkeypatch):
    piped = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(piped, encoding, newline="\r\n"))
    assert call(line) == 0
    assert "цена".encode() in piped.getvalue()
    assert b"\r" not in piped.getvalue()


def test_keep_leaves_numbers_alone_and_formulas_as_text(capsys):
    numbers = ["-1,5", "-5%", "-1.5E3", "-.5", "+3", "-1.234,50", "-1 000", "-$5", "-5 €", "-1.E3"]
    formulas = ["-1+1", "-A1", "-A$1", "-USD5", "+5%+A1", "-1e3*B2", "=1", " =1", "@a", "-1\n+A1"]
    rows = [{"a": 1, "k": cell} for cell in numbers + formulas]
    Path("new.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert call("predict net.json new.jsonl --keep k") == 0
    kept = [row["k"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))]
    assert kept == numbers + [f"'{cell}" for cell in formulas]


def test_a_warning_is_one_plain_line_on_standard_error(monkeypatch, capsys):
    def warn_and_predict(net, x, predict=mlpfit.Net.predict):
        warnings.warn("Column 'a\x1b[2J'\nis odd.", stacklevel=2)
        return predict(net, x)

    monkeypatch.setattr(mlpfit.Net, "predict", warn_and_predict)
    assert call("predict net.json table.csv") == 0
    out, err = capsys.readouterr()
    assert (out.count("\n"), err) == (41, "mlpfit: warning: Column 'a\\x1b[2J' is odd.\n")


def test_predictions_are_gzipped_if_their_name_says_so():
    for name in "out.csv", "out.csv.gz":
        assert main.run(["predict", "net.json", "table.csv", "-o", name]) == 0
    assert gzip.decompress(Path("out.csv.gz").read_bytes()) == Path("out.csv").read_bytes()


@pytest.mark.parametrize("net", ["model", "model/model.json"])
@pytest.mark.parametrize("out", ["model/weights.bin", "model/model.json"])
def test_predict_does_not_write_over_any_file_of_its_net(net, out, capsys):
    NET.save("model", format="tfjs")
    assert main.run(["predict", net, "table.csv", "-o", out]) == 1
    assert "is also being read" in capsys.readouterr().err
