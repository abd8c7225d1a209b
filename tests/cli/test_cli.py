import csv
import inspect
import io
import json
import os
import sys

import numpy as np
import pandas as pd
import pytest

import mlpfit
from helpers import DATA, close, python, run, shop
from mlpfit.cli import commands, main

FIT = "fit shop.csv --target price --out net.json --seed 0 --hidden 16 --epochs 60"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(shop(400)).to_csv("shop.csv", index=False, sep=";", decimal=",")

    def call(line, status=0):
        assert main.run(line.split()) == status
        return capsys.readouterr()

    return call


def test_from_a_table_to_predictions(command):
    out, err = command(f"{FIT} --log")
    expected = mlpfit.fit_table("shop.csv", "price", seed=0, hidden=[16], epochs=60)
    assert (mlpfit.load("net.json"), out) == (expected.net, f"{expected}\n")
    assert err.count("val_loss") == 60
    predicted = pd.read_csv(io.StringIO(command("predict net.json shop.csv --keep town").out))
    assert list(predicted) == ["town", "price"]
    np.testing.assert_array_equal(
        np.float32(predicted.price), expected.net.predict("shop.csv")[:, 0]
    )
    error = np.abs(predicted.price - [row["price"] for row in shop(400)]).mean()
    scores = json.loads(command("evaluate net.json shop.csv --json").out)
    assert (scores["rows"], scores["mae"]) == (400, pytest.approx(error, rel=1e-4))
    assert "town (3 levels)" in command("summary net.json").out
    command("fit shop.csv --net net.json --out net.json --epochs 0")
    close(mlpfit.load("net.json").predict("shop.csv"), expected.net.predict("shop.csv"), 1e-3)


def test_each_flag_that_fit_hands_on_is_an_option_of_fit_table():
    flags = vars(commands.FitFlags()) | vars(commands.ReadFlags())
    assert flags.keys() <= inspect.signature(mlpfit.fit_table).parameters.keys()


def test_a_net_from_init_reads_columns_in_order(command, tmp_path):
    command("init 2 8 1 --seed 3 --out start.json")
    net = mlpfit.init([2, 8, 1], seed=3)
    assert mlpfit.load("start.json") == net
    assert json.loads(command("init 2,8,1 --seed 3").out) == net.to_json()
    (tmp_path / "x.csv").write_text("1,2\n3,4\n")
    assert np.float32(command("predict start.json x.csv").out.splitlines()[1:]).tolist() == (
        net.predict([[1, 2], [3, 4]])[:, 0].tolist()
    )
    command("fit shop.csv --net start.json --target price --inputs area --inputs lift -o net.json")
    assert mlpfit.load("net.json").sizes == [2, 8, 1]


def test_labels_stay_text_in_a_spreadsheet_and_a_terminal(command):
    labels = ["=1+1", "@SUM(A1)", "-2+3", "+cmd|x", "a\x1b[2J", "-7"]
    table = pd.DataFrame({"x": np.arange(120) % 6 + 0.5, "=y": labels * 20})
    table.to_csv("odd.csv", index=False)
    shown = command("fit odd.csv --target =y -o net.json --hidden 16 --seed 0").out
    written = command("predict net.json odd.csv --proba").out
    header, *rows = csv.reader(io.StringIO(written))
    assert header[:2] == ["'=y", "p(=y=+cmd|x)"]
    assert [row[0] for row in rows[:6]] == [f"'{x}" for x in labels[:4]] + ["a\\x1b[2J", "-7"]
    assert "\x1b" not in shown + written + command("summary net.json").out


def test_convert(command):
    source = DATA / "brainjs" / "nn2-dict-tanh" / "model.json"
    command(f"convert {source} web --format tfjs")
    command("convert web back.json")
    command("convert back.json net.js")
    assert mlpfit.load("back.json") == mlpfit.load(source)
    assert "has activation 'tanh'" in command("convert web plain.json --plain", 1).err


def test_one_net_of_an_agent_or_of_a_graph(command):
    nets = {"actor": mlpfit.init([3, 4, 2], seed=0), "critics": [mlpfit.init([5, 1], seed=1)]}
    mlpfit.Trainer(nets, objective=lambda *_: 0.0).save("run.ckpt")
    assert "'critics/0'" in command("convert run.ckpt actor.onnx", 1).err
    assert "5 -> 1" in command("summary run.ckpt --part critics/0").out
    command("convert run.ckpt actor.onnx --part actor")
    assert mlpfit.load("actor.onnx") == nets["actor"]
    command("convert actor.onnx hidden.json --output Gemm_0")
    close(mlpfit.load("hidden.json").predict(np.eye(3)), nets["actor"].weights[0].kernel)
    assert "'output'" in command("summary actor.onnx --output actions", 1).err


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("fit gone.csv --target a -o net.json", 1, "gone.csv: No such file"),
        ("fit shop.csv --target prize -o net.json", 1, "Is it 'price'"),
        ("fit shop.csv --target price -o shop.csv", 1, "would lose it"),
        ("fit shop.csv --target price -o no/net.json", 1, "no folder"),
        (f"{FIT} --optimizer sgd --lr 1e30", 1, "NaN"),
        (f"{FIT} --batch-size many", 2, "many"),
        ("fit shop.csv --target price", 2, "--out"),
        ("summary shop.csv", 1, "not JSON"),
        ("init 4", 1, "sizes"),
        ("init 4 x", 1, "whole numbers"),
        ("train", 2, "train"),
    ],
)
def test_errors_are_one_line(command, line, status, message):
    out, err = command(line, status)
    assert (out, err.count("\n"), os.listdir()) == ("", 1, ["shop.csv"])
    assert message in err


