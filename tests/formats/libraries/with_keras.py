"""`from_keras` and `.keras` files, against Keras: `make test-libraries`."""

import os

os.environ.setdefault("KERAS_BACKEND", "jax")

import jax
import keras
import numpy as np
import pytest
from keras import layers

import mlpfit
from helpers import close
from mlpfit import Dense, InputError, Net

RANDOM = np.random.default_rng(0)
ALLOWED = np.array([[True, True, False]])


@pytest.fixture(autouse=True)
def _keras_broadcasts():
    with jax.numpy_rank_promotion("allow"):
        yield


def stack(*parts, shape=(4,)):
    return keras.Sequential([keras.Input(shape), *parts])


def functional(function):
    x = keras.Input((4,))
    return keras.Model(x, function(x))


def adapted(shape=(4,), centre=0, **options):
    layer = layers.Normalization(**options)
    layer.adapt(
        np.float32(centre + RANDOM.normal(size=(20, *shape)) * RANDOM.uniform(0.1, 3, shape))
    )
    return layer


def trained(model):
    for variable in model.weights:
        if variable.name == "moving_variance":
            variable.assign(RANDOM.uniform(0.01, 2, variable.shape))
        elif variable.name not in ("mean", "variance", "count"):
            variable.assign(RANDOM.normal(0, 0.7, variable.shape))
    return model


def blocks(x):
    x = layers.Dense(5)(x)
    x = x + stack(
        layers.BatchNormalization(), layers.Dense(7, "relu"), layers.Dense(5), shape=(5,)
    )(x)
    x = layers.Add()([layers.Dense(5, "gelu")(layers.LayerNormalization()(x)), x])
    return layers.Dense(2)(layers.ReLU()(x))


def built_by_a_call():
    model = keras.Sequential([layers.Dense(3, "tanh"), layers.Dense(2)])
    model(np.ones((1, 4)))
    return model


NAMES = "relu relu6 leaky_relu elu selu sigmoid hard_sigmoid tanh softplus softsign silu mish gelu"
MODELS = {
    **{
        name: lambda name=name: stack(layers.Dense(5, name), layers.Dense(2, name))
        for name in [*NAMES.split(), "softmax", "log_softmax"]
    },
    "functions": lambda: stack(layers.Dense(5, keras.ops.gelu), layers.Dense(2, keras.ops.silu)),
    "activation layers": lambda: stack(
        *(layers.Dense(5), layers.LeakyReLU(), layers.Dense(5), layers.ReLU(negative_slope=0.1)),
        *(layers.Dense(5, layers.LeakyReLU(0.4)), layers.Dense(3), layers.Softmax()),
    ),
    "batch norms": lambda: stack(
        *(layers.BatchNormalization(), layers.Dense(5, use_bias=False)),
        *(layers.BatchNormalization(scale=False), layers.ReLU(), layers.Dense(5, "relu")),
        *(
            layers.BatchNormalization(center=False, epsilon=0.1, trainable=False),
            layers.Dropout(0.2),
        ),
        layers.Dense(2),
    ),
    "row norms": lambda: stack(
        *(layers.LayerNormalization(), layers.Dense(5), layers.RMSNormalization(epsilon=0.1)),
        *(layers.BatchNormalization(), layers.Activation("hard_sigmoid"), layers.Dense(5)),
        *(layers.LayerNormalization(scale=False), layers.Dense(2)),
    ),
    "adapted": lambda: stack(adapted(), layers.Dense(2)),
    "adapted as one": lambda: stack(adapted(axis=None), layers.Dense(2)),
    "given statistics": lambda: stack(
        layers.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 0.1]),
        layers.Dense(2, "tanh"),
        layers.Normalization(mean=5.0, variance=9.0, invert=True),
    ),
    "rescaled": lambda: stack(
        layers.Rescaling(np.array([1, -2, 0, 0.5]), 3), layers.Dense(2), layers.Rescaling(10, -1)
    ),
    "image": lambda: stack(
        *(layers.Rescaling(0.5), adapted((2, 3, 2)), layers.BatchNormalization(axis=2)),
        *(layers.Flatten(), layers.Dense(2)),
        shape=(2, 3, 2),
    ),
    "reshaped": lambda: stack(layers.Reshape((-1,)), layers.Dense(2), shape=(2, 2)),
    "blocks": lambda: functional(blocks),
    "nested": lambda: stack(layers.Dense(4), functional(blocks), layers.Dense(3)),
    "nested with like names": lambda: stack(
        *(stack(layers.Dense(4, "tanh", name="d"), layers.Dense(4, name="e")) for _ in range(2)),
        layers.Dense(4, name="d"),
    ),
    "many layers": lambda: stack(*(layers.Dense(3, "tanh") for _ in range(12))),
    "built by a call": built_by_a_call,
    "renorm": lambda: stack(layers.Dense(3), layers.BatchNormalization(renorm=True)),
    "constrained": lambda: stack(layers.Dense(3, kernel_constraint="unit_norm")),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_and_its_file_come_in_as_the_same_function(tmp_path, name):
    model = trained(MODELS[name]())
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / "m.keras")
    net = Net.from_keras(model)
    x = np.float32(2 * RANDOM.normal(size=(30, *model.inputs[0].shape[1:])))
    close(net.predict(x.reshape(30, -1)), model.predict_on_batch(x), 3e-5)
    assert mlpfit.load(tmp_path / "m.keras") == net
    model.save(tmp_path / "m.h5")
    assert mlpfit.load(tmp_path / "m.h5") == net


