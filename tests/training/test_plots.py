import pytest
from matplotlib.figure import Figure

from mlpfit import History


@pytest.mark.parametrize(("last", "scale"), [(0.2, "linear"), (0.06, "log"), (0, "linear")])
def test_curves_that_fall_tenfold_get_a_log_scale(last, scale):
    history = History({"loss": [1, 0.5], "val_loss": [1, last]}, "epochs")
    assert history.plot(ax=Figure().subplots()).get_yscale() == scale
