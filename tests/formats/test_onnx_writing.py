import numpy as np
import onnx
import onnxruntime
import pytest

from helpers import close, random_net, regression
from mlpfit import Dense
from mlpfit.net.activations import ACTIVATIONS

SPECS = [*ACTIVATIONS.functions, {"name": "leaky_relu", "alpha": 0.3}]
NETS = [random_net([3, Dense(3, spec, residual=True), Dense(4, spec)]) for spec in SPECS]
X = np.vstack([regression(30)[0], [[0, 0, 0], [40, -30, 20]]]).astype(np.float32)


@pytest.mark.parametrize("net", NETS, ids=lambda net: str(net.layers[0].activation))
def test_onnx_runs_in_onnxruntime_on_any_number_of_rows(tmp_path, net):
    net.save(tmp_path / "net.onnx")
    onnx.checker.check_model(tmp_path / "net.onnx", full_check=True)
    runtime = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    for x in X, X[:1]:
        close(runtime.run(["output"], {"input": x})[0], net.predict(x))
