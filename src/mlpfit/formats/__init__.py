"""Reading files into nets. Nothing here imports JAX."""
