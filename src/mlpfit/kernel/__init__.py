"""The passes of a stack of layers in C++, and their bindings to NumPy and to JAX."""
