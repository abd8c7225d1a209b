"""A net remembers the column names of the frames that it was fitted to."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from helpers import close, regression
from mlpfit import Net, Trainer, fit_many, fit_net, init

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X, Y = regression(40, inputs=3, outputs=2)
NET = init([3, 5, 2], seed=0)
FRAME, TARGETS = pd.DataFrame(X, columns=list("abc")), pd.DataFrame(Y, columns=list("uv"))
SHUFFLED = FRAME[list("cab")]


def fitted(x=FRAME, y=TARGETS):
    trainer = Trainer(NET, seed=0)
    trainer.fit(x, y, epochs=1)
    return trainer


def stepped():
    trainer = Trainer(NET, seed=0)
    trainer.step(FRAME, TARGETS)
    return trainer.net


@pytest.mark.parametrize(
    "fit",
    [
        lambda: fitted(pl.from_pandas(FRAME)).net,
        lambda: fitted([FRAME[:9], SHUFFLED[9:]], [Y[:9], Y[9:]]).net,
        lambda: fitted({"x": FRAME, "y": Y}, None).net,
        stepped,
        lambda: Net.from_json(fit_net(NET.to_json(), FRAME, Y, lr=0.1, epochs=1)),
        lambda: pickle.loads(pickle.dumps(fit_many(NET, FRAME, Y, epochs=1)[0])),
    ],
    ids=["polars", "shards", "fields", "step", "fit_net", "fit_many"],
)
def test_the_same_names_in_another_order_are_matched(fit):
    net = fit()
    assert net.inputs == ["a", "b", "c"]
    wider = SHUFFLED.assign(note="text")
    for x in SHUFFLED, wider, pl.from_pandas(wider), pa.Table.from_pandas(wider), [SHUFFLED]:
        close(net.predict(x), net.predict(X))
    close(net.predict(SHUFFLED.iloc[0]), net.predict(X[0]))
    close(net.predict(wider.to_dict("records")), net.predict(X))


def test_later_fits_and_validation_match_both_sides():
    by_name, by_order = fitted(), fitted(X, Y)
    swapped = SHUFFLED, TARGETS[["v", "u"]]
    history = by_name.fit(*swapped, epochs=2, validation_data=swapped)
    assert history == by_order.fit(X, Y, epochs=2, validation_data=(X, Y))
    assert by_name.evaluate(*swapped) == by_order.evaluate(X, Y)
    assert by_name.net.to_json()["layers"] == by_order.net.to_json()["layers"]


def test_other_names_warn_at_the_callers_line_and_are_taken_in_order():
    trainer = fitted()
    with pytest.warns(UserWarning, match=r"As 'b' is not there") as caught:
        found = trainer.predict(FRAME.rename(columns={"b": "B2"}))
    assert caught[0].filename == __file__
    close(found, trainer.predict(X))


@pytest.mark.parametrize("columns", [None, ["a", "a", "b"]])
def test_names_that_tell_no_columns_apart_are_not_kept(columns):
    assert "mlpfit" not in fitted(pd.DataFrame(X, columns=columns), Y).net.to_json()


def test_a_refused_step_leaves_no_names():
    trainer = Trainer(NET)
    with pytest.raises(ValueError, match="finite"):
        trainer.step(FRAME * np.inf, Y)
    assert trainer.net == NET
