"""ONNX policies in the forms that their tools publish: loaded, fine-tuned and written back."""

import json
import pickle

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from onnx import TensorProto, helper, numpy_helper

import mlpfit
from helpers import close, every_kind_of_net, regression
from mlpfit import InputError, Net, Trainer

STATES, TEACHER = regression(64, 5, 2)
NOTES = {"joint_names": "hip,knee", "action_scale": "0.3"}
FACTS = {"version_number": 3, "memory_size": 0, "continuous_action_output_shape": 2}


class Graph:
    """A hidden layer on the five inputs "obs", to which a test adds its own end."""

    def __init__(self, element_type=TensorProto.FLOAT):
        self.nodes, self.constants, self.random = [], [], np.random.default_rng(0)
        self.element_type, x = element_type, "obs"
        if element_type != TensorProto.FLOAT:
            x = self.add("Cast", x, to=TensorProto.FLOAT)
        x = self.add("Div", self.add("Sub", x, [1, 0, -1, 0, 2]), [2, 1, 3, 1, 1])
        self.hidden = self.add("Tanh", self.dense(x, 5, 8))

    def add(self, operator, *inputs, name=None, outputs=1, **attributes):
        """An input is a name, whole numbers in an array, or floats. It gives the first output."""
        named = [own if isinstance(own, str) else self.constant(own) for own in inputs]
        name = name or f"value{len(self.nodes)}"
        results = [name, *(f"{name}.{i}" for i in range(1, outputs))]
        self.nodes.append(helper.make_node(operator, named, results, **attributes))
        return name

    def constant(self, value):
        is_whole = isinstance(value, np.ndarray) and value.dtype.kind == "i"
        array = value if is_whole else np.float32(value)
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def dense(self, x, inputs, units, name=None):
        kernel, bias = self.random.normal(size=(inputs, units)), self.random.normal(size=units)
        return self.add("Gemm", x, kernel / 2, bias / 2, name=name)

    def head(self, units=2, name=None):
        return self.dense(self.hidden, 8, units, name)

    def sampled(self, mean):
        return self.add("Add", mean, self.add("RandomNormalLike", mean))

    def save(self, folder, *outputs, opset=13, rows="batch"):
        given = [helper.make_tensor_value_info("obs", self.element_type, [rows, 5])]
        made = [helper.make_tensor_value_info(name, self.element_type, None) for name in outputs]
        model = helper.make_model(
            helper.make_graph(self.nodes, "policy", given, made, self.constants),
            opset_imports=[helper.make_opsetid("", opset)],
            ir_version=7,
            doc_string="A walker",
            model_version=7,
        )
        helper.set_model_props(model, NOTES)
        onnx.save(model, folder / "policy.onnx")
        return folder / "policy.onnx"


def like_ml_agents(folder, *, is_sac=False):
    graph = Graph()
    mean = graph.head()
    for name, value in FACTS.items():
        graph.add("Identity", [value], name=name)
    actions = {"continuous_actions": graph.sampled(mean), "deterministic_continuous_actions": mean}
    for name, x in actions.items():
        if is_sac:
            graph.add("Identity" if x == mean else "Tanh", x, name=name)
        else:
            graph.add("Div", graph.add("Clip", x, min=-3.0, max=3.0), 3, name=name)
    return graph.save(folder, *FACTS, *actions, opset=9)


def like_playground(folder):
    graph = Graph()
    graph.add("Tanh", graph.add("Split", graph.head(4), axis=-1, outputs=2), name="actions")
    return graph.save(folder, "actions", opset=11, rows=1)


def in_runtime(file, states=STATES):
    """Each output by name. The rows go in one at a time, as on a robot."""
    session = onnxruntime.InferenceSession(file)
    rows = [session.run(None, {"obs": state[None]}) for state in states]
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, map(np.concatenate, zip(*rows, strict=True)), strict=True))


def seen_by_a_robot(file):
    session = onnxruntime.InferenceSession(file)
    ends = [(end.name, end.shape, end.type) for end in session.get_inputs() + session.get_outputs()]
    notes = session.get_modelmeta()
    theirs = {key: value for key, value in notes.custom_metadata_map.items() if key != "mlpfit"}
    return ends, theirs, notes.description, notes.version, onnx.load(file).opset_import[0].version


@pytest.mark.parametrize(
    ("make", "output"),
    [(like_ml_agents, "deterministic_continuous_actions"), (like_playground, "actions")],
)
def test_a_policy_is_fine_tuned_and_its_runtime_takes_it_back(tmp_path, make, output):
    file, new = make(tmp_path), tmp_path / "tuned.onnx"
    net, before = mlpfit.load(file), in_runtime(file)
    close(net.predict(STATES), before[output])

    tuned = mlpfit.fit_net(net, STATES, TEACHER, lr=0.02, epochs=200, seed=0)
    tuned.save(new)
    onnx.checker.check_model(new, full_check=True)
    assert seen_by_a_robot(new) == seen_by_a_robot(file)
    for name, found in in_runtime(new).items():
        close(found, before[name] if name in FACTS else tuned.predict(STATES))
    errors = [np.mean((own[output] - TEACHER) ** 2) for own in (before, in_runtime(new))]
    assert errors[1] < errors[0] / 20

    again = mlpfit.load(new)
    assert [own.trainable for own in again.layers] == [own.trainable for own in net.layers]


