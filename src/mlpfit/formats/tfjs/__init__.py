"""TensorFlow.js layers models: `model.json` and its weight files."""
