"""Tables: reading them, encoding their columns, fitting a net to them, and scoring it."""
