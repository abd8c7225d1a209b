"""From a table to the numbers that a net is fitted to: its columns, and the rows held out."""
