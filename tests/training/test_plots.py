import numpy as np
import pytest
from matplotlib.figure import Figure

from helpers import regression
from mlpfit import History, Trainer, fit_many, fit_table, init

X, Y = regression(60)


@pytest.mark.parametrize(("last", "scale"), [(0.2, "linear"), (0.06, "log"), (0, "linear")])
def test_curves_that_fall_tenfold_get_a_log_scale(last, scale):
    history = History({"loss": [1, 0.5], "val_loss": [1, last]}, "epochs")
    assert history.plot(ax=Figure().subplots()).get_yscale() == scale


@pytest.mark.parametrize(("patience", "kept"), [(None, 6), (9, 1)])
def test_a_history_marks_the_epoch_that_was_kept(patience, kept, tmp_path):
    trainer = Trainer(init([3, {"units": 1, "kernel_initializer": "zeros"}]), lr=0.01, seed=0)
    trainer.fit(X, Y, epochs=6, validation_data=(X, -Y), patience=patience)
    trainer.save(tmp_path / "run")
    for history in trainer.history, Trainer.load(tmp_path / "run").history:
        *_, mark = history.plot(ax=Figure().subplots()).lines
        assert (history.best_epoch, mark.get_label(), *mark.get_xdata()) == (
            *(1, "kept epoch"),
            *(kept, kept),
        )


def test_a_sweep_names_its_best_settings_and_greys_the_rest():
    rates = np.random.default_rng(0).permutation(np.arange(1, 17) / 1000).tolist()
    many = fit_many([3, 1], X, Y, lr=rates, seeds=[0, 1], epochs=3, validation_data=(X, Y))
    figure = Figure()
    ax = many.plot(ax=figure.subplots())
    legend = ax.get_legend()
    names = [text.get_text() for text in legend.get_texts()]
    assert names == ["lr 0.016", "lr 0.015", "lr 0.014", "13 other settings"]
    colours = [line.get_color() for line in ax.lines]
    assert sorted(map(colours.count, set(colours))) == [2, 2, 2, 26]
    figure.draw_without_rendering()
    assert legend.get_window_extent().y0 >= ax.get_window_extent().y1


def test_many_classes_give_the_pairs_that_are_confused_most():
    classes = np.arange(25).repeat(20)
    table = {"a": [f"a{n}" for n in classes], "kind": [f"k{n}" for n in classes]}
    wrong = {"a": ["a3"] * 4 + ["a7"] * 2 + ["a1"], "kind": ["k4"] * 4 + ["k0"] * 2 + ["k1"]}
    result = fit_table(table, "kind", validation=wrong, hidden=[], epochs=100, lr=0.1, seed=0)
    ax = result.plot(ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == ["k4 → k3", "k0 → k7"]
    assert [bar.get_width() for bar in ax.patches] == [4, 2]