def test_sampled_actions_that_were_squashed_stay_so(tmp_path):
    file = like_ml_agents(tmp_path, is_sac=True)
    mean = in_runtime(file)["deterministic_continuous_actions"]
    assert abs(mean).max() > 1.5
    for _ in range(2):
        mlpfit.load(file).save(file)
        close(in_runtime(file)["deterministic_continuous_actions"], mean)
        close(in_runtime(file)["continuous_actions"], np.tanh(mean))


def through_a_checkpoint(net, folder):
    Trainer({"actor": net, "critic": net}, objective=lambda *_: 0.0).save(folder / "run.ckpt")
    return mlpfit.load(folder / "run.ckpt", part="actor")


def through_json(net, folder):
    net.save(folder / "net.json")
    return Net.from_json(json.loads((folder / "net.json").read_text(), parse_int=float))


def through_a_table(net, folder):
    table = pd.DataFrame(np.hstack([STATES, TEACHER]), columns=list("abcdeyz"))
    return mlpfit.fit_table(table, ["y", "z"], net=net, epochs=1, validation_split=0, seed=0).net


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "carry",
    [
        through_a_checkpoint,
        through_json,
        through_a_table,
        lambda net, _: pickle.loads(pickle.dumps(net)),
        lambda net, _: net.select([1, 0]),
        lambda net, _: net.with_scaling(1, 2, clip=5).folded(),
        lambda net, _: mlpfit.polyak(net, net, tau=0.5),
        lambda net, _: mlpfit.chain(net, Net([mlpfit.Dense(2)], [(np.eye(2), [0, 0])])),
        lambda net, _: mlpfit.fit_many(net, STATES, TEACHER, seeds=[0, 1], epochs=1).ensemble(),
        lambda net, _: net.with_weights(Net.from_flax(net.to_flax())),
    ],
)
def test_what_a_robot_reads_goes_wherever_the_net_does(tmp_path, carry):
    file = like_ml_agents(tmp_path)
    net = carry(mlpfit.load(file), tmp_path)
    net.save(tmp_path / "new.onnx")
    assert seen_by_a_robot(tmp_path / "new.onnx") == seen_by_a_robot(file)
    close(in_runtime(tmp_path / "new.onnx")["continuous_actions"], net.predict(STATES))


def test_a_net_with_fewer_outputs_declares_as_many(tmp_path):
    mlpfit.load(like_playground(tmp_path)).select([1]).save(tmp_path / "new.onnx")
    assert seen_by_a_robot(tmp_path / "new.onnx")[0][1][:2] == ("actions", [1, 1])


