"""A misspelt key is refused and a really different one is ignored, in Python and JavaScript."""

import pytest

import mlpfit
from helpers import close, javascript, random_net, shop
from mlpfit import InputError, Trainer
from mlpfit.net.names import plain_inputs
from mlpfit.net.rows import read

MISSPELT = [
    *(("angle", key) for key in ("Angle", " angle", "angel", "angl", "anglle", "amgle")),
    *(("max_speed", key) for key in ("maxSpeed", "MAX SPEED", "max-speed", "max.sped")),
    *(("age", key) for key in ("aeg", "agee")),
    ("x1", "X_1"),
    ("sensor_12", "senser12"),
    ("cell_1_11", "cell-1-11"),
    ("größe", "Größe"),
]
DIFFERENT = [
    ("angle", "note"),
    ("x1", "x2"),
    ("sensor1", "sensor12"),
    ("position_x", "position_z"),
    ("playerA", "playerB"),
    ("cell_1_11", "cell_11_1"),
    ("1", "-1"),
    ("-", "_"),
    ("height", "weight"),
    ("min_temperature", "max_temperature"),
    ("cat", "car"),
]
WORDS = ["house", "form", "great", "apple", "quiet", "good", "speed", "light", "water", "black"]


def named(name):
    return random_net([2, 1], inputs=["other", name])


@pytest.mark.parametrize(("name", "key"), MISSPELT)
def test_a_near_spelling_of_an_absent_key_is_refused(name, key):
    with pytest.raises(InputError, match=f"has '{key}'.* lacks '{name}'"):
        named(name).predict({"other": 1, key: 5})
    close(named(name).predict({name: 2, key: 5}), named(name).predict([0, 2]))


@pytest.mark.parametrize(("name", "key"), DIFFERENT)
def test_a_different_key_is_ignored(name, key):
    close(named(name).predict({"other": 1, key: 5}), named(name).predict([1, 0]))


def test_javascript_agrees(tmp_path):
    jobs = []
    for i, (name, key) in enumerate(MISSPELT + DIFFERENT):
        named(name).save(tmp_path / f"{i}.mjs")
        jobs.append({"file": tmp_path / f"{i}.mjs", "x": {"input": {"other": 1, key: 5}}})
    answers = javascript("module.mjs", jobs)
    for (name, key), answer in zip(MISSPELT, answers, strict=False):
        assert f'has "{key}", which the net does not know, and lacks "{name}"' in answer["error"]
    close(answers[len(MISSPELT) :], [named(name).predict([1, 0]) for name, _ in DIFFERENT])


def test_in_a_list_of_words_every_letter_counts(tmp_path):
    net, file = random_net([10, 1], inputs=WORDS), tmp_path / "net.mjs"
    net.save(file)
    row = dict.fromkeys(["good", "horse", "from", "greet", "apples", "quite"], 1)
    in_javascript, refusal = javascript(
        "module.mjs", [{"file": file, "x": x} for x in (row, {"House": 1})]
    )
    close([net.predict(row), in_javascript], [net.predict({"good": 1})] * 2)
    assert 'lacks "house"' in refusal["error"]
    with pytest.raises(InputError, match="lacks 'house'"):
        net.predict({"House": 1})


def test_an_unknown_word_does_not_take_a_pass_over_the_vocabulary():
    hashed = []

    class Word(str):
        def __hash__(self):
            hashed.append(self)
            return super().__hash__()

    words, row = plain_inputs((Word(f"word{i}") for i in range(100)), "keys"), {"unknown": 1}
    read(words, row, "x")
    hashed.clear()
    read(words, row, "x")
    assert not hashed


def test_either_side_of_a_record_is_checked():
    net = mlpfit.init([1, 2], inputs=["speed"], outputs=["light", "dark"])
    good = {"input": {"speed": 1}, "output": {"dark": 1}}
    for bad in good | {"input": {"Speed": 1}}, good | {"output": {"ligth": 1}}:
        with pytest.raises(InputError, match=r"[xy]\[1\] has"):
            Trainer(net).fit([good, bad], epochs=1)
        with pytest.raises(InputError, match=r"put\[1\] has"):
            mlpfit.evaluate(net, [good, bad])


def test_a_misspelt_key_does_not_pass_for_a_gap():
    rows = shop()
    net = mlpfit.fit_table(rows, "price", inputs=["area", "age"], hidden=[], epochs=0).net
    close(net.predict([rows[0], {"area": 50}])[1], net.predict({"area": 50, "age": None}))
    with pytest.raises(InputError, match=r"has 'Age'.* lacks 'age'"):
        net.predict([rows[0], {"area": 50, "Age": 9}])
