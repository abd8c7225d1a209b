"""Where one net takes or mixes another's weights, their names are matched."""

import numpy as np
import pandas as pd
import pytest

from helpers import close, random_net, regression
from mlpfit import (
    Dense,
    InputError,
    Net,
    Trainer,
    chain,
    evaluate,
    fit_many,
    fit_net,
    fit_table,
    polyak,
)

X, Y = regression(40, inputs=3, outputs=3)
FRAME, TARGETS = pd.DataFrame(X, columns=list("abc")), pd.DataFrame(Y, columns=list("uvw"))
SIZES = [3, Dense(4, "tanh", pre_norm="layer"), Dense(3, "softmax", norm="layer")]
ONE = random_net(SIZES, inputs=list("abc"), outputs=list("uvw"))
OTHER = random_net(SIZES, seed=1, inputs=list("cab"), outputs=list("vwu"))


def by_name(net):
    return pd.DataFrame(net.predict_records(FRAME))[list("uvw")]


def set_on_a_trainer(one, other):
    trainer = Trainer(one)
    trainer.net = other
    return trainer.net


def as_a_target(one, other):
    def objective(models, batch, context, key):
        return models["q"](batch["x"]).mean()

    nets = {"q": one.with_weights(other), "q_target": other}
    return Trainer(nets, objective=objective, targets={"q": 0.1}).net["q_target"]


def with_scaling_of(one, other):
    return one.with_weights(other) if other.scaling else one


TAKERS = [
    Net.with_weights,
    set_on_a_trainer,
    as_a_target,
    lambda one, other: polyak(with_scaling_of(one, other), other, tau=1),
]


@pytest.mark.parametrize("take", TAKERS)
def test_weights_norms_and_scaling_are_reordered(take):
    for other in OTHER, OTHER.with_scaling([1, -2, 3], [0.5, 2, 4], clip=2):
        net = take(ONE, other)
        assert (net.inputs, net.outputs) == (ONE.inputs, ONE.outputs)
        close(by_name(net), by_name(other))


@pytest.mark.parametrize("take", TAKERS)
@pytest.mark.parametrize("names", [{"inputs": list("abd")}, {"outputs": list("uvx")}])
def test_other_names_are_refused(take, names):
    with pytest.raises(InputError, match="is not among them"):
        take(ONE, random_net(SIZES, **names))


@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_a_link_cannot_be_reordered(side):
    sizes = [2, Dense(2, residual=True)]
    with pytest.raises(InputError, match="cannot be reordered"):
        random_net(sizes, **{side: ["a", "b"]}).with_weights(
            random_net(sizes, **{side: ["b", "a"]})
        )


def test_a_tables_units_are_reordered_so_that_training_goes_on_alike():
    table = (FRAME * [1, 100, 0.01]).join(TARGETS * [5, 0.1, 1])
    one, other = (
        fit_table(table, list(targets), inputs=list(inputs), hidden=[], epochs=0, seed=seed).net
        for seed, (inputs, targets) in enumerate([("abc", "uvw"), ("cab", "vwu")])
    )
    taken, own = (
        fit_net(net, table, table, lr=0.1, epochs=2, seed=0).predict(table)
        for net in (one.with_weights(other), other)
    )
    close(taken, own[:, [2, 0, 1]], 1e-4)


def of_columns(number, category, *, number_first, seed):
    columns = [{"name": "n", **number}, {"name": "c", "kind": "category", **category}]
    inputs = {"columns": columns if number_first else columns[::-1]}
    data = random_net([4, 5, 1], seed).to_json()
    return Net.from_json(data | {"mlpfit": {"version": 2, "inputs": inputs}})


@pytest.mark.parametrize("take", TAKERS)
@pytest.mark.parametrize("levels", ["pq", "qp"])
@pytest.mark.parametrize("number_first", [True, False])
def test_fills_and_statistics_come_with_the_weights(take, levels, number_first):
    ours = {"levels": ["p", "q"], "rare": ["r"], "statistics": [[1, 2, 3, 4]]}
    theirs = {"levels": list(levels), "rare": ["s", "r"], "statistics": [[-1, -3, 5, 7, 9]]}
    one = of_columns({"fill": 0}, ours, number_first=True, seed=0)
    other = of_columns({"fill": 8}, theirs, number_first=number_first, seed=1)
    rows = {"n": [1, None, 2, None], "c": list("pqrs")}
    expected = other.predict(rows)
    net = take(one, other)
    assert net.inputs == ["n", "c"]
    close(net.predict(rows), expected)


def classifier(classes, outputs, seed=0):
    targets = {"targets": [{"name": "kind", "classes": list(classes)}]}
    data = random_net([3, outputs], seed).to_json()
    return Net.from_json(data | {"mlpfit": {"version": 1, "outputs": targets}})


def test_classes_are_matched():
    other = classifier("zxy", 3, seed=1)
    taken = classifier("xyz", 3).with_weights(other)
    close(taken.predict_proba(X), other.predict_proba(X)[:, [1, 2, 0]])
    with pytest.raises(InputError, match="cannot be reordered"):
        classifier("xy", 1).with_weights(classifier("yx", 1))


def test_a_table_is_fitted_by_the_names_of_the_classes():
    table = FRAME.assign(kind=np.take(["Cat", "Dog"], X[:, 0] > 0))
    start = Net([Dense(2)], [([[9, -9], [0, 0], [0, 0]], [0.01, 0])])
    start = random_net([3, 2], outputs=["dog", "cat"]).with_weights(start)
    net = fit_table(table, "kind", net=start, epochs=0).net
    assert net.classes == ["Dog", "Cat"]
    assert (net.predict_labels(table) == table.kind).mean() > 0.9
    by_index = evaluate(start, table.assign(kind=1 * (table.kind == "Cat")), "kind")
    assert by_index["accuracy"] > 0.9
    with pytest.raises(InputError, match=r"'Bird'.*the net's classes"):
        fit_table(table.replace("Cat", "Bird"), "kind", net=start, epochs=0)


@pytest.mark.parametrize("take", [Net.with_weights, set_on_a_trainer, TAKERS[-1]])
def test_the_names_of_a_frame_come_with_the_weights(take):
    bare = random_net([3, 3])
    fitted = fit_net(bare, FRAME, Y, lr=0.1, epochs=0)
    close(take(bare, fitted).predict(FRAME[list("cab")]), fitted.predict(X))


def test_a_chain_passes_values_on_by_name():
    head = random_net([3, 4, 1], inputs=list("wuv")).with_scaling([1, 2, 3], [4, 5, 6])
    close(chain(ONE, head).predict(FRAME), head.predict(by_name(ONE)))


def test_a_sweep_puts_its_nets_in_the_order_of_the_first():
    sweep = fit_many([ONE, OTHER], FRAME, TARGETS, epochs=0)
    close(sweep.predict(X), [by_name(ONE), by_name(OTHER)])
    with pytest.raises(InputError, match=r"net\[1\]"):
        fit_many([ONE, random_net(SIZES, inputs=list("abd"))], FRAME, TARGETS, epochs=0)
