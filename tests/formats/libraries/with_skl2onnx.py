"""The files of skl2onnx, against the estimators that they came from: `make test-libraries`."""

import numpy as np
import pytest
import skl2onnx
from estimators import CASES, TARGETS, X, fitted
from sklearn.tree import DecisionTreeRegressor

import mlpfit
from helpers import close


@pytest.mark.parametrize(("dtype", "has_dicts"), [(np.float32, True), (np.float64, False)])
@pytest.mark.parametrize(("target", "scalers", "activation"), CASES)
def test_a_file_is_the_same_function(tmp_path, target, scalers, activation, dtype, has_dicts):
    pipeline, is_number = fitted(target, scalers, activation), target.startswith("number")
    options = None if is_number else {"zipmap": has_dicts and target != "several labels"}
    model = skl2onnx.to_onnx(pipeline, X[:1].astype(dtype), options=options)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    net = mlpfit.load(tmp_path / "m.onnx")
    assert net.sizes[:-1] == [4, 6, 5]
    if is_number:
        close(net.predict(X), pipeline.predict(X).reshape(len(X), -1))
    else:
        close(net.predict_proba(X), pipeline.predict_proba(X))
        assert net.classes == pipeline.classes_.tolist()


def test_another_estimator_is_named(tmp_path):
    model = skl2onnx.to_onnx(DecisionTreeRegressor().fit(X, TARGETS["number"]), np.float32(X))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(mlpfit.InputError, match="TreeEnsemble"):
        mlpfit.load(tmp_path / "m.onnx")
