"""What every package needs: errors, checks, arrays, files and text. Nothing here imports JAX."""
