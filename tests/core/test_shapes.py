"""The shapes in the core's annotations are true. jaxtyping checks them here, and not for users."""

import pytest

from helpers import python

PROGRAM = """
    import jax, jax.numpy as jnp, jaxtyping, numpy as np
    MODULES = ["losses", "metrics", "on_kernel", "stack", "loops"]
    jaxtyping.install_import_hook([f"mlpfit.core.{m}" for m in MODULES], "beartype.beartype")
    import mlpfit
    from mlpfit.core import losses, metrics

    x, y = np.ones((6, 3)), np.eye(2)[[0, 1] * 3]
    net = mlpfit.init([3, mlpfit.Dense(4, "relu", dropout=0.5), mlpfit.Dense(2, "softmax")], seed=0)
    names = [name for name in metrics.METRICS.functions if name not in (losses.SPARSE, "gaussian")]
    trainer = mlpfit.Trainer(net, loss=losses.CATEGORICAL, metrics=names, clip_norm=1.0)
    trainer.fit(x, y, epochs=1, validation_split=0.5)
    mlpfit.Trainer(net, loss="gaussian").fit(x, y[:, 0], epochs=1, validation_split=0.5, patience=1)
    learner = mlpfit.core.learner()
    state = learner.init(net.to_flax(), jax.random.key(0))
    learner.step(state, {"x": x, "y": y[:, 0], "action": np.zeros(6, int)})
    net.to_flax()(np.ones((2, 5, 3)), key=jax.random.PRNGKey(0))
    try:
        losses.mean_squared_error(jnp.ones((6, 1)), jnp.ones((6, 2)))
    except jaxtyping.TypeCheckError:
        print("checked")
"""


@pytest.mark.slow
def test_annotated_shapes_hold():
    assert python(PROGRAM) == "checked\n"
