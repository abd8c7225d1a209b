"""The `mlpfit` command. Only `fit` loads JAX."""
