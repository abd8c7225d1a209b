"""Keras's configs, as Keras 2, Keras 3 and TensorFlow.js write them."""
