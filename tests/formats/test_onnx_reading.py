import random

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import mlpfit
from helpers import close, every_kind_of_net, net_or_none, random_net, regression, shop
from mlpfit import Dense, InputError

X = 3 * regression(20)[0]
_RANDOM = np.random.default_rng(0)
CONSTANTS = {
    "w": np.float32(_RANDOM.normal(size=(3, 3))),
    **{name: np.float32(_RANDOM.uniform(0.5, 2, 3)) for name in "abcd"},
    **{
        "half": np.float32(0.5),
        "first": np.array(0),
        "start": np.array([0]),
        "rest": np.array([-1]),
    },
    "true": np.array(True),
    "two": np.array(2),
    "seven": np.array(7),
    "three": np.array([3]),
    "cube": np.zeros((1, 1, 1), "f"),
}
ML = {"domain": "ai.onnx.ml"}


def write(file, *lines, shape=("rows", 3), outputs=("y",), constants=CONSTANTS, opset=17):
    """Each line is the outputs, the operator and the inputs, and may come with attributes."""
    nodes = []
    for line in lines:
        text, attributes = (line, {}) if isinstance(line, str) else line
        output, operator, *inputs = text.split()
        nodes.append(helper.make_node(operator, inputs, output.split(","), output, **attributes))
    graph = helper.make_graph(
        nodes,
        "g",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", 1)]
    model = helper.make_model(graph, ir_version=8, opset_imports=opsets)
    file.write_bytes(model.SerializeToString())
    return file


def in_runtime(file, x=X):
    return onnxruntime.InferenceSession(file).run(None, {"x": x})[0].reshape(len(x), -1)


def cast(line, to):
    return line, {"to": getattr(TensorProto, to)}


@pytest.mark.parametrize("net", every_kind_of_net())
def test_our_own_files_come_back(tmp_path, net):
    net.save(tmp_path / "net.onnx")
    again = mlpfit.load(tmp_path / "net.onnx")
    close(again.predict(X), net.predict(X), 3e-5)
    assert again.sizes == net.sizes
    # A pre_norm after a linear layer is the same graph as a norm of that layer.
    if net.scaling is None and not any(layer.pre_norm for layer in net.layers[1:]):
        assert again == net


def test_names_classes_and_columns_come_back(tmp_path):
    rows = shop()
    net = mlpfit.fit_table(rows, "town", hidden=[8], epochs=20, seed=0).net
    net.save(tmp_path / "net.onnx")
    again = mlpfit.load(tmp_path / "net.onnx")
    assert (again.inputs, again.outputs, again.classes) == (net.inputs, net.outputs, net.classes)
    close(again.predict_proba(rows), net.predict_proba(rows), 1e-4)


@pytest.mark.parametrize(
    ("lines", "layers"),
    [
        ([("y Gemm x w a", {"alpha": 2.0, "beta": -0.5, "transB": 1})], 1),
        (["h MatMul x w", "s Sub a h", "t Div s b", "y Tanh t"], 1),
        (["h MatMul x w", ("n BatchNormalization h a b c d", {"epsilon": 0.25}), "y Relu n"], 1),
        (["n BatchNormalization x a b c d", "t Transpose w", "y MatMul n t"], 1),
        (["h MatMul x w", ("y HardSigmoid h", {"alpha": 0.3, "beta": 0.1})], 1),
        (["h MatMul x w", ("y LeakyRelu h", {"alpha": 0.07})], 1),
        (["h MatMul x w", "y Max h half"], 2),
        (["h MatMul x w", "n Neg half", "low Max n h", "y Min low half"], 2),
        (["h MatMul x w", "r Relu h", "y Mul r a"], 2),
        (["h MatMul x w", "y Sum x a h"], 2),
        (["h MatMul x w", "e Exp h", "s ReduceSum e rest", "y Div e s"], 1),
        (["h MatMul x w", "unused Cos h", "y Dropout h half"], 1),
        (
            [
                *("s Shape x", "n Gather s first", "u Unsqueeze n start"),
                *(("to Concat u rest", {"axis": 0}), "f Reshape x to", "y MatMul f w"),
            ],
            1,
        ),
    ],
)
def test_graphs_mean_what_they_do_in_onnxruntime(tmp_path, lines, layers):
    file = write(tmp_path / "m.onnx", *lines)
    net = mlpfit.load(file)
    close(net.predict(X), in_runtime(file))
    assert len(net.layers) == layers


@pytest.mark.parametrize(
    ("opset", "lines"),
    [
        (17, ["q Div seven two", "f CastLike q w", "y Mul h f"]),
        (17, ["n CastLike a two", "f CastLike n w", "y Mul h f"]),
        (17, [cast("n Cast a", "BOOL"), cast("f Cast n", "FLOAT"), "y Add h f"]),
        (17, [("n Shape x", {"start": 1}), "f CastLike n w", "y Div h f"]),
        (17, ["e Expand half three", "s ReduceSum e", "y Mul h s"]),
        (17, ["s Shape x", "e Expand a s", "y Add h e"]),
        (17, [("k Constant", {"value_floats": [1.0, -2.0, 0.5]}), "y Mul h k"]),
        (17, [cast("wide Cast h", "DOUBLE"), cast("y Cast wide", "FLOAT")]),
        (11, [("u Unsqueeze h", {"axes": [2]}), "y Softmax u"]),
        (11, [("u Unsqueeze h", {"axes": [3, 1]}), ("y LogSoftmax u", {"axis": 1})]),
        (7, [("y BatchNormalization h a b c d", {"spatial": 0})]),
        (9, [("y BatchNormalization h a b c d", {"momentum": 0.5})]),
        (7, [("k Clip h", {"min": -1.0}), ("y Dropout k", {"ratio": 0.3})]),
        (17, [("y LayerNormalization h a b", {"stash_type": 11, "epsilon": 0.1})]),
        (20, [("g Gelu h", {"approximate": "tanh"}), "y Mish g"]),
    ],
)
def test_types_and_opsets_mean_what_they_do_in_onnxruntime(tmp_path, opset, lines):
    file = write(tmp_path / "m.onnx", "h MatMul x w", *lines, opset=opset)
    close(mlpfit.load(file).predict(X), in_runtime(file))


@pytest.mark.parametrize(
    ("opset", "lines", "message"),
    [
        (17, ["n CastLike h two", "y CastLike n w"], "'n'.*converts floats"),
        (17, [cast("n Cast h", "FLOAT16"), cast("y Cast n", "FLOAT")], "'n'.*16 bits"),
        (17, [cast("n Cast a", "BFLOAT16"), cast("f Cast n", "FLOAT"), "y Mul h f"], "16 bits"),
        (17, [("n Shape x", {"end": 1}), "f CastLike n w", "y Div h f"], "'f'.*number of rows"),
        (
            17,
            [("n Shape x", {"end": 1}), "many Greater n two", "g Where many a b", "y Mul h g"],
            "'many'.*number of rows",
        ),
        (11, [("u Unsqueeze h", {"axes": [0]}), "y Softmax u"], r"\(Softmax\)"),
        (11, [("y LogSoftmax h", {"axis": 0})], r"\(LogSoftmax\)"),
        (13, ["y,m,v,sm,sv BatchNormalization h a b c d"], "training mode"),
        (17, [("y Celu h", {"alpha": -0.5})], "alpha of -0.5"),
        (17, ["u Max h cube", ("y Softmax u", {"axis": 1})], "across a batch"),
        # Only running this shows what is wrong.
        (
            17,
            [("n Shape x", {"end": 1}), "e Expand half n", "s ReduceSum e", "y Div h s"],
            "On a trial row",
        ),
    ],
)
def test_graphs_that_run_but_are_no_net(tmp_path, opset, lines, message):
    file = write(tmp_path / "m.onnx", "h MatMul x w", *lines, opset=opset)
    assert in_runtime(file).shape == X.shape
    with pytest.raises(InputError, match=message):
        mlpfit.load(file)


def test_a_reduction_over_no_axes_is_refused(tmp_path):
    """Releases of onnxruntime do not agree on it, and some cannot run it."""
    line = ("y ReduceL2 h", {"noop_with_empty_axes": 1})
    with pytest.raises(InputError, match="has no axes"):
        mlpfit.load(write(tmp_path / "m.onnx", "h MatMul x w", line, opset=18))


@pytest.mark.parametrize("rows", [1, 3, 64, 2**40])
def test_a_batch_may_be_fixed_at_any_size(tmp_path, rows):
    constants = CONSTANTS | {"sizes": np.array([rows, -1])}
    lines = "f Reshape x sizes", "h MatMul f w", "y Tanh h"
    net = mlpfit.load(write(tmp_path / "m.onnx", *lines, shape=(rows, 3), constants=constants))
    close(net.predict(X), np.tanh(X @ CONSTANTS["w"]))


@pytest.mark.parametrize("dtype", ["FLOAT16", "BFLOAT16"])
def test_a_model_in_16_bits_is_read_in_32(tmp_path, dtype):
    w = CONSTANTS["w"].astype(helper.tensor_dtype_to_np_dtype(getattr(TensorProto, dtype)))
    lines = cast("n Cast x", dtype), "h MatMul n w", "t Tanh h", cast("y Cast t", "FLOAT")
    net = mlpfit.load(write(tmp_path / "m.onnx", *lines, constants={"w": w}))
    close(net.predict(X), np.tanh(X @ w.astype("f")))


def test_an_overflow_on_a_trial_row_is_no_alarm(tmp_path):
    constants = {"big": 300 * CONSTANTS["w"], "w": CONSTANTS["w"], "one": np.float32(1)}
    lines = "h MatMul x big", "e Exp h", "s Add e one", "p Log s", "g MatMul p w", "y Tanh g"
    file = write(tmp_path / "m.onnx", *lines, constants=constants)
    close(mlpfit.load(file).predict(X / 300), in_runtime(file, X / 300))


def test_a_function_is_not_taken_for_the_operator_of_its_name(tmp_path):
    model = onnx.load(write(tmp_path / "m.onnx", "h MatMul x w", "y Swish h"))
    body = [helper.make_node("Tanh", ["in"], ["out"])]
    own = helper.make_function("", "Swish", ["in"], ["out"], body, model.opset_import)
    model.functions.append(own)
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(InputError, match=r"function\.Swish"):
        mlpfit.load(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        (["eye Conv x w", "y MatMul eye w"], {}, r"'eye' \(Conv\) is no operation"),
        ([("y Relu x", {"domain": "my.own"})], {}, r"my\.own\.Relu"),
        (["h MatMul x w", "g MatMul x w", "y Add h g"], {}, "'y'.*two branches"),
        (["h MatMul x w", ("y Concat h x", {"axis": 1})], {}, "'y'.*no branches"),
        (["y MatMul x w", "z MatMul x w"], {"outputs": "yz"}, r"outputs \['y', 'z'\]"),
        (["h MatMul x w", "y ArgMax h"], {}, "without its argmax"),
        (["y MatMul x w"], {"shape": ("rows", 5, 3)}, "rows are flat"),
        (["y MatMul x w"], {"shape": ("rows", "width")}, "stated width"),
        (["y MatMul x w"], {"shape": ("rows", 2**40)}, "more than 16,777,216 inputs"),
        (["y MatMul x w"], {"shape": ("rows", 4)}, r"rows of 4 by weights of \(3, 3\)"),
        (["y MatMul w x"], {}, "where a net has constants"),
        ([("y Gemm x w", {"transA": 1})], {}, "across a batch"),
        (["h MatMul x w", ("y Softmax h", {"axis": 0})], {}, "across a batch"),
        (["h MatMul x w", "y Add h w"], {"shape": (3, 3)}, "across a batch"),
        (["h MatMul x w", ("y Relu h", {"slope": 2})], {}, "'slope'"),
        (["h MatMul x w", ("y Selu h", {"alpha": 2.0})], {}, "other constants"),
        (["h MatMul x w", "y Dropout h half true"], {}, "training mode"),
        (["h MatMul x w", ("y Cast h", {"to": TensorProto.INT32})], {}, "converts"),
        (["s Shape x", ("n Cast s", {"to": TensorProto.FLOAT}), "y Mul x n"], {}, "converts"),
        (["h MatMul x w", "y Exp h"], {}, "'y'.*no activation"),
        (["h MatMul x w", "y Dropout h"], {"opset": 6}, "training mode"),
        (["h MatMul x w", "y Mish h"], {}, "'y'.*fails in onnx's reference evaluator"),
        (["y MatMul x w", "y Relu x"], {}, "already has"),
        (["y MatMul x w", ("z Binarizer y", ML)], {"outputs": "yz"}, "another threshold"),
        (
            ["y MatMul x w", "i ArgMax y", ("z ArrayFeatureExtractor a i", ML)],
            {"outputs": "yz"},
            "'i'.*across a batch",
        ),
        (["y Relu x"], {}, "no dense layer"),
        (["h Add x y", "y MatMul h w"], {}, "circle"),
        (["y MatMul x nothing"], {}, "reads 'nothing'"),
    ],
)
def test_what_a_net_cannot_be(tmp_path, lines, options, message):
    with pytest.raises(InputError, match=message):
        mlpfit.load(write(tmp_path / "m.onnx", *lines, **options))


