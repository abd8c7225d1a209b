"""PyTorch's modules, both ways."""
