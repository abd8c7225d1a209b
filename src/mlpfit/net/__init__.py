"""Nets as values: layers, weights, MlpJson and NumPy prediction. Nothing here imports JAX."""
