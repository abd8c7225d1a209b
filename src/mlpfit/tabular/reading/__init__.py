"""Finding a table in a frame, dict rows or a file."""
