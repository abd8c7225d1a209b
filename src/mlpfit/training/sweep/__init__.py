"""Training many nets in one call: `fit_many`, and the `Sweep` that it returns."""

from mlpfit.old_pickles import old_names_of

__getattr__ = old_names_of(__name__)
