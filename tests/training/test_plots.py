import pytest
from matplotlib.figure import Figure

from mlpfit.training import plots


@pytest.mark.parametrize(("last", "scale"), [(0.2, "linear"), (0.06, "log"), (0, "linear")])
def test_curves_that_fall_tenfold_get_a_log_scale(last, scale):
    ax = plots.sweep([("slow", [[1, 0.5]]), ("fast", [[1, last]])], "loss", Figure().subplots())
    assert ax.get_yscale() == scale
