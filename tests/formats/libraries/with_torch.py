"""`from_torch`, `to_torch` and PyTorch's ONNX files, against PyTorch: `make test-libraries`."""

import copy
import pickle
import random
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_modules import MODULES, WIDTH, Between, Head, Normalized, around, trained

import mlpfit
from helpers import close, every_kind_of_net, python, random_net, regression
from mlpfit import Dense, InputError, Net

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def rows_for(module):
    x = regression(60, WIDTH, seed=1)[0] * np.repeat(np.float32([0.01, 1, 5]), 20)[:, None]
    if isinstance(module, Normalized):
        return x * module.variance.sqrt().numpy() + module.mean.numpy()
    return x


def outputs(module, x):
    with torch.no_grad():
        return module.eval()(torch.tensor(x)).numpy()


@pytest.mark.parametrize("name", MODULES)
def test_a_module_comes_in_as_the_same_function(name):
    module = trained(copy.deepcopy(MODULES[name]))
    net, x = Net.from_torch(module), rows_for(module)
    close(net.predict(x), outputs(module, x), 3e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exporter", ["dynamo", "opset 12", "opset 20"])
@pytest.mark.parametrize("name", MODULES)
def test_its_onnx_file_does_too(tmp_path, name, exporter):
    module = trained(copy.deepcopy(MODULES[name])).eval()
    x, file = rows_for(module), tmp_path / "m.onnx"
    if exporter == "dynamo":
        torch.onnx.export(module, (torch.tensor(x[:1]),), file, verbose=False)
    else:
        if name == "rms norms":
            pytest.skip("the older exporter cannot write it")
        version, axes = int(exporter[-2:]), {"x": {0: "rows"}}
        options = {"opset_version": version, "input_names": ["x"], "dynamic_axes": axes}
        torch.onnx.export(module, (torch.tensor(x),), file, dynamo=False, **options)
    net = mlpfit.load(file)
    close(net.predict(x), outputs(module, x), 3e-5)
    assert net.sizes == Net.from_torch(module).sizes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("shape", [(40,), (1, 40), (3, 5, 8), (1, 1, 5, 8)])
def test_an_onnx_file_may_have_any_shape_of_input(tmp_path, shape, dynamo):
    first = [nn.Flatten()] if len(shape) > 1 else []
    module = nn.Sequential(*first, nn.Linear(40, 30), nn.Tanh(), nn.Linear(30, 2)).eval()
    torch.onnx.export(module, (torch.ones(shape),), tmp_path / "m.onnx", dynamo=dynamo)
    assert (tmp_path / "m.onnx.data").exists() == dynamo
    net = mlpfit.load(tmp_path / "m.onnx")
    assert Net(net.layers, net.weights) == Net.from_torch(module)


def test_layers_come_in_with_their_settings_and_no_further_ones():
    def layers(name):
        return Net.from_torch(trained(copy.deepcopy(MODULES[name]))).layers

    leaky, norm = {"name": "leaky_relu", "alpha": 0.3}, {"name": "layer", "epsilon": 3e-4}
    assert layers("LeakyReLU(negative_slope=0.3)") == (Dense(6, leaky), Dense(3))
    assert layers("batch norm before") == (Dense(6, "relu", dropout=0.25), Dense(3))
    assert layers("batch norm after") == (Dense(6, "relu", dropout=0.25), Dense(3))
    assert layers("layer norm") == (Dense(6, norm=norm), Dense(3))
    assert layers("gelu") == (Dense(6, "gelu"), Dense(3))
    assert layers("chunk") == (Dense(6, "relu"), Dense(3, "tanh"))
    block = Dense(9, "gelu", pre_norm="layer"), Dense(6, residual=2)
    assert layers("blocks") == (Dense(6), *block, *block, Dense(3, pre_norm="layer"))


def test_a_scaling_is_folded_only_where_that_loses_nothing():
    assert Net.from_torch(MODULES["normalized"]).scaling is None
    assert Net.from_torch(MODULES["clipped"]).scaling.clip == 1.5
    close(Net.from_torch(MODULES["far from 0"]).scaling.mean, [1e4, 0, 0, 50])


def test_the_module_and_the_random_state_are_left_as_they_were():
    module = trained(around(nn.BatchNorm1d(6), nn.Dropout(0.5).eval()))
    before, state = pickle.dumps(module), torch.get_rng_state()
    stored = copy.deepcopy(module.state_dict())
    net = Net.from_torch(module)
    net.to_torch()
    assert [part.training for part in module] == [True, True, False, True]
    assert all(map(torch.equal, stored.values(), module.state_dict().values()))
    assert len(pickle.dumps(module)) == len(before)  # A hook that was left could not be pickled.
    assert torch.equal(state, torch.get_rng_state())
    kernel = net.weights[1].kernel.copy()
    module[3].weight.data.zero_()
    assert (net.weights[1].kernel == kernel).all()


class Merging(nn.Linear):
    """As LoRA's layers do, it adds to its weights when it leaves training."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -1 if mode else 1
        self.gain = 0.5 if mode else 2
        self.bias.requires_grad_(mode)
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) * self.gain


def test_a_module_comes_in_as_its_own_eval_leaves_it():
    module = nn.Sequential(Merging(WIDTH, 2)).train()
    weight, x = module[0].weight.clone(), rows_for(module)
    net = Net.from_torch(module)
    assert (module[0].training, module[0].gain, module[0].bias.requires_grad) == (True, 0.5, True)
    assert torch.equal(module[0].weight, weight)
    close(net.predict(x), outputs(module, x))


class Watching(nn.Linear):
    def __init__(self, end):
        super().__init__(WIDTH, 2)
        self.register_buffer("total", torch.zeros(WIDTH))
        self.register_buffer("last", torch.zeros(1))
        self.register_buffer("unset", torch.tensor([np.nan]).expand(2), persistent=False)
        self.end, self.calls, self.log, self.random = end, 0, {"rows": []}, torch.Generator()
        self.statistics = SimpleNamespace(rows=0, counts=np.zeros(2))

    def forward(self, x):
        self.total.add_(x.sum(0))
        self.last, self.new = x.mean(), random.random() + np.random.rand()  # noqa: NPY002
        self.bias.data = self.bias.data + 0
        self.calls += 1
        self.log["rows"].append(torch.rand(1, generator=self.random) + torch.rand(1))
        self.statistics.rows += len(x)
        self.statistics.counts += 1
        return self.end(super().forward(x))


@pytest.mark.parametrize("end", [torch.tanh, torch.cos])
def test_what_forward_changes_is_undone_even_if_the_module_is_refused(end):
    def state():
        tensors = {name: (t.data_ptr(), t.tolist()) for name, t in module.state_dict().items()}
        draws = module.random.get_state().tolist(), torch.get_rng_state().tolist()
        others = module.calls, module.log, module.statistics, np.random.get_state()  # noqa: NPY002
        return tensors, draws, random.getstate(), list(vars(module)), pickle.dumps(others)

    module = Watching(end)
    before = state()
    with pytest.raises(InputError, match="calls cos") if end is torch.cos else nullcontext():
        Net.from_torch(module)
    assert state() == before


def test_modules_that_cannot_be_copied_or_are_lazy_are_left_as_they_were():
    lazy = nn.LazyLinear(3)
    lazy.load_state_dict(nn.Linear(6, 3).state_dict())
    module = nn.Sequential(nn.utils.weight_norm(nn.Linear(WIDTH, 6)), lazy)
    weight, x = module[0].weight, rows_for(module)
    net = Net.from_torch(module)
    assert module[0].weight is weight
    assert type(lazy) is nn.LazyLinear
    close(net.predict(x), outputs(module, x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_an_rms_norm_has_pytorchs_epsilon_in_any_precision(dtype):
    module = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 2)).to(dtype)
    x = torch.tensor([[1e-3, -2e-3, 0, 5e-4]]).to(dtype)
    close(Net.from_torch(module).predict(x.float().numpy()), module(x).float().detach(), 1e-2)


def test_the_newer_tf32_setting_is_no_obstacle_and_is_kept():
    class OnACard(nn.Parameter):  # It still computes on the CPU.
        device = property(lambda self: torch.device("cuda"))

    module = nn.Linear(WIDTH, 2)
    wanted, module.weight = Net.from_torch(module), OnACard(module.weight.detach())
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert Net.from_torch(module) == wanted
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [13, 17])
def test_a_file_that_was_exported_in_training_mode_is_refused(tmp_path, opset):
    file, options = tmp_path / "m.onnx", {"dynamo": False, "do_constant_folding": False}
    options |= {"opset_version": opset, "training": torch.onnx.TrainingMode.TRAINING}
    torch.onnx.export(around(nn.BatchNorm1d(6)), (torch.randn(5, WIDTH),), file, **options)
    with pytest.raises(InputError, match="training mode"):
        mlpfit.load(file)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_precisions(dtype):
    module = trained(around(nn.LayerNorm(6), nn.Tanh())).to(dtype)
    x = rows_for(module)
    close(Net.from_torch(module).predict(x), outputs(module.float(), x))


def test_frozen_layers_stay_so_unless_all_are():
    module = around(nn.ReLU())
    module[0].requires_grad_(False)
    assert [layer.trainable for layer in Net.from_torch(module).layers] == [False, True]
    assert all(layer.trainable for layer in Net.from_torch(module.requires_grad_(False)).layers)


def test_wrappers_and_a_squeezed_output():
    module = nn.Sequential(nn.Linear(WIDTH, 1))
    net = Net.from_torch(module)
    assert Net.from_torch(nn.DataParallel(module)) == net
    assert Net.from_torch(torch.compile(module, backend="eager")) == net
    module.register_forward_hook(lambda module, x, y: y[:, 0].unsqueeze(1).squeeze(-1))
    assert Net.from_torch(module) == net


def clamped_through_data(x, own):
    x.data.clamp_(-20, 2)
    return torch.FloatTensor(x)


def test_outputs_may_be_picked_by_a_list():
    module = trained(nn.Sequential(around()[0], Head(lambda y: y[:, [4, 0, 4]])))
    net, x = Net.from_torch(module), rows_for(module)
    assert net.sizes == [WIDTH, 6, 3]
    close(net.predict(x), outputs(module, x), 3e-5)


@pytest.mark.parametrize("module", [Between(clamped_through_data), around(nn.RReLU())])
def test_modules_that_pytorch_itself_cannot_export(module):
    module = trained(module)
    x = 10 * rows_for(module)
    close(Net.from_torch(module).predict(x), outputs(module, x), 3e-5)


@pytest.mark.parametrize(("mean", "deviation"), [(2024, 0), (-122.4, 0.03), (2022, 1)])
def test_the_originals_own_rounding_is_no_alarm(mean, deviation):
    for seed in range(10):
        torch.manual_seed(seed)
        module = nn.Sequential(nn.BatchNorm1d(WIDTH, momentum=1), around(nn.ReLU()))
        x = torch.randn(99, WIDTH) * torch.tensor([deviation, 1, 1, 1]) + mean * torch.eye(WIDTH)[0]
        module(x)
        close(Net.from_torch(module).predict(x), outputs(module.double(), x.double().numpy()))


def test_what_only_training_feels_is_left_out_with_a_warning():
    module = around(nn.SELU(), nn.AlphaDropout(0.1))
    with pytest.warns(UserWarning, match=r"\(AlphaDropout\).*left out"):
        assert Net.from_torch(module).layers == (Dense(6, "selu"), Dense(3))


class TwoHeads(Between):
    def forward(self, x):
        return self.last(self.first(x)), self.first(x)


class FirstInputs(nn.Linear):
    def forward(self, x):
        return super().forward(x[:, [0, 0, 1, 2]])


class Critic(Between):
    def forward(self, state, action):
        return self.first(state + action)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(8, 2)), r"'0' \(Conv2d\)"),
        (nn.Sequential(nn.Conv1d(7, 7, 1), nn.Linear(4, 2)), r"'0' \(Conv1d\)"),
        (nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 2)), "Embedding"),
        (nn.Sequential(nn.LSTM(4, 4), nn.Linear(4, 2)), "LSTM"),
        (around(nn.Hardswish()), r"'1' \(Hardswish\)"),
        (around(nn.ELU(0.5)), r"'1' \(ELU\).*alpha of 0.5"),
        (around(nn.Softplus(threshold=2)), "threshold of 2"),
        (around(nn.Softmax(0)), r"\(Softmax\).*across a batch"),
        (trained(around(nn.PReLU(6))), "slope of its own"),
        (around(nn.BatchNorm1d(6, track_running_stats=False)), "statistics of each batch"),
        (Between(lambda x, own: [x.view(-1).clamp_(-1e3, 30), x][1]), "through another tensor"),
        (Between(lambda x, own: [F.relu(x[:, :3], True), x][1]), "through another tensor"),
        (Between(lambda x, own: x * own.inner(x)), "two branches"),
        (Between(lambda x, own: own.inner(x) + own.inner(x.relu())), "two branches"),
        (Between(lambda x, own: 2 * x + own.inner(x)), "two branches"),
        (Between(lambda x, own: torch.cat([x[:, 3:], x[:, :3]], 1)), "no operation"),
        (Between(lambda x, own: x - x.mean(0)), "across a batch"),
        (Between(lambda x, own: x[torch.arange(len(x)).flip(0)]), "across a batch"),
        (Between(lambda x, own: x[:, x[0].argsort()]), "calls getitem"),
        (FirstInputs(WIDTH, 2), "picks some inputs"),
        (Between(lambda x, own: x * torch.sigmoid(x + 0.01)), "no activation or norm"),
        (Between(lambda x, own: x if x.abs().max() < 1e9 else -x), "another course"),
        (Between(lambda x, own: x.long().float()), "calls long"),
        (Between(lambda x, own: F.dropout(x, 0.5)), "eval mode too"),
        (Between(lambda x, own: x + 0.01 * torch.randn(6)), "does not compute what"),
        (Between(lambda x, own: x * (1 + len(x) / 10_000)), "does not compute what"),
        (Between(lambda x, own: x.view(torch.int32).float()), "as another dtype"),
        (Between(lambda x, own: x / x.std(True)), "across a batch"),
        (Between(lambda x, own: x + x.new_tensor(x.flip(0))), "calls flip"),
        (Between(lambda x, own: torch.div(x, 2, rounding_mode="floor")), "rounding_mode"),
        (around(nn.CELU(-0.5)), "alpha of -0.5"),
        (around(nn.LazyBatchNorm1d(affine=False)), "no weights yet"),
        (Between(lambda x, own: x if len(x) == 1 else 2 * x), "does not compute what"),
        (TwoHeads(None), "returns a tuple"),
        (Critic(None), "missing 1 required"),
        (nn.ModuleList([nn.Linear(2, 2)]), "forward"),
        (nn.LazyLinear(3), "no weights yet"),
        (nn.ReLU(), "no dense layer"),
        (around().state_dict(), "state_dict"),
        ("model.pt", "must be a torch.nn.Module"),
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_what_a_net_cannot_be(module, message):
    with pytest.raises(InputError, match=message):
        Net.from_torch(module)


@pytest.mark.filterwarnings("ignore")
def test_pytorchs_own_files_are_named(tmp_path):
    module, file = around(nn.ReLU()), tmp_path / "model.pt"
    exported = torch.export.export(module, (torch.ones(2, WIDTH),))
    for save, message in [
        (lambda: torch.save(module.state_dict(), file), "PyTorch file.*from_torch"),
        (lambda: torch.save(module, file, _use_new_zipfile_serialization=False), "pickle"),
        (lambda: torch.jit.script(module).save(file), "TorchScript"),
        (lambda: torch.export.save(exported, file), "torch.export"),
    ]:
        save()
        with pytest.raises(InputError, match=message):
            mlpfit.load(file)
    with pytest.raises(InputError, match="TorchScript"):
        Net.from_torch(torch.jit.script(module))


@pytest.mark.parametrize("net", every_kind_of_net())
def test_a_net_goes_out_as_the_same_function_and_comes_back(net):
    module, x = net.to_torch(), 3 * regression(20)[0]
    assert not module.training
    close(outputs(module, x), net.predict(x), 3e-5)
    again = Net.from_torch(module)
    close(again.predict(x), net.predict(x), 3e-5)
    assert again.sizes == net.sizes


def test_a_stack_is_a_sequential_that_trains_as_ours_does():
    layers = [Dense(5, "tanh", trainable=False), Dense(4, "relu", norm="layer"), Dense(1)]
    net, (x, y) = random_net([3, *layers]), regression(16)
    module = net.to_torch()
    assert list(map(type, module)) == [
        *(nn.Linear, nn.Tanh, nn.Linear, nn.LayerNorm, nn.ReLU, nn.Linear)
    ]
    assert Net.from_torch(module) == net
    F.mse_loss(module(torch.tensor(x)), torch.tensor(y)).backward()
    torch.optim.SGD(module.parameters(), 0.01).step()
    trainer = mlpfit.Trainer(net, optimizer="sgd", lr=0.01)
    trainer.step(x, y)
    close(outputs(module, x), trainer.net.predict(x))
    assert abs(trainer.net.predict(x) - net.predict(x)).max() > 0.01


def test_a_module_with_links_needs_only_pytorch(tmp_path):
    net = random_net([3, Dense(3, "sin", residual=True, dropout=0.5), 2]).with_scaling(1, 2, clip=3)
    module = net.to_torch()
    assert Net.from_torch(module).layers == net.layers
    torch.save(module, tmp_path / "m.pt")
    code = """
        import sys, torch
        print(*torch.load(sys.argv[1], weights_only=False).eval()(torch.zeros(3)).tolist())
        assert "mlpfit" not in sys.modules
    """
    close(np.float32(python(code, tmp_path / "m.pt").split()), net.predict([0, 0, 0]))
