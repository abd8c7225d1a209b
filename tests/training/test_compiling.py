"""A trainer sees its functions as they are now, equal programs share code, and code is bounded."""

import gc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from helpers import close
from mlpfit import Dense, Net, Trainer, fit_many, fit_table
from mlpfit.training import compiling, programs

ONE = Net([Dense(1, use_bias=False)], [([[1.0]], [0.0])])
DATA = {"x": np.ones((1, 1), np.float32), "y": np.zeros(1, np.float32)}
CONFIG = {"factor": 0.0}
TABLE = np.zeros(5000, np.float32)


def scaled(model, batch, context, key):
    return CONFIG["factor"] * model(batch["x"]).sum()


def scanned_body(carry, _):
    return CONFIG["factor"] * carry, None


def scanning(model, batch, context, key):
    return jax.lax.scan(scanned_body, model(batch["x"]).sum(), length=1)[0]


def looking_up(model, batch, context, key):
    return jnp.asarray(TABLE)[batch["x"].astype(int) + 2500].sum() * model(batch["x"]).sum()


def slow(options, id):
    return pytest.param(options, id=id, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"objective": scaled}, id="objective"),
        pytest.param({"objective": scanning}, id="a function that it scans"),
        pytest.param({"loss": "mae", "lr": lambda step: CONFIG["factor"]}, id="schedule"),
        slow({"objective": jax.jit(scaled)}, id="jitted objective"),
        pytest.param({"objective": looking_up}, id="one number of a large array"),
        slow({"loss": lambda y, p: CONFIG["factor"] * p[:, 0]}, id="loss"),
        slow({"loss": "mae", "optimizer": lambda lr: optax.sgd(CONFIG["factor"])}, id="factory"),
        slow(
            {"loss": "mae", "optimizer": optax.sgd(lambda step: CONFIG["factor"]), "lr": None},
            id="ready optimizer",
        ),
    ],
)
def test_a_new_trainer_reads_the_values_of_now(options):
    """Each set of options makes one step move the weight down by the factor."""
    for factor in 0.25, 0.5:
        CONFIG["factor"] = TABLE[2501] = factor
        trainer = Trainer(ONE, **{"optimizer": "sgd", "lr": 1, **options})
        trainer.step(DATA)
        assert trainer.net.weights[0].kernel == 1 - factor


def test_so_does_a_new_sweep_and_it_traces_once_for_all_members():
    traced = []

    def metric(y, p):
        traced.append(CONFIG["factor"])
        return jnp.full(len(y), CONFIG["factor"])

    for CONFIG["factor"] in 0.25, 0.5:
        many = fit_many(ONE, DATA, metrics=[metric], epochs=1, lr=[0.1, 0.2], seeds=range(3))
        assert {row["metric"] for row in many.table()} == {CONFIG["factor"]}
    assert traced == [0.25, 0.5]


@pytest.mark.slow
def test_a_tables_fit_traces_for_each_program_and_not_for_each_of_its_nets():
    traced = []

    def loss(y, p):
        traced.append(CONFIG["factor"])
        return ((y - p) ** 2).mean(-1)

    x = np.linspace(0, 1, 200)
    for CONFIG["factor"] in 0.25, 0.5:
        fit_table({"x": x, "y": x**2}, "y", loss=loss, epochs=1, seed=0)
    assert 0 < traced.count(0.5) == traced.count(0.25) <= 6


def test_so_does_a_schedule_that_is_set_again():
    def schedule(step):
        return CONFIG["factor"]

    trainer = Trainer(ONE, optimizer="sgd", loss="mae", lr=schedule)
    for CONFIG["factor"] in 0.25, 0.5:
        trainer.lr = schedule
        trainer.step(DATA)
    assert trainer.net.weights[0].kernel == 0.25


def test_equal_programs_share_their_code(compilations):
    for _ in range(2):
        compilations.clear()
        options = {"optimizer": optax.adam(optax.linear_schedule(1, 0, 9))}
        Trainer(ONE, objective=lambda m, b, c, k: m(b["x"]).sum(), **options).step(DATA)
    assert not compilations


def test_programs_that_only_look_equal_do_not():
    def reading(name):
        trainer = Trainer(0.0, objective=lambda w, batch, context, key: context[name])
        return trainer.step(DATA, context={"a": 1.0, "b": 2.0}).loss

    def reporting(to):
        def objective(weight, batch, context, key):
            jax.debug.callback(lambda value: to.append(float(value)), weight)
            return weight

        Trainer(3.0, objective=objective).step(DATA)
        jax.effects_barrier()
        return to

    assert [reading("a"), reading("b")] == [1, 2]
    assert [reporting([]), reporting([])] == [[3], [3]]


def test_tuning_that_xla_does_not_know_is_left_out():
    program = compiling.Program(lambda x: 2 * x, tuning={"xla_cpu_of_a_later_year": True})
    assert program(np.float32(3)) == 6


@pytest.mark.parametrize("options", [programs._FOR_KERNEL, programs._FOR_STEP])  # noqa: SLF001
def test_this_xla_knows_our_tuning(options, on_cpu):
    assert jax.jit(abs).lower(1.0).compile(options)(-2.0) == 2


def test_a_cycle_through_one_shape_too_many_seldom_compiles(monkeypatch, compilations):
    monkeypatch.setattr(compiling, "MAX_SHAPES", 8)
    double = compiling.Program(lambda x: 2 * x)
    for _ in range(5):
        for length in range(9):
            assert np.asarray(double(np.ones(length, np.float32))).sum() == 2 * length
    assert 9 < len(compilations) < 30


def test_traces_do_not_pile_up_and_the_callers_code_stays_compiled(monkeypatch, compilations):
    def objects_after_trainers(number):
        for _ in range(number):
            Trainer(ONE, objective=scaled).step(DATA)
        gc.collect()
        return len(gc.get_objects())

    monkeypatch.setattr(compiling, "MAX_TRACES", 2)
    own = jax.jit(lambda x: 2 * x)
    own(DATA["x"])
    before = objects_after_trainers(2)
    compilations.clear()
    assert objects_after_trainers(8) - before < 2000  # Each trainer would leave 1,000 or more.
    assert own(DATA["x"]).tolist() == [[2]]
    assert not compilations


def memory_maps():
    gc.collect()
    return len(Path("/proc/self/maps").read_text().splitlines())


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it is Linux's limit")
@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_SHAPES", 2), ("MAX_LINES", 700), ("MAX_SPARE", 2)]
)
def test_code_is_dropped_and_can_be_compiled_again(limit, value, monkeypatch, on_cpu):
    """Each limit is the only one that applies: to one trainer, to live ones or to dead ones."""
    monkeypatch.setattr(compiling, limit, value)
    monkeypatch.setattr(compiling, "_kept", {})  # What other tests left must not be what goes.
    trainers, counts = [], []
    for rows in [*range(2, 12), 2]:
        if limit == "MAX_SPARE":
            trainers.clear()
        if limit != "MAX_SHAPES" or not trainers:
            trainers.append(Trainer(ONE, objective=lambda m, b, *_: m(b["x"]).sum(), lr=0))
        close(trainers[0 if rows == 2 else -1].step({"x": np.ones((rows, 1))}).loss, rows)
        counts.append(memory_maps())
    assert counts[-2] - counts[4] < 25  # Each of those five programs has 9 or more.
