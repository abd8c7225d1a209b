"""From a table to a fitted net: what its columns are, how to train, and how well that went."""
