"""Valid files, each with a few things changed. Only InputError may come of reading one."""

import json
import random
import shutil

import pytest

import mlpfit
from helpers import DATA, net_or_none, python

FILES = [
    *DATA.glob("tfjs/models/*/model.json"),
    *(
        DATA / "brainjs" / case / "model.json"
        for case in ("ff-mixed", "nn1-dict-relu", "nn2-dict-tanh")
    ),
    DATA / "superalgos" / "model.json",
    *DATA.glob("stored/*.json"),
]
LONG_FILES = sorted(DATA.glob("keras/keras3-*/model.json"))
ODD = [None, True, 0, -1, 3, 0.5, 1e39, 10**30, 10**400, float("nan"), "", "x", "Dense", "\0"]
ODD += [[], {}, [[]], [None], [0, 1], ["x"], [{}], {"name": []}, {"class_name": 1, "config": []}]


def places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    # A long list of numbers would otherwise draw most of the changes.
    for key in keys[:2] if isinstance(value, list) and float in map(type, value) else keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutated(text, rng):
    data = json.loads(text)
    for _ in range(rng.randint(1, 2)):
        (holder, key), (other, other_key) = rng.choices(list(places(data)), k=2)
        if rng.random() < 0.2:
            del holder[key]
        else:
            value = rng.choice(ODD) if rng.random() < 0.8 else other[other_key]
            holder[key] = json.loads(json.dumps(value))
    return json.dumps(data)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "file",
    [*sorted(FILES), *(pytest.param(file, marks=pytest.mark.slow) for file in LONG_FILES)],
    ids=lambda file: f"{file.parent.name}/{file.name}",
)
def test_mutations(tmp_path, file):
    shutil.copytree(file.parent, tmp_path, dirs_exist_ok=True)
    rng, text, outcomes = random.Random(0), file.read_text(), set()
    for _ in range(500):
        (tmp_path / file.name).write_text(mutated(text, rng))
        net = net_or_none(tmp_path / file.name)
        outcomes.add(net is None)
        assert net is None or mlpfit.Net.from_json(net.to_json()) == net
    assert outcomes == {True, False}


def test_no_format_needs_jax(tmp_path):
    code = """
        import sys, mlpfit
        for path in sys.argv[2:]:
            mlpfit.load(path)
        for form in "tfjs", "brainjs", "onnx", "js", "c":
            mlpfit.init([2, 3, 1]).save(f"{sys.argv[1]}/{form}", format=form)
        mlpfit.load(f"{sys.argv[1]}/onnx")
        print({"jax", "keras", "torch", "sklearn"} & sys.modules.keys())
    """
    assert python(code, tmp_path, *FILES, *LONG_FILES, *DATA.glob("keras/*.keras")) == "set()\n"


@pytest.mark.parametrize(
    "folder",
    sorted([*DATA.glob("brainjs/*"), *DATA.glob("tfjs/models/*"), *DATA.glob("keras/*-layers")]),
)
def test_whole_numbers_may_have_a_point(folder, tmp_path):
    file = shutil.copytree(folder, tmp_path / "copy") / "model.json"
    file.write_text(json.dumps(json.loads(file.read_text(), parse_int=float)))
    assert mlpfit.load(file) == mlpfit.load(folder / "model.json")