def test_only_fit_loads_jax(command):
    command(FIT)
    code = """
        import sys
        from mlpfit.cli.main import run
        for line in sys.argv[1:]:
            assert run(line.split()) == 0
        print("jax" in sys.modules)
    """
    lines = ["--help", "fit --help", "summary net.json", "convert net.json net.js", "init 2 1"]
    lines += ["predict net.json shop.csv", "evaluate net.json shop.csv"]
    assert python(code, *lines).endswith("\nFalse\n")


@pytest.mark.parametrize("mode", [None, 0o777])
@pytest.mark.slow
def test_the_compile_cache_is_private_or_unused(command, tmp_path, mode):
    cache = tmp_path / "cache" / "mlpfit"
    if mode:
        cache.mkdir(parents=True)
        cache.chmod(mode)
    env = os.environ | {"XDG_CACHE_HOME": str(cache.parent), "MLPFIT_CACHE": ""}
    del env["JAX_COMPILATION_CACHE_DIR"]
    done = run(sys.executable, "-m", "mlpfit", *FIT.split(), env=env)
    assert "r2" in done.stdout
    assert (cache.stat().st_mode & 0o777, bool(os.listdir(cache))) == (mode or 0o700, not mode)


def test_kept_columns_stay_whole_and_apart_from_predictions(command):
    mlpfit.init([1, 1], inputs=["a"], outputs=["y"]).save("net.json")
    ids = pd.array([2**60 + 1, None], "Int64")
    pd.DataFrame({"id": ids, "a": [0, 0], "y": [1.5, None]}).to_parquet("new.parquet")
    printed = command("predict net.json new.parquet --keep id --keep y").out
    assert printed == f"id,y,predicted y\n{2**60 + 1},1.5,0.0\n,,0.0\n"
    assert "writes CSV" in command("predict net.json new.parquet -o out.xlsx", 1).err


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--folds 2 --group town", {"folds": 2, "group": "town"}),
        ("--time sold --weight area", {"time": "sold", "weight": "area"}),
        ("--validation shop.csv", {"validation": "shop.csv"}),
        ("--class-weight balanced", {"class_weight": "balanced"}),
        ("--class-weight true=3 --class-weight false=2", {"class_weight": {True: 3, False: 2}}),
        ("--dropout 0.5 --weight-decay 2", {"dropout": 0.5, "weight_decay": 2}),
    ],
)
def test_ways_to_validate_and_weigh_are_those_of_python(on_cpu, command, flags, options):
    line = "fit shop.csv --target lift -o net.json --seed 0 --hidden 16 --epochs 2 --json"
    scores = json.loads(command(f"{line} {flags} --importance").out)
    expected = mlpfit.fit_table("shop.csv", "lift", seed=0, hidden=[16], epochs=2, **options)
    assert mlpfit.load("net.json") == expected.net
    assert scores == expected.scores | {"importance": expected.importance()}


def test_intervals_thresholds_and_weighted_scores(command):
    def predicted(flags):
        return pd.read_csv(io.StringIO(command(f"predict net.json shop.csv {flags}").out))

    command(FIT)
    net = mlpfit.load("net.json")
    ends = predicted("--interval 0.8")[["price low", "price high"]]
    close(ends, np.hstack(net.predict_interval("shop.csv", level=0.8)))
    scores = json.loads(command("evaluate net.json shop.csv --weight area --json").out)
    assert scores == mlpfit.evaluate(net, "shop.csv", weight="area")
    assert "gives numbers" in command("predict net.json shop.csv --threshold 0.2", 1).err
    command(FIT.replace("price", "lift") + " --positive true --validation-split 0.1")
    table = predicted("--threshold 0.3 --proba")
    assert (table.lift == (table.iloc[:, -1] >= 0.3)).all()
    assert (table.lift != predicted("").lift).any()


def test_a_threshold_gives_every_label_of_a_multi_label_net(command):
    tagger = mlpfit.Net([mlpfit.Dense(3, "sigmoid")], [([[9, 9, -9]], [-4, -4, -4])])
    tagger.save("net.json")
    pd.DataFrame({"x": [1, 0]}).to_csv("rows.csv", index=False)
    assert command("predict net.json rows.csv --threshold 0.5").out.split()[-2:] == [
        "1,1,0",
        "0,0,0",
    ]
