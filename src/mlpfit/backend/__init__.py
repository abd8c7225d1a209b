"""How the library meets JAX: the settings that it works under, and packing arrays for a call."""