def test_norms_and_scalings_are_folded_and_options_kept():
    hidden = layers.Dense(5, use_bias=False, kernel_regularizer="l2", name="h", trainable=False)
    model = stack(
        adapted(), hidden, layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.5)
    )
    net = Net.from_keras(trained(model))
    options = {"kernel_regularizer": "l2", "kernel_initializer": "glorot_uniform"}
    assert net.layers == (Dense(5, "relu", dropout=0.5, name="h", trainable=False, **options),)
    assert net.scaling is None


def test_what_only_training_feels_is_left_out_with_a_warning():
    model = stack(layers.Dropout(0.5, name="wide"), layers.Dense(3), shape=(20_000,))
    with pytest.warns(UserWarning, match="'wide' is left out"):
        assert Net.from_keras(model).sizes == [20_000, 3]
    with pytest.warns(UserWarning, match="'noise' is left out"):
        assert Net.from_keras(stack(layers.GaussianNoise(1, name="noise"), layers.Dense(3)))


def test_inputs_far_from_zero_keep_their_digits():
    model = trained(stack(adapted(centre=1e5), layers.Dense(2)))
    x = np.float32(1e5 + RANDOM.normal(size=(9, 4)))
    close(Net.from_keras(model).predict(x), model.predict_on_batch(x))


class Twice(layers.Dense):
    def call(self, x):
        return 2 * super().call(x)


