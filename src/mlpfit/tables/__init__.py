"""Tables from frames, dict rows and files, and their cells as numbers, dates or labels."""
