"""Eight architectures, each made and fitted once, as by someone who tries widths in a notebook.

It is run as a new process, and prints the seconds that this took after the imports.
"""

import sys
import time
from itertools import pairwise

import numpy as np

ROWS, INPUTS, EPOCHS, BATCH = 5000, 16, 20, 256
HIDDEN = [[32], [128], [32, 32], [64, 64], [128, 64], [64, 64, 64], [128, 128], [256, 128]]
OTHER_HIDDEN = [[20], [100], [40, 24], [80, 48], [96, 96], [50, 50, 50], [160, 100], [200, 180]]
"""What an earlier process has run, for a used cache."""


def with_mlpfit(x, y):
    from mlpfit import fit_net, init

    return lambda sizes: fit_net(init(sizes), x, y, lr=1e-3, epochs=EPOCHS, batch_size=BATCH)


def with_pytorch(x, y):
    import torch
    import torch._dynamo  # Its first optimizer would import this, which takes a second.
    from torch import nn

    x, y = torch.from_numpy(x), torch.from_numpy(y)

    def fit(sizes):
        layers = [each for pair in pairwise(sizes) for each in (nn.Linear(*pair), nn.ReLU())]
        net = nn.Sequential(*layers[:-1])
        adam = torch.optim.Adam(net.parameters(), fused=True)
        for _ in range(EPOCHS):
            for rows in torch.randperm(ROWS).split(BATCH):
                adam.zero_grad()
                predicted = net(x.index_select(0, rows))
                nn.functional.mse_loss(predicted, y.index_select(0, rows)).backward()
                adam.step()

    return fit


def with_scikit_learn(x, y):
    import warnings

    from sklearn.neural_network import MLPRegressor

    warnings.simplefilter("ignore")  # It would say that it has not converged.
    y = y[:, 0]
    options = {"batch_size": BATCH, "max_iter": EPOCHS, "n_iter_no_change": EPOCHS, "alpha": 0}
    return lambda sizes: MLPRegressor(hidden_layer_sizes=sizes[1:-1], **options).fit(x, y)


RUNS = {"mlpfit": with_mlpfit, "PyTorch": with_pytorch, "scikit-learn": with_scikit_learn}

if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((ROWS, INPUTS), np.float32)
    fit = RUNS[sys.argv[1]](x, np.tanh(x[:, :1]))
    start = time.perf_counter()
    for hidden in OTHER_HIDDEN if "--others" in sys.argv else HIDDEN:
        fit([INPUTS, *hidden, 1])
    print(time.perf_counter() - start)
