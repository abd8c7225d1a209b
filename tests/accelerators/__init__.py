"""`make gpu-compile`, for a machine that has no card, and `make gpu`, for one that has."""
