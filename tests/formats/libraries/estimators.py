"""scikit-learn's MLPs, fitted to columns of very different sizes."""

import warnings

import numpy as np
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

_Z = np.random.default_rng(0).normal(size=(120, 4))
_Z[60:] *= 3  # Past the range of the rows that are fitted
X = np.float32(_Z * [1, 0.01, 300, 0] + [0, 0.02, 2000, 7]).astype(float)
TARGETS = {
    "number": _Z[:, 0] + _Z[:, 1],
    "numbers": _Z[:, :3],
    "two classes": np.where(_Z[:, 0] > 0, "yes", "no"),
    "classes": np.array([30, 10, 20])[_Z[:, :3].argmax(1)],
    "several labels": (_Z[:, :3] > 0).astype(int),
}
SCALERS = {
    "standard": lambda: [StandardScaler()],
    "uncentred": lambda: [StandardScaler(with_mean=False)],
    "min max": lambda: [MinMaxScaler((-1, 2))],
    "clipped": lambda: [MinMaxScaler(clip=True)],
    "two": lambda: [RobustScaler(), MaxAbsScaler()],
    "nested": lambda: [make_pipeline(RobustScaler(with_scaling=False), StandardScaler())],
}
CASES = [
    *((target, "standard", "relu") for target in TARGETS),
    *(("classes", scalers, "relu") for scalers in SCALERS if scalers != "standard"),
    *(("number", "standard", activation) for activation in ("tanh", "logistic", "identity")),
]


def fitted(target, scalers, activation, x=X):
    kind = MLPRegressor if target.startswith("number") else MLPClassifier
    mlp = kind(hidden_layer_sizes=(6, 5), activation=activation, max_iter=20, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        return make_pipeline(*SCALERS[scalers](), mlp).fit(x[:60], TARGETS[target][:60])