def test_a_small_file_cannot_ask_for_much(tmp_path):
    tall = {"t": np.ones((20_000, 1), "f"), "f": np.ones((1, 20_000), "f")}
    file = write(tmp_path / "m.onnx", "w Mul t f", "y MatMul x w", constants=tall)
    with pytest.raises(InputError, match="constants to be computed"):
        mlpfit.load(file)
    layers = [f"h{i + 1} MatMul h{i} w" for i in range(999)]
    options = {"shape": ("rows", 600), "constants": {"w": np.ones((600, 600), "f")}}
    with pytest.raises(InputError, match="more than 268,435,456 weights"):
        mlpfit.load(write(file, "h0 Identity x", *layers, "y Identity h999", **options))
    steps = [f"h{i + 1} Identity h{i}" for i in range(3000)]
    options = {"shape": ("rows", 1), "constants": tall}
    with pytest.raises(InputError, match="more than 1,073,741,824 values"):
        mlpfit.load(write(file, "h0 MatMul x f", *steps, "y MatMul h3000 t", **options))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({}, None),
        ({"location": "../m.data"}, "outside the model's folder"),
        ({"location": "link"}, "outside the model's folder"),
        ({"location": "gone"}, "missing"),
        ({"offset": "999"}, "cut short"),
        ({"offset": "-4"}, "does not fit"),
        ({"offset": "x"}, "damaged"),
        ({"length": "4"}, "does not fit"),
    ],
)
def test_external_data(tmp_path, entries, message):
    net, file = random_net([3, 4, 2]), tmp_path / "model" / "m.onnx"
    file.parent.mkdir()
    net.save(file)
    onnx.save(
        onnx.load(file), file, save_as_external_data=True, location="m.data", size_threshold=0
    )
    (tmp_path / "m.data").write_bytes((file.parent / "m.data").read_bytes())
    (file.parent / "link").symlink_to(tmp_path / "m.data")
    model = onnx.load(file, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    file.write_bytes(model.SerializeToString())
    if message is None:
        assert mlpfit.load(file) == net
    else:
        with pytest.raises(InputError, match=message):
            mlpfit.load(file)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_only_input_error_comes_of_a_damaged_file(tmp_path):
    layers = [Dense(3, "gelu_new", pre_norm="layer", residual=True), Dense(2, "relu6", norm="rms")]
    file, rng, outcomes = tmp_path / "m.onnx", random.Random(0), set()
    random_net([3, *layers], inputs=list("abc")).with_scaling(1, 2, clip=3).save(file)
    content = file.read_bytes()
    for _ in range(1500):
        damaged = bytearray(content[: rng.choice([None] * 9 + [rng.randrange(1, len(content))])])
        damaged[rng.randrange(len(damaged))] = rng.choice(
            [rng.randrange(256), rng.randrange(48, 58)]
        )
        file.write_bytes(damaged)
        outcomes.add(net_or_none(file) is None)
    assert outcomes == {True, False}