def test_a_plain_net_from_a_file_stays_plain(tmp_path):
    graph = Graph()
    file = graph.save(tmp_path, graph.dense("obs", 5, 2))
    mlpfit.load(file).save(tmp_path / "net.json", plain=True)
    assert mlpfit.load(tmp_path / "net.json").to_json().keys() == {"sizes", "layers", "mlpfit"}


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize("net", every_kind_of_net())
def test_any_net_can_be_written_in_an_older_opset(tmp_path, net, opset):
    data, x = net.to_json(), 3 * regression(20)[0]
    ends = {"input": {"name": "obs", "shape": [1, 3]}, "outputs": [{"name": "y", "shape": [1]}]}
    data["mlpfit"] = data.get("mlpfit", {}) | {"version": 3, "onnx": ends | {"opset": opset}}
    Net.from_json(data).save(file := tmp_path / "net.onnx")
    onnx.checker.check_model(file, full_check=True)
    assert onnx.load(file).opset_import[0].version == opset
    close(in_runtime(file, x)["y"].reshape(20, -1), net.predict(x), 3e-5)
    close(mlpfit.load(file).predict(x), net.predict(x), 3e-5)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_the_ends_keep_their_dtype(tmp_path, dtype):
    graph = Graph(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    file = graph.save(tmp_path, graph.add("Cast", graph.head(), to=graph.element_type, name="y"))
    mlpfit.load(file).save(new := tmp_path / "new.onnx")
    assert seen_by_a_robot(new) == seen_by_a_robot(file)
    close(*(in_runtime(own, STATES.astype(dtype))["y"] for own in (new, file)), 2e-3)


def whole(*numbers):
    return np.array(numbers)


def spread_gives_only_a_shape(graph):
    mean, spread = graph.head(), graph.add("Exp", graph.head())
    zeros = graph.add("ConstantOfShape", graph.add("Shape", mean))
    both = graph.add("Add", graph.add("Add", zeros, mean), spread)
    return graph.add("Expand", mean, graph.add("Shape", both))


ENDS = {
    "second part": lambda g: g.add("Split", g.head(5), whole(2, 3), axis=1, outputs=2) + ".1",
    "slice": lambda g: g.add("Slice", g.head(4), whole(0), whole(2), whole(1)),
    "backwards": lambda g: g.add("Slice", g.head(4), whole(-1), whole(-9), whole(-1), whole(-2)),
    "gather": lambda g: g.add("Gather", g.head(4), whole(3, -4, 3), axis=1),
    "shape": spread_gives_only_a_shape,
}


@pytest.mark.parametrize("end", ENDS)
def test_part_of_a_last_layer_is_kept_with_no_layer_more(tmp_path, end):
    graph = Graph()
    file = graph.save(tmp_path, graph.add("Tanh", ENDS[end](graph), name="y"))
    net = mlpfit.load(file)
    close(net.predict(STATES), in_runtime(file)["y"])
    assert len(net.layers) == 2


@pytest.mark.parametrize(("low", "high"), [(-100, 100), (0, 1000), (-100, [50, 3]), (40, 41)])
def test_actions_may_have_any_clip(tmp_path, low, high):
    graph = Graph()
    large = graph.add("Mul", graph.head(), 60)
    file = graph.save(tmp_path, graph.add("Min", graph.add("Max", large, low), high, name="y"))
    close(mlpfit.load(file).predict(STATES), in_runtime(file)["y"], 1e-4)


def test_an_actor_or_its_critic_is_chosen_and_nothing_else_is_read(tmp_path):
    graph = Graph()
    heads = graph.head(name="actions"), graph.head(1, name="value")
    file = graph.save(tmp_path, *heads, graph.add("Cos", "value", name="odd"))
    for name in heads:
        net = mlpfit.load(file, output=name)
        close(net.predict(STATES), in_runtime(file)[name])
        net.save(tmp_path / "new.onnx")
        assert list(in_runtime(tmp_path / "new.onnx")) == [name]
    for output in None, "action":
        with pytest.raises(InputError, match=r"\['actions', 'value', 'odd'\]"):
            mlpfit.load(file, output=output)


def sampling_policy(folder, *outputs, is_split):
    graph = Graph()
    if is_split:
        mean = graph.add("Split", graph.head(6), axis=1, outputs=3)
        ends = {"mean": mean, "log_std": f"{mean}.1", "value": f"{mean}.2"}
    else:
        ends = {name: graph.head() for name in ("mean", "log_std", "value")}
    for name, end in ends.items():
        graph.add("Identity", end, name=name)
    noise = graph.add("Mul", graph.add("RandomNormalLike", "log_std"), graph.add("Exp", "log_std"))
    graph.add("Tanh", graph.add("Add", "mean", noise), name="actions")
    graph.add("Tanh", "mean", name="greedy")
    return graph.save(folder, "actions", *outputs)


@pytest.mark.parametrize("is_split", [False, True])
def test_beside_sampled_actions_only_their_mean_is_taken_unasked(tmp_path, is_split):
    for other in "value", "log_std":
        with pytest.raises(InputError, match="Choose it with output="):
            mlpfit.load(sampling_policy(tmp_path, other, is_split=is_split))
    file = sampling_policy(tmp_path, "greedy", is_split=is_split)
    close(mlpfit.load(file).predict(STATES), in_runtime(file)["greedy"])
    with pytest.raises(InputError, match="draws random numbers"):
        mlpfit.load(file, output="actions")
    close(np.tanh(mlpfit.load(file, output="mean").predict(STATES)), in_runtime(file)["greedy"])


def test_outputs_that_are_lost_unasked_are_named(tmp_path, recwarn):
    graph = Graph()
    file = graph.save(tmp_path, graph.head(name="mean"), graph.add("Exp", [0, 0], name="std"))
    mlpfit.load(file, output="mean").save(tmp_path / "new.onnx")
    assert not recwarn
    with pytest.warns(UserWarning, match=r"lacks the outputs \['std'\]"):
        mlpfit.load(file).save(tmp_path / "new.onnx")


@pytest.mark.parametrize(
    ("output", "message"),
    [("memory_size", "is a constant"), ("continuous_actions", "Pass output='deterministic_")],
)
def test_an_output_that_no_net_gives(tmp_path, output, message):
    with pytest.raises(InputError, match=message):
        mlpfit.load(like_ml_agents(tmp_path), output=output)


def test_a_slice_of_the_rows_is_refused(tmp_path):
    graph = Graph()
    file = graph.save(tmp_path, graph.add("Slice", graph.head(), whole(0), whole(2), whole(0)))
    with pytest.raises(InputError, match="across a batch"):
        mlpfit.load(file)


def test_a_quantised_graph_is_named(tmp_path):
    graph = Graph()
    rounded = graph.add("DynamicQuantizeLinear", graph.hidden, outputs=3)
    sums = graph.add("MatMulInteger", rounded, np.ones((8, 2), np.int8), f"{rounded}.2")
    y = graph.add("Mul", graph.add("Cast", sums, to=TensorProto.FLOAT), f"{rounded}.1")
    with pytest.raises(InputError, match="graph is quantised"):
        mlpfit.load(graph.save(tmp_path, y))
