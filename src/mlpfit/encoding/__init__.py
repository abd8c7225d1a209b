"""From raw cells to a net's inputs: columns, records and scaling. Nothing here imports JAX."""
