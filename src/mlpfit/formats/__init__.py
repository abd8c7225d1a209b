"""Reading and writing nets in each format. Nothing here imports JAX."""
