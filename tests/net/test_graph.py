"""Every interpreter of the layer graph computes an operation, or refuses it by name."""

from dataclasses import dataclass

import pytest

import mlpfit
from helpers import regression
from mlpfit import Dense, InputError
from mlpfit.kernel.library import ELEMENTWISE
from mlpfit.net import graph
from mlpfit.net.fusing import fuse
from mlpfit.net.graph import Activation, Affine, Dropout, Fork, Join
from mlpfit.training.sweep import ensemble

X, _ = regression(4)


@dataclass(frozen=True)
class Normalize(graph.Operation):
    """An operation that no interpreter has been taught."""


@pytest.fixture(params=["before", "after"])
def net(request, monkeypatch):
    """An otherwise plain net, whose layer of five units is lowered to that operation too."""
    lower_layer = graph.lower_layer

    def with_normalize(i, layer, *, training):
        operations = list(lower_layer(i, layer, training=training))
        if layer.units == 5:
            operations.insert(0 if request.param == "before" else len(operations), Normalize(i))
        return iter(operations)

    monkeypatch.setattr(graph, "lower_layer", with_normalize)
    return mlpfit.init([3, 4, Dense(5, "relu", name="new"), 2], seed=0)


USES = {
    "NumPy": lambda net, path: net.predict(X),
    "Flax": lambda net, path: net.to_flax()(X),
    "training": lambda net, path: mlpfit.Trainer(net).step(X, X[:, :2]),
    "an ensemble": lambda net, path: ensemble.average([net, net]),
    "plain MlpJson": lambda net, path: net.save(path, plain=True),
    **{
        name: lambda net, path, name=name: net.save(path, format=name)
        for name in ("js", "onnx", "tfjs", "brainjs")
    },
}


@pytest.mark.parametrize("use", USES)
def test_an_unknown_operation_is_refused(net, use, tmp_path):
    with pytest.raises(InputError, match=r"layers\[1\] \('new'\) needs the operation Normalize"):
        USES[use](net, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_unknown_operation_is_kept_from_the_kernel_and_from_plain_readers(net):
    assert fuse(graph.lower(net.layers[::2]), 3)
    assert not fuse(graph.lower(net.layers), 3)
    assert "layers" not in net.to_json()


def test_dropout_stands_between_the_activation_and_the_link_and_only_in_training():
    layers = [Dense(3, "tanh", dropout=0.5, residual=True), Dense(2, use_bias=False)]
    trained = Fork(0), Affine(0, 3, True), Activation(0, "tanh"), Dropout(0, 0.5), Join(0)
    assert graph.lower(layers, training=True) == (*trained, Affine(1, 2, False))
    assert graph.lower(layers) == (*trained[:3], Join(0), Affine(1, 2, False))
    (record,) = fuse(trained, trained[1].units).records
    assert (ELEMENTWISE[record["activation"]], record["drops"], record["link"]) == ("tanh", 1, 1)


@pytest.mark.parametrize(
    "operations",
    [
        (Affine(0, 3, True), Dropout(0, 0.5), Activation(0, "tanh")),
        (Affine(0, 3, True), Activation(0, "tanh"), Activation(0, "relu")),
        (Affine(0, 3, True), Dropout(0, 0.5), Dropout(0, 0.5)),
        (Fork(0), Affine(0, 3, True), Join(0), Dropout(0, 0.5)),
        (Fork(0), Fork(1), Affine(0, 3, True), Join(0), Join(1)),
    ],
)
def test_the_kernel_refuses_known_operations_in_an_order_that_it_does_not_have(operations):
    assert fuse(operations, 2, gives_logits=False) is None
