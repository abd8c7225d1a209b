"""How the library meets JAX: the settings that it works under, and joining small arrays."""