class Own(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.layer = layers.Dense(2)
        self(np.ones((1, 4)))

    def call(self, x):
        return self.layer(x)


class Model(keras.Model):
    """It has the name of Keras's own class."""

    def call(self, x):
        return 2 * super().call(x)


def relu(x):
    return x


def shared(x):
    layer = layers.Dense(4, name="both")
    return layer(layer(x))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: stack(layers.Conv1D(2, 2, name="eye"), shape=(4, 1)), "'eye' is of class Conv1D"),
        (lambda: stack(layers.Dense(2), shape=(4, 3)), "flat rows"),
        (lambda: stack(layers.Flatten("channels_first"), shape=(2, 3)), "another order"),
        (lambda: stack(layers.Dense(2), layers.Lambda(lambda x: x, name="f")), "'f'.*Lambda"),
        (lambda: stack(Twice(2, name="mine")), "'mine' is of a custom class, Twice"),
        (
            lambda: stack(layers.Dense(2, relu, name="d")),
            "'d' has an activation 'relu' that is not",
        ),
        (lambda: stack(layers.Dense(2, jax.nn.gelu)), "'gelu' that is not Keras's"),
        (lambda: stack(layers.Dense(2, "exponential")), "'exponential'"),
        (lambda: stack(layers.Dense(2, dtype="mixed_float16")), "mixed_float16"),
        (
            lambda: functional(lambda x: layers.Concatenate()([x, layers.Dense(2)(x)])),
            "Concatenate",
        ),
        (lambda: functional(lambda x: layers.Dense(2)(x) + layers.Dense(2)(x)), "no branches"),
        (lambda: functional(lambda x: [layers.Dense(2)(x), layers.Dense(2)(x)]), "no branches"),
        (lambda: functional(lambda x: layers.Dense(2)(x) + 1.0), "Use a Rescaling"),
        (lambda: functional(lambda x: keras.ops.softmax(layers.Dense(2)(x), None)), "axis=None"),
        (lambda: stack(layers.Dense(2), layers.ReLU(max_value=1.0)), "max_value=1,"),
        (lambda: functional(lambda x: layers.BatchNormalization()(x, training=True)), "its batch"),
        (
            lambda: functional(lambda x: layers.Softmax()(layers.Dense(3)(x), mask=ALLOWED)),
            "argument 'mask'",
        ),
        (
            lambda: functional(lambda x: layers.Softmax()(layers.Dense(3)(x), ALLOWED)),
            r"argument 'args\[1\]'",
        ),
        (
            lambda: functional(lambda x: layers.Dropout(0.5)(layers.Dense(3)(x), training=True)),
            "drops values when it predicts",
        ),
        (lambda: Model(x := keras.Input((4,)), layers.Dense(2)(x)), "custom class"),
        (lambda: functional(shared), "'both'"),
        (Own, "'Own'"),
    ],
)
def test_what_a_net_cannot_be(tmp_path, make, message):
    model = make()
    with pytest.raises(InputError, match=message):
        Net.from_keras(model)
    model.save(tmp_path / "m.keras")
    with pytest.raises(InputError, match=message):
        mlpfit.load(tmp_path / "m.keras")


@pytest.mark.parametrize("layer", [Twice(2), layers.Dense(2, jax.nn.gelu), layers.Dense(2, relu)])
def test_an_h5_file_with_code_of_its_own_is_refused_too(tmp_path, layer):
    stack(layer).save(tmp_path / "m.h5")
    with pytest.raises(InputError, match=layer.name):
        mlpfit.load(tmp_path / "m.h5")


def test_a_model_that_does_not_do_as_its_config_says():
    model = trained(stack(layers.Dense(5), layers.LeakyReLU(0.2), layers.Dense(2)))
    model.layers[1].call = lambda x: keras.ops.leaky_relu(x, 0.201)
    with pytest.raises(InputError, match="does not compute what its layers say"):
        Net.from_keras(model)
    with pytest.raises(InputError, match="has not been built"):
        Net.from_keras(keras.Sequential([layers.Dense(2)]))
    with pytest.raises(InputError, match=r"must be a keras\.Model"):
        Net.from_keras(layers.Dense(2))


def test_the_model_is_left_as_it_was():
    norm, dropout = layers.BatchNormalization(), layers.Dropout(0.5)
    model = trained(stack(layers.Dense(3), norm, dropout))
    held = [variable.value for variable in model.variables]
    Net.from_keras(model)
    for layer in norm, dropout:  # They now move their statistics and their seed in any call.
        layer.call = lambda x, own=layer.call, **_: own(x, training=True)
    with pytest.raises(InputError, match="does not compute"):
        Net.from_keras(model)
    assert model.predict_function is None
    assert len(held) == 7
    assert all(map(np.array_equal, held, model.variables))


def test_kerass_other_files_are_named(tmp_path):
    model = stack(layers.Dense(2))
    model.save_weights(tmp_path / "m.weights.h5")
    model.save(tmp_path / "folder", zipped=False)
    (tmp_path / "m.json").write_text(model.to_json())
    kinds = {"m.weights.h5": "HDF5", "folder": "unzipped", "m.json": "no weights"}
    for name, kind in kinds.items():
        with pytest.raises(InputError, match=f"{kind}.*from_keras"):
            mlpfit.load(tmp_path / name)
