"""The benchmark. pytest does not collect it, and `make bench` runs it."""
