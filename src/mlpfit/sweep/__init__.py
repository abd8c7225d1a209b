"""Training many nets in one call: `fit_many`, and the `Sweep` that it returns."""
