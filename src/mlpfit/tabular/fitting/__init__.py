"""Fitting a net to a table: `fit_table`, the recipe that trains the net, and the result."""
